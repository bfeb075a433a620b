"""The key index: open addressing with linear probing.

A slot is 32 bits of the key's hash above its row number plus one, and 0 is an empty slot. The key
itself is in the row's entry, so no key is reserved. Nothing of the index is ever stored.

Probing starts at the first slot of a bucket, which is one cache line. Its eight slots are compared
at once, so few searches take a second line or a branch that the processor cannot foresee.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.cpython.unsafe.numbers import trailing_zeros

from embedloom.kernels.cpu.hashing import mix64
from embedloom.kernels.cpu.jit import helper, kernel
from embedloom.kernels.cpu.lanes import repeat
from embedloom.kernels.cpu.pointers import (
    BURST,
    LINE,
    address_of,
    choose,
    claim,
    entry_at,
    instruction,
    int64s,
    open_pages,
    prefetch,
    prefetch_rows,
    row_address,
    stack_memory,
    store_at,
    uint8s,
    uint64s,
)
from embedloom.kernels.cpu.threads import Team, parallel, shared
from embedloom.kernels.layout import NO_ROW

Columns = tuple[int, int, int]
"""The addresses of a `KeySet`'s keys, counts and times. The last two may be 0."""

_AHEAD = 16
_SLOTS_AHEAD = 4 * BURST
_BUCKET = LINE // 8
_SCREENED = 1024
_room = stack_memory(8 * _SCREENED)
_spare_entry = stack_memory(LINE)
_HALF = np.uint64(32)
_LOW_HALF = np.uint64(0xFFFFFFFF)
_ROWS, _ROWS_AND_TAGS = 0x5555, 0xFFFF
"""Masks for the result of `_equal_halves`."""


@instruction(types.int64(types.int64, types.uint64))
def _equal_halves(builder: Any, bucket: Any, word: Any) -> Any:
    """A bit for each half of each slot of a bucket: whether it equals that half of `word`."""
    halves = ir.VectorType(ir.IntType(32), 2 * _BUCKET)
    slots = builder.load(builder.inttoptr(bucket, halves.as_pointer()), align=8)
    equal = builder.icmp_signed(
        "==", slots, builder.bitcast(repeat(builder, word, _BUCKET), halves)
    )
    return builder.zext(builder.bitcast(equal, ir.IntType(2 * _BUCKET)), word.type)


@helper
def _tag(key: int) -> Any:
    return mix64(key) & _LOW_HALF


@helper
def _home(tag: Any, capacity: int) -> Any:
    return np.int64(tag * np.uint64(capacity) >> _HALF) & -_BUCKET


@helper
def _next(slot: int, capacity: int) -> int:
    return slot + 1 if slot + 1 < capacity else 0


@helper
def _search(index: int, capacity: int, tag: Any, word: Any, halves: int) -> int:
    """From the tag's home on, the first slot that equals `word` in one of those halves."""
    slot = _home(tag, capacity)
    found = _equal_halves(index + 8 * slot, word) & halves
    while not found:
        slot = _next(slot + _BUCKET - 1, capacity)
        found = _equal_halves(index + 8 * slot, word) & halves
    return slot + (trailing_zeros(found) >> 1)


@helper
def _row_in(word: Any) -> Any:
    return np.int64(word & _LOW_HALF) - 1


@helper
def _word(key: int, row: int) -> Any:
    return _tag(key) << _HALF | np.uint64(row + 1)


@helper
def prefetch_slot(store: Any, key: int) -> None:
    prefetch(store.index + 8 * _home(_tag(key), store.index_slots))


@helper
def row_of(store: Any, key: int) -> int:
    slots, entries, tag = uint64s(store.index), open_pages(store.entries), _tag(key)
    slot = _home(tag, store.index_slots)
    while slots[slot] != 0:
        row = _row_in(slots[slot])
        if slots[slot] >> _HALF == tag and entry_at(row_address(entries, row)).key == key:
            return row
        slot = _next(slot, store.index_slots)
    return NO_ROW


@helper
def _slot_of(store: Any, key: int, row: int) -> int:
    return _search(store.index, store.index_slots, _tag(key), row + 1, _ROWS)


@helper
def repoint(store: Any, key: int, old_row: int, new_row: int) -> None:
    uint64s(store.index)[_slot_of(store, key, old_row)] = _word(key, new_row)


@helper
def find_rows(store: Any, keys: Any, rows: Any, start: int, stop: int) -> None:
    """Set `rows[start:stop]` to the rows of those `keys`, and bring their entries to the cache."""
    index, capacity, entries = store.index, store.index_slots, open_pages(store.entries)
    for i in range(start, stop):  # Until a key has its row, `rows` holds its tag.
        rows[i] = _tag(keys[i])
    # First guess by the tag alone, so that all the entries are on their way before one is read.
    for burst in range(start - _SLOTS_AHEAD, stop, BURST):
        for i in range(burst + _SLOTS_AHEAD, min(burst + _SLOTS_AHEAD + BURST, stop)):
            prefetch(index + 8 * _home(np.uint64(rows[i]), capacity))
        first, last = max(burst, start), min(burst + BURST, stop)
        for i in range(first, last):
            tag = np.uint64(rows[i])
            slot = _search(index, capacity, tag, tag << _HALF, _ROWS_AND_TAGS)  # Empty, or alike.
            rows[i] = _row_in(uint64s(index)[slot])
        prefetch_rows(entries, rows, first, last)
    for i in range(start, stop):
        row = rows[i]
        if (entry_at(row_address(entries, max(row, 0))).key ^ keys[i]) & ~(row >> 63):
            rows[i] = row_of(store, keys[i])


