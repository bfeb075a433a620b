"""LLVM code that the products share. A matrix is an address and the bytes between its rows."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target

from embedloom.kernels.cpu.jit import helper
from embedloom.kernels.cpu.lanes import repeat
from embedloom.kernels.cpu.pointers import LINE, call_llvm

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


class Ending:
    """What becomes of some rows' sums: `out = sums + addend`, cut by a gate or a ReLU.

    Where `gate`, or with `relu` the result itself, is not positive, the result is 0. An `addend` or
    a `gate` may be `NOTHING`.
    """

    def __init__(self, builder: Any, width: int, rows: Any, most: int, ending: tuple) -> None:
        """`ending` is out, addend, gate and relu."""
        *matrices, self._relu = ending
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
