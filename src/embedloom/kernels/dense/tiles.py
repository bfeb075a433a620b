"""The innermost loops of a matrix product. A matrix is an address and the bytes between its rows.

A tile is six rows of the result, held in registers while their sums run: 12 of AVX2's 16 registers
at 16 columns, and 24 of AVX-512's 32 at 64 columns.
"""

import functools
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, types

from embedloom.kernels.cpu.jit import helper
from embedloom.kernels.cpu.pointers import LINE, call_llvm, instruction

PROCESSOR = binding.get_host_cpu_features()
ROWS = 6
WIDEST = 64 if PROCESSOR.get("avx512f") else 16
NOTHING = 0, 0
BLOCK = 8
"""The side of the squares that are transposed."""

_FLOAT, _I32, _I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_MATRIX = types.UniTuple(types.int64, 2)
_SHAPE = types.UniTuple(types.int64, 3)
_UNROLLED = 4


def _shuffle(builder: Any, left: Any, right: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(_I32, len(picks))(picks))


def _repeat(builder: Any, value: Any, width: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, width)(None), value, _I32(0))
    return _shuffle(builder, first, first, [0] * width)


def _rows(builder: Any, matrix: Any, count: Any, most: int) -> list[Any]:
    """The addresses of `most` rows. The last of `count` stands in for those beyond it."""
    first, stride = cgutils.unpack_tuple(builder, matrix)
    last = builder.sub(count, _I64(1))
    numbers = (call_llvm(builder, "llvm.smin.i64", _I64, _I64(n), last) for n in range(most))
    return [builder.add(first, builder.mul(number, stride)) for number in numbers]


def _prefetch(builder: Any, address: Any) -> None:
    pointer = builder.inttoptr(address, cgutils.voidptr_t)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(2), _I32(1))


class _Vectors:
    """Loads and stores of `width` floats, or of only the first `count` of them."""

    def __init__(self, builder: Any, width: int, count: Any = None) -> None:
        self._builder, self._suffix = builder, f"v{width}f32.p0"
        self.type = ir.VectorType(_FLOAT, width)
        self.zeros = self.type(None)
        self._mask = None
        if count is not None:
            count = _repeat(builder, builder.trunc(count, _I32), width)
            self._mask = builder.icmp_signed("<", count.type(list(range(width))), count)

    def load(self, address: Any) -> Any:
        pointer = self._builder.inttoptr(address, self.type.as_pointer())
        if self._mask is None:
            return self._builder.load(pointer, align=4)
        arguments = pointer, _I32(4), self._mask, self.zeros
        return call_llvm(self._builder, f"llvm.masked.load.{self._suffix}", self.type, *arguments)

    def store(self, address: Any, value: Any) -> None:
        pointer = self._builder.inttoptr(address, self.type.as_pointer())
        if self._mask is None:
            self._builder.store(value, pointer, align=4)
        else:
            arguments = value, pointer, _I32(4), self._mask
            call_llvm(self._builder, f"llvm.masked.store.{self._suffix}", ir.VoidType(), *arguments)


def _sums(
    builder: Any, width: int, rows: Any, depth: Any, left: Any, right: Any, ahead: Any
) -> list[Any]:
    right, right_step = cgutils.unpack_tuple(builder, right)
    ahead, ahead_step = cgutils.unpack_tuple(builder, ahead)
    vectors = _Vectors(builder, width)
    starts = _rows(builder, left, rows, ROWS)
    sums = [cgutils.alloca_once_value(builder, vectors.zeros) for _ in starts]

    def add_term(index: Any) -> None:
        row = vectors.load(builder.add(right, builder.mul(index, right_step)))
        offset = builder.mul(index, _I64(4))
        for start, total in zip(starts, sums, strict=True):
            factor = builder.load(builder.inttoptr(builder.add(start, offset), _FLOAT.as_pointer()))
            terms = _repeat(builder, factor, width), row, builder.load(total)
            builder.store(call_llvm(builder, f"llvm.fmuladd.v{width}f32", row.type, *terms), total)

    whole = builder.and_(depth, _I64(-_UNROLLED))
    with cgutils.for_range_slice(builder, _I64(0), whole, _I64(_UNROLLED)) as (index, _):
        _prefetch(builder, builder.add(ahead, builder.mul(index, ahead_step)))
        for more in range(_UNROLLED):
            add_term(builder.add(index, _I64(more)))
    with cgutils.for_range_slice(builder, whole, depth, _I64(1)) as (index, _):
        add_term(index)
    return [builder.load(total) for total in sums]


