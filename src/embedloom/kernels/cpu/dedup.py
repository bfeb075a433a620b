"""Finds each table's distinct keys, in order of first appearance, and where each one occurs."""

from typing import Any

import numpy as np

from embedloom.kernels.cpu.hashing import mix64
from embedloom.kernels.cpu.jit import helper
from embedloom.kernels.cpu.pointers import address_of, prefetch
from embedloom.kernels.cpu.threads import parallel

SLOTS_PER_ID = 4
_FIRST_SLOTS = 1 << 15
_BLOCK = 1024


@helper
def _home(key: int, slots: np.ndarray) -> Any:
    # The low half of the hash: the high bits choose the rank, so they are alike on an owner.
    return (mix64(key) & np.uint64(0xFFFFFFFF)) * np.uint64(len(slots)) >> np.uint64(32)


@helper
def _probe(slot: Any, key: int, slots: np.ndarray, keys: np.ndarray) -> Any:
    """From `slot` on, the one that has the key's place among `keys`, or else an empty one."""
    one = np.uint64(1)  # Unsigned indices spare Numba's check for negative ones.
    while slots[slot] >= 0 and keys[np.uint64(slots[slot])] != key:
        slot = slot + one if slot + one < np.uint64(len(slots)) else np.uint64(0)
    return slot


@parallel(grain=1)
def number_ids(
    _: int,
    table: int,
    __: int,
    id_bounds: np.ndarray,
    ids: np.ndarray,
    scratch: np.ndarray,
    keys: np.ndarray,
    counts: np.ndarray,
    inverse: np.ndarray,
    sizes: np.ndarray,
) -> None:
    """Number one table's ids from 0. Its keys and counts land where its ids start."""
    first, last = id_bounds[table], id_bounds[table + 1]
    room = scratch[SLOTS_PER_ID * first : SLOTS_PER_ID * last]
    keys, counts, slots, size = keys[first:last], counts[first:last], room[:0], 0
    for start in range(first, last, _BLOCK):
        block = range(np.uint64(start), np.uint64(min(start + _BLOCK, last)))
        # The hash set grows with the distinct keys, and so stays in the cache if it can.
        if len(slots) < min(len(room), 3 * (size + _BLOCK)):
            slots = room[: max(_FIRST_SLOTS, 4 * len(slots))]
            for slot in range(np.uint64(len(slots))):
                slots[slot] = -1
            for place in range(np.uint64(size)):
                slots[_probe(_home(keys[place], slots), keys[place], slots, keys)] = place
        for i in block:  # Until an id has its number, `inverse` holds its home.
            inverse[i] = home = _home(ids[i], slots)
            prefetch(address_of(slots) + 4 * np.int64(home))
        for i in block:
            slot = _probe(np.uint64(np.uint32(inverse[i])), ids[i], slots, keys)
            if slots[slot] < 0:
                slots[slot] = size
                keys[np.uint64(size)], counts[np.uint64(size)] = ids[i], 0
                size += 1
            inverse[i] = slots[slot]
        for i in block:
            counts[np.uint64(inverse[i])] += 1
    sizes[table] = size


@parallel(grain=1)
def pack(
    _: int,
    table: int,
    __: int,
    id_bounds: np.ndarray,
    key_bounds: np.ndarray,
    loose_keys: np.ndarray,
    loose_counts: np.ndarray,
    keys: np.ndarray,
    counts: np.ndarray,
    inverse: np.ndarray,
) -> None:
    """Close the gaps between tables."""
    first_id, first_key = id_bounds[table], key_bounds[table]
    for number in range(key_bounds[table + 1] - first_key):
        loose, packed = np.uint64(first_id + number), np.uint64(first_key + number)
        keys[packed], counts[packed] = loose_keys[loose], loose_counts[loose]
    for i in range(np.uint64(first_id), np.uint64(id_bounds[table + 1])):
        inverse[i] += first_key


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
