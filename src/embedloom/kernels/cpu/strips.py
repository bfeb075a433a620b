"""A strip is 64 float32 values of a vector, in eight registers.

Finding an id's row costs more than adding a cache line of it, so long vectors go a strip at a time.
"""

from typing import Any

from embedloom.kernels.cpu.jit import helper
from embedloom.kernels.cpu.lanes import WIDTH, load, splat, store

STRIP = 8 * WIDTH


@helper
def zeros() -> Any:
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
