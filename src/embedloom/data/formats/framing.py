"""The frames of a TFRecord file: length, its checksum, the record, and its checksum."""

import struct

import google_crc32c
import numpy as np
from numpy import uint64

from embedloom.data.limits import MAX_RECORD_BYTES
from embedloom.kernels.cpu.jit import helper, kernel
from embedloom.keys.loads import byte_at, uint32_at, uint64_at

HEADER_BYTES = 12
FOOTER_BYTES = 4
BAD_HEADER = -1
TOO_LONG = -2

_MASK_DELTA = 0xA282EAD8
_ONES = uint64(0xFFFFFFFF)
_BYTE = uint64(0xFF)
_LARGE_BYTES = 4096
"""From here on, the library's hardware CRC is worth a call from Python per record."""


def _crc_tables() -> np.ndarray:
    """Table k holds the CRC-32C of each byte followed by k zero bytes."""
    tables = np.empty((8, 256), np.uint32)
    state = np.arange(256, dtype=np.uint32)
    for table in tables:
        for _ in range(8):
            state = (state >> 1) ^ (state & 1) * np.uint32(0x82F63B78)
        table[:] = state
    return tables


_TABLES = _crc_tables()


def _masked(data: bytes | np.ndarray) -> int:
    crc = google_crc32c.value(data)
    return int((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


def is_record_header(start: bytes) -> bool:
    return len(start) >= HEADER_BYTES and start[8:12] == struct.pack("<I", _masked(start[:8]))


def damaged_records(data: np.ndarray, bounds: np.ndarray, intact: np.ndarray) -> list[int]:
    """Finish the check that `find_records` left open for large records."""
    return [
        int(index)
        for index, (start, end) in zip(np.flatnonzero(~intact), bounds[~intact], strict=True)
        if _masked(data[start:end]) != int.from_bytes(data[end : end + 4], "little")
    ]


@helper
def _checksum_holds(data: np.ndarray, at: int, end: int) -> bool:
    crc = _ONES
    while at + 8 <= end:
        word, crc = uint64_at(data, at) ^ crc, uint64(0)
        for k in range(8):
            crc ^= uint64(_TABLES[7 - k, (word >> uint64(8 * k)) & _BYTE])
        at += 8
    while at < end:
        crc = uint64(_TABLES[0, (crc ^ uint64(byte_at(data, at))) & _BYTE]) ^ (crc >> uint64(8))
        at += 1
    crc ^= _ONES
    masked = (((crc >> uint64(15)) | (crc << uint64(17))) + uint64(_MASK_DELTA)) & _ONES
    return masked == uint32_at(data, end)


@kernel
def find_records(
    data: np.ndarray, at: int, bounds: np.ndarray, intact: np.ndarray
) -> tuple[int, int, int]:
    """Note the start and end of whole records, and which are known to be intact.

    Returns their number, the position after them, and either a fault in the next frame or how
    many bytes it takes in all (0 if that is not yet known).
    """
    count = 0
    while count < len(bounds) and at + HEADER_BYTES <= len(data):
        if not _checksum_holds(data, at, at + 8):
            return count, at, BAD_HEADER
        if uint64_at(data, at) > uint64(MAX_RECORD_BYTES):
            return count, at, TOO_LONG
        start = at + HEADER_BYTES
        end = start + np.int64(uint64_at(data, at))
        if end + FOOTER_BYTES > len(data):
            return count, at, int(end + FOOTER_BYTES - at)
        bounds[count, 0], bounds[count, 1] = start, end
        intact[count] = end - start < _LARGE_BYTES and _checksum_holds(data, start, int(end))
        count += 1
        at = int(end + FOOTER_BYTES)
    return count, at, 0
