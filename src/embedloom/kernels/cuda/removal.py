"""Takes rows out of stores, and moves the last rows into the holes."""

import numpy as np
import torch
import triton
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
from embedloom.kernels.cuda.rows import copy_bytes
from embedloom.kernels.plans import sizes_of

_TIERED = field(layout.STORE, "tiered")


def remove(stores: np.ndarray, sizes: np.ndarray, rows: Tensor, bounds: np.ndarray) -> None:
    """A store has as many holes below its new size as it has surviving rows beyond it."""
    device, grid = rows.device, grid_for(sizes_of(bounds))
    tables = [constant(part, device) for part in (headers_at(stores), sizes, bounds)]
    is_hole = torch.zeros_like(rows, dtype=torch.bool)
    survives = torch.ones_like(is_hole)
    launch(_erase, device, grid, *tables, rows, is_hole, survives)
    holes = is_hole.nonzero_static(size=len(rows)).view(-1)
    launch(_move, device, grid, *tables, rows, holes, survives, survives.cumsum(0))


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
def _move(
    stores: tl.tensor,
    sizes: tl.tensor,
    bounds: tl.tensor,
    rows: tl.tensor,
    holes: tl.tensor,
    survives: tl.tensor,
    ranks: tl.tensor,
) -> None:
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
        _copy_column(tl.load(store + ENTRIES), sources, targets, moves)
        if (tl.load(store + WEIGHTS) != 0) & (tl.load(store + _TIERED) == 0):
            _copy_column(tl.load(store + WEIGHTS), sources, targets, moves)
        extra = tl.load(store + NUM_EXTRAS)
        while extra > 0:
            extra -= 1
            _copy_column(tl.load(int64s(tl.load(store + EXTRAS)) + extra), sources, targets, moves)


@triton.jit
def _copy_column(
    pages: tl.tensor, sources: tl.tensor, targets: tl.tensor, active: tl.tensor
) -> None:
    size = tl.load(int64s(pages) + ROW_BYTES)
    copy_bytes(
        row_address(pages, targets, active), row_address(pages, sources, active), size, active
    )
