"""Takes rows out of stores, and moves the last rows into the holes."""

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from embedloom.kernels import layout
from embedloom.kernels.cuda.index import TOMBSTONE, slot_of, word_for
from embedloom.kernels.cuda.launching import constant, grid_for, headers_at, kernel, launch
from embedloom.kernels.cuda.records import (
    ENTRIES,
    EXTRAS,
    INDEX,
    KEY,
    NO_ROW,
    NUM_EXTRAS,
    ROW_BYTES,
    STORE_WORDS,
    WEIGHTS,
    block_of,
    entries_of,
    field,
    has_work,
    int64s,
    row_address,
    segment_of,
)
from embedloom.kernels.cuda.rows import copy_bytes, units_for
from embedloom.kernels.plans import sizes_of

_TIERED = field(layout.STORE, "tiered")


def remove(stores: np.ndarray, sizes: np.ndarray, rows: Tensor, bounds: np.ndarray) -> None:
    """A store has as many holes below its new size as it has surviving rows beyond it."""
    device, grid, headers = rows.device, grid_for(sizes_of(bounds)), headers_at(stores)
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
    grid_of_columns = *grid_for(sizes_of(bounds), tile["height"]), num_columns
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
