"""Allocation on any device. On the CPU, it uses huge pages and recycles buffers."""

import torch
from torch import Tensor

from embedloom.kernels import CPU
from embedloom.kernels.cpu import memory as host


def empty(*shape: int, dtype: torch.dtype = torch.float32, device: torch.device) -> Tensor:
    """Like `torch.empty`."""
    if device == CPU:
        return host.empty(*shape, dtype=dtype)
    return torch.empty(shape, dtype=dtype, device=device)


def zeroed(size: int, device: torch.device) -> Tensor:
    """`size` zero bytes."""
    if device == CPU:
        return host.zeroed(size)
    return torch.zeros(size, dtype=torch.uint8, device=device)


def touch(block: Tensor) -> None:
    """Prepare zeroed bytes that kernels will read before they write them."""
    if block.is_cpu:
        host.touch(block)
