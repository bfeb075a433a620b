"""Row storage: locating, copying, creating and removing rows.

New rows get the bits that `cpu/rows.py` gives them. The last rows fill the holes of removed ones.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from embedloom.kernels import layout
from embedloom.kernels.cuda import vectors
from embedloom.kernels.cuda.hashing import mix64, random_words, row_state
from embedloom.kernels.cuda.index import TOMBSTONE, enter_rows, slot_of, word_for
from embedloom.kernels.cuda.launching import (
    COUNT,
    DIM,
    ENCODING,
    ENTRIES,
    EXTRAS,
    INDEX,
    KEY,
    LAST_SEEN,
    NO_ROW,
    NOW,
    NUM_EXTRAS,
    ROW_BYTES,
    SEED,
    STORE_WORDS,
    WEIGHTS,
    alignment_of,
    block_of,
    constant,
    entries_of,
    field,
    float32s,
    grid_for,
    has_work,
    headers_at,
    int64s,
    kernel,
    launch,
    row_address,
    segment_of,
    tile_for,
)
from embedloom.kernels.plans import KeySet, Selection, offsets_to_lengths

_DEFAULT_ROW = field(layout.STORE, "default_row")


def units_for(sizes: np.ndarray, *offsets: int) -> dict[str, int]:
    """The tile of `copy_bytes`. It moves 4 bytes at a time if all is aligned for that, else 2."""
    unit = 2 if (np.append(sizes, offsets).astype(np.int64) % 4).any() else 4
    return {**tile_for(sizes // unit), "unit": unit}


@triton.jit
def copy_bytes(
    targets: tl.tensor,
    sources: tl.tensor,
    size: tl.tensor,
    active: tl.tensor,
    width: tl.constexpr,
    unit: tl.constexpr,
) -> None:
    pointer: tl.constexpr = tl.pointer_type(tl.int32 if unit == 4 else tl.int16)
    j, mask = tl.arange(0, width)[None, :], vectors.tile_mask(active, size // unit, width, 1)
    values = tl.load(sources.to(pointer)[:, None] + j, mask=mask)
    tl.store(targets.to(pointer)[:, None] + j, values, mask=mask)


def locate(stores: np.ndarray, rows: Tensor, bounds: np.ndarray) -> Tensor:
    device, addresses = rows.device, torch.empty_like(rows)
    tables = constant(headers_at(stores), device), constant(bounds, device)
    launch(_locate, device, grid_for(offsets_to_lengths(bounds)), *tables, rows, addresses)
    return addresses


@kernel
def _locate(
    stores: tl.tensor, bounds: tl.tensor, all_rows: tl.tensor, addresses: tl.tensor
) -> None:
    store = stores + tl.program_id(1) * STORE_WORDS
    first, size = segment_of(bounds)
    i, active = block_of(size)
    rows = tl.load(all_rows + first + i, mask=active, other=NO_ROW)
    own = row_address(tl.load(store + WEIGHTS), rows, rows != NO_ROW)
    found = tl.where(rows != NO_ROW, own, tl.load(store + _DEFAULT_ROW))
    tl.store(addresses + first + i, found, mask=active)


def transfer(pages: int, offset: int, size: int, rows: Tensor, values: Tensor, write: bool) -> None:
    outside = values.data_ptr(), values.stride(0) * values.itemsize
    tile = units_for(np.array([size]), offset, *outside)
    grid, given = grid_for(len(rows), tile["height"]), (pages, offset, size, rows, len(rows))
    launch(_transfer, rows.device, grid, *given, *outside, int(write), **tile)


@kernel
def _transfer(
    pages: tl.int64,
    offset: tl.int64,
    size: tl.int64,
    rows: tl.tensor,
    count: tl.int64,
    values: tl.int64,
    stride: tl.int64,
    write: tl.int64,
    height: tl.constexpr,
    width: tl.constexpr,
    unit: tl.constexpr,
) -> None:
    i, active = block_of(count, height)
    stored = row_address(pages, tl.load(rows + i, mask=active, other=0), active) + offset
    outside = values + i * stride
    targets, sources = tl.where(write != 0, stored, outside), tl.where(write != 0, outside, stored)
    copy_bytes(targets, sources, size, active, width, unit)


def raise_to_one(pages: int, rows: Tensor) -> None:
    launch(_raise_to_one, rows.device, grid_for(len(rows)), pages, rows, len(rows))


@kernel
def _raise_to_one(pages: tl.int64, all_rows: tl.tensor, count: tl.int64) -> None:
    i, active = block_of(count)
    rows = tl.load(all_rows + i, mask=active, other=NO_ROW)
    values = float32s(row_address(pages, rows, rows != NO_ROW))
    tl.store(values, 1.0, mask=tl.load(values, mask=rows != NO_ROW, other=1.0) == 0)


_DISTRIBUTION, _COVERAGE = field(layout.STORE, "distribution"), field(layout.STORE, "coverage")
_SCALE, _CENTER = field(layout.STORE, "scale"), field(layout.STORE, "center")
_CLEAN_FROM, _TIERED = field(layout.STORE, "clean_from"), field(layout.STORE, "tiered")
_FILL = field(layout.PAGES, "fill")
_NORMAL = tl.constexpr(layout.NORMAL)
_QUANTILE, _DEGREE = tl.constexpr(layout.QUANTILE), tl.constexpr(len(layout.QUANTILE))


def append(
    stores: np.ndarray, source: KeySet, new: Selection, rows: Tensor, draw_weights: bool
) -> None:
    assert new.bounds is not None
    device, headers = rows.device, headers_at(stores)
    tables, firsts = constant(headers, device), constant(headers["size"], device)
    align = alignment_of(headers["dim"])
    tile = tile_for(headers["dim"], align)
    launch(
        _create,
        device,
        grid_for(new.most, tile["height"]),
        *(tables, firsts, new.bounds, new.places, source.keys, source.counts, source.times, rows),
        int(draw_weights),
        **tile,
        align=align,
        narrow=bool(headers["encoding"].any()),
    )
    enter_rows(tables, firsts, new.bounds, int(new.most.max()), len(stores))


@kernel
def _create(
    stores: tl.tensor,
    firsts: tl.tensor,
    bounds: tl.tensor,
    places: tl.tensor,
    all_keys: tl.tensor,
    counts: tl.tensor,
    times: tl.tensor,
    all_rows: tl.tensor,
    draw_weights: tl.int64,
    height: tl.constexpr,
    width: tl.constexpr,
    align: tl.constexpr,
    narrow: tl.constexpr,
) -> None:
    store = stores + tl.program_id(1) * STORE_WORDS
    first, size = segment_of(bounds)
    if has_work(size, height):
        i, active = block_of(size, height)
        place = tl.load(places + first + i, mask=active, other=0)
        keys = tl.load(all_keys + place, mask=active, other=0)
        rows = tl.load(firsts + tl.program_id(1)) + i
        tl.store(all_rows + place, rows, mask=active)
        entries = entries_of(store, rows, active)
        tl.store(entries + KEY, keys, mask=active)
        tl.store(entries + COUNT, tl.load(counts + place, mask=active, other=0), mask=active)
        if times is None:
            tl.store(entries + LAST_SEEN, tl.load(store + NOW), mask=active)
        else:
            tl.store(entries + LAST_SEEN, tl.load(times + place, mask=active, other=0), mask=active)
        _fill_extras(store, rows, active, width)
        weights = tl.load(store + WEIGHTS)
        if (draw_weights != 0) & (weights != 0) & (tl.load(store + _TIERED) == 0):
            states = row_state(tl.load(store + SEED), keys)
            mask = vectors.tile_mask(active, tl.load(store + DIM), width, align)
            addresses, encoding = row_address(weights, rows, active), tl.load(store + ENCODING)
            values = _draw(store, states, width)
            vectors.store_rows(addresses, values, mask, encoding, mix64(states), align, narrow)


@triton.jit
def _fill_extras(store: tl.tensor, rows: tl.tensor, active: tl.tensor, width: tl.constexpr) -> None:
    extra = tl.load(store + NUM_EXTRAS)
    while extra > 0:
        extra -= 1
        pages = tl.load(int64s(tl.load(store + EXTRAS)) + extra)
        fill = tl.load(float32s(pages) + _FILL)
        dirty = active & (rows < tl.where(fill != 0, 1 << 32, tl.load(store + _CLEAN_FROM)))
        mask = vectors.tile_mask(dirty, tl.load(int64s(pages) + ROW_BYTES) // 4, width, 1)
        vectors.store(row_address(pages, rows, dirty), fill, mask, 1)


@triton.jit
def _draw(store: tl.tensor, states: tl.tensor, width: tl.constexpr) -> tl.tensor:
    settings = float32s(store)
    whole = (random_words(states, width) >> 8).to(tl.float32)
    values = (whole - (2.0**23 - 0.5)) * 2.0**-23  # Uniform in (-1, 1).
    if tl.load(store + _DISTRIBUTION) == _NORMAL:
        tail = 1.0 - tl.abs(values) * tl.load(settings + _COVERAGE)
        t = 1.0 - tl.sqrt_rn(tl.sqrt_rn(tl.sqrt_rn(tail)))
        quantile = tl.zeros_like(t)
        for power in tl.static_range(_DEGREE):
            quantile = (quantile + _QUANTILE[power]) * t
        values = vectors.with_sign_of(quantile, values)
    return values * tl.load(settings + _SCALE) + tl.load(settings + _CENTER)


def remove(stores: np.ndarray, sizes: np.ndarray, rows: Tensor, bounds: np.ndarray) -> None:
    """A store has as many holes below its new size as it has surviving rows beyond it."""
    device, grid, headers = rows.device, grid_for(offsets_to_lengths(bounds)), headers_at(stores)
    tables = [constant(part, device) for part in (headers, sizes, bounds)]
    is_hole = torch.zeros_like(rows, dtype=torch.bool)
    survives = torch.ones_like(is_hole)
    launch(_erase, device, grid, *tables, rows, is_hole, survives)
    holes, targets = (
        is_hole.nonzero_static(size=len(rows)).view(-1),
        torch.full_like(rows, layout.NO_ROW),
    )
    launch(_repoint, device, grid, *tables, rows, holes, survives, survives.cumsum(0), targets)

    slot_bytes = 4 * headers["dim"]  # No attached column is wider.
    weight_bytes = np.where(headers["encoding"] == layout.FLOAT32, slot_bytes, slot_bytes // 2)
    tile = units_for(np.concatenate([[layout.ENTRY.itemsize], slot_bytes, weight_bytes]))
    num_columns = 2 + int(headers["num_extras"].max())
    grid_of_columns = *grid_for(offsets_to_lengths(bounds), tile["height"]), num_columns
    launch(_move, device, grid_of_columns, *tables, targets, **tile)


@kernel
def _erase(
    stores: tl.tensor,
    sizes: tl.tensor,
    bounds: tl.tensor,
    all_rows: tl.tensor,
    is_hole: tl.tensor,
    survives: tl.tensor,
) -> None:
    """Entry `i` of a segment of `survives` stands for the `i`-th row beyond the new size."""
    store, new_size = stores + tl.program_id(1) * STORE_WORDS, tl.load(sizes + tl.program_id(1))
    first, size = segment_of(bounds)
    i, active = block_of(size)
    if tl.load(store + INDEX) == 0:
        tl.store(survives + first + i, False, mask=active)
    else:
        rows = tl.load(all_rows + first + i, mask=active, other=0)
        keys = tl.load(entries_of(store, rows, active) + KEY, mask=active, other=0)
        tl.store(slot_of(store, keys, rows, active), TOMBSTONE, mask=active)
        tl.store(is_hole + first + i, rows < new_size, mask=active)
        tl.store(survives + first + rows - new_size, False, mask=active & (rows >= new_size))


@kernel
def _repoint(
    stores: tl.tensor,
    sizes: tl.tensor,
    bounds: tl.tensor,
    rows: tl.tensor,
    holes: tl.tensor,
    survives: tl.tensor,
    ranks: tl.tensor,
    all_targets: tl.tensor,
) -> None:
    """Pair the survivors with the holes, in order, and point their slots there."""
    store = stores + tl.program_id(1) * STORE_WORDS
    first, size = segment_of(bounds)
    if has_work(size) & (tl.load(store + INDEX) != 0):
        i, active = block_of(size)
        moves = tl.load(survives + first + i, mask=active, other=0) != 0
        rank = tl.load(ranks + first + i, mask=moves, other=0) - 1
        targets = tl.load(rows + tl.load(holes + rank, mask=moves, other=0), mask=moves, other=0)
        sources = tl.load(sizes + tl.program_id(1)) + i
        keys = tl.load(entries_of(store, sources, moves) + KEY, mask=moves, other=0)
        tl.store(slot_of(store, keys, sources, moves), word_for(keys, targets), mask=moves)
        tl.store(all_targets + first + i, targets, mask=moves)


@kernel
def _move(
    stores: tl.tensor,
    sizes: tl.tensor,
    bounds: tl.tensor,
    all_targets: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    unit: tl.constexpr,
) -> None:
    """The grid's third axis is the column: entries, weights, and then the attached ones."""
    store, column = stores + tl.program_id(1) * STORE_WORDS, tl.program_id(2)
    is_attached = (column >= 2) & (column - 2 < tl.load(store + NUM_EXTRAS))
    attached = tl.load(int64s(tl.load(store + EXTRAS)) + column - 2, mask=is_attached)
    has_weights = (column == 1) & (tl.load(store + _TIERED) == 0)
    pages = tl.where(is_attached, attached, tl.where(has_weights, tl.load(store + WEIGHTS), 0))
    pages = tl.where(column == 0, tl.load(store + ENTRIES), pages)
    first, size = segment_of(bounds)
    if has_work(size, height) & (pages != 0):
        i, active = block_of(size, height)
        targets = tl.load(all_targets + first + i, mask=active, other=NO_ROW)
        moves = targets != NO_ROW
        sources = row_address(pages, tl.load(sizes + tl.program_id(1)) + i, moves)
        row_bytes = tl.load(int64s(pages) + ROW_BYTES)
        copy_bytes(row_address(pages, targets, moves), sources, row_bytes, moves, width, unit)
