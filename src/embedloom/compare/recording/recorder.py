"""`record`: follows anyone's training loop through hooks, and counts its steps."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from embedloom.compare.recording import backward
from embedloom.compare.recording.capture import Capture, Subject
from embedloom.compare.recording.context import rank_and_world
from embedloom.compare.recording.storage import Writer
from embedloom.compare.recording.tables import Columns
from embedloom.compare.settings import flat_settings
from embedloom.compare.steps import Numbers
from embedloom.errors import InputError
from embedloom.nn import is_parallel
from embedloom.nn.eager import eager
from embedloom.nn.parallel import Parallel
from embedloom.storage import PathLike

Call = tuple[tuple[Any, ...], dict[str, Any]]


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

    A step ends when every one of `optimizers` has stepped. The first in the block has the number
    `first_step`, and replaces that step and all later ones in the folder `path`. `config` holds any
    settings that are worth showing when runs differ. On several ranks, all must record alike.
    """
    chosen = Numbers.of(steps)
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
    recorder = _Recorder(
        Subject(_unwrapped(model), given),
        Writer(Path(path), rank, world, first_step),
        chosen,
        first_step,
        ranks=world if shared else 1,
        config=flat_settings(config or {}, "config"),
    )
    with contextlib.closing(recorder):
        yield
    if first_step <= chosen.last and not recorder.written:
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
    def __init__(
        self,
        subject: Subject,
        writer: Writer,
        chosen: Numbers,
        first_step: int,
        *,
        ranks: int,
        config: dict[str, Any],
    ) -> None:
        self._subject, self._writer, self._chosen = subject, writer, chosen
        self._ranks, self._config = ranks, config
        self.step, self.written = first_step, set[int]()
        self._capture: Capture | None = None
        self._stepped: set[Optimizer] = set()
        self._for_step, self._hooks = contextlib.ExitStack(), contextlib.ExitStack()
        self._hooks.callback(writer.close)
        self._hooks.callback(self._for_step.close)
        self._watch_model()
        self._listen_for_loss()
        # An optimizer is walking its hooks when the last step ends, so these stay until `close`.
        self._handles = [
            handle
            for optimizer in subject.optimizers
            for handle in (
                optimizer.register_step_pre_hook(self._before_update),
                optimizer.register_step_post_hook(self._after_update),
            )
        ]

    def close(self) -> None:
        """Write what there is of a step that was cut short: it may show why."""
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
            if module is model and learns and not backward.in_backward_pass():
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
        if self._stepped:  # Some optimizer sat this step out, as after an overflow.
            self._end_step()
        return self._current() is not None

    def _current(self) -> Capture | None:
        if self._capture is None and self.step in self._chosen:
            with_start = self.step - 1 not in self.written
            self._capture = Capture(self._subject, self._config, with_start=with_start)
        return self._capture

    def _listen_for_loss(self) -> None:
        """Ahead of the forward, since `scaler.scale(model(...))` looks its method up first."""

        def on_loss(loss: torch.Tensor) -> None:
            if capture := self._current():
                capture.add_loss(loss)

        if self.step in self._chosen:
            self._for_step.enter_context(backward.listening(self._subject.parameters, on_loss))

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
