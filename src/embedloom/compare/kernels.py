"""Joining keys and measuring errors in one pass each, as fast as files can be read."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from embedloom.kernels.cpu.hashing import mix64
from embedloom.kernels.cpu.jit import kernel

TILE = 2048
"""Values that are summed up together. Only the worst tiles are looked at again."""

TILE_ERRORS = np.dtype(
    [
        ("unequal", np.int64),
        ("beyond", np.int64),
        ("not_finite", np.int64),
        ("ulp", np.uint64),
        ("absolute", np.float64),
        ("absolute_beyond", np.float64),
        ("relative", np.float64),
        ("error_squares", np.float64),
        ("golden_squares", np.float64),
    ]
)


@kernel
def find_places(keys: np.ndarray, wanted: np.ndarray, slots: np.ndarray, out: np.ndarray) -> None:
    """The place in `keys` of each wanted key, or -1. `slots` is a power of two of -1s."""
    mask = np.uint64(len(slots) - 1)
    for place in range(len(keys)):
        slot = mix64(keys[place]) & mask
        while slots[slot] >= 0:
            slot = (slot + np.uint64(1)) & mask
        slots[slot] = place
    for number in range(len(wanted)):
        slot = mix64(wanted[number]) & mask
        while slots[slot] >= 0 and keys[slots[slot]] != wanted[number]:
            slot = (slot + np.uint64(1)) & mask
        out[number] = slots[slot]


@intrinsic
def _add_in_any_order(typing_context: Any, total: Any, term: Any) -> Any:
    def generate(context: Any, builder: Any, call: Any, values: Any) -> Any:
        return builder.fadd(*values, flags=("reassoc",))

    return total(total, total), generate


@intrinsic
def _larger(typing_context: Any, first: Any, second: Any) -> Any:
    """`max` of floats that are not NaN. With that promise, a loop of them vectorizes."""

    def generate(context: Any, builder: Any, call: Any, values: Any) -> Any:
        real = values[0].type
        signature = ir.FunctionType(real, [real, real])
        maximum = builder.module.declare_intrinsic("llvm.maxnum", [real], signature)
        return builder.call(maximum, values, fastmath=("nnan", "nsz"))

    return first(first, first), generate


@kernel
def largest_finite(values: np.ndarray) -> float:
    top = zero = values.dtype.type(0)
    for place in range(len(values)):
        size = abs(values[place])
        top = _larger(top, size if size < values.dtype.type(np.inf) else zero)
    return top


@kernel
def measure_tiles(
    test: np.ndarray,
    golden: np.ndarray,
    test_bits: np.ndarray,
    golden_bits: np.ndarray,
    magnitude: Any,
    rtol: Any,
    atol: Any,
    per_unit: Any,
    tiles: np.ndarray,
) -> None:
    """Pairs whose difference is not finite are only counted.

    ULPs are counted between the bits, which may be those of a narrower type. `magnitude` masks
    their sign. Values are multiplied by `per_unit` before they are squared, to stay in range.
    """
    real, whole, count = test.dtype.type, test_bits.dtype.type, np.int32
    zero, lowest = real(0), whole(np.iinfo(whole).min)
    for tile in range(len(tiles)):
        unequal = beyond = not_finite = count(0)
        absolute = absolute_beyond = relative = zero
        error_squares = golden_squares = zero
        ulp = lowest
        for i in range(np.uint64(tile * TILE), np.uint64(min((tile + 1) * TILE, len(test)))):
            error = abs(test[i] - golden[i])
            finite = error < real(np.inf)
            error = error if finite else zero
            size = abs(golden[i]) if finite else zero
            is_beyond = error > atol + rtol * size
            unequal = count(unequal + (error > zero))
            beyond = count(beyond + is_beyond)
            not_finite = count(not_finite + (not finite))
            absolute = _larger(absolute, error)
            absolute_beyond = _larger(absolute_beyond, error if is_beyond else zero)
            share = error / (size if size > zero else error)
            relative = _larger(relative, share if error > zero else zero)
            a, b = test_bits[i], golden_bits[i]
            a = whole(-(a & magnitude)) if a < 0 else a
            b = whole(-(b & magnitude)) if b < 0 else b
            # The distance may need the sign bit, so it is kept offset by the lowest integer.
            distance = whole(np.uint64(max(a, b)) - np.uint64(min(a, b)))
            ulp = max(ulp, whole(distance ^ lowest) if finite else lowest)
            error_squares = _add_in_any_order(
                error_squares, (error * per_unit) * (error * per_unit)
            )
            golden_squares = _add_in_any_order(
                golden_squares, (size * per_unit) * (size * per_unit)
            )
        out = tiles[tile]
        out["unequal"], out["beyond"], out["not_finite"] = unequal, beyond, not_finite
        out["ulp"] = np.uint64(ulp) - np.uint64(lowest)
        out["absolute"] = absolute
        out["absolute_beyond"] = absolute_beyond
        out["relative"] = relative
        out["error_squares"], out["golden_squares"] = error_squares, golden_squares
