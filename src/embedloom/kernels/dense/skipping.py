"""A matrix product that skips the zeros of the left matrix, as ReLU leaves half of it.

A row's terms are taken 64 at a time, by a bit mask of those that are not zero. The 64 rows of the
panel that they pick from stay in the innermost cache while all of a task's rows go by.
"""

from typing import Any

from numba.core import cgutils, types

from embedloom.kernels.cpu import pointers
from embedloom.kernels.cpu.pointers import LINE, instruction, int64s
from embedloom.kernels.cpu.threads import parallel
from embedloom.kernels.dense.vectors import (
    I64,
    MATRIX,
    Ending,
    Vectors,
    add_product,
    part_of,
    prefetch,
)

WIDTH, MOST_ROWS, MOST_TERMS = 64, 64, 1024

_GROUP = 64
_ROW_BYTES = 4 * WIDTH
_SUMS_BYTES, _MASKS_BYTES = MOST_ROWS * _ROW_BYTES, MOST_ROWS * MOST_TERMS // 8


@instruction(types.int64())
def _scratch(builder: Any) -> Any:
    room = cgutils.alloca_once(builder, cgutils.int8_t, _SUMS_BYTES + _MASKS_BYTES)
    room.align = LINE
    return builder.ptrtoint(room, I64)


@instruction(types.int64(types.int64, types.int64))
def _not_zero(builder: Any, terms: Any, count: Any) -> Any:
    vectors = Vectors(builder, _GROUP, count)
    return builder.bitcast(builder.fcmp_unordered("!=", vectors.load(terms), vectors.zeros), I64)


@instruction(types.void(*[types.int64] * 5, types.boolean))
def _add_terms(
    builder: Any, mask: Any, terms: Any, rows: Any, ahead: Any, sums: Any, is_first: Any
) -> None:
    vectors = Vectors(builder, WIDTH)
    for line in range(0, _ROW_BYTES, LINE):
        prefetch(builder, builder.add(ahead, I64(line)))
    total, left = (cgutils.alloca_once_value(builder, value) for value in (vectors.zeros, mask))
    with builder.if_then(builder.not_(is_first)):
        builder.store(vectors.load(sums), total)
    loop, done = builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(cgutils.is_null(builder, mask), done, loop)
    builder.position_at_end(loop)
    bits = builder.load(left)
    index, bits = (
        builder.cttz(bits, cgutils.true_bit),
        builder.and_(bits, builder.sub(bits, I64(1))),
    )
    builder.store(bits, left)
    row = vectors.load(builder.add(rows, builder.mul(index, I64(_ROW_BYTES))))
    add_product(builder, total, terms, index, row)
    builder.cbranch(cgutils.is_null(builder, bits), done, loop)
    builder.position_at_end(done)
    vectors.store(sums, builder.load(total))


@instruction(types.void(*[MATRIX] * 3, types.boolean))
def _prepare(builder: Any, *ending: Any) -> None:
    Ending(builder, WIDTH, I64(1), 1, ending).prefetch()


@instruction(types.void(types.int64, types.int64, *[MATRIX] * 3, types.boolean))
def _finish(builder: Any, sums: Any, columns: Any, *ending: Any) -> None:
    Ending(builder, WIDTH, I64(1), 1, ending).store([Vectors(builder, WIDTH).load(sums)], columns)


@parallel(grain=1)
def multiply(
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
    groups, count = (depth + _GROUP - 1) // _GROUP, (columns + WIDTH - 1) // WIDTH
    block, span = task // spans, task % spans
    low, high = rows * block // blocks, rows * (block + 1) // blocks
    sums = _scratch()
    masks = int64s(sums + _SUMS_BYTES)
    for row in range(low, high):
        for group in range(groups):
            terms = left[0] + row * left[1] + 4 * group * _GROUP
            masks[group * MOST_ROWS + row - low] = _not_zero(terms, depth - group * _GROUP)
    for number in range(count * span // spans, count * (span + 1) // spans):
        column, panel = number * WIDTH, panels[0] + number * panels[1]
        for group in range(groups):
            own = panel + group * _GROUP * _ROW_BYTES
            following = own + _GROUP * _ROW_BYTES if group < groups - 1 else panel + panels[1]
            for row in range(low, high):
                place, terms = row - low, left[0] + row * left[1] + 4 * group * _GROUP
                for line in range(0, 4 * _GROUP, LINE):
                    pointers.prefetch(terms + left[1] + line)
                mask, at = masks[group * MOST_ROWS + place], place * _ROW_BYTES
                _add_terms(mask, terms, own, following + at, sums + at, group == 0)
                if group >= groups - 2:
                    ending = (
                        part_of(out, row, column),
                        part_of(addend, row, column),
                        part_of(gate, row, column),
                    )
                    if group == groups - 1:
                        _finish(sums + at, columns - column, ending[0], ending[1], ending[2], relu)
                    else:
                        _prepare(ending[0], ending[1], ending[2], relu)
