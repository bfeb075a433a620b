"""Reads and writes a tile of vectors, each at an address of its own.

With an `align` of 4, dims are multiples of four and a thread moves four elements at once.
"""

import triton
import triton.language as tl

from embedloom.kernels import layout
from embedloom.kernels.cuda.hashing import random_words

_FLOAT32, _BFLOAT16 = tl.constexpr(layout.FLOAT32), tl.constexpr(layout.BFLOAT16)
_REBIAS = tl.constexpr((127 - 15) << 23)  # From float16's exponent to float32's.
_SMALLEST_NORMAL = tl.constexpr((127 - 14) << 23)  # float16's, as the bits of a float32.


@triton.jit
def tile_mask(
    active: tl.tensor, dim: tl.tensor, width: tl.constexpr, align: tl.constexpr
) -> tl.tensor:
    return active[:, None] & (tl.arange(0, width)[None, :] < dim.to(tl.int32) // align * align)


@triton.jit
def _elements(
    addresses: tl.tensor, kind: tl.constexpr, width: tl.constexpr, size: tl.constexpr
) -> tl.tensor:
    """Pointers to the elements of vectors whose addresses are multiples of `size`."""
    starts = tl.multiple_of(addresses.to(tl.pointer_type(kind)), size)
    return starts[:, None] + tl.arange(0, width)[None, :]


@triton.jit
def load(addresses: tl.tensor, mask: tl.tensor, align: tl.constexpr) -> tl.tensor:
    return tl.load(_elements(addresses, tl.float32, mask.shape[1], 4 * align), mask=mask, other=0.0)


@triton.jit
def store(addresses: tl.tensor, values: tl.tensor, mask: tl.tensor, align: tl.constexpr) -> None:
    tl.store(_elements(addresses, tl.float32, mask.shape[1], 4 * align), values, mask=mask)


@triton.jit
def load_rows(
    addresses: tl.tensor,
    mask: tl.tensor,
    encoding: tl.tensor,
    align: tl.constexpr,
    narrow: tl.constexpr,
) -> tl.tensor:
    """Rows as float32. Unless `narrow` is set, all the tables of the launch are stored so."""
    if narrow:
        is_wide = encoding == _FLOAT32
        halves = _elements(addresses, tl.uint16, mask.shape[1], 2 * align)
        bits = tl.load(halves, mask=mask & ~is_wide, other=0)
        bfloat = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        half = bits.to(tl.float16, bitcast=True).to(tl.float32)
        wide = load(addresses, mask & is_wide, align)
        values = tl.where(is_wide, wide, tl.where(encoding == _BFLOAT16, bfloat, half))
    else:
        values = load(addresses, mask, align)
    return values


@triton.jit
def store_rows(
    addresses: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    encoding: tl.tensor,
    noise: tl.tensor,
    align: tl.constexpr,
    narrow: tl.constexpr,
) -> None:
    """A 16-bit row is rounded up or down at random, seeded by `noise`, so small updates count."""
    if narrow:
        is_wide = encoding == _FLOAT32
        rounded = _round(values, random_words(noise, mask.shape[1]), encoding == _BFLOAT16)
        halves = _elements(addresses, tl.uint16, mask.shape[1], 2 * align)
        tl.store(halves, rounded, mask=mask & ~is_wide)
        store(addresses, values, mask & is_wide, align)
    else:
        store(addresses, values, mask, align)


@triton.jit
def _round(values: tl.tensor, random: tl.tensor, is_bfloat: tl.tensor) -> tl.tensor:
    bits = values.to(tl.uint32, bitcast=True)
    size = bits & 0x7FFFFFFF
    # Adding the smallest normal number lines a subnormal's bits up like those of a normal one.
    lifted = (size.to(tl.float32, bitcast=True) + 2.0**-14).to(tl.uint32, bitcast=True)
    rebiased = tl.where(size < _SMALLEST_NORMAL, lifted - _SMALLEST_NORMAL, size - _REBIAS)
    half = (rebiased + (random >> 19)) >> 13
    half = tl.where(half < 0x7C00, half, 0x7C00)
    rounded = tl.where(is_bfloat, (size + (random >> 16)) >> 16, half)
    rounded = tl.where(size > 0x7F800000, 0x7FFF, rounded)  # NaN
    return (rounded | ((bits >> 16) & 0x8000)).to(tl.uint16)


@triton.jit
def with_sign_of(values: tl.tensor, signs: tl.tensor) -> tl.tensor:
    size = values.to(tl.uint32, bitcast=True) & 0x7FFFFFFF
    return (size | (signs.to(tl.uint32, bitcast=True) & 0x80000000)).to(tl.float32, bitcast=True)
