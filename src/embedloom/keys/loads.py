"""Unaligned reads from a byte array, for kernels that parse. The caller checks the bounds."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

VECTOR_BYTES = 16
WIDE_BYTES = 64


def as_bytes(buffer: Any) -> np.ndarray:
    """View a buffer as read-only bytes, so that each kernel is compiled for one type only."""
    data = np.frombuffer(buffer, np.uint8)
    data.flags.writeable = False
    return data


def _load(context: Any, builder: Any, signature: Any, arguments: Any, kind: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    address = builder.gep(array.data, [arguments[1]])
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)


def _loader(bits: int, result: Any) -> Any:
    def load(typing: Any, data: Any, position: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            value = _load(context, builder, signature, arguments, ir.IntType(bits))
            return builder.zext(value, ir.IntType(64)) if bits < 64 else value

        return result(data, types.int64), generate

    return intrinsic(load)


byte_at = _loader(8, types.int64)
uint32_at = _loader(32, types.uint64)
uint64_at = _loader(64, types.uint64)


def _comparer(lanes: int, relation: str) -> Any:
    """Makes a function that gives a mask whose bit i compares `data[position + i]` with `byte`."""

    def compare(typing: Any, data: Any, position: Any, byte: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            vector = ir.VectorType(ir.IntType(8), lanes)
            wanted, byte = vector(None), builder.trunc(arguments[2], ir.IntType(8))
            for lane in range(lanes):
                wanted = builder.insert_element(wanted, byte, ir.IntType(32)(lane))
            found = _load(context, builder, signature, arguments, vector)
            bits = builder.icmp_unsigned(relation, found, wanted)
            return builder.zext(builder.bitcast(bits, ir.IntType(lanes)), ir.IntType(64))

        return types.int64(data, types.int64, types.int64), generate

    return intrinsic(compare)


matches_at = _comparer(VECTOR_BYTES, "==")
wide_matches_at = _comparer(WIDE_BYTES, "==")
wide_below_at = _comparer(WIDE_BYTES, "<")


@intrinsic
def trailing_zeros(typing: Any, value: Any) -> Any:
    """The position of the lowest set bit of a 64-bit integer that is not zero."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return types.int64(value), generate
