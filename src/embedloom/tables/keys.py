"""Keys as tensors: validation, deduplication, and the buckets that ranks and files divide by."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from embedloom import kernels
from embedloom.errors import InputError
from embedloom.kernels.layout import BUCKET_BITS
from embedloom.kernels.plans import Plan

NUM_BUCKETS = 1 << BUCKET_BITS
MAX_IDS = (1 << 30) - 1
"""The most ids in one lookup, so that their positions and hash slots fit in 32 bits."""


def checked_ids(ids: Any, what: str = "ids") -> Tensor:
    """Return `ids`, with uint64 viewed as int64.

    Raises:
        InputError: If `ids` is not a dense tensor of integers. The message calls it `what`.
    """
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
    """Convert a tensor, array or list of integers to an int64 tensor."""
    tensor = torch.as_tensor(keys)
    return checked_ids(tensor if tensor.numel() else tensor.long(), "keys").long()


def make_plan(ids: Tensor, id_bounds: np.ndarray, backward: bool = True, world: int = 1) -> Plan:
    """Deduplicate ids, table by table.

    Args:
        ids: The contiguous int64 ids of all tables, end to end.
        id_bounds: Where each table's ids start, and where the last table's end.
        backward: Whether to list each key's positions too, for the backward pass.
        world: The number of ranks that the keys will be routed to.
    """
    if len(ids) > MAX_IDS:
        raise ValueError(f"one lookup takes at most {MAX_IDS:,} ids, got {len(ids):,}")
    return kernels.on(ids.device).deduplicate(ids, id_bounds, backward, world)


def buckets_of(keys: Tensor) -> Tensor:
    """Return each key's bucket, from 0 to `NUM_BUCKETS - 1`. Stored files depend on this hash."""
    flat = keys.to(torch.int64).reshape(-1).contiguous()
    return kernels.on(flat.device).find_buckets(flat).view(keys.shape)


def owners_of(keys: Tensor, world: int) -> Tensor:
    """Return the rank that owns each key, among `world` ranks."""
    return buckets_of(keys).mul_(world).bitwise_right_shift_(BUCKET_BITS)


def owned_buckets(rank: int, world: int) -> range:
    """Return the buckets `b` with `b * world // NUM_BUCKETS == rank`."""
    return range(-(-rank * NUM_BUCKETS // world), -(-(rank + 1) * NUM_BUCKETS // world))
