"""Kernels that decode TFRecord files: their frames, varints and messages.

A frame is a length, its checksum, the record, and its checksum. A record is in protobuf's wire
format:

    Example  { 1: Features }
    SequenceExample { 1: Features, 2: FeatureLists }
    FeatureLists { 1: repeated Entry { 1: name, 2: FeatureList { 1: repeated Feature } } }
    Features { 1: repeated Entry { 1: name, 2: Feature } }
    Feature  { one of 1: BytesList, 2: FloatList, 3: Int64List }, each { 1: repeated value }

As in protobuf, unknown fields are skipped, repeated messages merge, and of two entries with one
name or two kinds in one feature the last counts. No read goes beyond the enclosing message.
"""

import struct

import google_crc32c
import numpy as np
from numpy import uint64

from embedloom.data.limits import MAX_RECORD_BYTES
from embedloom.kernels.cpu.jit import helper, kernel
from embedloom.keys.loads import (
    WIDE_BYTES,
    byte_at,
    trailing_zeros,
    uint32_at,
    uint64_at,
    wide_below_at,
)

HEADER_BYTES = 12
FOOTER_BYTES = 4
BAD_HEADER = -1
TOO_LONG = -2

_MASK_DELTA = 0xA282EAD8
_ONES = uint64(0xFFFFFFFF)
_BYTE = uint64(0xFF)
_LARGE_BYTES = 4096
"""From here on, the library's hardware CRC is worth a call from Python per record."""

_BROKEN = 1 << 62
"""A position beyond every message, which ends each enclosing loop."""

_HIGH_BITS = uint64(0x8080808080808080)

NO_KIND, BYTES, FLOATS, INTEGERS = range(4)
MALFORMED, WRONG_KIND = 1, 2

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_FIRST, _SECOND = 1 << 3 | _SIZED, 2 << 3 | _SIZED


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
    """Returns whether these bytes begin with a frame's length and its correct checksum."""
    return len(start) >= HEADER_BYTES and start[8:12] == struct.pack("<I", _masked(start[:8]))


def damaged_records(data: np.ndarray, bounds: np.ndarray, intact: np.ndarray) -> list[int]:
    """Returns the records with a wrong checksum, among those that `find_records` did not verify."""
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
def find_header(data: np.ndarray) -> int:
    """Give the position of the first bytes that look like the start of a frame, or -1."""
    for at in range(len(data) - HEADER_BYTES + 1):
        if uint64_at(data, at) <= uint64(MAX_RECORD_BYTES) and _checksum_holds(data, at, at + 8):
            return at
    return -1


@kernel
def find_records(
    data: np.ndarray, at: int, bounds: np.ndarray, intact: np.ndarray, verify: bool
) -> tuple[int, int, int]:
    """Note the start and end of whole records, and with `verify` which are known to be intact.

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
        small = end - start < _LARGE_BYTES
        intact[count] = verify and small and _checksum_holds(data, start, int(end))
        count += 1
        at = int(end + FOOTER_BYTES)
    return count, at, 0


@helper
def _varint(data: np.ndarray, at: int, end: int) -> tuple[int, int]:
    """Its value, and the position after it."""
    value = shift = 0
    while at < end and shift < 70:
        byte = byte_at(data, at)
        value |= (byte & 0x7F) << shift
        at += 1
        if byte < 0x80:
            return value, at
        shift += 7
    return 0, _BROKEN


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
def _packed_integers(data: np.ndarray, at: int, end: int, out: np.ndarray, count: int) -> int:
    """Append to `out`, and give the new count or -1."""
    while at < end:
        at, count = _short_run(data, at, end, out, count)
        limit = min(end, at + WIDE_BYTES)
        while at < limit:
            if at + 10 <= end and uint64_at(data, at) & _HIGH_BITS == _HIGH_BITS:
                high, after = _varint(data, at + 8, at + 10)
                value, at = _squeeze(uint64_at(data, at)) | high << 56, after
            else:
                value, at = _varint(data, at, end)
            if at == _BROKEN:
                return -1
            out[uint64(count)] = value
            count += 1
    return count


@helper
def _field(data: np.ndarray, at: int, end: int) -> tuple[int, int, int]:
    """The tag of the field at `at`, and the start and end of its payload. Tag 0 if broken."""
    tag, start = _varint(data, at, end)
    wire, stop = tag & 7, _BROKEN
    if wire == _FIXED32:
        stop = start + 4
    elif wire == _FIXED64:
        stop = start + 8
    elif (wire == _VARINT) | (wire == _SIZED):
        size, stop = _varint(data, start, end)
        if wire == _SIZED:
            start, stop = stop, stop + size if 0 <= size <= end - stop else _BROKEN
    if stop > end or not 8 <= tag < 1 << 32:
        return 0, _BROKEN, _BROKEN
    return tag, start, stop


@kernel
def find_entries(
    data: np.ndarray, bounds: np.ndarray, entries: np.ndarray, faults: np.ndarray
) -> int:
    """List the entries of all records, as far as `entries` has room, and give their number.

    Each is its record, the start and end of its name, its own start and end, its kind, the
    position from which lists of that kind count, and whether it is a sequence of features.
    """
    count = 0
    for record in range(len(bounds)):
        at, end, before = bounds[record, 0], bounds[record, 1], count
        while at < end:
            tag, entry_at, at = _field(data, at, end)
            sequence = tag == _SECOND
            while (tag == _FIRST or sequence) and entry_at < at:
                entry_tag, entry_start, entry_at = _field(data, entry_at, at)
                if entry_tag == _FIRST:
                    name_start, name_end, kind, since = _entry(
                        data, entry_start, entry_at, sequence
                    )
                    if since == _BROKEN:
                        entry_at = _BROKEN
                    elif count < len(entries):
                        entry = entries[count]
                        entry[0], entry[1], entry[2] = record, name_start, name_end
                        entry[3], entry[4], entry[5], entry[6] = entry_start, entry_at, kind, since
                        entry[7] = sequence
                    count += 1
            if entry_at == _BROKEN:
                at = _BROKEN
        if at == _BROKEN:
            faults[record], count = MALFORMED, before
    return count


@helper
def _next_feature(data: np.ndarray, at: int, end: int, sequence: bool) -> tuple[int, int]:
    """The start and end of the next feature in an entry's value: one step of it, or all of it."""
    if not sequence:
        return at, end
    tag, start, stop = _field(data, at, end)
    return start if tag == _FIRST else stop, stop


