"""The innermost loop of DLRM's interaction: a few vectors times a few others, pair by pair.

Each pair sums in a register of its own. The registers are then folded into one, with a lane each.
"""

import functools
import itertools
from typing import Any

from numba.core import cgutils, types

from embedloom.kernels.cpu.pointers import instruction
from embedloom.kernels.dense.vectors import I64, Vectors, exchange, multiply_add, shuffle

COLUMNS = 4


@functools.cache
def tile_of_pairs(lanes: int) -> Any:
    """An instruction for `lanes // COLUMNS` rows by `COLUMNS` products.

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
