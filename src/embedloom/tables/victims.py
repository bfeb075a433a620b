"""Finds the keys that are next to go, in order of (score, key hash), without a scan each step.

One scan queues the lowest eighth of a store. Scores only rise, so a queued key is either still as
it was, and then in its right place, or is passed over. The queue is trusted only below the lowest
score that a later lookup could give.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from embedloom.kernels import layout
from embedloom.kernels.cpu import memory
from embedloom.kernels.cpu import victims as kernels
from embedloom.tables.store import Store

_NEVER = np.iinfo(np.int64).max
_SHARE_QUEUED = 8
_FEWEST_QUEUED = 16384


@dataclass(slots=True)
class Queue:
    keys: np.ndarray
    scores: np.ndarray
    complete_below: int
    """Every key with a lower score is in the queue, now and after any lookups."""
    start: int = 0


@dataclass(slots=True)
class Demand:
    """Asks for the `wanted` lowest keys of a store, or else for all up to `highest_score`."""

    store: Store
    by_count: bool
    next_time: int
    """The earliest time that a later lookup can give a key."""
    least_count: int
    """The lowest count that a key can enter with."""
    spared: Tensor | None
    wanted: int = 0
    highest_score: int = _NEVER - 1


@dataclass(slots=True)
class Candidates:
    queue: Queue
    rows: np.ndarray
    places: np.ndarray

    def ranking(self) -> np.ndarray:
        """(score, key hash) for each, to compare with other ranks' candidates."""
        hashes = _hashes(self.queue.keys[self.places]).view(np.int64)
        return np.column_stack([self.queue.scores[self.places], hashes ^ ~_NEVER])

    def take(self, count: int) -> np.ndarray:
        """The rows of the first `count`, which leave the queue."""
        if count:
            self.queue.start = int(self.places[count - 1]) + 1
        return self.rows[:count]


def find_candidates(demands: Sequence[Demand]) -> list[Candidates]:
    queues = [demand.store.queues.get(demand.by_count) or _empty_queue() for demand in demands]
    found = _walk(demands, queues, [queue.complete_below - 1 for queue in queues])
    for number, (demand, queue) in enumerate(zip(demands, queues, strict=True)):
        enough = 0 < demand.wanted == len(found[number].rows)
        if not enough and queue.complete_below <= demand.highest_score:
            fresh = demand.store.queues[demand.by_count] = _scan(demand)
            found[number] = _walk([demand], [fresh], [_NEVER])[0]
    return found


def _empty_queue() -> Queue:
    return Queue(np.empty(0, np.int64), np.empty(0, np.int64), -_NEVER)


def _walk(demands: Sequence[Demand], queues: list[Queue], limits: list[int]) -> list[Candidates]:
    records, size = [], 0
    for demand, queue, limit in zip(demands, queues, limits, strict=True):
        stop = int(queue.scores.searchsorted(min(limit, demand.highest_score), "right"))
        stop = max(stop, queue.start)
        wanted = min(demand.wanted or _NEVER, stop - queue.start)
        addresses = demand.store.address, queue.keys.ctypes.data, queue.scores.ctypes.data
        records.append((*addresses, queue.start, stop, demand.by_count, wanted, size, 0))
        size += wanted
    walks = np.array(records, layout.QUEUE)
    rows, places = np.empty(size, np.int64), np.empty(size, np.int64)
    kernels.take_candidates(len(walks), walks, rows, places)
    spans = zip(queues, walks["first_result"].tolist(), walks["taken"].tolist(), strict=True)
    return [Candidates(queue, rows[at : at + n], places[at : at + n]) for queue, at, n in spans]


def _scan(demand: Demand) -> Queue:
    store = demand.store
    scores = memory.empty(len(store), dtype=torch.int64).numpy()
    kernels.score_rows(len(store), store.address, demand.by_count, scores)
    if demand.spared is not None:
        spared = store.find(demand.spared).numpy()
        scores[spared[spared != layout.NO_ROW]] = _NEVER

    size = max(len(store) // _SHARE_QUEUED, 2 * demand.wanted, _FEWEST_QUEUED)
    cutoff = int(np.partition(scores, size)[size]) if size < len(store) else _NEVER
    cutoff = min(cutoff if demand.wanted else max(cutoff, demand.highest_score), _NEVER - 1)
    rows = (scores <= cutoff).nonzero()[0]
    keys, scores = store.columns["key"].gather(torch.from_numpy(rows)).numpy(), scores[rows]
    lowest = int(scores.min()) if len(scores) else 0

    order = _hashes(keys).argsort()
    above_lowest = (scores - lowest)[order]
    # NumPy sorts 16-bit integers by radix, in linear time.
    narrow = above_lowest.astype(np.min_scalar_type(above_lowest.max(initial=0)))
    order = order[narrow.argsort(kind="stable")]

    later = demand.next_time
    if demand.by_count:
        later += min(demand.least_count, (lowest >> layout.TIME_BITS) + 1) << layout.TIME_BITS
    return Queue(keys[order], scores[order], min(cutoff + 1, later))


def _hashes(keys: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(keys), np.uint64)
    kernels.hash_keys(len(keys), keys, hashes)
    return hashes
