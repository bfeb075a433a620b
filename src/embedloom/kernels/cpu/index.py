"""The key index: open addressing with linear probing.

A slot is 32 bits of the key's hash above its row number plus one, and 0 is an empty slot. The key
itself is in the row's entry, so no key is reserved. Nothing of the index is ever stored.
"""

from typing import Any

import numpy as np

from embedloom.kernels.cpu.hashing import mix64
from embedloom.kernels.cpu.jit import helper, kernel
from embedloom.kernels.cpu.pointers import (
    BURST,
    claim,
    entry_at,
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
_SCREENED = 1024
_room = stack_memory(8 * _SCREENED)
_HALF = np.uint64(32)
_LOW_HALF = np.uint64(0xFFFFFFFF)


@helper
def _tag(key: int) -> Any:
    return mix64(key) & _LOW_HALF


@helper
def _home(tag: Any, capacity: int) -> Any:
    return np.int64(tag * np.uint64(capacity) >> _HALF)


@helper
def _next(slot: int, capacity: int) -> int:
    return slot + 1 if slot + 1 < capacity else 0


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
    slots, word = uint64s(store.index), _word(key, row)
    slot = _home(_tag(key), store.index_slots)
    while slots[slot] != word:
        slot = _next(slot, store.index_slots)
    return slot


@helper
def repoint(store: Any, key: int, old_row: int, new_row: int) -> None:
    uint64s(store.index)[_slot_of(store, key, old_row)] = _word(key, new_row)


@helper
def find_rows(store: Any, keys: Any, rows: Any, start: int, stop: int) -> None:
    """Set `rows[start:stop]` to the rows of those `keys`, and bring their entries to the cache."""
    slots, capacity, entries = uint64s(store.index), store.index_slots, open_pages(store.entries)
    for i in range(start, stop):  # Until a key has its row, `rows` holds its tag.
        rows[i] = _tag(keys[i])
    # First guess by the tag alone, so that all the entries are on their way before one is read.
    for burst in range(start - 2 * BURST, stop, BURST):
        for i in range(burst + 2 * BURST, min(burst + 3 * BURST, stop)):
            prefetch(store.index + 8 * _home(np.uint64(rows[i]), capacity))
        first, last = max(burst, start), min(burst + BURST, stop)
        for i in range(first, last):
            tag = np.uint64(rows[i])
            slot = _home(tag, capacity)
            while min(slots[slot], slots[slot] >> _HALF ^ tag) != 0:  # Neither empty nor alike.
                slot = _next(slot, capacity)
            rows[i] = _row_in(slots[slot])
        prefetch_rows(entries, rows, first, last)
    for i in range(start, stop):
        row = rows[i]
        if (entry_at(row_address(entries, max(row, 0))).key ^ keys[i]) & ~(row >> 63):
            rows[i] = row_of(store, keys[i])


@shared(grain=512)
def _find(
    table: int, start: int, stop: int, stores: np.ndarray, columns: Columns, rows: Any
) -> None:
    store, (keys, counts, times) = store_at(stores[table]), columns
    find_rows(store, int64s(keys), rows, start, stop)
    entries = open_pages(store.entries)
    for i in range(start, stop if counts else start):
        if rows[i] != NO_ROW and int64s(counts)[i]:
            entry = entry_at(row_address(entries, rows[i]))
            entry.count += int64s(counts)[i]
            entry.last_seen = max(entry.last_seen, int64s(times)[i]) if times else store.now


@kernel
def find(team: Team, bounds: np.ndarray, stores: np.ndarray, columns: Columns, rows: int) -> None:
    """Find each key's row. Given counts, the keys must be distinct; those above 0 mark it seen."""
    _find(team, bounds, stores, columns, int64s(rows))


@kernel
def has_row(size: int, rows: int, mask: int) -> None:
    for i in range(size):
        uint8s(mask)[i] = int64s(rows)[i] != NO_ROW


@kernel
def select(bounds: np.ndarray, mask: int, places: int, cuts: np.ndarray, sizes: np.ndarray) -> None:
    """List where the mask is true, and where each table's places start and how many they are."""
    end = cuts[0] = 0
    for table in range(len(sizes)):
        for i in range(bounds[table], bounds[table + 1]):
            int64s(places)[end] = i
            end += uint8s(mask)[i] != 0
        cuts[table + 1], sizes[table] = end, end - cuts[table]


@kernel
def select_new(
    bounds: np.ndarray, rows: int, counts: int, places: int, cuts: np.ndarray, sizes: np.ndarray
) -> None:
    """`select` for the keys that have a count and no row."""
    end = cuts[0] = 0
    for table in range(len(sizes)):
        for i in range(bounds[table], bounds[table + 1]):
            int64s(places)[end] = i
            end += (int64s(rows)[i] == NO_ROW) & (int64s(counts)[i] != 0)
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
    slots, capacity, entries = uint64s(store.index), store.index_slots, open_pages(store.entries)
    for burst in range(first - 2 * BURST, last, BURST):
        for row in range(burst + 2 * BURST, min(burst + 3 * BURST, last)):
            prefetch_slot(store, entry_at(row_address(entries, row)).key)
        for row in range(max(burst, first), min(burst + BURST, last)):
            key = entry_at(row_address(entries, row)).key
            slot = _home(_tag(key), capacity)
            while slots[slot] != 0 or not claim(store.index + 8 * slot, _word(key, row)):
                slot = _next(slot, capacity)


@parallel(grain=2048)
def enter(_: int, start: int, stop: int, store: int) -> None:
    enter_rows(store_at(store), start, stop)


@parallel(grain=1)
def erase(
    _: int,
    table: int,
    __: int,
    bounds: np.ndarray,
    stores: np.ndarray,
    sizes: np.ndarray,
    rows: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
) -> None:
    """Take one table's distinct rows out, and pair the holes with rows beyond its new size."""
    first, last, size = bounds[table], bounds[table + 1], sizes[table]
    _unlink(store_at(stores[table]), rows[first:last])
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
        if source != NO_ROW:
            sources[survivors] = source
            survivors += 1


@helper
def _unlink(store: Any, rows: np.ndarray) -> None:
    """Later slots shift back into each gap, so there are no tombstones."""
    slots, capacity, entries = uint64s(store.index), store.index_slots, open_pages(store.entries)
    last = len(rows) - 1
    for i in range(len(rows)):
        prefetch(row_address(entries, rows[min(i + 2 * _AHEAD, last)]))
        prefetch_slot(store, entry_at(row_address(entries, rows[min(i + _AHEAD, last)])).key)
        gap = _slot_of(store, entry_at(row_address(entries, rows[i])).key, rows[i])
        slot = _next(gap, capacity)
        while slots[slot] != 0:
            from_home = slot - _home(slots[slot] >> _HALF, capacity)
            from_gap = slot - gap
            if from_home + capacity * (from_home < 0) >= from_gap + capacity * (from_gap < 0):
                slots[gap] = slots[slot]
                gap = slot
            slot = _next(slot, capacity)
        slots[gap] = 0


@parallel(grain=_SCREENED)
def screen(
    table: int,
    start: int,
    stop: int,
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
    (keys, counts, times), size = columns, 0
    new, new_keys, found = int64s(_room()), int64s(_room()), int64s(_room())
    for i in range(start, stop):
        int64s(totals)[i] = count = int64s(counts)[i]
        verdicts[0, i] = verdicts[1, i] = verdicts[2, i] = False
        new[size], new_keys[size], found[size] = i, int64s(keys)[i], NO_ROW
        size += (int64s(rows)[i] == NO_ROW) & (count > 0)
    store = store_at(stores[table])
    if stores[table]:
        find_rows(store, new_keys, found, 0, size)
    for number in range(size):
        i, place = new[number], found[number]
        int64s(places)[i] = place
        if place != NO_ROW:
            entry = entry_at(row_address(open_pages(store.entries), place))
            entry.count = int64s(totals)[i] = entry.count + int64s(counts)[i]
            if times:
                entry.last_seen = int64s(times)[i] = max(entry.last_seen, int64s(times)[i])
            else:
                entry.last_seen = store.now
        ready, waiting = int64s(totals)[i] >= thresholds[table], place != NO_ROW
        verdicts[0, i], verdicts[1, i], verdicts[2, i] = ready, ~(ready | waiting), ready & waiting
