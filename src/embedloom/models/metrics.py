"""Metrics that accumulate over batches in bounded memory, and merge over ranks."""

import math
from fractions import Fraction
from typing import Any, Protocol, Self

import numpy as np

from embedloom.errors import Diverged

_MAX_BINS = 1 << 19
_MAX_GROUPED_ROWS = 1 << 22


class Metrics(Protocol):
    """The metrics of the rows seen so far. They are pickled to travel between ranks."""

    def merge(self, other: Self) -> None:
        """Add the rows that `other` has seen."""

    def compute(self) -> dict[str, Any]:
        """Return the metrics by name."""


class LabelMetrics:
    """The metrics of each of a model's labels."""

    def __init__(self, by_label: dict[str, Metrics]) -> None:
        self.by_label = by_label

    def merge(self, other: "LabelMetrics") -> None:
        for label, metrics in self.by_label.items():
            metrics.merge(other.by_label[label])

    def compute(self) -> dict[str, Any]:
        """Return the first label's metrics. If there are several, `labels` has those of each."""
        labels = {label: metrics.compute() for label, metrics in self.by_label.items()}
        first, *others = labels.values()
        return {**first, "labels": labels} if others else first


class BinaryMetrics:
    """AUC, log loss, calibration and normalized entropy for labels of 0 and 1.

    Args:
        grouped: Compute grouped AUC too.
    """

    def __init__(self, *, grouped: bool = False) -> None:
        self._auc = StreamingAuc()
        self._grouped_auc = GroupedAuc() if grouped else None
        # Exact sums, so that it does not matter which rank added which rows.
        self._sums = dict.fromkeys(["weight", "positive", "predicted", "loss"], Fraction())

    def add(
        self,
        logits: np.ndarray,
        labels: np.ndarray,
        weights: np.ndarray | None = None,
        groups: np.ndarray | None = None,
    ) -> None:
        """Add rows, given as arrays of one length.

        Raises:
            Diverged: If a logit is not finite.
        """
        if not np.isfinite(logits).all():
            raise Diverged("the model gave a score that is not finite: training has diverged")
        weights = np.ones(len(labels)) if weights is None else weights.astype(np.float64)
        self._auc.add(logits, labels, weights)
        if self._grouped_auc is not None and groups is not None:
            self._grouped_auc.add(groups, logits, labels, weights)

        logits = logits.astype(np.float64)
        softplus = np.logaddexp(0, logits)
        scores, losses = np.exp(logits - softplus), softplus - labels * logits
        terms: list[np.ndarray | float] = [1.0, labels, scores, losses]
        for name, term in zip(self._sums, terms, strict=True):
            self._sums[name] += Fraction(float((weights * term).sum()))

    def merge(self, other: "BinaryMetrics") -> None:
        self._auc.merge(other._auc)
        if self._grouped_auc is not None and other._grouped_auc is not None:
            self._grouped_auc.merge(other._grouped_auc)
        for name, value in other._sums.items():
            self._sums[name] += value

    def compute(self) -> dict[str, float | None]:
        """Return the metrics. One that the rows do not define (AUC with no positive) is None."""
        weight, positive, predicted, loss = map(float, self._sums.values())
        entropy = -sum(
            part * math.log(part / weight) for part in (positive, weight - positive) if part
        )
        result = {
            "auc": self._auc.value(),
            "logloss": loss / weight if weight else None,
            "calibration": predicted / positive if positive else None,
            "normalized_entropy": loss / entropy if entropy else None,
            "base_rate": positive / weight if weight else None,
        }
        if self._grouped_auc is not None:
            result["grouped_auc"] = self._grouped_auc.value()
        return result


class StreamingAuc:
    """AUC in bounded memory.

    Each distinct score has its own bin, which makes the result exact. When the bins become too
    many, the scores' lowest bits are dropped. Unlike fixed bins, these stay fine wherever the
    scores crowd together, and the order of arrival does not matter.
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
        """Return the AUC, or None unless both labels were seen."""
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

    Groups with one kind of label are left out. A group's rows may come at any time, so all rows are
    kept. Each time that they exceed `_MAX_GROUPED_ROWS`, a pseudo-random half of the groups is
    dropped.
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
        """Return the grouped AUC, or None unless some group has both labels."""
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
