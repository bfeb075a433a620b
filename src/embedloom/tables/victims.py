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

from embedloom import kernels
from embedloom.kernels import layout
from embedloom.kernels.plans import bounds_of
from embedloom.tables.store import Store

_NEVER = np.iinfo(np.int64).max
_SHARE_QUEUED = 8
_FEWEST_QUEUED = 16384


class Queue:
    def __init__(self, keys: Tensor, scores: Tensor) -> None:
        self.keys, self.scores, self.start = keys, scores, 0
        self.complete_below = -_NEVER
        """Every key with a lower score is in the queue, now and after any lookups."""
        levels, counts = scores.unique_consecutive(return_counts=True)
        self.levels, self._ends = levels.cpu().numpy(), bounds_of(counts.cpu().numpy())

    def stop_after(self, score: int) -> int:
        return max(int(self._ends[self.levels.searchsorted(score, "right")]), self.start)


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
    rows: Tensor
    places: Tensor

    def ranking(self) -> Tensor:
        """(score, key hash) for each, to compare with other ranks' candidates."""
        hashes = kernels.on(self.rows.device).hash_keys(self.queue.keys[self.places])
        return torch.stack([self.queue.scores[self.places], hashes ^ ~_NEVER], dim=1)


def find_candidates(demands: Sequence[Demand]) -> list[Candidates]:
    """The stores are on one device."""
    queues = [demand.store.queues.get(demand.by_count) or _empty(demand) for demand in demands]
    found = _walk(demands, queues, [queue.complete_below - 1 for queue in queues])
    for number, (demand, queue) in enumerate(zip(demands, queues, strict=True)):
        enough = 0 < demand.wanted == len(found[number].rows)
        if not enough and queue.complete_below <= demand.highest_score:
            fresh = demand.store.queues[demand.by_count] = _scan(demand)
            found[number] = _walk([demand], [fresh], [_NEVER])[0]
    return found


def take(found: Sequence[Candidates], counts: Sequence[int]) -> Tensor:
    """The rows of the first `count` of each, end to end. They leave their queues."""
    taken = [(part, count) for part, count in zip(found, counts, strict=True) if count]
    if not taken:
        return found[0].rows[:0]
    lasts = torch.stack([part.places[count - 1] for part, count in taken]).tolist()
    for (part, _), last in zip(taken, lasts, strict=True):
        part.queue.start = last + 1
    return torch.cat([part.rows[:count] for part, count in taken])


def _empty(demand: Demand) -> Queue:
    none = torch.empty(0, dtype=torch.int64, device=demand.store.device)
    return Queue(none, none)


def _walk(demands: Sequence[Demand], queues: list[Queue], limits: list[int]) -> list[Candidates]:
    records = []
    for demand, queue, limit in zip(demands, queues, limits, strict=True):
        stop = queue.stop_after(min(limit, demand.highest_score))
        wanted = min(demand.wanted or _NEVER, stop - queue.start)
        addresses = demand.store.address, queue.keys.data_ptr(), queue.scores.data_ptr()
        records.append((*addresses, queue.start, stop, demand.by_count, wanted))
    device = demands[0].store.device
    taken = kernels.on(device).take_candidates(np.array(records, layout.QUEUE), device)
    return [Candidates(queue, *part) for queue, part in zip(queues, taken, strict=True)]


def _scan(demand: Demand) -> Queue:
    store, ops = demand.store, kernels.on(demand.store.device)
    scores = ops.score_rows(store.address, len(store), demand.by_count, store.device)
    if demand.spared is not None:
        spared = store.find(demand.spared.to(store.device))
        scores.index_fill_(0, spared[spared != layout.NO_ROW], _NEVER)

    size = max(len(store) // _SHARE_QUEUED, 2 * demand.wanted, _FEWEST_QUEUED)
    cutoff = ops.nth_lowest(scores, size) if size < len(store) else _NEVER
    cutoff = min(cutoff if demand.wanted else max(cutoff, demand.highest_score), _NEVER - 1)
    low = ops.select(scores <= cutoff, np.array([0, len(store)]))
    rows = low.places[: low.known_bounds.get()[1]]
    keys, scores = store.columns["key"].gather(rows), scores.index_select(0, rows)
    order = ops.order_victims(scores, keys)
    queue = Queue(keys.index_select(0, order), scores.index_select(0, order))

    later = demand.next_time
    if demand.by_count:
        lowest = int(queue.levels[0]) if len(rows) else 0
        later += min(demand.least_count, (lowest >> layout.TIME_BITS) + 1) << layout.TIME_BITS
    queue.complete_below = min(cutoff + 1, later)
    return queue
