"""Scores rows for eviction, and checks that cached eviction candidates are still valid."""

from typing import Any

import numpy as np

from embedloom.kernels.cpu.index import prefetch_entry, prefetch_slot, row_of
from embedloom.kernels.cpu.jit import helper
from embedloom.kernels.cpu.pointers import entry_at, int64s, open_pages, row_address, store_at
from embedloom.kernels.cpu.threads import parallel
from embedloom.kernels.layout import MOST_COUNTED, NO_ROW, TIME_BITS


@helper
def _score(entry: Any, by_count: bool) -> int:
    return entry.last_seen + (min(entry.count, MOST_COUNTED) << TIME_BITS if by_count else 0)


@parallel(grain=16384)
def score_rows(
    _: int, start: int, stop: int, store_address: int, by_count: bool, scores: np.ndarray
) -> None:
    entries = open_pages(store_at(store_address).entries)
    for row in range(start, stop):
        scores[row] = _score(entry_at(row_address(entries, row)), by_count)


@parallel(grain=1)
def take_candidates(
    _: int,
    number: int,
    __: int,
    queues: np.ndarray,
    firsts: np.ndarray,
    rows: np.ndarray,
    places: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Walk one `QUEUE` for keys that still have their queued score, and note row and place."""
    queue = queues[number]
    store = store_at(queue.store)
    keys, scores, entries = int64s(queue.keys), int64s(queue.scores), open_pages(store.entries)
    place, last, taken = queue.start, queue.stop - 1, 0
    while place <= last and taken < queue.wanted:
        prefetch_slot(store, keys[min(place + 16, last)])
        prefetch_entry(store, keys[min(place + 8, last)])
        row = row_of(store, keys[place])
        if row != NO_ROW and scores[place] == _score(
            entry_at(row_address(entries, row)), queue.by_count != 0
        ):
            rows[firsts[number] + taken], places[firsts[number] + taken] = row, place
            taken += 1
        place += 1
    counts[number] = taken
