"""The device that a rank works on, and how its batches get there."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.kernels import checked_device
from embedloom.kernels.transfers import send
from embedloom.training.task import Rows

ON_THE_CPU = "device=cpu"
"""The first override when a trained model is used: where it was trained does not matter then."""


def take_device(name: str) -> torch.device:
    """This rank's device under the config key `device`. A GPU becomes the current one."""
    try:
        device = checked_device(name)
    except InputError as error:
        raise InputError(f"{error}. To use the CPU, add --set {ON_THE_CPU}") from None
    if device.type == "cpu":
        return device
    module = torch.get_device_module(device)
    if world().size > 1:
        if ":" in name:
            raise InputError(
                f"each rank takes a GPU of its own, so device is {device.type}, not {name}. "
                "Choose the GPUs with CUDA_VISIBLE_DEVICES"
            )
        index, gpus = int(os.environ.get("LOCAL_RANK", device.index)), module.device_count()
        if (here := max(index + 1, int(os.environ.get("LOCAL_WORLD_SIZE", 0)))) > gpus:
            raise InputError(
                f"there are {here} ranks on this machine, each of which needs a GPU of its own, "
                f"and it has {gpus}"
            )
        device = torch.device(device.type, index)
    module.set_device(device)
    return device


@contextlib.contextmanager
def explained_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InputError(f"the GPU is out of memory. {remedy}") from error


@contextlib.contextmanager
def reproducibly(device: torch.device) -> Iterator[None]:
    """Have torch add up in a fixed order: on one thread, and on a GPU without atomics."""
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        if device.type != "cpu" and not torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            undo.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True)
        yield


class Sent(NamedTuple):
    """A batch on its way to the device."""

    on_host: Rows
    on_device: Callable[[], Rows]
    """Has the work that is queued from then on wait for the copy."""


class Sender:
    """Copies batches on a stream of its own, beside the step that the GPU is busy with."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._stream = None if device.type == "cpu" else self._module.Stream(device)

    def __call__(self, batch: Rows) -> Sent:
        if self._stream is None:
            return Sent(batch, lambda: batch)
        working = self._module.current_stream(self._device)

        def copy(tensor: Tensor) -> Tensor:
            moved = send(tensor, self._device)
            moved.record_stream(working)  # or a later batch could take its memory too soon
            return moved

        with self._module.stream(self._stream):
            moved = batch.map(copy)
        done = self._stream.record_event()

        def on_device() -> Rows:
            working.wait_event(done)
            return moved

        return Sent(batch, on_device)