@helper
def _entry_if(condition: bool, entries: tuple[int, int, int], row: int) -> Any:
    """The row's entry, or else one that takes writes and means nothing."""
    return entry_at(choose(condition, row_address(entries, max(row, 0)), _spare_entry()))


@shared(grain=512)
def _find(
    table: int, start: int, stop: int, stores: np.ndarray, columns: Columns, rows: Any
) -> None:
    store, (keys, counts, times) = store_at(stores[table]), columns
    find_rows(store, int64s(keys), rows, start, stop)
    entries, now = open_pages(store.entries), store.now
    for i in range(start, stop if counts else start):
        count = int64s(counts)[i]
        entry = _entry_if((rows[i] != NO_ROW) & (count != 0), entries, rows[i])
        entry.count += count
        entry.last_seen = max(entry.last_seen, int64s(times)[i]) if times else now


@kernel
def find(team: Team, bounds: np.ndarray, stores: np.ndarray, columns: Columns, rows: int) -> None:
    """Find each key's row. Given counts, the keys must be distinct; those above 0 mark it seen."""
    _find(team, bounds, stores, columns, int64s(rows))


@kernel
def has_row(size: int, rows: int, mask: int) -> None:
    for i in range(size):
        uint8s(mask)[i] = int64s(rows)[i] != NO_ROW


@helper
def _list_places(bits: Any, first: int, places: int, end: int) -> int:
    """Append `first` plus the number of each set bit to `places`, and return their new end."""
    while bits:
        int64s(places)[end] = first + np.int64(trailing_zeros(bits))
        bits &= bits - np.uint64(1)
        end += 1
    return end


@kernel
def select(bounds: np.ndarray, mask: int, places: int, cuts: np.ndarray, sizes: np.ndarray) -> None:
    """List where the mask is true, and where each table's places start and how many they are."""
    end = cuts[0] = 0
    for table in range(len(sizes)):
        for first in range(bounds[table], bounds[table + 1], 64):
            bits = np.uint64(0)
            for j in range(min(64, bounds[table + 1] - first)):
                bits |= np.uint64(uint8s(mask)[first + j] != 0) << np.uint64(j)
            end = _list_places(bits, first, places, end)
        cuts[table + 1], sizes[table] = end, end - cuts[table]


@kernel
def select_new(
    bounds: np.ndarray, rows: int, counts: int, places: int, cuts: np.ndarray, sizes: np.ndarray
) -> None:
    """`select` for the keys that have a count and no row."""
    end = cuts[0] = 0
    for table in range(len(sizes)):
        for first in range(bounds[table], bounds[table + 1], 64):
            bits = np.uint64(0)
            for j in range(min(64, bounds[table + 1] - first)):
                is_new = (int64s(rows)[first + j] == NO_ROW) & (int64s(counts)[first + j] != 0)
                bits |= np.uint64(is_new) << np.uint64(j)
            end = _list_places(bits, first, places, end)
        cuts[table + 1], sizes[table] = end, end - cuts[table]


@kernel
def count_unknown(bounds: np.ndarray, counts: int, known: int, sums: np.ndarray) -> None:
    for table in range(len(sums)):
        total = 0
        for i in range(bounds[table], bounds[table + 1]):
            total += int64s(counts)[i] * (uint8s(known)[i] == 0)
        sums[table] = total


@helper
def enter_rows(store: Any, first: int, last: int) -> None:
    """Enter rows whose entries are written. Other threads may enter others meanwhile."""
    index, capacity, entries = store.index, store.index_slots, open_pages(store.entries)
    words = uint64s(_room())
    for start in range(first, last, _SCREENED):
        size = min(last - start, _SCREENED)
        for i in range(size):
            words[i] = _word(entry_at(row_address(entries, start + i)).key, start + i)
        for burst in range(-_SLOTS_AHEAD, size, BURST):
            for i in range(burst + _SLOTS_AHEAD, min(burst + _SLOTS_AHEAD + BURST, size)):
                prefetch(index + 8 * _home(words[i] >> _HALF, capacity))
            for i in range(max(burst, 0), min(burst + BURST, size)):
                tag = words[i] >> _HALF
                while not claim(index + 8 * _search(index, capacity, tag, 0, _ROWS), words[i]):
                    pass


@parallel(grain=2048)
def enter(_: int, start: int, stop: int, store: int) -> None:
    enter_rows(store_at(store), start, stop)