@helper
def _entry(data: np.ndarray, at: int, end: int, sequence: bool) -> tuple[int, int, int, int]:
    name_start = name_end = since = at
    kind = NO_KIND
    while at < end:
        tag, start, at = _field(data, at, end)
        if tag == _FIRST:
            name_start, name_end = start, at
        while tag == _SECOND and start < at:
            inner, start = _next_feature(data, start, at, sequence)
            while inner < start:
                list_tag, list_start, inner = _field(data, inner, start)
                if list_tag & 7 == _SIZED and kind != list_tag >> 3 <= INTEGERS:
                    if sequence and kind != NO_KIND:  # Its steps must be of one kind.
                        inner = _BROKEN
                    kind, since = list_tag >> 3, list_start
            if inner == _BROKEN:
                start = _BROKEN
        if start == _BROKEN:
            return 0, 0, 0, _BROKEN
    return name_start, name_end, kind, since


@kernel
def match_entries(
    data: np.ndarray, entries: np.ndarray, names: np.ndarray, table: np.ndarray, chosen: np.ndarray
) -> int:
    """Set `chosen[feature, record]` to the index of its entry; give one unknown entry, or -1.

    `table` is open-addressed by `name_hash`, and holds a feature with its span in `names`.
    """
    unknown, mask = -1, len(table) - 1
    for index in range(len(entries)):
        start, end = entries[index, 1], entries[index, 2]
        slot, at = 0, start
        while at < end:
            slot = (slot * 31 + byte_at(data, at)) & mask
            at += 1
        while table[slot, 0] >= 0:
            if table[slot, 2] - table[slot, 1] == end - start:
                at, shift = start, table[slot, 1] - start
                while at < end and byte_at(data, at) == byte_at(names, at + shift):
                    at += 1
                if at == end:
                    chosen[table[slot, 0], entries[index, 0]] = index
                    break
            slot = (slot + 1) & mask
        else:
            unknown = index
    return unknown


def name_table(names: list[bytes]) -> np.ndarray:
    """The table that `match_entries` takes, for these names joined in order."""
    table = np.full((4 << len(names).bit_length(), 3), -1, np.int64)
    start = 0
    for feature, name in enumerate(names):
        slot = 0
        for byte in name:
            slot = (slot * 31 + byte) % len(table)
        while table[slot, 0] >= 0:
            slot = (slot + 1) % len(table)
        table[slot] = feature, start, start + len(name)
        start += len(name)
    return table


@helper
def _values(
    data: np.ndarray, at: int, end: int, kind: int, wide: np.ndarray, narrow: np.ndarray, count: int
) -> int:
    """Append the values of one list, and give the new count or -1."""
    while at < end and count >= 0:
        tag, start, at = _field(data, at, end)
        if tag == 0:
            return -1
        if kind == BYTES and tag == _FIRST:
            wide[count], wide[len(wide) // 2 + count] = start, at
            count += 1
        elif kind == INTEGERS and (tag == _FIRST) | (tag == 1 << 3 | _VARINT):
            count = _packed_integers(data, start, at, wide, count)
        elif kind == FLOATS and (tag == _FIRST) | (tag == 1 << 3 | _FIXED32):
            if (at - start) & 3:
                return -1
            for i in range((at - start) >> 2):
                narrow[uint64(count + i)] = uint32_at(data, start + 4 * i)
            count += (at - start) >> 2
    return count


@kernel
def read_feature(
    data: np.ndarray,
    entries: np.ndarray,
    chosen: np.ndarray,
    kind: int,
    wide: np.ndarray,
    narrow: np.ndarray,
    lengths: np.ndarray,
    faults: np.ndarray,
) -> int:
    """Decode one feature of all records, and give the number of values.

    Integers go to `wide`, the starts and ends of byte strings to its two halves, and the bits
    of floats to `narrow`. `wide` needs an element per byte of the entries, `narrow` one per four.
    """
    count = 0
    for record in range(len(chosen)):
        before = count
        if chosen[record] >= 0:
            entry = entries[chosen[record]]
            at, end, own_kind, since = entry[3], entry[4], entry[5], entry[6]
            while at < end and count >= 0:
                tag, start, at = _field(data, at, end)
                while tag == _SECOND and start < at and count >= 0:
                    inner, start = _next_feature(data, start, at, entry[7] != 0)
                    while inner < start and count >= 0:
                        list_tag, list_start, inner = _field(data, inner, start)
                        if list_tag == own_kind << 3 | _SIZED and inner > list_start >= since:
                            if own_kind != kind:
                                faults[record] = WRONG_KIND
                            else:
                                count = _values(data, list_start, inner, kind, wide, narrow, count)
            if count < 0:
                faults[record], count = MALFORMED, before
        lengths[record] = count - before
    return count
