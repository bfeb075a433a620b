"""The microkernels of the dense layers: LLVM code for one tile of a result, held in registers.

A matrix is an address and the bytes between its rows. A tile of a matrix product has six rows: 12
of AVX2's 16 registers at 16 columns, and 24 of AVX-512's 32 at 64 columns.
"""

import functools
import itertools
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target

from embedloom.kernels.cpu.jit import helper
from embedloom.kernels.cpu.lanes import repeat
from embedloom.kernels.cpu.pointers import LINE, call_llvm, instruction

FLOAT, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
MATRIX = types.UniTuple(types.int64, 2)
NOTHING = 0, 0

_, PROCESSOR, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
FEATURES = _FEATURES.split(",")
"""Those of the processor that Numba compiles for, as in +avx2."""

LANES = 16 if "+avx512f" in FEATURES else 8
"""The floats in a register."""


@helper
def part_of(matrix: tuple, row: int, column: int) -> tuple[int, int]:
    """The matrix from that element on. `NOTHING` stays nothing."""
    return matrix[0] + row * matrix[1] + 4 * column if matrix[0] else 0, matrix[1]


def shuffle(builder: Any, left: Any, right: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(I32, len(picks))(picks))


def exchange(builder: Any, left: Any, right: Any, bit: int) -> tuple[Any, Any]:
    """Trade the lanes of `left` whose number has that bit for those of `right` that lack it."""
    width = left.type.count
    low = [n ^ bit | width if n & bit else n for n in range(width)]
    high = [n | width if n & bit else n | bit for n in range(width)]
    return shuffle(builder, left, right, low), shuffle(builder, left, right, high)


def row_addresses(builder: Any, matrix: Any, count: Any, most: int) -> list[Any]:
    """The addresses of `most` rows. The last of `count` stands in for those beyond it."""
    first, stride = cgutils.unpack_tuple(builder, matrix)
    last = builder.sub(count, I64(1))
    numbers = (call_llvm(builder, "llvm.smin.i64", I64, I64(n), last) for n in range(most))
    return [builder.add(first, builder.mul(number, stride)) for number in numbers]


def prefetch(builder: Any, address: Any) -> None:
    pointer = builder.inttoptr(address, cgutils.voidptr_t)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))


class Vectors:
    """Loads and stores of `width` floats, or of only the first `count` of them."""

    def __init__(self, builder: Any, width: int, count: Any = None) -> None:
        self._builder, self._suffix = builder, f"v{width}f32.p0"
        self.type = ir.VectorType(FLOAT, width)
        self.zeros = self.type(None)
        self._mask = None
        if count is not None:
            count = repeat(builder, builder.trunc(count, I32), width)
            self._mask = builder.icmp_signed("<", count.type(list(range(width))), count)

    def load(self, address: Any) -> Any:
        pointer = self._builder.inttoptr(address, self.type.as_pointer())
        if self._mask is None:
            return self._builder.load(pointer, align=4)
        arguments = pointer, I32(4), self._mask, self.zeros
        return call_llvm(self._builder, f"llvm.masked.load.{self._suffix}", self.type, *arguments)

    def store(self, address: Any, value: Any) -> None:
        pointer = self._builder.inttoptr(address, self.type.as_pointer())
        if self._mask is None:
            self._builder.store(value, pointer, align=4)
        else:
            arguments = value, pointer, I32(4), self._mask
            call_llvm(self._builder, f"llvm.masked.store.{self._suffix}", ir.VoidType(), *arguments)


def add_product(builder: Any, total: Any, factors: Any, index: Any, row: Any) -> None:
    """Add `factors[index] * row` to the vector that `total` points at."""
    factor = builder.load(builder.gep(builder.inttoptr(factors, FLOAT.as_pointer()), [index]))
    multiply_add(builder, total, repeat(builder, factor, row.type.count), row)


def multiply_add(builder: Any, total: Any, left: Any, right: Any) -> None:
    name, terms = f"llvm.fmuladd.v{left.type.count}f32", (left, right, builder.load(total))
    builder.store(call_llvm(builder, name, left.type, *terms), total)


class Epilogue:
    """What becomes of some rows' sums: `out = sums + addend`, cut by a gate or a ReLU.

    Where `gate`, or with `relu` the result itself, is not positive, the result is 0. An `addend` or
    a `gate` may be `NOTHING`.
    """

    def __init__(self, builder: Any, width: int, rows: Any, most: int, epilogue: tuple) -> None:
        """`epilogue` is out, addend, gate and relu."""
        *matrices, self._relu = epilogue
        self._builder, self._width = builder, width
        self._outs, self._addends, self._gates = (
            row_addresses(builder, matrix, rows, most) for matrix in matrices
        )
        self._gated = cgutils.is_not_null(builder, self._gates[0])

    def prefetch(self) -> None:
        builder = self._builder
        for out, gate in zip(self._outs, self._gates, strict=True):
            for address in out, builder.select(self._gated, gate, out):
                for line in range(0, 4 * self._width, LINE):
                    prefetch(builder, builder.add(address, I64(line)))

    def store(self, sums: list[Any], columns: Any) -> None:
        builder, width = self._builder, self._width
        with builder.if_else(builder.icmp_signed(">=", columns, I64(width))) as (whole, partial):
            with whole:
                self._store(sums, Vectors(builder, width))
            with partial:
                self._store(sums, Vectors(builder, width, columns))

    def _store(self, sums: list[Any], vectors: Vectors) -> None:
        builder = self._builder

        def add(value: Any, address: Any) -> Any:
            return builder.fadd(value, vectors.load(address))

        def cut(value: Any, by: Any) -> Any:
            closed = builder.fcmp_ordered("<=", by, vectors.zeros)  # NaN passes, as in torch
            return builder.select(closed, vectors.zeros, value)

        values = [cgutils.alloca_once_value(builder, total) for total in sums]
        for wanted, change, addresses in (
            (cgutils.is_not_null(builder, self._addends[0]), add, self._addends),
            (self._gated, lambda value, address: cut(value, vectors.load(address)), self._gates),
            (self._relu, lambda value, _: cut(value, value), self._outs),
        ):
            with builder.if_then(wanted):
                for value, address in zip(values, addresses, strict=True):
                    builder.store(change(builder.load(value), address), value)
        for value, out in zip(values, self._outs, strict=True):
            vectors.store(out, builder.load(value))