@functools.cache
def tile_product(width: int) -> Any:
    """An instruction for `out = left @ right + addend` on a tile of up to `ROWS` by `width`.

    It takes (rows, columns, depth), left, right, ahead, out, addend, gate and `relu`.

    - `right` has all `width` columns.
    - `ahead` is fetched into the cache meanwhile, so many bytes for each of `depth` terms.
    - Where `gate`, or with `relu` the result itself, is not positive, the result is 0.
    - An `addend` or a `gate` may be `NOTHING`.
    """

    @instruction(types.void(_SHAPE, *[_MATRIX] * 6, types.boolean))
    def product(builder: Any, shape: Any, left: Any, right: Any, ahead: Any, *ending: Any) -> None:
        rows, columns, depth = cgutils.unpack_tuple(builder, shape)
        *matrices, relu = ending
        outs, addends, gates = (_rows(builder, matrix, rows, ROWS) for matrix in matrices)
        gated = cgutils.is_not_null(builder, gates[0])
        for out, gate in zip(outs, gates, strict=True):
            for address in out, builder.select(gated, gate, out):
                for line in range(0, 4 * width, LINE):
                    _prefetch(builder, builder.add(address, _I64(line)))
        sums = _sums(builder, width, rows, depth, left, right, ahead)

        def finish(vectors: _Vectors) -> None:
            def add(value: Any, address: Any) -> Any:
                return builder.fadd(value, vectors.load(address))

            def cut(value: Any, by: Any) -> Any:
                closed = builder.fcmp_ordered("<=", by, vectors.zeros)  # NaN passes, as in torch
                return builder.select(closed, vectors.zeros, value)

            values = [cgutils.alloca_once_value(builder, total) for total in sums]
            for wanted, change, addresses in (
                (cgutils.is_not_null(builder, addends[0]), add, addends),
                (gated, lambda value, address: cut(value, vectors.load(address)), gates),
                (relu, lambda value, _: cut(value, value), outs),
            ):
                with builder.if_then(wanted):
                    for value, address in zip(values, addresses, strict=True):
                        builder.store(change(builder.load(value), address), value)
            for value, out in zip(values, outs, strict=True):
                vectors.store(out, builder.load(value))

        with builder.if_else(builder.icmp_signed(">=", columns, _I64(width))) as (whole, partial):
            with whole:
                finish(_Vectors(builder, width))
            with partial:
                finish(_Vectors(builder, width, columns))

    return product


@instruction(types.void(_MATRIX, _MATRIX, types.int64, types.int64))
def _transpose_block(builder: Any, out: Any, source: Any, rows: Any, columns: Any) -> None:
    """Write a whole square, from as much of one as the source has."""
    partial, whole = _Vectors(builder, BLOCK, columns), _Vectors(builder, BLOCK)
    starts = _rows(builder, source, rows, BLOCK)
    values = [partial.load(start) for start in starts]
    for bit in 1, 2, 4:  # Each round exchanges one bit of the row's number with the column's.
        low = [n ^ bit | BLOCK if n & bit else n for n in range(BLOCK)]
        high = [n | BLOCK if n & bit else n | bit for n in range(BLOCK)]
        values = [
            _shuffle(builder, values[n & ~bit], values[n | bit], high if n & bit else low)
            for n in range(BLOCK)
        ]
    targets = _rows(builder, out, _I64(BLOCK), BLOCK)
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
    _Vectors(builder, BLOCK).store(out, _Vectors(builder, BLOCK, count).load(source))
