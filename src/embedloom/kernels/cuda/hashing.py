"""The hashes behind buckets, new rows and rounding. They give the bits of `cpu/hashing.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from embedloom.kernels import layout
from embedloom.kernels.cuda.launching import block_of, grid_for, kernel, launch


@triton.jit
def mix64(value: tl.tensor) -> tl.tensor:
    z = value.to(tl.uint64) + 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@triton.jit
def home_slot(hashes: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    # The low half of the hash: the high bits choose the rank, so they are alike on an owner.
    return (((hashes & 0xFFFFFFFF) * capacity.to(tl.uint64)) >> 32).to(tl.int64)


@triton.jit
def next_slot(slots: tl.tensor, capacity: tl.tensor, moving: tl.tensor) -> tl.tensor:
    after = slots + moving.to(tl.int64)
    return tl.where(after < capacity, after, 0)


@triton.jit
def row_state(seed: tl.tensor, keys: tl.tensor) -> tl.tensor:
    return mix64(mix64(keys) ^ seed.to(tl.uint64))


@triton.jit
def random_words(states: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """32 random bits for each element of each row."""
    low, high = states.to(tl.uint32)[:, None], (states >> 32).to(tl.uint32)[:, None]
    x = low + tl.arange(0, width).to(tl.uint32)[None, :] * 0x9E3779B9
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) ^ high
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return (x ^ (x >> 16)) * 0x85EBCA6B


def hash_keys(keys: Tensor) -> Tensor:
    return _top_bits(keys, 64)


def find_buckets(keys: Tensor) -> Tensor:
    return _top_bits(keys, layout.BUCKET_BITS)


def _top_bits(keys: Tensor, count: int) -> Tensor:
    hashes = torch.empty_like(keys)
    launch(_hash, keys.device, grid_for(len(keys)), keys, hashes, len(keys), 64 - count)
    return hashes


@kernel
def _hash(keys: tl.tensor, hashes: tl.tensor, size: tl.int64, shift: tl.int64) -> None:
    i, active = block_of(size)
    mixed = mix64(tl.load(keys + i, mask=active)) >> shift.to(tl.uint64)
    tl.store(hashes + i, mixed.to(tl.int64), mask=active)
