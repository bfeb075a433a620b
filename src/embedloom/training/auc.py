"""The area under the ROC curve, over any number of rows."""

import numpy as np

_MAX_BINS = 1 << 19
_MAX_GROUPED_ROWS = 1 << 22


def _ordered_bits(scores: np.ndarray) -> np.ndarray:
    """Integers that sort, and tie, as the float32 scores do."""
    bits = np.ascontiguousarray(scores, np.float32).view(np.int32)
    return np.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


def _scrambled(keys: np.ndarray) -> np.ndarray:
    """Distinct keys stay distinct, and runs of them spread evenly over all 64 bits."""
    return (keys.view(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)


def _run_starts(*columns: np.ndarray) -> np.ndarray:
    """Where each run of equal rows begins."""
    changed = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return np.flatnonzero(np.concatenate([[True], changed]))


class StreamingAuc:
    """AUC in bounded memory.

    Each distinct score has its own bin, which makes the result exact. When the bins become too
    many, the scores' lowest bits are dropped. The resolution so follows the scores wherever they
    crowd together, which fixed bins cannot do, and the order of arrival does not matter.
    """

    def __init__(self) -> None:
        self._dropped_bits = 0
        self._bins = [np.empty(0, np.int32)]
        self._masses = [np.empty((0, 2))]  # the weight of each bin's negatives and positives
        self._held = 0

    def add(self, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        masses = np.stack([weights * (1 - labels), weights * labels], axis=1, dtype=np.float64)
        self._append(_ordered_bits(scores) >> self._dropped_bits, masses)

    def merge(self, other: "StreamingAuc") -> None:
        self._coarsen(max(0, other._dropped_bits - self._dropped_bits))
        bins = np.concatenate(other._bins) >> (self._dropped_bits - other._dropped_bits)
        self._append(bins, np.concatenate(other._masses))

    def value(self) -> float | None:
        """None unless both labels were seen."""
        self._compact()
        negatives, positives = self._masses[0].T
        pairs = negatives.sum() * positives.sum()
        beaten = np.cumsum(negatives) - negatives / 2
        return float((positives * beaten).sum() / pairs) if pairs else None

    def _append(self, bins: np.ndarray, masses: np.ndarray) -> None:
        self._bins.append(bins)
        self._masses.append(masses)
        self._held += len(bins)
        if self._held > 2 * _MAX_BINS:
            self._compact()

    def _coarsen(self, bits: int) -> None:
        self._bins = [bins >> bits for bins in self._bins]
        self._dropped_bits += bits

    def _compact(self) -> None:
        if not self._held:
            return
        bins = np.concatenate(self._bins)
        order = np.argsort(bins, kind="stable")
        self._bins = [bins[order]]
        while len(starts := _run_starts(self._bins[0])) > _MAX_BINS:
            self._coarsen(1)
        self._bins = [self._bins[0][starts]]
        self._masses = [np.add.reduceat(np.concatenate(self._masses)[order], starts)]
        self._held = len(starts)


class GroupedAuc:
    """The mean of each group's own AUC, weighted by the group's size.

    Groups with one kind of label are left out. A group's rows may come at any time, so rows are
    kept. Beyond `_MAX_GROUPED_ROWS`, only a pseudo-random half of the groups is, and so on.
    """

    def __init__(self) -> None:
        self._halvings = 0
        self._parts: list[tuple[np.ndarray, ...]] = []
        self._held = 0

    def add(
        self, groups: np.ndarray, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> None:
        self._keep([(_scrambled(groups), _ordered_bits(scores), labels, weights)])

    def merge(self, other: "GroupedAuc") -> None:
        self._resample(max(self._halvings, other._halvings))
        self._keep(other._parts)

    def _keep(self, parts: list[tuple[np.ndarray, ...]]) -> None:
        for part in parts:
            sampled = part[0] < 2**64 >> self._halvings
            self._parts.append(tuple(column[sampled] for column in part))
            self._held += int(sampled.sum())
        if self._held > _MAX_GROUPED_ROWS:
            self._resample(self._halvings + 1)

    def _resample(self, halvings: int) -> None:
        if halvings > self._halvings:
            parts, self._parts, self._held, self._halvings = self._parts, [], 0, halvings
            self._keep(parts)

    def value(self) -> float | None:
        """None unless some group has both labels."""
        if not self._held:
            return None
        groups, scores, labels, weights = map(np.concatenate, zip(*self._parts, strict=True))
        order = np.lexsort((scores, groups))
        ties = _run_starts(groups[order], scores[order])
        positives = np.add.reduceat((weights * labels)[order], ties, dtype=np.float64)
        negatives = np.add.reduceat((weights * (1 - labels))[order], ties, dtype=np.float64)

        starts = _run_starts(groups[order[ties]])
        below = np.cumsum(negatives) - negatives
        below -= np.repeat(below[starts], np.diff(starts, append=len(ties)))
        won = np.add.reduceat(positives * (below + negatives / 2), starts)
        positive, negative = np.add.reduceat(positives, starts), np.add.reduceat(negatives, starts)
        mixed = (positive > 0) & (negative > 0)
        if not mixed.any():
            return None
        aucs = won[mixed] / (positive * negative)[mixed]
        return float(np.average(aucs, weights=(positive + negative)[mixed]))
