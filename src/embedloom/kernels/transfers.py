"""Copies between the host and a GPU that do not make the host wait."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def send(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """The values on `device`. They go through pinned memory, so the caller may reuse its own."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor.to(device)
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(tensor).to(device, non_blocking=True)


def request(tensor: Tensor) -> Callable[[], Tensor]:
    """Start a copy to the host. Returns a function that waits for it, but not for later work."""
    if tensor.is_cpu:
        return lambda: tensor
    copy = tensor.to("cpu", non_blocking=True)
    done = torch.get_device_module(tensor.device).current_stream(tensor.device).record_event()

    def receive() -> Tensor:
        done.synchronize()
        return copy

    return receive


class Download:
    """A small result for the host. From a GPU, it is copied asynchronously."""

    __slots__ = ("_source",)

    def __init__(self, values: Tensor | np.ndarray) -> None:
        self._source = request(values) if isinstance(values, Tensor) else values

    @property
    def is_here(self) -> bool:
        """Whether the values were on the host from the start, or `get` has fetched them."""
        return isinstance(self._source, np.ndarray)

    def get(self) -> np.ndarray:
        """Return the values, waiting for the copy if need be."""
        if not isinstance(self._source, np.ndarray):
            self._source = self._source().numpy()
        return self._source
