"""From text to key. Stored tables depend on every bit of this: it must never change."""

from typing import Any

import numpy as np
from numpy import int64, uint64

from embedloom.kernels.cpu.jit import helper, kernel
from embedloom.keys.loads import byte_at, uint32_at, uint64_at

MISSING_KEY = -1205034819632174695
"""The key of a missing id: the hash of the empty text."""

MISSING_WORDS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N")
_MISSING_CODES = tuple(int.from_bytes(bytes([len(w)]) + w.encode()) for w in MISSING_WORDS)

MINUS, POINT, ZERO = b"-.0"

_P1 = uint64(0x9E3779B185EBCA87)
_P2 = uint64(0xC2B2AE3D27D4EB4F)
_P3 = uint64(0x165667B19E3779F9)
_P4 = uint64(0x85EBCA77C2B2AE63)
_P5 = uint64(0x27D4EB2F165667C5)
_LARGEST_TENTH = uint64((2**64 - 1) // 10)
_SIGN_BIT = uint64(2**63)
_LETTER_BITS = uint64(0x4040404040404040)


@helper
def _rotate(value: uint64, bits: int) -> uint64:
    return (value << uint64(bits)) | (value >> uint64(64 - bits))


@helper
def _round(state: uint64, word: uint64) -> uint64:
    return _rotate(state + word * _P2, 31) * _P1


@helper
def _xxh64(data: np.ndarray, start: int, end: int) -> int64:
    """XXH64 with seed 0."""
    zero = uint64(0)
    at = start
    state = _P5
    if end - start >= 32:
        a, b, c, d = _P1 + _P2, _P2, zero, zero - _P1
        while at + 32 <= end:
            a = _round(a, uint64_at(data, at))
            b = _round(b, uint64_at(data, at + 8))
            c = _round(c, uint64_at(data, at + 16))
            d = _round(d, uint64_at(data, at + 24))
            at += 32
        state = _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18)
        for lane in (a, b, c, d):
            state = (state ^ _round(zero, lane)) * _P1 + _P4
    state += uint64(end - start)
    while at + 8 <= end:
        state = _rotate(state ^ _round(zero, uint64_at(data, at)), 27) * _P1 + _P4
        at += 8
    if at + 4 <= end:
        state = _rotate(state ^ (uint32_at(data, at) * _P1), 23) * _P2 + _P3
        at += 4
    while at < end:
        state = _rotate(state ^ (uint64(byte_at(data, at)) * _P5), 11) * _P1
        at += 1
    state = (state ^ (state >> uint64(33))) * _P2
    state = (state ^ (state >> uint64(29))) * _P3
    return int64(state ^ (state >> uint64(32)))


@helper
def is_missing(data: np.ndarray, start: int, end: int) -> bool:
    """Whether `data[start:end]` is empty or one of `MISSING_WORDS`."""
    if end - start > 4:
        return False
    code = end - start
    found = code == 0
    while start < end:
        code = code << 8 | byte_at(data, start)
        start += 1
    for word in _MISSING_CODES:
        found |= code == word
    return found


@helper
def _whole_number(data: np.ndarray, start: int, end: int, mark: int) -> tuple[Any, int64]:
    """Read canonical decimal text from -2^63 to 2^64 - 1, which may end in `.0`, `.00`, ..."""
    negative = byte_at(data, start) == MINUS
    first = at = start + negative
    value = uint64(0)
    while at < end:
        digit = byte_at(data, at) - ZERO
        if not 0 <= digit <= 9:
            break
        if value > _LARGEST_TENTH or (value == _LARGEST_TENTH and digit > 5):
            return False, int64(0)
        value = value * uint64(10) + uint64(digit)
        at += 1
    if at == first or (byte_at(data, first) == ZERO and (negative or at > first + 1)):
        return False, int64(0)
    if at + 1 < end and (byte_at(data, at) == POINT or byte_at(data, at) == mark):
        at += 1
        while at < end and byte_at(data, at) == ZERO:
            at += 1
    if negative:
        return at == end and value <= _SIGN_BIT, int64(uint64(0) - value)
    return at == end, int64(value)


@helper
def _key(data: np.ndarray, start: int, end: int, mark: int) -> int64:
    if is_missing(data, start, end):
        return int64(MISSING_KEY)
    # Hex ids mix digits and letters at random, so rule them out without a branch per byte.
    if end - start < 8 or not uint64_at(data, start) & _LETTER_BITS:
        whole, value = _whole_number(data, start, end, mark)
        if whole:
            return value
    return _xxh64(data, start, end)


@kernel
def text_keys(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    sources: np.ndarray,
    mark: int,
    out: np.ndarray,
    targets: np.ndarray,
) -> None:
    """Write the keys of columns `sources` of a grid of texts to columns `targets` of `out`.

    `mark` is a decimal mark to accept beside the point.
    """
    for row in range(len(starts)):
        for i in range(len(sources)):
            source = uint64(sources[i])
            out[row, uint64(targets[i])] = _key(data, starts[row, source], ends[row, source], mark)
