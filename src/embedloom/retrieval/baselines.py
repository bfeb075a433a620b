"""Popularity and item-kNN, measured on the same users as the model."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from embedloom.kernels.cpu.jit import kernel
from embedloom.retrieval.datasets import TrainingEvents
from embedloom.retrieval.histories import Histories, concat_ranges
from embedloom.retrieval.metrics import TOP, TopKMetrics

RECENT = 10
"""Item-kNN looks at this many of a user's latest events."""
_RECENCY, _STEPS = 0.7, 5
_MOST_PAIRS, _NEIGHBOURS = 1 << 21, (16, 256)


class ItemKNN:
    """Counts which items follow each other within five steps, and keeps the strongest pairs."""

    def __init__(self, events: TrainingEvents) -> None:
        self._count = count = len(events.counts)
        self._scales = np.maximum(events.counts, 1) ** -0.5
        self._most = int(np.clip(_MOST_PAIRS // count, *_NEIGHBOURS))
        self._pairs, self._weights = np.empty(0, np.int64), np.empty(0)
        for users in events:
            self._add(users)
        self._prune(self._most)
        sources, self.neighbours = np.divmod(self._pairs, count)
        self.weights = self._weights * self._scales[sources] * self._scales[self.neighbours]
        self.bounds = sources.searchsorted(np.arange(count + 1))

    def _add(self, users: Histories) -> None:
        owners, leaves = users.pairs()
        pairs, weights = [self._pairs], [self._weights]
        for step in range(1, _STEPS + 1):
            all_pairs = leaves[:-step] * self._count + leaves[step:]
            own, counts = np.unique(all_pairs[owners[:-step] == owners[step:]], return_counts=True)
            pairs.append(own)
            weights.append(counts / step)
        self._pairs, self._weights = _sum_by(np.concatenate(pairs), np.concatenate(weights))
        if len(self._pairs) > max(2 * _MOST_PAIRS, 4 * self._most * self._count):
            self._prune(2 * self._most)

    def _prune(self, most: int) -> None:
        sources, targets = np.divmod(self._pairs, self._count)
        strengths = self._weights * self._scales[targets]
        order = np.argsort(sources + 1 / (2 + strengths), kind="stable")
        kept = np.sort(order[np.arange(len(order)) - sources.searchsorted(sources) < most])
        self._pairs, self._weights = self._pairs[kept], self._weights[kept]


def _sum_by(keys: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(keys, kind="stable")  # Quick, since the keys are a few sorted runs.
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    return keys[order[starts]], np.add.reduceat(values[order], starts)


def measure_baselines(
    events: TrainingEvents, batches: Iterable[Any], exclude_seen: int
) -> dict[str, Any]:
    """Return the metrics of `popularity` and `item_knn` on batches of held-out users."""
    count, knn = len(events.counts), ItemKNN(events)
    popular = np.argsort(-events.counts, kind="stable")[: TOP + exclude_seen]
    lengths = {"popularity": 0, "item_knn": RECENT}
    metrics = {name: TopKMetrics(count) for name in lengths}
    for batch in batches:
        seen = batch.histories.latest(exclude_seen)
        for name, length in lengths.items():
            top = _top(knn, popular, batch.histories.latest(length), seen)
            metrics[name].add(top, batch.targets)
    return {name: own.compute() for name, own in metrics.items()}


def _top(knn: ItemKNN, popular: np.ndarray, recent: Histories, seen: Histories) -> np.ndarray:
    """Each user's best neighbours of their recent items, and after those the popular ones."""
    lengths = recent.stops - recent.starts
    ages = np.repeat(lengths, lengths) - 1 - concat_ranges(0 * lengths, lengths)[0]
    widest = int(np.diff(knn.bounds).max()) * int(lengths.max(initial=0)) + len(popular)
    leaves, scores = np.full((len(recent), widest), -1), np.zeros((len(recent), widest), np.float32)
    _score_candidates(
        (recent.starts, recent.stops, recent.leaves, _RECENCY**ages),
        (seen.starts, seen.stops, seen.leaves),
        (knn.bounds, knn.neighbours, knn.weights),
        popular,
        np.zeros(len(knn.bounds) - 1, np.int64),
        leaves,
        scores,
    )
    best = np.argpartition(-scores, min(TOP, widest) - 1)[:, :TOP]
    best = np.take_along_axis(best, np.argsort(-np.take_along_axis(scores, best, 1)), 1)
    return np.take_along_axis(leaves, best, 1)


@kernel
def _score_candidates(
    recent: Any,
    seen: Any,
    knn: Any,
    popular: np.ndarray,
    columns: np.ndarray,
    leaves: np.ndarray,
    scores: np.ndarray,
) -> None:
    """`columns` is all 0 between users. It holds 1 + a candidate's column, or -1 if it was seen."""
    starts, stops, items, factors = recent
    bounds, neighbours, weights = knn
    for user in range(len(starts)):
        for event in range(seen[0][user], seen[1][user]):
            columns[seen[2][event]] = -1
        used = 0
        for place in range(len(popular)):
            if columns[popular[place]] == 0:
                leaves[user, used], scores[user, used] = popular[place], 1e-9 / (1 + place)
                used += 1
                columns[popular[place]] = used
        for event in range(starts[user], stops[user]):
            for pair in range(bounds[items[event]], bounds[items[event] + 1]):
                leaf = neighbours[pair]
                if columns[leaf] == 0:
                    leaves[user, used] = leaf
                    used += 1
                    columns[leaf] = used
                if columns[leaf] > 0:
                    scores[user, columns[leaf] - 1] += factors[event] * weights[pair]
        for column in range(used):
            columns[leaves[user, column]] = 0
        for event in range(seen[0][user], seen[1][user]):
            columns[seen[2][event]] = 0
