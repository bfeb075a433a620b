"""Eight float32 values as one Numba value, with exactly rounded arithmetic.

Rows are too short for the compiler's own vectorizer, whose overlap checks and remainder loops cost
more than the work. A fixed width also fixes the order of every sum, whatever the processor.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import lower_builtin, lower_cast, models, register_model, type_callable

from embedloom.kernels.cpu.jit import helper
from embedloom.kernels.cpu.pointers import call_llvm, instruction

WIDTH = 8
PAIR = 2 * WIDTH
"""The float32 values in a cache line."""
FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
WORDS = ir.VectorType(ir.IntType(32), WIDTH)
LANE_NUMBERS = WORDS(list(range(WIDTH)))
_I32 = ir.IntType(32)


class _LanesType(types.Type):
    def can_convert_from(self, typing_context: Any, other: Any) -> Any:
        return typing_context.can_convert(other, types.float32)


lanes = _LanesType("embedloom_lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


def repeat(builder: Any, value: Any, width: int = WIDTH) -> Any:
    vector = ir.VectorType(value.type, width)(ir.Undefined)
    first = builder.insert_element(vector, value, _I32(0))
    return builder.shuffle_vector(first, vector, ir.VectorType(_I32, width)([0] * width))


@lower_cast(types.Number, lanes)
def _from_number(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    return repeat(builder, context.cast(builder, value, source, types.float32))


def _define_operator(function: Callable[..., Any], opcode: str) -> None:
    @type_callable(function)
    def result_type(context: Any) -> Any:
        return lambda left, right: lanes if lanes in (left, right) else None

    def generate(context: Any, builder: Any, call: Any, values: Any) -> Any:
        operands = zip(values, call.args, strict=True)
        return getattr(builder, opcode)(*(context.cast(builder, *o, lanes) for o in operands))

    for operand_types in (lanes, lanes), (lanes, types.Number), (types.Number, lanes):
        lower_builtin(function, *operand_types)(generate)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@instruction(lanes(lanes))
def splat(builder: Any, value: Any) -> Any:
    return value


@instruction(lanes(lanes))
def sqrt(builder: Any, value: Any) -> Any:
    return call_llvm(builder, "llvm.sqrt.v8f32", FLOATS, value)


@instruction(lanes(lanes))
def magnitude(builder: Any, value: Any) -> Any:
    return call_llvm(builder, "llvm.fabs.v8f32", FLOATS, value)


@instruction(lanes(lanes, lanes))
def with_sign_of(builder: Any, value: Any, sign: Any) -> Any:
    return call_llvm(builder, "llvm.copysign.v8f32", FLOATS, value, sign)


@instruction(lanes(lanes, lanes, lanes))
def where_above(builder: Any, value: Any, limit: Any, result: Any) -> Any:
    """`result` where `value > limit` or either is NaN, and 0 elsewhere."""
    return builder.select(builder.fcmp_unordered(">", value, limit), result, FLOATS(None))


@instruction(types.float32(lanes))
def total(builder: Any, value: Any) -> Any:
    for distance in 4, 2, 1:
        partners = WORDS([lane ^ distance for lane in range(WIDTH)])
        value = builder.fadd(value, builder.shuffle_vector(value, value, partners))
    return builder.extract_element(value, _I32(0))


def emit_load(builder: Any, vector: Any, row: Any, start: Any, dim: Any) -> Any:
    """Elements `start` to `start + WIDTH` of a row, with zeros beyond `dim`."""
    pointer, whole, mask, suffix = _locate(builder, vector, row, start, dim)
    result = cgutils.alloca_once(builder, vector)
    with builder.if_else(whole, likely=True) as (full, partial):
        with full:
            builder.store(builder.load(pointer, align=1), result)
        with partial:
            arguments = pointer, _I32(1), mask, vector(None)
            builder.store(
                call_llvm(builder, f"llvm.masked.load.{suffix}", vector, *arguments), result
            )
    return builder.load(result)


def emit_store(builder: Any, value: Any, row: Any, start: Any, dim: Any) -> None:
    pointer, whole, mask, suffix = _locate(builder, value.type, row, start, dim)
    with builder.if_else(whole, likely=True) as (full, partial):
        with full:
            builder.store(value, pointer, align=1)
        with partial:
            arguments = value, pointer, _I32(1), mask
            call_llvm(builder, f"llvm.masked.store.{suffix}", ir.VoidType(), *arguments)


def _locate(builder: Any, vector: Any, row: Any, start: Any, dim: Any) -> tuple[Any, ...]:
    element = builder.gep(builder.inttoptr(row, vector.element.as_pointer()), [start])
    left = builder.sub(dim, start)
    whole = builder.icmp_signed(">=", left, left.type(WIDTH))
    mask = builder.icmp_signed("<", LANE_NUMBERS, repeat(builder, builder.trunc(left, _I32)))
    suffix = f"v{WIDTH}{vector.element.intrinsic_name}.p0"
    return builder.bitcast(element, vector.as_pointer()), whole, mask, suffix


@instruction(lanes(types.int64, types.int64, types.int64))
def load(builder: Any, row: Any, start: Any, dim: Any) -> Any:
    return emit_load(builder, FLOATS, row, start, dim)


@instruction(types.void(types.int64, types.int64, types.int64, lanes))
def store(builder: Any, row: Any, start: Any, dim: Any, value: Any) -> None:
    emit_store(builder, value, row, start, dim)


@instruction(types.void(types.int64, lanes))
def stream(builder: Any, address: Any, value: Any) -> None:
    """Store to an aligned address past the cache, which spares reading the line first."""
    write = builder.store(value, builder.inttoptr(address, FLOATS.as_pointer()), align=4 * WIDTH)
    write.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))


@instruction(types.void())
def finish_streaming(builder: Any) -> None:
    builder.fence("seq_cst")


def by_dim(body: Callable[..., Any]) -> Callable[..., Any]:
    """Compile the helper `body(dim, *args)` once more for rows of one cache line.

    For rows that short, the loops over a row cost more than the work, unless `dim` is a constant.
    """
    compiled = helper(body)

    def choose(dim: int, *args: Any) -> Any:
        return compiled(np.int64(PAIR), *args) if dim == PAIR else compiled(dim, *args)

    choose.__qualname__ = f"{body.__module__}.{body.__qualname__}.by_dim"
    return helper(choose)


STRIP = 8 * WIDTH
"""A strip is this many float32 values, held in eight registers.

