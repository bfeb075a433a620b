"""Finds each table's distinct keys, in order of first appearance, and where each one occurs."""

from typing import Any

import numpy as np

from embedloom.kernels.cpu.jit import helper, kernel
from embedloom.kernels.cpu.pointers import (
    address_of,
    choose,
    int32s,
    int64s,
    prefetch_bytes,
    stack_memory,
)
from embedloom.kernels.cpu.threads import Team, parallel, shared

_SLOTS_PER_ID = 4
SCRATCH_PER_ID = 3 + _SLOTS_PER_ID
"""In int32: room for a key and its count, and the slots of a hash set."""

_FIRST_SLOTS = 1 << 15
_BLOCK = 1024
_RUN = 256
_first_slots = stack_memory(4 * _FIRST_SLOTS)
_per_id_of_run = stack_memory(4 * _RUN)


@helper
def _product(word: Any, factor: int) -> Any:
    """The low halves' product, which vector units make in one instruction."""
    return (word & np.uint64(0xFFFFFFFF)) * np.uint64(np.uint32(factor))


@helper
def _home(key: int, capacity: int) -> Any:
    """This hash is never stored, and takes a third of the time of `mix64`."""
    word, half = np.uint64(key), np.uint64(32)
    mixed = _product(word, 0x9E3779B1) + _product(word >> half, 0x85EBCA77)
    return np.int64(_product(_product(mixed ^ mixed >> half, 0xC2B2AE3D), capacity) >> half)


@helper
def _probe(slot: Any, key: int, slots: Any, capacity: int, keys: Any) -> int:
    """From `slot` on, the one that has the key's place among `keys`, or else an empty one."""
    # One test for both, so that the processor has only collisions to foresee.
    while choose(slots[slot] < 0, key, keys[slots[slot]]) != key:
        slot = slot + 1 if slot + 1 < capacity else 0
    return slot


@helper
def _number_run(
    ids: Any, inverse: Any, count: int, slots: Any, capacity: int, keys: Any, size: int
) -> int:
    """Number up to `_RUN` ids, given `size` keys so far. Returns how many there are then."""
    homes, others, num_others = int32s(_per_id_of_run()), int32s(_per_id_of_run()), 0
    for i in range(count):
        homes[i] = _home(ids[i], capacity)
    for i in range(count):
        inverse[i] = slots[homes[i]]
    for i in range(count):  # Most ids find their key at home, and those take no branch.
        others[num_others] = i
        num_others += (inverse[i] < 0) | (keys[inverse[i]] != ids[i])
    for number in range(num_others):
        i = others[number]
        slot = _probe(np.int64(homes[i]), ids[i], slots, capacity, keys)
        is_new = slots[slot] < 0
        slots[slot] = inverse[i] = choose(is_new, size, slots[slot])
        keys[size] = ids[i]
        size += is_new
    return size


@helper
def _scratch_of(table: int, id_bounds: np.ndarray, scratch: np.ndarray) -> tuple[Any, Any, int]:
    """Where a table's keys and their counts are before they are packed, and its hash set.

    An empty slot holds -1. The keys come after the sets, so that `keys[-1]` can be read.
    """
    base, size, first = address_of(scratch), id_bounds[len(id_bounds) - 1], id_bounds[table]
    keys = base + 4 * _SLOTS_PER_ID * size
    counts = int32s(keys + 8 * size + 4 * first)
    return int64s(keys + 8 * first), counts, base + 4 * _SLOTS_PER_ID * first


@shared(grain=1)
def _number_table(
    _: int,
    table: int,
    __: int,
    id_bounds: np.ndarray,
    ids: int,
    scratch: np.ndarray,
    inverse: int,
    sizes: np.ndarray,
) -> None:
    first, last = id_bounds[table], id_bounds[table + 1]
    keys, counts, room = _scratch_of(table, id_bounds, scratch)
    most, capacity, address, size = _SLOTS_PER_ID * (last - first), 0, room, 0
    for start in range(first, last, _BLOCK):
        stop, known = min(start + _BLOCK, last), size
        # The hash set grows with the distinct keys, and so stays in the cache if it can.
        if capacity < min(most, 6 * (size + _BLOCK)):
            capacity = min(max(_FIRST_SLOTS, 16 * capacity), most)
            address = _first_slots() if capacity <= _FIRST_SLOTS else room
            for slot in range(capacity):
                int32s(address)[slot] = -1
            for place in range(size):
                key, slots = keys[place], int32s(address)
                slots[_probe(_home(key, capacity), key, slots, capacity, keys)] = place
        for run in range(start, stop, _RUN):
            prefetch_bytes(ids + 8 * (run + _RUN), 8 * _RUN)
            own = int64s(ids + 8 * run), int32s(inverse + 4 * run), min(_RUN, stop - run)
            size = _number_run(*own, int32s(address), capacity, keys, size)
        for place in range(known, size):
            counts[place] = 0
        for i in range(start, stop):
            counts[int32s(inverse)[i]] += 1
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
    _number_table(team, (0, tables), id_bounds, ids, scratch, inverse, sizes)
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