@shared(grain=1)
def erase(
    _: int,
    table: int,
    __: int,
    bounds: np.ndarray,
    stores: np.ndarray,
    sizes: np.ndarray,
    rows: Any,
    sources: Any,
    targets: Any,
) -> None:
    """Take one table's distinct rows out, and pair the holes with rows beyond its new size."""
    first, last, size = bounds[table], bounds[table + 1], sizes[table]
    if first == last:
        return
    _unlink(store_at(stores[table]), rows, first, last, targets)
    for i in range(first, last):
        sources[i] = size + i - first
    holes = first
    for i in range(first, last):
        if rows[i] >= size:
            sources[first + rows[i] - size] = NO_ROW
        else:
            targets[holes] = rows[i]
            holes += 1
    survivors = first
    for i in range(first, last):
        source, sources[i] = sources[i], NO_ROW
        sources[survivors] = source
        survivors += source != NO_ROW


@helper
def _unlink(store: Any, rows: Any, first: int, last: int, tags: Any) -> None:
    """Later slots move back into each gap, so there are no tombstones. `tags` is room."""
    index, capacity, entries = store.index, store.index_slots, open_pages(store.entries)
    slots = uint64s(index)
    for i in range(first, last):
        prefetch(row_address(entries, rows[min(i + 2 * _AHEAD, last - 1)]))
        tags[i] = _tag(entry_at(row_address(entries, rows[i])).key)
    for i in range(first - _SLOTS_AHEAD, last):
        prefetch(index + 8 * _home(np.uint64(tags[min(i + _SLOTS_AHEAD, last - 1)]), capacity))
        if i >= first:
            gap = _search(index, capacity, np.uint64(tags[i]), rows[i] + 1, _ROWS)
            bucket = gap & -_BUCKET
            empty = _equal_halves(index + 8 * bucket, 0) & _ROWS
            if empty:
                final = bucket + (trailing_zeros(empty) >> 1) - 1  # No search passes this bucket.
                slots[gap] = slots[final]
                slots[final] = 0
            else:
                _shift_back(slots, capacity, gap)


@helper
def _shift_back(slots: Any, capacity: int, gap: int) -> None:
    slot = _next(gap, capacity)
    while slots[slot] != 0:
        from_home, from_gap = slot - _home(slots[slot] >> _HALF, capacity), slot - gap
        moves = from_home + capacity * (from_home < 0) >= from_gap + capacity * (from_gap < 0)
        slots[gap] = slots[slot]  # If it must stay, the gap is written again later.
        gap, slot = choose(moves, slot, gap), _next(slot, capacity)
    slots[gap] = 0


@shared(grain=_SCREENED)
def _screen(
    table: int,
    start: int,
    stop: int,
    stores: np.ndarray,
    thresholds: np.ndarray,
    columns: Columns,
    rows: Any,
    totals: Any,
    places: Any,
    verdicts: tuple[Any, Any, Any],
) -> None:
    (keys, counts, times), (ready, arriving, leaving), size = columns, verdicts, 0
    new, new_keys, found = int64s(_room()), int64s(_room()), int64s(_room())
    for i in range(start, stop):
        totals[i] = int64s(counts)[i]
        ready[i] = arriving[i] = leaving[i] = 0
    for i in range(start, stop):
        new[size], new_keys[size] = i, int64s(keys)[i]
        size += (rows[i] == NO_ROW) & (totals[i] > 0)
    if not stores[table]:
        for number in range(size):
            places[new[number]], ready[new[number]] = NO_ROW, 1
        return
    store, threshold = store_at(stores[table]), thresholds[table]
    find_rows(store, new_keys, found, 0, size)
    entries, now = open_pages(store.entries), store.now
    for number in range(size):
        i, place = new[number], found[number]
        waits = place != NO_ROW
        entry = _entry_if(waits, entries, place)
        entry.count = totals[i] = totals[i] + choose(waits, entry.count, 0)
        if times:
            seen = int64s(times)[i]
            entry.last_seen = int64s(times)[i] = choose(waits, max(entry.last_seen, seen), seen)
        else:
            entry.last_seen = now
        is_ready = totals[i] >= threshold
        places[i], ready[i] = place, is_ready
        arriving[i], leaving[i] = ~(is_ready | waits), is_ready & waits


@kernel
def screen(
    team: Team,
    bounds: np.ndarray,
    stores: np.ndarray,
    thresholds: np.ndarray,
    columns: Columns,
    rows: int,
    totals: int,
    places: int,
    verdicts: np.ndarray,
) -> None:
    """Count the keys that have no row in their table's store of keys waiting for admission.

    `verdicts` receives the masks ready, arriving and leaving of a `Screening`.
    """
    first, size = address_of(verdicts), verdicts.shape[1]
    masks = uint8s(first), uint8s(first + size), uint8s(first + 2 * size)
    arrays = int64s(rows), int64s(totals), int64s(places)
    _screen(team, bounds, stores, thresholds, columns, *arrays, masks)
