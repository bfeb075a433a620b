"""The key index, with slots as in `cpu/index.py`, but not in buckets.

Threads cannot shift slots back side by side, so a removed key leaves a tombstone.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from embedloom.kernels.cuda.hashing import home_slot, mix64, next_slot
from embedloom.kernels.cuda.launching import (
    COUNT,
    INDEX,
    INDEX_SLOTS,
    KEY,
    LANES,
    LAST_SEEN,
    NO_ROW,
    NOW,
    STORE_WORDS,
    any_of,
    block_of,
    constant,
    entries_of,
    grid_for,
    has_work,
    headers_at,
    int64s,
    kernel,
    launch,
    segment_of,
)
from embedloom.kernels.plans import KeySet, Screening, offsets_to_lengths
from embedloom.kernels.transfers import Download

TOMBSTONE = tl.constexpr(-1)


@triton.jit
def word_for(keys: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return (mix64(keys) << 32).to(tl.int64) | (rows + 1)


@triton.jit
def probe(store: tl.tensor, keys: tl.tensor, active: tl.tensor) -> tl.tensor:
    """Each key's row, or -1."""
    index, capacity = int64s(tl.load(store + INDEX)), tl.load(store + INDEX_SLOTS)
    slot, tag = home_slot(mix64(keys), capacity), (mix64(keys) << 32).to(tl.int64)
    rows, moving = tl.full(keys.shape, NO_ROW, tl.int64), active
    while any_of(moving):
        word = tl.load(index + slot, mask=moving, other=0)
        row = (word & 0xFFFFFFFF) - 1
        alike = (word != 0) & (word != TOMBSTONE) & ((word ^ tag) >> 32 == 0)
        found = alike & (tl.load(entries_of(store, row, alike) + KEY, mask=alike, other=0) == keys)
        rows = tl.where(found, row, rows)
        moving = (word != 0) & ~found
        slot = next_slot(slot, capacity, moving)
    return rows


@triton.jit
def slot_of(store: tl.tensor, keys: tl.tensor, rows: tl.tensor, active: tl.tensor) -> tl.tensor:
    """Pointers to the slots of rows. It reads no entry, so others may move theirs meanwhile."""
    index, capacity = int64s(tl.load(store + INDEX)), tl.load(store + INDEX_SLOTS)
    slot, word, moving = home_slot(mix64(keys), capacity), word_for(keys, rows), active
    while any_of(moving):
        moving = moving & (tl.load(index + slot, mask=moving, other=0, volatile=True) != word)
        slot = next_slot(slot, capacity, moving)
    return index + slot


@triton.jit
def _count(
    store: tl.tensor, rows: tl.tensor, counts: tl.tensor, times: tl.tensor, places: tl.tensor
) -> tl.tensor:
    """Mark rows as seen. Returns their new counts, or `counts` where there is no row.

    Given `times`, both `times[places]` and the rows' `last_seen` become the later of the two.
    """
    seen = (rows != NO_ROW) & (counts != 0)
    entries = entries_of(store, rows, seen)
    totals = counts + tl.load(entries + COUNT, mask=seen, other=0)
    tl.store(entries + COUNT, totals, mask=seen)
    if times is None:
        tl.store(entries + LAST_SEEN, tl.load(store + NOW), mask=seen)
    else:
        before = tl.load(entries + LAST_SEEN, mask=seen, other=0)
        latest = tl.maximum(before, tl.load(times + places, mask=seen, other=0))
        tl.store(entries + LAST_SEEN, latest, mask=seen)
        tl.store(times + places, latest, mask=seen)
    return totals


def find(stores: np.ndarray, wanted: KeySet) -> Tensor:
    device, rows = wanted.keys.device, torch.empty_like(wanted.keys)
    tables = constant(headers_at(stores), device), constant(wanted.bounds, device)
    counts = wanted.counts if len(wanted.counts) else None
    grid = grid_for(offsets_to_lengths(wanted.bounds))
    launch(_find, device, grid, *tables, wanted.keys, counts, wanted.times, rows)
    return rows


@kernel
def _find(
    stores: tl.tensor,
    bounds: tl.tensor,
    keys: tl.tensor,
    counts: tl.tensor,
    times: tl.tensor,
    rows: tl.tensor,
) -> None:
    store = stores + tl.program_id(1) * STORE_WORDS
    first, size = segment_of(bounds)
    i, active = block_of(size)
    found = probe(store, tl.load(keys + first + i, mask=active, other=0), active)
    tl.store(rows + first + i, found, mask=active)
    if counts is not None:
        _count(store, found, tl.load(counts + first + i, mask=active, other=0), times, first + i)