ROWS = 6
BLOCK = 8
"""The side of the squares that are transposed."""

_UNROLLED = 4


@functools.cache
def tile_product(width: int) -> Any:
    """An instruction for `left @ right` on a tile of up to `ROWS` by `width`.

    It takes (rows, columns, depth), left, right, ahead, and an `Epilogue`'s four parts. `right`
    has all `width` columns. `ahead` is fetched meanwhile, so many bytes for each of `depth` terms.
    """

    @instruction(types.void(types.UniTuple(types.int64, 3), *[MATRIX] * 6, types.boolean))
    def product(builder: Any, shape: Any, left: Any, right: Any, ahead: Any, *rest: Any) -> None:
        rows, columns, depth = cgutils.unpack_tuple(builder, shape)
        right, right_step = cgutils.unpack_tuple(builder, right)
        ahead, ahead_step = cgutils.unpack_tuple(builder, ahead)
        vectors, epilogue = Vectors(builder, width), Epilogue(builder, width, rows, ROWS, rest)
        starts = row_addresses(builder, left, rows, ROWS)
        sums = [cgutils.alloca_once_value(builder, vectors.zeros) for _ in starts]

        def add_term(index: Any) -> None:
            row = vectors.load(builder.add(right, builder.mul(index, right_step)))
            for start, total in zip(starts, sums, strict=True):
                add_product(builder, total, start, index, row)

        epilogue.prefetch()
        whole = builder.and_(depth, I64(-_UNROLLED))
        with cgutils.for_range_slice(builder, I64(0), whole, I64(_UNROLLED)) as (index, _):
            prefetch(builder, builder.add(ahead, builder.mul(index, ahead_step)))
            for more in range(_UNROLLED):
                add_term(builder.add(index, I64(more)))
        with cgutils.for_range_slice(builder, whole, depth, I64(1)) as (index, _):
            add_term(index)
        epilogue.store([builder.load(total) for total in sums], columns)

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


COLUMNS = 4


@functools.cache
def tile_of_pairs(lanes: int) -> Any:
    """An instruction for `lanes // COLUMNS` by `COLUMNS` dot products, for DLRM's interaction.

    Each pair sums in a register of its own. The registers are then folded into one, a lane each.

    It takes two arrays of addresses, for the rows' vectors and the columns', and their length.
    Then come where the first row goes, and how many floats on the second does. Each further row
    goes one float more, as in a packed triangle. They are stored from first to last.
    """

    @instruction(types.void(*[types.int64] * 5))
    def products(builder: Any, rows: Any, columns: Any, dim: Any, out: Any, step: Any) -> None:
        lefts, rights = _words(builder, rows, lanes // COLUMNS), _words(builder, columns, COLUMNS)
        whole = Vectors(builder, lanes)
        sums = [cgutils.alloca_once_value(builder, whole.zeros) for _ in range(lanes)]

        def add_terms(start: Any, vectors: Vectors) -> None:
            offset = builder.mul(start, I64(4))
            loaded = ([vectors.load(builder.add(a, offset)) for a in v] for v in (lefts, rights))
            for total, pair in zip(sums, itertools.product(*loaded), strict=True):
                multiply_add(builder, total, *pair)

        end = builder.and_(dim, I64(-lanes))
        with cgutils.for_range_slice(builder, I64(0), end, I64(lanes)) as (start, _):
            add_terms(start, whole)
        with builder.if_then(builder.icmp_signed("<", end, dim)):
            add_terms(end, Vectors(builder, lanes, builder.sub(dim, end)))
        totals = _folded(builder, [builder.load(total) for total in sums])
        for row in range(len(lefts)):
            own = shuffle(builder, totals, totals, [row * COLUMNS + n for n in range(COLUMNS)])
            Vectors(builder, COLUMNS).store(out, own)
            out = builder.add(out, builder.mul(builder.add(step, I64(row)), I64(4)))

    return products


def _words(builder: Any, address: Any, count: int) -> list[Any]:
    pointer = builder.inttoptr(address, I64.as_pointer())
    return [builder.load(builder.gep(pointer, [I64(n)])) for n in range(count)]


def _folded(builder: Any, values: list[Any]) -> Any:
    """A vector whose lane n is the sum of all the lanes of `values[n]`."""
    bit = 1
    while len(values) > 1:
        pairs = zip(values[::2], values[1::2], strict=True)
        values, bit = [builder.fadd(*exchange(builder, *pair, bit)) for pair in pairs], 2 * bit
    return values[0]
