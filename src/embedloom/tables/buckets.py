"""The fixed partition of all keys by which ranks and checkpoint files divide a table."""

import torch
from torch import Tensor

from embedloom.kernels.cpu import hashing

NUM_BUCKETS = 1 << hashing.BUCKET_BITS


def buckets_of(keys: Tensor) -> Tensor:
    flat = keys.to(torch.int64).reshape(-1).contiguous()
    buckets = torch.empty_like(flat)
    hashing.find_buckets(len(flat), flat, buckets)
    return buckets.view(keys.shape)


def owners_of(keys: Tensor, world: int) -> Tensor:
    return buckets_of(keys).mul_(world).bitwise_right_shift_(hashing.BUCKET_BITS)


def owned_buckets(rank: int, world: int) -> range:
    """The buckets `b` with `b * world // NUM_BUCKETS == rank`."""
    return range(-(-rank * NUM_BUCKETS // world), -(-(rank + 1) * NUM_BUCKETS // world))
