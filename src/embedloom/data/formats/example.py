"""Kernels that decode `tf.train.Example` from protobuf's wire format.

    Example  { 1: Features }
    Features { 1: repeated Entry { 1: name, 2: Feature } }
    Feature  { one of 1: BytesList, 2: FloatList, 3: Int64List }, each { 1: repeated value }

As in protobuf, unknown fields are skipped, repeated messages merge, and of two entries with one
name or two kinds in one feature the last counts. No read goes beyond the enclosing message.
"""

import numpy as np
from numpy import uint64

from embedloom.data.formats.varints import BROKEN, packed_integers, varint
from embedloom.kernels.cpu.jit import helper, kernel
from embedloom.keys.loads import (
    byte_at,
    uint32_at,
)

NO_KIND, BYTES, FLOATS, INTEGERS = range(4)
MALFORMED, WRONG_KIND = 1, 2

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_FIRST, _SECOND = 1 << 3 | _SIZED, 2 << 3 | _SIZED


@helper
def _field(data: np.ndarray, at: int, end: int) -> tuple[int, int, int]:
    """The tag of the field at `at`, and the start and end of its payload. Tag 0 if broken."""
    tag, start = varint(data, at, end)
    wire, stop = tag & 7, BROKEN
    if wire == _FIXED32:
        stop = start + 4
    elif wire == _FIXED64:
        stop = start + 8
    elif (wire == _VARINT) | (wire == _SIZED):
        size, stop = varint(data, start, end)
        if wire == _SIZED:
            start, stop = stop, stop + size if 0 <= size <= end - stop else BROKEN
    if stop > end or not 8 <= tag < 1 << 32:
        return 0, BROKEN, BROKEN
    return tag, start, stop


@kernel
def find_entries(
    data: np.ndarray, bounds: np.ndarray, entries: np.ndarray, faults: np.ndarray
) -> int:
    """List the entries of all records, as far as `entries` has room, and give their number.

    Each is its record, the start and end of its name, its own start and end, its kind, and the
    position from which lists of that kind count.
    """
    count = 0
    for record in range(len(bounds)):
        at, end, before = bounds[record, 0], bounds[record, 1], count
        while at < end:
            tag, entry_at, at = _field(data, at, end)
            while tag == _FIRST and entry_at < at:
                entry_tag, entry_start, entry_at = _field(data, entry_at, at)
                if entry_tag == _FIRST:
                    name_start, name_end, kind, since = _entry(data, entry_start, entry_at)
                    if since == BROKEN:
                        entry_at = BROKEN
                    elif count < len(entries):
                        entry = entries[count]
                        entry[0], entry[1], entry[2] = record, name_start, name_end
                        entry[3], entry[4], entry[5], entry[6] = entry_start, entry_at, kind, since
                    count += 1
            if entry_at == BROKEN:
                at = BROKEN
        if at == BROKEN:
            faults[record], count = MALFORMED, before
    return count


@helper
def _entry(data: np.ndarray, at: int, end: int) -> tuple[int, int, int, int]:
    name_start = name_end = since = at
    kind = NO_KIND
    while at < end:
        tag, start, at = _field(data, at, end)
        if tag == _FIRST:
            name_start, name_end = start, at
        while tag == _SECOND and start < at:
            list_tag, list_start, start = _field(data, start, at)
            if list_tag & 7 == _SIZED and kind != list_tag >> 3 <= INTEGERS:
                kind, since = list_tag >> 3, list_start
        if start == BROKEN:
            return 0, 0, 0, BROKEN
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
            count = packed_integers(data, start, at, wide, count)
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
                    list_tag, list_start, start = _field(data, start, at)
                    if list_tag == own_kind << 3 | _SIZED and start > list_start >= since:
                        if own_kind != kind:
                            faults[record] = WRONG_KIND
                        else:
                            count = _values(data, list_start, start, kind, wide, narrow, count)
            if count < 0:
                faults[record], count = MALFORMED, before
        lengths[record] = count - before
    return count
