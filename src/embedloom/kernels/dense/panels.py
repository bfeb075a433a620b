"""A matrix product that also adds the bias and applies ReLU, or ReLU's gradient.

The right matrix is first copied into panels as wide as a tile. Then each task keeps some rows of
the left matrix in its core's cache, and runs the panels past them.
"""

import math

import torch
from torch import Tensor

from embedloom.kernels.cpu import memory
from embedloom.kernels.cpu.jit import helper
from embedloom.kernels.cpu.threads import parallel
from embedloom.kernels.dense.tiles import (
    BLOCK,
    NOTHING,
    ROWS,
    WIDEST,
    copy_block,
    tile_product,
    transpose,
)

_MOST_TERMS = 1024
"""A longer sum is cut into pieces, so that a task's rows and one panel fit the cache."""
_TILES_PER_TASK = 8
_TASKS_PER_THREAD = 8

_tile_product = tile_product(WIDEST)


def multiply(
    left: Tensor, right: Tensor, out: Tensor, bias: Tensor | None, relu: bool, gate: Tensor | None
) -> None:
    """Each of `left` and `right` is contiguous, or its transpose is. The others are contiguous."""
    (rows, terms), columns = left.shape, right.shape[1]
    depth = _rounded(math.ceil(terms / math.ceil(terms / _MOST_TERMS)), BLOCK)
    panels = memory.empty(math.ceil(columns / WIDEST), depth, WIDEST)
    # Rows that are a power of two apart would evict one another from the cache.
    turned = None if left.is_contiguous() else memory.empty(_rounded(rows, BLOCK), depth + 16)
    blocks = math.ceil(rows / (ROWS * _TILES_PER_TASK))
    spans = min(len(panels), math.ceil(_TASKS_PER_THREAD * torch.get_num_threads() / blocks))
    target = out.data_ptr(), 4 * columns
    addend = NOTHING if bias is None else (bias.data_ptr(), 0)
    packed = panels.data_ptr(), 4 * depth * WIDEST
    for start in range(0, terms, depth):
        size, is_last = min(depth, terms - start), start + depth >= terms
        if right.is_contiguous():
            _pack(size, packed, (right.data_ptr() + 4 * start * columns, 4 * columns), columns)
        else:
            source = right.data_ptr() + 4 * start, 4 * terms
            _turn(columns, (*packed, WIDEST), source, size)
        if turned is None:
            own_rows = left.data_ptr() + 4 * start, 4 * terms
        else:
            own_rows = turned.data_ptr(), 4 * (depth + 16)
            source = left.data_ptr() + 4 * start * rows, 4 * rows
            _turn(size, (own_rows[0], 0, depth + 16), source, rows)
        ending = (gate.data_ptr(), 4 * columns) if is_last and gate is not None else NOTHING
        shape, cuts = (rows, columns, size), (blocks, spans)
        _multiply(
            blocks * spans, shape, cuts, own_rows, packed, target, addend, ending, relu and is_last
        )
        addend = target


def _rounded(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple


@parallel(grain=64)
def _pack(_: int, start: int, stop: int, panels: tuple, source: tuple, columns: int) -> None:
    for low in range(start, stop, BLOCK):
        for first in range(0, columns, WIDEST):
            panel = panels[0] + first // WIDEST * panels[1]
            for row in range(low, min(low + BLOCK, stop)):
                for column in range(0, WIDEST, BLOCK):
                    part = source[0] + row * source[1] + 4 * (first + column)
                    copy_block(panel + 4 * (row * WIDEST + column), part, columns - first - column)


@parallel(grain=16)
def _turn(_: int, start: int, stop: int, panels: tuple, source: tuple, columns: int) -> None:
    """Rows of `source` become columns of the panels: (address, bytes between them, width)."""
    address, panel_bytes, width = panels
    out = address + start // width * panel_bytes + 4 * (start % width), 4 * width
    transpose(out, (source[0] + start * source[1], source[1]), stop - start, columns)


@helper
def _part(matrix: tuple, row: int, column: int) -> tuple[int, int]:
    return matrix[0] + row * matrix[1] + 4 * column if matrix[0] else 0, matrix[1]


@parallel(grain=1)
def _multiply(
    _: int,
    task: int,
    next_task: int,
    shape: tuple,
    cuts: tuple,
    left: tuple,
    panels: tuple,
    out: tuple,
    addend: tuple,
    gate: tuple,
    relu: bool,
) -> None:
    (rows, columns, depth), (blocks, spans) = shape, cuts
    tiles, count = (rows + ROWS - 1) // ROWS, (columns + WIDEST - 1) // WIDEST
    block, span = task // spans, task % spans
    low, high = tiles * block // blocks, tiles * (block + 1) // blocks
    share = 4 * WIDEST // (high - low)  # of the next panel, for each tile to fetch
    for number in range(count * span // spans, count * (span + 1) // spans):
        column, panel = number * WIDEST, panels[0] + number * panels[1]
        for tile in range(low, high):
            row = tile * ROWS
            _tile_product(
                (rows - row, columns - column, depth),
                (left[0] + row * left[1], left[1]),
                (panel, 4 * WIDEST),
                (panel + panels[1] + (tile - low) * share * depth, share),
                _part(out, row, column),
                _part(addend, row, column),
                _part(gate, row, column),
                relu,
            )
