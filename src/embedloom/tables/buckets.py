"""The fixed partition of all keys by which ranks and checkpoint files divide a table."""

import torch
from torch import Tensor

from embedloom import kernels
from embedloom.kernels.layout import BUCKET_BITS

NUM_BUCKETS = 1 << BUCKET_BITS


def buckets_of(keys: Tensor) -> Tensor:
    flat = keys.to(torch.int64).reshape(-1).contiguous()
    return kernels.on(flat.device).find_buckets(flat).view(keys.shape)


def owners_of(keys: Tensor, world: int) -> Tensor:
    return buckets_of(keys).mul_(world).bitwise_right_shift_(BUCKET_BITS)


def owned_buckets(rank: int, world: int) -> range:
    """The buckets `b` with `b * world // NUM_BUCKETS == rank`."""
    return range(-(-rank * NUM_BUCKETS // world), -(-(rank + 1) * NUM_BUCKETS // world))
