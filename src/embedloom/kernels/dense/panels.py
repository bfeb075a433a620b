"""A matrix product that also adds the bias and applies ReLU, or ReLU's gradient.

The right matrix is first copied into narrow panels. Then each task keeps some rows of
the left matrix in its core's cache, and runs the panels past them.
"""

import math

import torch
from torch import Tensor

from embedloom.kernels.cpu import memory
from embedloom.kernels.cpu.threads import parallel
from embedloom.kernels.dense import skipping
from embedloom.kernels.dense.tiles import BLOCK, ROWS, copy_block, tile_product, transpose
from embedloom.kernels.dense.vectors import LANES, NOTHING, part_of

_WIDTH = 64 if LANES == 16 else 16
_ROWS_IN_TASK = 8 * ROWS
_TASKS_PER_THREAD = 8

_tile_product = tile_product(_WIDTH)


def multiply(
    left: Tensor,
    right: Tensor,
    out: Tensor,
    bias: Tensor | None,
    relu: bool,
    gate: Tensor | None,
    *,
    skip_zeros: bool = False,
) -> None:
    """Each of `left` and `right` is contiguous, or its transpose is. The others are contiguous."""
    (rows, terms), columns = left.shape, right.shape[1]
    kernel, width, rows_in_task = (
        (skipping.multiply, skipping.WIDTH, skipping.MOST_ROWS)
        if skip_zeros
        else (_multiply, _WIDTH, _ROWS_IN_TASK)
    )
    # A long sum is cut into pieces, so that a task's rows and one panel fit the cache.
    depth = _rounded(math.ceil(terms / math.ceil(terms / skipping.MOST_TERMS)), BLOCK)
    panels = memory.empty(math.ceil(columns / width), depth, width)
    # Rows that are a power of two apart would evict one another from the cache.
    turned = None if left.is_contiguous() else memory.empty(_rounded(rows, BLOCK), depth + 16)
    blocks = math.ceil(rows / rows_in_task)
    spans = min(len(panels), math.ceil(_TASKS_PER_THREAD * torch.get_num_threads() / blocks))
    target = out.data_ptr(), 4 * columns
    addend = NOTHING if bias is None else (bias.data_ptr(), 0)
    packed = panels.data_ptr(), 4 * depth * width, width
    for start in range(0, terms, depth):
        size, is_last = min(depth, terms - start), start + depth >= terms
        if right.is_contiguous():
            _pack(size, packed, (right.data_ptr() + 4 * start * columns, 4 * columns), columns)
        else:
            _turn(columns, packed, (right.data_ptr() + 4 * start, 4 * terms), size)
        if turned is None:
            own_rows = left.data_ptr() + 4 * start, 4 * terms
        else:
            own_rows = turned.data_ptr(), 4 * (depth + 16)
            source = left.data_ptr() + 4 * start * rows, 4 * rows
            _turn(size, (own_rows[0], 0, depth + 16), source, rows)
        cut = (gate.data_ptr(), 4 * columns) if is_last and gate is not None else NOTHING
        shape, tasks = (rows, columns, size), (blocks, spans)
        kernel(
            blocks * spans, shape, tasks, own_rows, packed, target, addend, cut, relu and is_last
        )
        addend = target


def _rounded(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple


@parallel(grain=64)
def _pack(_: int, start: int, stop: int, panels: tuple, source: tuple, columns: int) -> None:
    """Copy rows of `source` into the panels: (address, bytes between them, width)."""
    address, panel_bytes, width = panels
    for low in range(start, stop, BLOCK):
        for number in range((columns + width - 1) // width):
            for row in range(low, min(low + BLOCK, stop)):
                to = address + number * panel_bytes + 4 * row * width
                for column in range(number * width, (number + 1) * width, BLOCK):
                    copy_block(to, source[0] + row * source[1] + 4 * column, columns - column)
                    to += 4 * BLOCK


@parallel(grain=16)
def _turn(_: int, start: int, stop: int, panels: tuple, source: tuple, columns: int) -> None:
    """Rows of `source` become columns of the panels."""
    address, panel_bytes, width = panels
    out = address + start // width * panel_bytes + 4 * (start % width), 4 * width
    transpose(out, (source[0] + start * source[1], source[1]), stop - start, columns)


@parallel(grain=1)
def _multiply(
    _: int,
    task: int,
    next_task: int,
    shape: tuple,
    tasks: tuple,
    left: tuple,
    panels: tuple,
    out: tuple,
    addend: tuple,
    gate: tuple,
    relu: bool,
) -> None:
    (rows, columns, depth), (blocks, spans) = shape, tasks
    tiles, count = (rows + ROWS - 1) // ROWS, (columns + _WIDTH - 1) // _WIDTH
    block, span = task // spans, task % spans
    low, high = tiles * block // blocks, tiles * (block + 1) // blocks
    share = 4 * _WIDTH // (high - low)  # of the next panel, for each tile to fetch
    for number in range(count * span // spans, count * (span + 1) // spans):
        column, panel = number * _WIDTH, panels[0] + number * panels[1]
        for tile in range(low, high):
            row = tile * ROWS
            _tile_product(
                (rows - row, columns - column, depth),
                (left[0] + row * left[1], left[1]),
                (panel, 4 * _WIDTH),
                (panel + panels[1] + (tile - low) * share * depth, share),
                part_of(out, row, column),
                part_of(addend, row, column),
                part_of(gate, row, column),
                relu,
            )
