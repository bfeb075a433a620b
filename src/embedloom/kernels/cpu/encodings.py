"""Reading and writing rows that are stored as float32, bfloat16 or float16."""

from typing import Any

from llvmlite import ir
from numba.core import types

from embedloom.kernels.cpu.hashing import emit_random_words
from embedloom.kernels.cpu.jit import helper
from embedloom.kernels.cpu.lanes import (
    FLOATS,
    WIDTH,
    WORDS,
    emit_load,
    emit_store,
    lanes,
    load,
    store,
)
from embedloom.kernels.cpu.pointers import instruction
from embedloom.kernels.layout import BFLOAT16, FLOAT32

_HALF_WORDS = ir.VectorType(ir.IntType(16), WIDTH)
_REBIAS = (127 - 15) << 23  # From float16's exponent to float32's.
_SMALLEST_NORMAL = _REBIAS + (1 << 23)  # float16's, as the bits of a float32.
_INFINITY = 0x7F800000


@helper
def load_row(row: int, start: int, dim: int, encoding: int) -> Any:
    if encoding == FLOAT32:
        return load(row, start, dim)
    return _load_narrow(row, start, dim, encoding == BFLOAT16)


@helper
def store_row(row: int, start: int, dim: int, encoding: int, value: Any, noise: Any) -> None:
    """A 16-bit row is rounded up or down at random, seeded by `noise`, so small updates count."""
    if encoding == FLOAT32:
        store(row, start, dim, value)
    else:
        _store_narrow(row, start, dim, encoding == BFLOAT16, value, noise)


@helper
def element_bytes(encoding: int) -> int:
    return 4 if encoding == FLOAT32 else 2


def _words(value: int) -> Any:
    return WORDS([value] * WIDTH)


def _on_floats(builder: Any, operation: Any, left: Any, right: Any) -> Any:
    result = operation(builder.bitcast(left, FLOATS), builder.bitcast(right, FLOATS))
    return builder.bitcast(result, WORDS)


@instruction(lanes(types.int64, types.int64, types.int64, types.boolean))
def _load_narrow(builder: Any, row: Any, start: Any, dim: Any, is_bfloat: Any) -> Any:
    stored = builder.zext(emit_load(builder, _HALF_WORDS, row, start, dim), WORDS)
    bfloat = builder.shl(stored, _words(16))
    # float16 by integer steps: the processor may have no instruction for it.
    size = builder.and_(stored, _words(0x7FFF))
    half = builder.add(builder.shl(size, _words(13)), _words(_REBIAS))
    lifted = builder.add(half, _words(1 << 23))
    subnormal = _on_floats(builder, builder.fsub, lifted, _words(_SMALLEST_NORMAL))
    half = builder.select(builder.icmp_signed("<", size, _words(0x400)), subnormal, half)
    special = builder.icmp_signed(">=", size, _words(0x7C00))
    half = builder.select(special, builder.or_(half, _words(_INFINITY)), half)
    half = builder.or_(half, builder.and_(bfloat, _words(0x80000000)))
    return builder.bitcast(builder.select(is_bfloat, bfloat, half), FLOATS)


@instruction(types.void(types.int64, types.int64, types.int64, types.boolean, lanes, types.uint64))
def _store_narrow(
    builder: Any, row: Any, start: Any, dim: Any, is_bfloat: Any, value: Any, noise: Any
) -> None:
    bits = builder.bitcast(value, WORDS)
    size = builder.and_(bits, _words(0x7FFFFFFF))
    random = emit_random_words(builder, noise, start)

    def drop_bits(words: Any, count: int) -> Any:
        nudged = builder.add(words, builder.lshr(random, _words(32 - count)))
        return builder.lshr(nudged, _words(count))

    # Adding the smallest normal number lines a subnormal's bits up like those of a normal one.
    lifted = _on_floats(builder, builder.fadd, size, _words(_SMALLEST_NORMAL))
    rebiased = builder.select(
        builder.icmp_signed("<", size, _words(_SMALLEST_NORMAL)),
        builder.sub(lifted, _words(_SMALLEST_NORMAL)),
        builder.sub(size, _words(_REBIAS)),
    )
    half = drop_bits(rebiased, 13)
    half = builder.select(builder.icmp_signed("<", half, _words(0x7C00)), half, _words(0x7C00))
    rounded = builder.select(is_bfloat, drop_bits(size, 16), half)
    is_nan = builder.icmp_signed(">", size, _words(_INFINITY))
    rounded = builder.select(is_nan, _words(0x7FFF), rounded)
    sign = builder.and_(builder.lshr(bits, _words(16)), _words(0x8000))
    emit_store(builder, builder.trunc(builder.or_(rounded, sign), _HALF_WORDS), row, start, dim)
