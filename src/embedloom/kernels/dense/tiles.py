"""The innermost loops of a dense matrix product, and of the copies that prepare it.

A tile is six rows of the result, held in registers while their sums run: 12 of AVX2's 16 registers
at 16 columns, and 24 of AVX-512's 32 at 64 columns.
"""

import functools
from typing import Any

from numba.core import cgutils, types

from embedloom.kernels.cpu.jit import helper
from embedloom.kernels.cpu.pointers import instruction
from embedloom.kernels.dense.vectors import (
    I64,
    MATRIX,
    Ending,
    Vectors,
    add_product,
    exchange,
    prefetch,
    row_addresses,
)

ROWS = 6
BLOCK = 8
"""The side of the squares that are transposed."""

_UNROLLED = 4


@functools.cache
def tile_product(width: int) -> Any:
    """An instruction for `left @ right` on a tile of up to `ROWS` by `width`.

    It takes (rows, columns, depth), left, right, ahead, and the four parts of an `Ending`. `right`
    has all `width` columns. `ahead` is fetched meanwhile, so many bytes for each of `depth` terms.
    """

    @instruction(types.void(types.UniTuple(types.int64, 3), *[MATRIX] * 6, types.boolean))
    def product(builder: Any, shape: Any, left: Any, right: Any, ahead: Any, *rest: Any) -> None:
        rows, columns, depth = cgutils.unpack_tuple(builder, shape)
        right, right_step = cgutils.unpack_tuple(builder, right)
        ahead, ahead_step = cgutils.unpack_tuple(builder, ahead)
        vectors, ending = Vectors(builder, width), Ending(builder, width, rows, ROWS, rest)
        starts = row_addresses(builder, left, rows, ROWS)
        sums = [cgutils.alloca_once_value(builder, vectors.zeros) for _ in starts]

        def add_term(index: Any) -> None:
            row = vectors.load(builder.add(right, builder.mul(index, right_step)))
            for start, total in zip(starts, sums, strict=True):
                add_product(builder, total, start, index, row)

        ending.prefetch()
        whole = builder.and_(depth, I64(-_UNROLLED))
        with cgutils.for_range_slice(builder, I64(0), whole, I64(_UNROLLED)) as (index, _):
            prefetch(builder, builder.add(ahead, builder.mul(index, ahead_step)))
            for more in range(_UNROLLED):
                add_term(builder.add(index, I64(more)))
        with cgutils.for_range_slice(builder, whole, depth, I64(1)) as (index, _):
            add_term(index)
        ending.store([builder.load(total) for total in sums], columns)

    return product


@instruction(types.void(MATRIX, MATRIX, types.int64, types.int64))
def _transpose_block(builder: Any, out: Any, source: Any, rows: Any, columns: Any) -> None:
    """Write a whole square, from as much of one as the source has."""
    partial, whole = Vectors(builder, BLOCK, columns), Vectors(builder, BLOCK)
    starts = row_addresses(builder, source, rows, BLOCK)
    values = [partial.load(start) for start in starts]
    for bit in 1, 2, 4:  # Each round exchanges one bit of the row's number with the column's.
        for low in (n for n in range(BLOCK) if not n & bit):
            values[low], values[low | bit] = exchange(builder, values[low], values[low | bit], bit)
    targets = row_addresses(builder, out, I64(BLOCK), BLOCK)
    for target, value in zip(targets, values, strict=True):
        whole.store(target, value)


@helper
def transpose(out: tuple, source: tuple, rows: int, columns: int) -> None:
    """`out` must have room for whole squares."""
    for column in range(0, columns, BLOCK):
        for row in range(0, rows, BLOCK):
            to = out[0] + column * out[1] + 4 * row, out[1]
            square = source[0] + row * source[1] + 4 * column, source[1]
            _transpose_block(to, square, rows - row, columns - column)


@instruction(types.void(types.int64, types.int64, types.int64))
def copy_block(builder: Any, out: Any, source: Any, count: Any) -> None:
    """Write `BLOCK` floats: up to `count` of the source's, and then zeros."""
    Vectors(builder, BLOCK).store(out, Vectors(builder, BLOCK, count).load(source))
