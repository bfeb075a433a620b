"""Finds each table's distinct keys, in order of first appearance, and where each one occurs."""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from embedloom.kernels.cpu.hashing import mix64
from embedloom.kernels.cpu.jit import helper, kernel
from embedloom.kernels.cpu.pointers import address_of, int32s, int64s, prefetch_bytes, stack_memory
from embedloom.kernels.cpu.threads import Team, parallel, shared

_SLOTS_PER_ID = 4
SCRATCH_PER_ID = 3 + _SLOTS_PER_ID
"""In int32: room for a key and its count, and the slots of a hash set."""

_FIRST_SLOTS = 1 << 15
_BLOCK = 1024
_RUN = 64
_first_slots = stack_memory(4 * _FIRST_SLOTS)


@helper
def _home(key: int, capacity: int) -> Any:
    # The low half of the hash: the high bits choose the rank, so they are alike on an owner.
    low = mix64(key) & np.uint64(0xFFFFFFFF)
    return np.int64(low * np.uint64(np.uint32(capacity)) >> np.uint64(32))


@helper
def _probe(slot: int, key: int, slots: Any, capacity: int, keys: Any) -> int:
    """From `slot` on, the one that has the key's place among `keys`, or else an empty one."""
    # One test for both, so that the processor has only collisions to foresee.
    while (keys[max(slots[slot], 0)] ^ key) & ~(np.int64(slots[slot]) >> 63):
        slot = slot + 1 if slot + 1 < capacity else 0
    return slot


@helper
def _number_at_home(ids: Any, inverse: Any, first: int, last: int, slots: Any, keys: Any) -> Any:
    """Replace the home in `inverse` by the key's number, where the key is at home already.

    That is most ids, and takes no branch. Returns a bit for each of the others.
    """
    others = np.uint64(0)
    for i in range(first, last):
        place = slots[inverse[i]]
        is_other = (place < 0) | (keys[max(place, 0)] != ids[i])
        others |= np.uint64(is_other) << np.uint64(i - first)
        inverse[i] = place ^ ((place ^ inverse[i]) & -np.int32(is_other))
    return others


@helper
def _scratch_of(table: int, id_bounds: np.ndarray, scratch: np.ndarray) -> tuple[Any, Any, int]:
    """Where a table's keys and their counts are before they are packed, and its hash set."""
    base, size, first = address_of(scratch), id_bounds[len(id_bounds) - 1], id_bounds[table]
    slots = base + 12 * size + 4 * _SLOTS_PER_ID * first
    return int64s(base + 8 * first), int32s(base + 8 * size + 4 * first), slots


@shared(grain=1)
def _number_table(
    _: int,
    table: int,
    __: int,
    id_bounds: np.ndarray,
    address_of_ids: int,
    scratch: np.ndarray,
    inverse: Any,
    sizes: np.ndarray,
) -> None:
    ids, first, last = int64s(address_of_ids), id_bounds[table], id_bounds[table + 1]
    keys, counts, room = _scratch_of(table, id_bounds, scratch)
    most, capacity, address, size = _SLOTS_PER_ID * (last - first), 0, room, 0
    for start in range(first, last, _BLOCK):
        stop, known = min(start + _BLOCK, last), size
        # The hash set grows with the distinct keys, and so stays in the cache if it can.
        if capacity < min(most, 3 * (size + _BLOCK)):
            capacity = min(max(_FIRST_SLOTS, 4 * capacity), most)
            address = _first_slots() if capacity <= _FIRST_SLOTS else room
            for slot in range(capacity):
                int32s(address)[slot] = -1
            for place in range(size):
                key, slots = keys[place], int32s(address)
                slots[_probe(_home(key, capacity), key, slots, capacity, keys)] = place
        slots = int32s(address)
        for i in range(start, stop):  # Until an id has its number, `inverse` holds its home.
            inverse[i] = _home(ids[i], capacity)
        for run in range(start, stop, _RUN):
            prefetch_bytes(address_of_ids + 8 * (run + _BLOCK), 8 * _RUN)
            others = _number_at_home(ids, inverse, run, min(run + _RUN, stop), slots, keys)
            while others:
                i = run + np.int64(trailing_zeros(others))
                others &= others - np.uint64(1)
                key = ids[i]
                slot = _probe(np.int64(inverse[i]), key, slots, capacity, keys)
                place = np.int64(slots[slot])
                is_new = place >> 63  # All bits or none.
                slots[slot] = inverse[i] = place + (size + 1 & is_new)
                keys[size] = key
                size -= is_new
        for place in range(known, size):
            counts[place] = 0
        for i in range(start, stop):
            counts[inverse[i]] += 1
    sizes[table] = size


@kernel
def number_ids(
    team: Team,
    id_bounds: np.ndarray,
    ids: int,
    scratch: np.ndarray,
    inverse: int,
    key_bounds: np.ndarray,
) -> int:
    """Number each table's ids from 0, and return how many keys there are in all."""
    tables, sizes = len(id_bounds) - 1, key_bounds[1:]
    _number_table(team, (0, tables), id_bounds, ids, scratch, int32s(inverse), sizes)
    key_bounds[0] = 0
    for table in range(tables):
        key_bounds[table + 1] += key_bounds[table]
    return key_bounds[tables]


@shared(grain=16384)
def _pack_ids(
    table: int,
    start: int,
    stop: int,
    id_bounds: np.ndarray,
    key_bounds: np.ndarray,
    scratch: np.ndarray,
    keys: Any,
    counts: Any,
    inverse: Any,
) -> None:
    loose_keys, loose_counts, _ = _scratch_of(table, id_bounds, scratch)
    first_id, first_key = id_bounds[table], key_bounds[table]
    for number in range(start - first_id, min(stop - first_id, key_bounds[table + 1] - first_key)):
        keys[first_key + number] = loose_keys[number]
        counts[first_key + number] = loose_counts[number]
    for i in range(start, stop):
        inverse[i] += first_key


@kernel
def pack(
    team: Team,
    id_bounds: np.ndarray,
    key_bounds: np.ndarray,
    scratch: np.ndarray,
    keys: int,
    counts: int,
    inverse: int,
) -> None:
    """Put the tables' keys and counts end to end, and number the ids accordingly."""
    results = int64s(keys), int64s(counts), int32s(inverse)
    _pack_ids(team, id_bounds, id_bounds, key_bounds, scratch, *results)


@parallel(grain=1)
def list_positions(
    _: int,
    table: int,
    __: int,
    id_bounds: np.ndarray,
    key_bounds: np.ndarray,
    counts: np.ndarray,
    inverse: np.ndarray,
    starts: np.ndarray,
    positions: np.ndarray,
) -> None:
    """Each key's cursor runs from its start to its end, which is the next key's start."""
    cursors, start = starts[1:], id_bounds[table]
    for key in range(np.uint64(key_bounds[table]), np.uint64(key_bounds[table + 1])):
        cursors[key] = start
        start += counts[key]
    for i in range(np.uint64(id_bounds[table]), np.uint64(id_bounds[table + 1])):
        number = np.uint64(inverse[i])
        positions[np.uint64(cursors[number])] = i
        cursors[number] += 1
