"""Protobuf's integers: seven bits to a byte, with the high bit set in all bytes but the last."""

import numpy as np
from numpy import uint64

from embedloom.kernels.cpu.jit import helper
from embedloom.keys.loads import WIDE_BYTES, byte_at, trailing_zeros, uint64_at, wide_below_at

BROKEN = 1 << 62
"""A position beyond every message, which ends each enclosing loop."""

_HIGH_BITS = uint64(0x8080808080808080)


@helper
def varint(data: np.ndarray, at: int, end: int) -> tuple[int, int]:
    """Its value, and the position after it."""
    value = shift = 0
    while at < end and shift < 70:
        byte = byte_at(data, at)
        value |= (byte & 0x7F) << shift
        at += 1
        if byte < 0x80:
            return value, at
        shift += 7
    return 0, BROKEN


@helper
def _squeeze(word: uint64) -> int:
    """The varint that begins a word, or its low 56 bits if it goes on."""
    stops = ~word & _HIGH_BITS
    bits = np.int64(word & (stops ^ (stops - uint64(1))) & ~_HIGH_BITS)
    bits = (bits & 0x007F007F007F007F) | (bits & 0x7F007F007F007F00) >> 1
    bits = (bits & 0x00003FFF00003FFF) | (bits & 0x3FFF00003FFF0000) >> 2
    return int((bits & 0x000000000FFFFFFF) | (bits & 0x0FFFFFFF00000000) >> 4)


@helper
def _short_run(data: np.ndarray, at: int, end: int, out: np.ndarray, count: int) -> tuple[int, int]:
    """Append varints until one of over 8 bytes or the end is near. Gives the position and count.

    One mask holds their ends in 64 bytes, so none waits for the one before. They are squeezed
    afterwards, in a loop that vectorizes.
    """
    first = count
    while at + WIDE_BYTES + 8 <= end:
        base, stops = at + 1, wide_below_at(data, at, 0x80)
        runs = uint64(~stops)
        for length in (1, 2, 4):
            runs &= runs >> uint64(length)
        if runs:
            break
        while stops:
            out[uint64(count)] = uint64_at(data, at)
            count, at, stops = count + 1, base + trailing_zeros(stops), stops & (stops - 1)
    for i in range(uint64(first), uint64(count)):
        out[i] = _squeeze(uint64(out[i]))
    return at, count


@helper
def packed_integers(data: np.ndarray, at: int, end: int, out: np.ndarray, count: int) -> int:
    """Append to `out`, and give the new count or -1."""
    while at < end:
        at, count = _short_run(data, at, end, out, count)
        limit = min(end, at + WIDE_BYTES)
        while at < limit:
            if at + 10 <= end and uint64_at(data, at) & _HIGH_BITS == _HIGH_BITS:
                high, after = varint(data, at + 8, at + 10)
                value, at = _squeeze(uint64_at(data, at)) | high << 56, after
            else:
                value, at = varint(data, at, end)
            if at == BROKEN:
                return -1
            out[uint64(count)] = value
            count += 1
    return count
