"""Scores and orders rows for eviction, and checks that cached candidates are still valid."""

from typing import Any

import numpy as np

from embedloom.kernels.cpu.hashing import mix64
from embedloom.kernels.cpu.index import find_rows
from embedloom.kernels.cpu.jit import helper, kernel
from embedloom.kernels.cpu.pointers import (
    entry_at,
    int64s,
    open_pages,
    row_address,
    stack_memory,
    store_at,
)
from embedloom.kernels.cpu.threads import parallel
from embedloom.kernels.layout import MOST_COUNTED, NO_ROW, TIME_BITS

_DIGIT_BITS = 11
DIGITS = 1 << _DIGIT_BITS
_WINDOW = 512
_window = stack_memory(8 * _WINDOW)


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


@helper
def _lowest_and_span(values: np.ndarray) -> tuple[Any, Any]:
    low = high = values[0]
    for i in range(len(values)):
        low, high = min(low, values[i]), max(high, values[i])
    return low, high - low


@helper
def _shift_below(span: Any, limit: int) -> Any:
    """The least shift to the right that brings `span` below `limit`."""
    shift = np.uint64(0)
    while np.uint64(span) >> shift >= np.uint64(limit):
        shift += np.uint64(1)
    return shift


@kernel
def nth_lowest(scores: np.ndarray, number: int, counts: np.ndarray) -> int:
    """Narrow the range that holds the answer, a digit at a time. `counts` is room for `DIGITS`."""
    low, span = _lowest_and_span(scores)
    while span:
        shift, digit = _shift_below(span, DIGITS), 0
        counts[:] = 0
        for i in range(len(scores)):
            above = np.uint64(scores[i] - low)
            if above <= np.uint64(span):
                counts[above >> shift] += 1
        while number >= counts[digit]:
            number -= counts[digit]
            digit += 1
        skipped = digit << np.int64(shift)
        low, span = low + skipped, min(span - skipped, (1 << np.int64(shift)) - 1)
    return low


@kernel
def order_by_hash(keys: np.ndarray, room: np.ndarray, order: np.ndarray) -> None:
    """Deal the hashes into about as many buckets, which leaves few for insertion sort to move.

    `room` is uint64 [3, len(keys) + 1].
    """
    size, one = len(keys), np.uint64(1)
    hashes, dealt, starts = room[0, :size], room[1], room[2]
    for i in range(size):
        hashes[i] = mix64(keys[i])
    low, span = _lowest_and_span(hashes)  # A rank's hashes have their top bits in common.
    shift = _shift_below(span, max(size, 2))
    starts[:] = 0
    for i in range(size):
        starts[(hashes[i] - low >> shift) + one] += one
    for i in range(size):
        starts[i + 1] += starts[i]
    for i in range(size):
        bucket = hashes[i] - low >> shift
        dealt[starts[bucket]], order[starts[bucket]] = hashes[i], i
        starts[bucket] += one
    for i in range(1, size):
        value, number, place = dealt[i], order[i], i
        while place and dealt[place - 1] > value:
            dealt[place], order[place] = dealt[place - 1], order[place - 1]
            place -= 1
        dealt[place], order[place] = value, number


@kernel
def order_by_score(
    scores: np.ndarray, order: np.ndarray, spare: np.ndarray, starts: np.ndarray
) -> None:
    """Sort `order` by its scores, keeping ties as they are. `starts` is room for `DIGITS`."""
    low, differing = _lowest_and_span(scores)[0], 0
    for i in range(len(scores)):
        differing |= scores[i] - low
    for shift in range(0, 63, _DIGIT_BITS):
        if differing >> shift & DIGITS - 1:
            starts[:] = 0
            for i in range(len(scores)):
                starts[np.uint64(scores[i] - low >> shift & DIGITS - 1)] += 1
                spare[i] = order[i]
            start = 0
            for digit in range(DIGITS):
                starts[digit], start = start, start + starts[digit]
            for number in spare:
                own = np.uint64(scores[np.uint64(number)] - low >> shift & DIGITS - 1)
                order[np.uint64(starts[own])] = number
                starts[own] += 1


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
    scores, entries, found = int64s(queue.scores), open_pages(store.entries), int64s(_window())
    place, end, last = queue.start, firsts[number], firsts[number] + queue.wanted
    while place < queue.stop and end < last:
        size = min(queue.stop - place, last - end, _WINDOW)
        find_rows(store, int64s(queue.keys + 8 * place), found, 0, size)
        for i in range(size):
            entry = entry_at(row_address(entries, max(found[i], 0)))
            rows[end], places[end] = found[i], place + i
            end += (found[i] != NO_ROW) & (scores[place + i] == _score(entry, queue.by_count != 0))
        place += size
    counts[number] = end - firsts[number]
