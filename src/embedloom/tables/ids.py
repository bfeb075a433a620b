"""Checks ids before they reach a kernel."""

from typing import Any

import torch
from torch import Tensor

from embedloom.errors import InputError


def checked_ids(ids: Any, what: str = "ids") -> Tensor:
    """`ids` if it is a dense tensor of integers, with uint64 taken by its bits."""
    if not isinstance(ids, Tensor):
        raise InputError(f"{what} must be a tensor of integers, not {type(ids).__name__}")
    if ids.dtype.is_floating_point or ids.dtype.is_complex or ids.dtype == torch.bool:
        raise InputError(
            f"{what} must be integers, not {ids.dtype}: a float cannot hold every 64-bit id"
        )
    if ids.layout != torch.strided or ids.is_nested:
        raise InputError(f"{what} must be a dense tensor")
    return ids.view(torch.int64) if ids.dtype == torch.uint64 else ids


def as_keys(keys: Any) -> Tensor:
    """A tensor, array or list of integers as int64."""
    tensor = torch.as_tensor(keys)
    return checked_ids(tensor if tensor.numel() else tensor.long(), "keys").long()
