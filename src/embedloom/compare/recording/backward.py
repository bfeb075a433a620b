"""Learns the loss without being told: it is the tensor that `backward()` is called on.

torch has no hook for that, so two of its functions are wrapped during a recorded step.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

Listener = Callable[[Tensor], None]

_listeners: list[tuple[Collection[int], Listener]] = []
_wrapped = contextlib.ExitStack()
_lock = threading.Lock()
_thread = threading.local()


@contextlib.contextmanager
def listening(parameters: Collection[Tensor], listener: Listener) -> Iterator[None]:
    """Hand `listener` each scalar whose backward pass leads to one of `parameters`."""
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


def in_backward_pass() -> bool:
    """Activation checkpointing repeats a forward, and may start a backward, from within one."""
    return torch._C._current_graph_task_id() != -1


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