def count_unknown(keys: KeySet, known: Tensor) -> Download:
    device, sums = known.device, keys.keys.new_zeros(len(keys.bounds) - 1)
    grid, bounds = grid_for(offsets_to_lengths(keys.bounds)), constant(keys.bounds, device)
    launch(_count_unknown, device, grid, bounds, keys.counts, known, sums)
    return Download(sums)


@kernel
def _count_unknown(bounds: tl.tensor, counts: tl.tensor, known: tl.tensor, sums: tl.tensor) -> None:
    first, size = segment_of(bounds)
    i, active = block_of(size)
    unknown = active & (tl.load(known + first + i, mask=active, other=0) == 0)
    total = tl.sum(tl.load(counts + first + i, mask=unknown, other=0), axis=0)
    tl.atomic_add(sums + tl.program_id(1), total, mask=total != 0, sem="relaxed")


def screen(stores: np.ndarray, thresholds: np.ndarray, wanted: KeySet, rows: Tensor) -> Screening:
    device, grid = rows.device, grid_for(offsets_to_lengths(wanted.bounds))
    tables = (constant(part, device) for part in (headers_at(stores), thresholds, wanted.bounds))
    masks = (torch.empty_like(rows, dtype=torch.bool) for _ in range(3))
    results = torch.empty_like(rows), torch.empty_like(rows), *masks
    launch(_screen, device, grid, *tables, wanted.keys, wanted.counts, wanted.times, rows, *results)
    return Screening(*results)


@kernel
def _screen(
    stores: tl.tensor,
    thresholds: tl.tensor,
    bounds: tl.tensor,
    keys: tl.tensor,
    counts: tl.tensor,
    times: tl.tensor,
    rows: tl.tensor,
    totals: tl.tensor,
    places: tl.tensor,
    ready: tl.tensor,
    arriving: tl.tensor,
    leaving: tl.tensor,
) -> None:
    store = stores + tl.program_id(1) * STORE_WORDS
    first, size = segment_of(bounds)
    numbers, active = block_of(size)
    i = first + numbers
    total = tl.load(counts + i, mask=active, other=0)
    is_new = (tl.load(rows + i, mask=active, other=0) == NO_ROW) & (total != 0)
    place = tl.full([LANES], NO_ROW, tl.int64)
    if tl.load(store + INDEX) != 0:
        place = probe(store, tl.load(keys + i, mask=is_new, other=0), is_new)
        total = _count(store, place, total, times, i)
    is_ready = is_new & (total >= tl.load(thresholds + tl.program_id(1)))
    tl.store(totals + i, total, mask=active)
    tl.store(places + i, place, mask=active)
    tl.store(ready + i, is_ready, mask=active)
    tl.store(arriving + i, is_new & ~is_ready & (place == NO_ROW), mask=active)
    tl.store(leaving + i, is_ready & (place != NO_ROW), mask=active)


def enter(store: int, size: int, device: torch.device) -> None:
    bounds = constant(np.array([0, size]), device)
    enter_rows(constant(headers_at([store]), device), bounds, bounds, size, 1)


def enter_rows(stores: Tensor, firsts: Tensor, bounds: Tensor, most: int, count: int) -> None:
    """For each of `count` stores, enter its segment's number of rows, from its first on."""
    launch(_enter, stores.device, (grid_for(most)[0], count), stores, firsts, bounds)


@kernel
def _enter(stores: tl.tensor, firsts: tl.tensor, bounds: tl.tensor) -> None:
    store = stores + tl.program_id(1) * STORE_WORDS
    _, size = segment_of(bounds)
    if has_work(size):
        index, capacity = int64s(tl.load(store + INDEX)), tl.load(store + INDEX_SLOTS)
        i, moving = block_of(size)
        rows = tl.load(firsts + tl.program_id(1)) + i
        keys = tl.load(entries_of(store, rows, moving) + KEY, mask=moving, other=0)
        slot, word = home_slot(mix64(keys), capacity), word_for(keys, rows)
        empty = tl.zeros([LANES], tl.int64)
        while any_of(moving):
            # A swap has no mask, so a thread that is done swaps empty for empty.
            held = tl.atomic_cas(index + slot, empty, tl.where(moving, word, empty), sem="relaxed")
            moving = moving & (held != 0)
            slot = next_slot(slot, capacity, moving)