Finding an id's row costs more than adding one cache line of it, so long rows go a strip at a time.
"""


@helper
def zero_strip() -> Any:
    zero = splat(0.0)
    return zero, zero, zero, zero, zero, zero, zero, zero


@helper
def _part(address: int, number: int) -> Any:
    return load(address, number * WIDTH, STRIP)


@helper
def load_strip(at: int) -> Any:
    low = _part(at, 0), _part(at, 1), _part(at, 2), _part(at, 3)
    return (*low, _part(at, 4), _part(at, 5), _part(at, 6), _part(at, 7))


@helper
def store_strip(address: int, strip: Any) -> None:
    for number in range(8):
        store(address, number * WIDTH, STRIP, strip[number])


@helper
def store_sum(address: int, before: int, strip: Any) -> None:
    """The strip at `before` plus this one, part by part, since AVX2 has no room for a third."""
    for number in range(8):
        store(address, number * WIDTH, STRIP, _part(before, number) + strip[number])


@helper
def plus(a: Any, b: Any) -> Any:
    low = a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]
    return (*low, a[4] + b[4], a[5] + b[5], a[6] + b[6], a[7] + b[7])


@helper
def times(a: Any, b: Any) -> Any:
    return a[0] * b, a[1] * b, a[2] * b, a[3] * b, a[4] * b, a[5] * b, a[6] * b, a[7] * b


@helper
def over(a: Any, b: Any) -> Any:
    return a[0] / b, a[1] / b, a[2] / b, a[3] / b, a[4] / b, a[5] / b, a[6] / b, a[7] / b
