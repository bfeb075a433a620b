"""Raw memory access that Numba lacks. An address is a plain int64."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from embedloom.kernels import layout
from embedloom.kernels.cpu.jit import helper

LINE = 64
"""Bytes in a cache line."""

BURST = 8
"""Scattered rows are prefetched this many at a time, two bursts before they are needed.

A prefetch stalls later instructions during a TLB miss. In a tight loop those misses overlap.
"""

AHEAD = 32
"""How far ahead to prefetch where most ids repeat, so that few of them miss the cache."""

_I32 = ir.IntType(32)
_ENTRY_BYTES = layout.ENTRY.itemsize


def instruction(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)`, which writes LLVM code, into a function for kernels."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, call: Any, packed: Any) -> Any:
            values = cgutils.unpack_tuple(builder, packed[0])
            casts = zip(values, call.args[0], signature.args, strict=True)
            result = emit(builder, *(context.cast(builder, *cast) for cast in casts))
            return context.get_dummy_value() if result is None else result

        def define(typing_context: Any, *args: Any) -> Any:
            return signature.return_type(types.StarArgTuple.from_types(args)), generate

        define.__name__ = emit.__name__
        return intrinsic(define)

    return decorate


def call_llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _cast_to(target: Any) -> Any:
    @intrinsic
    def cast(typing_context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, call: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(target))

        return target(types.int64), generate

    return cast


int64s = _cast_to(types.CPointer(types.int64))
int32s = _cast_to(types.CPointer(types.int32))
uint8s = _cast_to(types.CPointer(types.uint8))
uint64s = _cast_to(types.CPointer(types.uint64))
float32s = _cast_to(types.CPointer(types.float32))
pages_at = _cast_to(numba.from_dtype(layout.PAGES))
store_at = _cast_to(numba.from_dtype(layout.STORE))
stats_at = _cast_to(numba.from_dtype(layout.STATS))
gradient_at = _cast_to(numba.from_dtype(layout.GRADIENT))
entry_at = _cast_to(numba.from_dtype(layout.ENTRY))


def _prefetcher(locality: int) -> Any:
    @instruction(types.void(types.int64))
    def prefetch(builder: Any, address: Any) -> None:
        arguments = builder.inttoptr(address, cgutils.voidptr_t), _I32(0), _I32(locality), _I32(1)
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), *arguments)

    return prefetch


prefetch = _prefetcher(3)
prefetch_far = _prefetcher(2)
"""Into the second cache, which has room for more lines on their way."""
prefetch_once = _prefetcher(0)
"""For a line that is read once, and should push no other out of the outer caches."""


@instruction(types.int64(types.boolean, types.int64, types.int64))
def choose(builder: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """One of two values, with no branch for the processor to mispredict."""
    chosen = builder.select(condition, if_true, if_false)
    chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
    return chosen


@instruction(types.boolean(types.int64, types.uint64))
def claim(builder: Any, address: Any, value: Any) -> Any:
    """Atomically write `value` if the word at `address` is zero, and say whether it was."""
    pointer = builder.inttoptr(address, value.type.as_pointer())
    outcome = builder.cmpxchg(pointer, value.type(0), value, "monotonic", "monotonic")
    return builder.extract_value(outcome, 1)


@instruction(types.int64(types.int64))
def count_up(builder: Any, address: Any) -> Any:
    """Atomically add 1 to the word at `address`, and return what it was."""
    pointer = builder.inttoptr(address, address.type.as_pointer())
    return builder.atomic_rmw("add", pointer, address.type(1), "monotonic")


def stack_memory(size: int) -> Any:
    """Return an instruction that gives the address of `size` bytes on the thread's own stack."""

    @instruction(types.int64())
    def allocate(builder: Any) -> Any:
        block = cgutils.alloca_once(builder, ir.IntType(8), size=size)
        block.align = LINE
        return builder.ptrtoint(block, ir.IntType(64))

    return allocate


@instruction(types.void(types.int64, types.int64, types.int64))
def _memcpy(builder: Any, target: Any, source: Any, size: Any) -> None:
    pointers = (builder.inttoptr(address, cgutils.voidptr_t) for address in (target, source))
    cgutils.raw_memcpy(builder, *pointers, size, 1)


@helper
def copy_bytes(target: int, source: int, size: int) -> None:
    # A constant size compiles to one move, where any other is a call.
    if size == 8:
        _memcpy(target, source, 8)
    elif size == 4:
        _memcpy(target, source, 4)
    elif size == _ENTRY_BYTES:
        _memcpy(target, source, _ENTRY_BYTES)
    else:
        _memcpy(target, source, size)


@helper
def prefetch_bytes(address: int, size: int) -> None:
    for offset in range(0, size, LINE):
        prefetch(address + offset)


@helper
def rows_ahead(row_bytes: int) -> int:
    """How far ahead to prefetch, so that a few dozen cache lines are on their way."""
    return max(4, 2048 // max(row_bytes, LINE))


@helper
def open_pages(address: int) -> tuple[int, int, int]:
    """A `PAGES` header as plain values, which stay in registers through a loop."""
    pages = pages_at(address)
    return pages.directory, pages.shift, pages.row_bytes


@helper
def row_address(pages: tuple[int, int, int], row: int) -> int:
    directory, shift, row_bytes = pages
    return int64s(directory)[row >> shift] + (row & ((1 << shift) - 1)) * row_bytes


@helper
def prefetch_rows(pages: tuple[int, int, int], rows: Any, start: int, stop: int) -> None:
    """Ask for the first cache line of each of `rows[start:stop]`, which may be -1."""
    for i in range(start, stop):
        prefetch(row_address(pages, max(rows[i], 0)))


@helper
def address_of(array: np.ndarray) -> Any:
    return np.int64(array.ctypes.data)
