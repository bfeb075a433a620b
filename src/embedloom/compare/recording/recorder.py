"""`record`: follows any training loop through hooks, and counts its steps."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from embedloom.compare.recording.capture import (
    Columns,
    RecordedModel,
    StepCapture,
    in_backward_pass,
    rank_and_world,
)
from embedloom.compare.recording.format import RecordingWriter
from embedloom.compare.settings import flat_settings
from embedloom.compare.steps import IntRanges
from embedloom.errors import InputError
from embedloom.nn import is_parallel
from embedloom.nn.eager import eager
from embedloom.nn.parallel import Parallel
from embedloom.optim.combined import separated
from embedloom.storage import PathLike

Call = tuple[tuple[Any, ...], dict[str, Any]]
Listener = Callable[[Tensor], None]

_listeners: list[tuple[Collection[int], Listener]] = []
_wrapped = contextlib.ExitStack()
_lock = threading.Lock()
_thread = threading.local()


@contextlib.contextmanager
def record(
    path: PathLike,
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    *,
    steps: Iterable[int] | str = range(1, 11),
    first_step: int = 1,
    config: Mapping[str, Any] | None = None,
) -> Iterator[None]:
    """Record the chosen steps of the training loop inside the block, for `embedloom compare`.

    On several ranks, all must record the same steps to the same folder.

    Args:
        path: The recording's folder. Its steps from `first_step` on are replaced.
        model: The model that the loop trains.
        optimizers: The model's optimizers. A step ends when each of them has stepped.
        steps: The steps to record, as numbers or as text such as `"1-10,50"`.
        first_step: The number of the first step in the block.
        config: Any settings that are worth showing when runs differ.

    Raises:
        InputError: An argument is invalid, or another process is recording to `path`.
    """
    chosen = IntRanges.of(steps)
    if not chosen or min(next(iter(chosen)), first_step) < 1:
        raise InputError(f"steps count from 1, and one at least must be chosen: got {steps!r}")
    if not isinstance(model, nn.Module):
        raise InputError(f"record takes the model itself, not a {type(model).__name__}")
    given = list(dict.fromkeys(optimizers)) if isinstance(optimizers, Iterable) else []
    if not given or not all(isinstance(optimizer, Optimizer) for optimizer in given):
        raise InputError("record needs a list of the model's optimizers, to tell when a step ends")

    rank, world = rank_and_world()
    shared = is_parallel(model) or any(
        isinstance(module, DistributedDataParallel) for module in model.modules()
    )
    subject, settings = (
        RecordedModel(_unwrapped(model), separated(given)),
        flat_settings(config or {}, "config"),
    )
    writer = RecordingWriter(Path(path), rank, world, first_step, complete=first_step > chosen.last)
    if first_step > chosen.last:  # A run that resumes after its recording leaves that complete.
        writer.close()
        yield
        return
    recorder = _Recorder(
        subject, writer, chosen, first_step, ranks=world if shared else 1, config=settings
    )
    with contextlib.closing(recorder):
        yield
    if not recorder.written:
        warnings.warn(
            f"nothing was recorded to {path}: the block ended after {recorder.step - first_step} "
            f"steps of the optimizers, and none was among steps {chosen}",
            stacklevel=3,
        )


def _unwrapped(model: nn.Module) -> nn.Module:
    while True:
        if isinstance(model, Parallel | DistributedDataParallel):
            model = model.module
        elif (compiled := model._modules.get("_orig_mod")) is not None:
            model = compiled
        else:
            return model


class _Recorder:
    """The hooks on a model and its optimizers."""

    def __init__(
        self,
        subject: RecordedModel,
        writer: RecordingWriter,
        chosen: IntRanges,
        first_step: int,
        *,
        ranks: int,
        config: dict[str, Any],
    ) -> None:
        self._subject, self._writer, self._chosen = subject, writer, chosen
        self._ranks, self._config = ranks, config
        self.step, self.written = first_step, set[int]()
        self._capture: StepCapture | None = None
        self._stepped: set[Optimizer] = set()
        self._for_step, self._hooks = contextlib.ExitStack(), contextlib.ExitStack()
        self._hooks.callback(writer.close)
        self._hooks.callback(self._for_step.close)
        self._watch_model()
        self._listen_for_loss()
        # The last step ends inside one of these hooks, so they stay until `close`.
        self._handles = [
            handle
            for optimizer in subject.optimizers
            for handle in (
                optimizer.register_step_pre_hook(self._before_update),
                optimizer.register_step_post_hook(self._after_update),
            )
        ]

    def close(self) -> None:
        """Remove the hooks, and write an unfinished step as far as it got."""
        for handle in self._handles:
            handle.remove()
        with self._hooks:
            if self._stepped or self._capture:
                self._end_step()

    def _watch_model(self) -> None:
        model = self._subject.model

        @eager
        def before_forward(module: nn.Module, args: Any, kwargs: Any) -> None:
            learns = module.training and torch.is_grad_enabled()
            if module is model and learns and not in_backward_pass():
                self._forward_begins()
                if self._capture:
                    self._capture.add_call(args, kwargs)

        def on_lookup(table: str, columns: Columns) -> None:
            assert self._capture
            self._capture.add_lookup(table, columns)

        self._hooks.enter_context(model.register_forward_pre_hook(before_forward, with_kwargs=True))
        for tables in self._subject.tables:
            self._hooks.enter_context(tables.watched(self._forward_begins, on_lookup))

    def _forward_begins(self) -> bool:
        if self._stepped:  # An optimizer skipped this step, as after an overflow.
            self._end_step()
        return self._current() is not None

    def _current(self) -> StepCapture | None:
        if self._capture is None and self.step in self._chosen:
            with_start = self.step - 1 not in self.written
            self._capture = StepCapture(self._subject, self._config, with_start=with_start)
        return self._capture

    def _listen_for_loss(self) -> None:
        """Call this before the forward pass: `scaler.scale(model(...))` binds `scale` first."""

        def on_loss(loss: torch.Tensor) -> None:
            if capture := self._current():
                capture.add_loss(loss)

        if self.step in self._chosen:
            self._for_step.enter_context(_watching_loss(self._subject.parameters, on_loss))

    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Call | None:
        if optimizer in self._stepped:
            self._end_step()
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None or self.step not in self._chosen:
            if capture := self._current():
                capture.add_gradients(optimizer)
            return None
        calls = 0

        def closure_then_gradients() -> Any:
            nonlocal calls
            loss, calls = closure(), calls + 1
            if calls == 1 and (capture := self._current()):
                capture.add_gradients(optimizer)
            return loss

        return args[:1], kwargs | {"closure": closure_then_gradients}

    def _after_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._stepped.add(optimizer)
        if len(self._stepped) == len(self._subject.optimizers):
            self._end_step()

    def _end_step(self) -> None:
        capture, step, updated = self._capture, self.step, bool(self._stepped)
        self._capture, self._stepped, self.step = None, set(), step + 1
        self._for_step.close()
        if capture:
            if updated:
                capture.add_updates()
            # Other ranks may not have got as far in a step that was cut short.
            self._writer.add(step, self._ranks if updated else 1, capture.finish())
            self.written.add(step)
        if step == self._chosen.last:
            self._hooks.close()
        self._listen_for_loss()


@contextlib.contextmanager
def _watching_loss(parameters: Collection[Tensor], listener: Listener) -> Iterator[None]:
    """Call `listener` with each scalar whose backward pass reaches one of `parameters`.

    torch has no hook for that, so two of its functions are wrapped within the block.
    """
    entry = ({id(parameter) for parameter in parameters}, listener)
    with _lock:
        if not _listeners:
            _wrap(torch.autograd, "backward", _backward)
            _wrap(torch.amp.GradScaler, "scale", _scale)
        _listeners.append(entry)
    try:
        yield
    finally:
        with _lock:
            _listeners.remove(entry)
            if not _listeners:
                _wrapped.close()


def _wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    _wrapped.callback(setattr, owner, name, original)
    setattr(owner, name, wrapper)


def _backward(original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(_thread, "inside", False) or in_backward_pass():
        return original(tensors, *args, **kwargs)
    for root in tensors if isinstance(tensors, list | tuple) else [tensors]:
        if isinstance(root, Tensor) and root.numel() == 1:
            leaves = _leaves(root)
            for parameters, listener in list(_listeners):
                if not leaves.isdisjoint(parameters):
                    listener(getattr(root, "_embedloom_unscaled", root))
    _thread.inside = True  # A `__torch_function__` mode enters `backward` a second time.
    try:
        return original(tensors, *args, **kwargs)
    finally:
        _thread.inside = False


def _scale(original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
    scaled = original(scaler, outputs)
    if isinstance(outputs, Tensor) and scaled is not outputs:
        scaled._embedloom_unscaled = outputs.detach()
    return scaled


def _leaves(root: Tensor) -> set[int]:
    seen: set[Any] = {None}
    waiting: list[Any] = [root.grad_fn]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
