"""Finds the rows to evict: in one pass over a store, or in a queue of cached candidates."""

from typing import Any

import numpy as np

from embedloom.kernels.cpu.hashing import mix64
from embedloom.kernels.cpu.index import find_rows, row_of
from embedloom.kernels.cpu.jit import helper, kernel
from embedloom.kernels.cpu.pointers import (
    address_of,
    entry_at,
    int64s,
    open_pages,
    row_address,
    stack_memory,
    store_at,
)
from embedloom.kernels.cpu.threads import Team, parallel, shared
from embedloom.kernels.layout import MOST_COUNTED, NO_ROW, TIME_BITS

_DIGIT_BITS = 11
DIGITS = 1 << _DIGIT_BITS
_WINDOW = 512
_SAMPLED = 256
_HIGHEST = (1 << 63) - 1
_TOP_BIT = np.uint64(1 << 63)  # Flipping it gives signed words the order of unsigned ones.
_window = stack_memory(8 * _WINDOW)
_counters = stack_memory(8 * DIGITS)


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
def _distance(low: Any, high: Any) -> Any:
    """Unsigned, since that of two hashes may overflow int64."""
    return np.uint64(high) - np.uint64(low)


@helper
def _lowest_and_span(values: Any, size: int) -> tuple[Any, Any]:
    low = high = values[0]
    for i in range(size):
        low, high = min(low, values[i]), max(high, values[i])
    return low, _distance(low, high)


@helper
def _shift_below(span: Any, limit: int) -> Any:
    """The least shift to the right that brings `span` below `limit`."""
    shift = np.uint64(0)
    while np.uint64(span) >> shift >= np.uint64(limit):
        shift += np.uint64(1)
    return shift


@helper
def _nth_lowest(values: Any, size: int, number: int, spare: Any) -> int:
    """Keep only the values with the answer's leading digit, in `spare`, until all are alike."""
    counts = int64s(_counters())
    low, span = _lowest_and_span(values, size)
    while span:
        digits = min(DIGITS, size)
        shift, digit, kept = _shift_below(span, digits), 0, 0
        for i in range(digits):
            counts[i] = 0
        for i in range(size):
            counts[_distance(low, values[i]) >> shift] += 1
        while number >= counts[digit]:
            number -= counts[digit]
            digit += 1
        if not shift:
            return low + digit
        for i in range(size):
            spare[kept] = value = values[i]
            kept += np.int64(_distance(low, value) >> shift) == digit
        values, size = spare, kept
        low, span = _lowest_and_span(values, size)
    return low


@kernel
def nth_lowest(size: int, scores: int, number: int, spare: np.ndarray) -> int:
    return _nth_lowest(int64s(scores), size, number, int64s(address_of(spare)))


@helper
def _guess_cutoff(store: Any, by_count: bool, wanted: int, spare: Any) -> int:
    """From a sample, a score that very likely has `wanted` rows at or below it, and few more."""
    number = _SAMPLED * wanted // store.size * 5 // 4 + 8
    if number >= _SAMPLED or store.size < 4 * _SAMPLED:
        return _HIGHEST
    entries, sample = open_pages(store.entries), int64s(_window())
    for i in range(_SAMPLED):
        sample[i] = _score(entry_at(row_address(entries, store.size * i // _SAMPLED)), by_count)
    return _nth_lowest(sample, _SAMPLED, number, spare)


@helper
def _rows_up_to(
    store: Any, by_count: bool, cutoff: int, spared: int, rows: Any, scores: Any
) -> int:
    entries, size = open_pages(store.entries), 0
    for first in range(0, store.size, 1 << entries[1]):
        address = row_address(entries, first)
        for row in range(first, min(first + (1 << entries[1]), store.size)):
            score = _score(entry_at(address), by_count)
            rows[size], scores[size] = row, score
            size += (score <= cutoff) & (row != spared)
            address += entries[2]
    return size


@shared(grain=1)
def _find_lowest(
    _: int,
    number: int,
    __: int,
    limits: np.ndarray,
    bounds: np.ndarray,
    starts: np.ndarray,
    room: int,
    victims: Any,
) -> None:
    limit, end, wanted = limits[number], bounds[number], bounds[number + 1] - bounds[number]
    if not wanted:
        return
    store, by_count, own = store_at(limit.store), limit.by_count != 0, room + 8 * starts[number]
    rows, scores, spare = int64s(own), int64s(own + 8 * store.size), int64s(own + 16 * store.size)
    spared = row_of(store, limit.padding_key) if limit.padded else NO_ROW
    size, cutoff = 0, _guess_cutoff(store, by_count, wanted, spare)
    while size < wanted:
        size, cutoff = _rows_up_to(store, by_count, cutoff, spared, rows, scores), _HIGHEST

    # The rows below the last score that is wanted all go, and those at it go by their hashes.
    cutoff, tied = _nth_lowest(scores, size, wanted - 1, spare), 0
    for i in range(size):
        victims[end] = rows[tied] = rows[i]
        end += scores[i] < cutoff
        tied += scores[i] == cutoff
    entries, hashes = open_pages(store.entries), scores
    for i in range(tied):
        hashes[i] = mix64(entry_at(row_address(entries, rows[i])).key) ^ _TOP_BIT
    cutoff, i = _nth_lowest(hashes, tied, bounds[number + 1] - end - 1, spare), 0
    while end < bounds[number + 1]:
        victims[end] = rows[i]
        end += hashes[i] <= cutoff
        i += 1


@kernel
def count_victims(
    limits: np.ndarray, most_scanned: int, smallest: int, bounds: np.ndarray, starts: np.ndarray
) -> bool:
    """Lay out the victims of each `LIMIT`, and the room for finding them.

    A store gets none if it has over `smallest` rows, and over `most_scanned` for each victim.
    Returns whether any is left over its limit.
    """
    bounds[0] = starts[0] = 0
    is_left = False
    for number in range(len(limits)):
        limit = limits[number]
        size = store_at(limit.store).size
        wanted = size - limit.kept if size > limit.most else 0
        if wanted and size > max(smallest, most_scanned * wanted):
            is_left, wanted = True, 0
        bounds[number + 1] = bounds[number] + wanted
        starts[number + 1] = starts[number] + (3 * size if wanted else 0)
    return is_left


@kernel
def find_victims(
    team: Team,
    limits: np.ndarray,
    bounds: np.ndarray,
    starts: np.ndarray,
    room: np.ndarray,
    victims: np.ndarray,
) -> None:
    """Find each store's lowest rows by score and key hash, in one pass over it and in no order."""
    rows = int64s(address_of(victims))
    _find_lowest(team, (0, len(limits)), limits, bounds, starts, address_of(room), rows)


@kernel
def order_by_hash(keys: np.ndarray, room: np.ndarray, order: np.ndarray) -> None:
    """Deal the hashes into about as many buckets, which leaves few for insertion sort to move.

    `room` is uint64 [3, len(keys) + 1].
    """
    size, one = len(keys), np.uint64(1)
    hashes, dealt, starts = room[0, :size], room[1], room[2]
    for i in range(size):
        hashes[i] = mix64(keys[i])
    low, span = _lowest_and_span(hashes, size)  # A rank's hashes have their top bits in common.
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
    low, differing = _lowest_and_span(scores, len(scores))[0], 0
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
