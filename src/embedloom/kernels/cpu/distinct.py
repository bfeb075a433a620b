"""Finds each table's distinct keys, in order of first appearance, and where each one occurs."""

from typing import Any

import numpy as np

from embedloom.kernels.cpu.hashing import mix64
from embedloom.kernels.cpu.jit import helper
from embedloom.kernels.cpu.pointers import address_of, prefetch
from embedloom.kernels.cpu.threads import parallel

SLOTS_PER_ID = 4
_SLOTS_IN_CACHE = 1 << 16


@helper
def _home(key: int, capacity: Any) -> Any:
    # The low half of the hash: the high bits choose the rank, so they are alike on an owner.
    return (mix64(key) & np.uint64(0xFFFFFFFF)) * capacity >> np.uint64(32)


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
    first, last = np.uint64(id_bounds[table]), np.uint64(id_bounds[table + 1])
    one = np.uint64(1)  # Unsigned indices spare Numba's check for negative ones.
    slots = scratch[SLOTS_PER_ID * id_bounds[table] : SLOTS_PER_ID * id_bounds[table + 1]]
    capacity = np.uint64(len(slots))
    for i in range(capacity):
        slots[i] = -1
    end = first
    for i in range(first, last):
        if capacity > _SLOTS_IN_CACHE:
            coming = ids[min(i + np.uint64(16), last - one)]
            prefetch(address_of(slots) + 4 * np.int64(_home(coming, capacity)))
        key = ids[i]
        slot = _home(key, capacity)
        while slots[slot] >= 0 and keys[np.uint64(slots[slot])] != key:
            slot = slot + one if slot + one < capacity else np.uint64(0)
        if slots[slot] < 0:
            slots[slot] = end
            keys[end] = key
            counts[end] = 0
            end += one
        place = np.uint64(slots[slot])
        counts[place] += 1
        inverse[i] = place - first
    sizes[table] = end - first


@parallel(grain=1)
def pack(
    _: int,
    table: int,
    __: int,
    id_bounds: np.ndarray,
    key_bounds: np.ndarray,
    loose_keys: np.ndarray,
    cursors: np.ndarray,
    keys: np.ndarray,
    counts: np.ndarray,
    inverse: np.ndarray,
    starts: np.ndarray,
    positions: np.ndarray,
) -> None:
    """Close the gaps between tables, and list each key's positions if there is room for them."""
    first_id, first_key = id_bounds[table], key_bounds[table]
    start = first_id
    for number in range(key_bounds[table + 1] - first_key):
        loose, packed = np.uint64(first_id + number), np.uint64(first_key + number)
        keys[packed] = loose_keys[loose]
        counts[packed] = cursors[loose]
        starts[packed] = cursors[loose] = start
        start += counts[packed]
    for i in range(np.uint64(first_id), np.uint64(id_bounds[table + 1])):
        if len(positions):
            loose = np.uint64(first_id + inverse[i])
            positions[np.uint64(cursors[loose])] = i
            cursors[loose] += 1
        inverse[i] += first_key
