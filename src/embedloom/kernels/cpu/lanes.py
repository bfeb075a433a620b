"""Eight float32 values as one Numba value, with exactly rounded arithmetic.

Rows are too short for the compiler's own vectorizer, whose overlap checks and remainder loops cost
more than the work. A fixed width also fixes the order of every sum, whatever the processor.

Work that goes element by element has the same bits at any width, so it may use a line or a strip.
The compiler cuts those into as many registers as they take.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import (
    intrinsic,
    lower_builtin,
    lower_cast,
    models,
    register_model,
    type_callable,
)

from embedloom.kernels.cpu.jit import helper
from embedloom.kernels.cpu.pointers import call_llvm, instruction

WIDTH = 8
PAIR = 2 * WIDTH
"""The float32 values in a cache line."""
STRIP = 4 * PAIR
"""Finding an id's row costs more than adding one line of it, so long rows go a strip at a time."""
FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
WORDS = ir.VectorType(ir.IntType(32), WIDTH)
_LANE_NUMBERS = WORDS(list(range(WIDTH)))
_I32 = ir.IntType(32)


class _LanesType(types.Type):
    def __init__(self, width: int) -> None:
        super().__init__(f"embedloom_lanes_{width}")
        self.width = width

    def can_convert_from(self, typing_context: Any, other: Any) -> Any:
        return typing_context.can_convert(other, types.float32)


lanes, _line, _strip = map(_LanesType, (WIDTH, PAIR, STRIP))


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, ir.VectorType(ir.FloatType(), numba_type.width))


def repeat(builder: Any, value: Any, width: int = WIDTH) -> Any:
    vector = ir.VectorType(value.type, width)(ir.Undefined)
    first = builder.insert_element(vector, value, _I32(0))
    return builder.shuffle_vector(first, vector, ir.VectorType(_I32, width)([0] * width))


@lower_cast(types.Number, _LanesType)
def _from_number(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    return repeat(builder, context.cast(builder, value, source, types.float32), target.width)


def _define_operator(function: Callable[..., Any], opcode: str) -> None:
    @type_callable(function)
    def result_type(context: Any) -> Any:
        return lambda left, right: next(
            (kind for kind in (left, right) if isinstance(kind, _LanesType)), None
        )

    def generate(context: Any, builder: Any, call: Any, values: Any) -> Any:
        operands, kind = zip(values, call.args, strict=True), call.return_type
        return getattr(builder, opcode)(*(context.cast(builder, *o, kind) for o in operands))

    for left, right in (_LanesType,) * 2, (_LanesType, types.Number), (types.Number, _LanesType):
        lower_builtin(function, left, right)(generate)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@instruction(lanes(lanes))
def splat(builder: Any, value: Any) -> Any:
    return value


@instruction(_line(_line))
def line_of(builder: Any, value: Any) -> Any:
    return value


@instruction(_strip(_strip))
def strip_of(builder: Any, value: Any) -> Any:
    return value


@instruction(_line(lanes, lanes))
def join(builder: Any, low: Any, high: Any) -> Any:
    return builder.shuffle_vector(low, high, ir.VectorType(_I32, PAIR)(list(range(PAIR))))


def _elementwise(name: str) -> Any:
    """One of LLVM's functions of floats, for vectors of any width. Numbers count as vectors."""

    def define(typing_context: Any, *args: Any) -> Any:
        kind = next(kind for kind in args if isinstance(kind, _LanesType))

        def generate(context: Any, builder: Any, call: Any, packed: Any) -> Any:
            given = zip(cgutils.unpack_tuple(builder, packed[0]), call.args[0], strict=True)
            values = [context.cast(builder, *value, kind) for value in given]
            return call_llvm(builder, f"llvm.{name}.v{kind.width}f32", values[0].type, *values)

        return kind(types.StarArgTuple.from_types(args)), generate

    define.__name__ = name
    return intrinsic(define)


sqrt, magnitude, with_sign_of = map(_elementwise, ("sqrt", "fabs", "copysign"))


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
    mask = builder.icmp_signed("<", _LANE_NUMBERS, repeat(builder, builder.trunc(left, _I32)))
    suffix = f"v{WIDTH}{vector.element.intrinsic_name}.p0"
    return builder.bitcast(element, vector.as_pointer()), whole, mask, suffix


@instruction(lanes(types.int64, types.int64, types.int64))
def load(builder: Any, row: Any, start: Any, dim: Any) -> Any:
    return emit_load(builder, FLOATS, row, start, dim)


@instruction(types.void(types.int64, types.int64, types.int64, lanes))
def store(builder: Any, row: Any, start: Any, dim: Any, value: Any) -> None:
    emit_store(builder, value, row, start, dim)


@intrinsic
def load_like(typing_context: Any, like: Any, address: Any) -> Any:
    """A whole vector of the same width as `like`."""

    def generate(context: Any, builder: Any, call: Any, values: Any) -> Any:
        return builder.load(builder.inttoptr(values[1], values[0].type.as_pointer()), align=4)

    return like(like, types.int64), generate


@intrinsic
def store_whole(typing_context: Any, address: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, call: Any, values: Any) -> Any:
        builder.store(values[1], builder.inttoptr(values[0], values[1].type.as_pointer()), align=4)
        return context.get_dummy_value()

    return types.void(types.int64, vector), generate


@intrinsic
def stream(typing_context: Any, address: Any, vector: Any) -> Any:
    """Store to an aligned address past the cache, which spares reading the line first."""

    def generate(context: Any, builder: Any, call: Any, values: Any) -> Any:
        pointer = builder.inttoptr(values[0], values[1].type.as_pointer())
        write = builder.store(values[1], pointer, align=4 * min(vector.width, PAIR))
        write.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))
        return context.get_dummy_value()

    return types.void(types.int64, vector), generate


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


@helper
def dot(left: int, right: int, dim: int) -> Any:
    """The dot product of the `dim` floats at two addresses."""
    sums = splat(0.0)
    for start in range(0, dim, WIDTH):
        sums = sums + load(left, start, dim) * load(right, start, dim)
    return total(sums)


@helper
def add_multiple(target: int, factor: Any, source: int, dim: int) -> None:
    """Add `factor` times the `dim` floats at `source` to those at `target`."""
    for start in range(0, dim, WIDTH):
        store(target, start, dim, load(target, start, dim) + factor * load(source, start, dim))
