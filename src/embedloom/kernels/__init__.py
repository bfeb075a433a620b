"""Compiled code for tables (`cpu`, `cuda`) and for dense layers (`dense`)."""

import functools
import importlib
import importlib.util
from typing import TYPE_CHECKING

import torch

from embedloom.errors import InputError

if TYPE_CHECKING:
    from embedloom.kernels.cpu import ops as cpu_ops
    from embedloom.kernels.cuda import ops as cuda_ops
    from embedloom.kernels.interface import Kernels

    _CHECKED_BY_MYPY: tuple[Kernels, Kernels] = cpu_ops, cuda_ops

CPU = torch.device("cpu")
BACKENDS = {"cpu": "embedloom.kernels.cpu.ops", "cuda": "embedloom.kernels.cuda.ops"}


@functools.cache
def on(device: torch.device) -> "Kernels":
    """The kernels for a checked device. Triton is imported only here."""
    return importlib.import_module(BACKENDS[device.type])


def checked_device(name: str | torch.device) -> torch.device:
    """Parse a device name, and fill in the current GPU's index if it has none.

    Raises:
        InputError: Tables cannot run on that device, or this machine does not have it.
    """
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in BACKENDS:
        raise InputError(f"tables run on 'cpu' or 'cuda', not on {str(name)!r}")
    if device.type == "cpu":
        return CPU
    gpus = torch.get_device_module(device)
    if not gpus.is_available():
        cause = "finds no NVIDIA GPU" if torch.version.cuda else "was built without CUDA"
        raise InputError(f"cannot use {device}: torch {torch.__version__} {cause}")
    if importlib.util.find_spec("triton") is None:
        raise InputError(f"cannot use {device}: the kernels need Triton, which is not installed")
    index = gpus.current_device() if device.index is None else device.index
    if index >= gpus.device_count():
        raise InputError(f"cannot use {device}: the last GPU is number {gpus.device_count() - 1}")
    return torch.device(device.type, index)
