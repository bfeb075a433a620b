"""Finds each table's distinct keys, in order of first appearance, and where each one occurs.

A slot of the hash set holds the position of an id, so no key is reserved. Threads compete for it
with an atomic minimum, and the loser moves on with whichever position lost. So a key's first slot
ends up with its first position, however the threads are scheduled.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from embedloom.kernels import layout
from embedloom.kernels.cuda.hashing import home_slot, mix64, next_slot
from embedloom.kernels.cuda.launching import (
    any_of,
    block_of,
    constant,
    grid_for,
    kernel,
    launch,
    segment_of,
)
from embedloom.kernels.plans import KeySet, Plan, lengths_to_offsets, offsets_to_lengths
from embedloom.kernels.transfers import Download

_SLOTS_PER_ID = tl.constexpr(4)
_EMPTY = tl.constexpr(2**31 - 1)
_BUCKET_BITS = tl.constexpr(layout.BUCKET_BITS)


def deduplicate(ids: Tensor, bounds: np.ndarray, positions: bool, world: int) -> Plan:
    device, grid = ids.device, grid_for(offsets_to_lengths(bounds))
    firsts, totals = _count_at_firsts(ids, None, bounds)
    ranks = (totals != 0).cumsum(0, dtype=torch.int32)
    keys, counts, inverse = torch.empty_like(ids), torch.empty_like(ids), torch.empty_like(firsts)
    sizes = ids.new_zeros((world, len(bounds) - 1))
    given = ids, constant(bounds, device), firsts, totals, ranks
    launch(_pack, device, grid, *given, keys, counts, inverse, sizes, world, sharded=world > 1)
    arriving = Download(sizes)
    # The sort keeps the GPU busy while the host gets over its wait.
    order = inverse.sort(stable=True).indices if positions else ids[:0]

    by_owner = arriving.get().copy()
    cuts = lengths_to_offsets(by_owner.sum(0))
    distinct = KeySet(keys[: cuts[-1]], counts[: cuts[-1]], cuts, by_owner)
    starts = ids.new_zeros(len(distinct.keys) + 1 if positions else 0)
    if positions:
        torch.cumsum(distinct.counts, 0, out=starts[1:])
    return Plan(ids, bounds, distinct, inverse, starts, order)


def add_up_repeats(keys: Tensor, counts: Tensor, bounds: np.ndarray) -> tuple[KeySet, Tensor]:
    """The repeats stay in the set, with a count of 0: to drop them, the host would have to wait."""
    firsts, totals = _count_at_firsts(keys, counts, bounds)
    return KeySet(keys, totals, bounds), firsts


def _count_at_firsts(
    ids: Tensor, counts: Tensor | None, bounds: np.ndarray
) -> tuple[Tensor, Tensor]:
    """Each id's first position, and there the sum of its counts, which are 1 unless given."""
    device, grid, cuts = (
        ids.device,
        grid_for(offsets_to_lengths(bounds)),
        constant(bounds, ids.device),
    )
    slots = ids.new_full((_SLOTS_PER_ID.value * len(ids),), _EMPTY.value, dtype=torch.int32)
    firsts, totals = torch.empty_like(ids, dtype=torch.int32), torch.zeros_like(ids)
    launch(_compete, device, grid, ids, cuts, slots)
    launch(_find_firsts, device, grid, ids, cuts, slots, counts, firsts, totals)
    return firsts, totals


@triton.jit
def _start(ids: tl.tensor, bounds: tl.tensor, slots: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's positions, which of them exist, and their keys. Then its table's hash set."""
    first, size = segment_of(bounds)
    i, active = block_of(size)
    keys = tl.load(ids + first + i, mask=active, other=0)
    return first + i, active, keys, slots + first * _SLOTS_PER_ID, size * _SLOTS_PER_ID


@kernel
def _compete(ids: tl.tensor, bounds: tl.tensor, all_slots: tl.tensor) -> None:
    positions, moving, keys, slots, capacity = _start(ids, bounds, all_slots)
    carried, slot = positions.to(tl.int32), home_slot(mix64(keys), capacity)
    while any_of(moving):
        # A slot only ever falls, so most repeats of a hot key get by without an atomic.
        held = tl.load(slots + slot, mask=moving, other=0, volatile=True)
        tries = moving & (carried < held)
        before = tl.atomic_min(slots + slot, carried, mask=tries, sem="relaxed")
        held = tl.where(tries, before, held)
        moving = moving & (held != _EMPTY)
        rivals = tl.load(ids + held, mask=moving, other=0)
        moving = moving & (rivals != keys)
        keys, carried = tl.where(carried < held, rivals, keys), tl.maximum(carried, held)
        slot = next_slot(slot, capacity, moving)


@kernel
def _find_firsts(
    ids: tl.tensor,
    bounds: tl.tensor,
    all_slots: tl.tensor,
    counts: tl.tensor,
    firsts: tl.tensor,
    totals: tl.tensor,
) -> None:
    positions, active, keys, slots, capacity = _start(ids, bounds, all_slots)
    moving, slot, first = active, home_slot(mix64(keys), capacity), positions.to(tl.int32)
    while any_of(moving):
        first = tl.where(moving, tl.load(slots + slot, mask=moving, other=0), first)
        moving = moving & (tl.load(ids + first, mask=moving, other=0) != keys)
        slot = next_slot(slot, capacity, moving)
    tl.store(firsts + positions, first, mask=active)
    if counts is None:
        tl.atomic_add(totals + first, 1, mask=active, sem="relaxed")
    else:
        given = tl.load(counts + positions, mask=active, other=0)
        tl.atomic_add(totals + first, given, mask=active, sem="relaxed")


@kernel
def _pack(
    ids: tl.tensor,
    bounds: tl.tensor,
    firsts: tl.tensor,
    totals: tl.tensor,
    ranks: tl.tensor,
    keys: tl.tensor,
    counts: tl.tensor,
    inverse: tl.tensor,
    sizes: tl.tensor,
    world: tl.int64,
    sharded: tl.constexpr,
) -> None:
    """Number the keys, and add up how many each rank owns of each table."""
    start, size = segment_of(bounds)
    i, active = block_of(size)
    first = tl.load(firsts + start + i, mask=active, other=0)
    number = tl.load(ranks + first, mask=active, other=0) - 1
    tl.store(inverse + start + i, number, mask=active)
    is_first = active & (first == start + i)
    key = tl.load(ids + start + i, mask=is_first, other=0)
    tl.store(keys + number, key, mask=is_first)
    tl.store(counts + number, tl.load(totals + start + i, mask=is_first, other=0), mask=is_first)
    own_size = sizes + tl.program_id(1)
    if sharded:
        owner = ((mix64(key) >> (64 - _BUCKET_BITS)).to(tl.int64) * world) >> _BUCKET_BITS
        tl.atomic_add(own_size + owner * tl.num_programs(1), 1, mask=is_first, sem="relaxed")
    else:
        found = tl.sum(is_first.to(tl.int64), axis=0)
        tl.atomic_add(own_size, found, mask=found != 0, sem="relaxed")
