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
        """Return the first label's metrics, and under `labels` those of each."""
        labels = {label: metrics.compute() for label, metrics in self.by_label.items()}
        return {**next(iter(labels.values())), "labels": labels}


class BinaryMetrics:
    """AUC, log loss, calibration and normalized entropy for labels of 0 and 1.

    Args:
        grouped: Compute grouped AUC too.
    """

    def __init__(self, *, grouped: bool = False) -> None:
        self._auc = StreamingAuc()
        self._grouped_auc = GroupedAuc() if grouped else None
        self._sums = _Sums(4)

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
        weights = _checked_weights(logits, weights)
        self._auc.add(logits, labels, weights)
        if self._grouped_auc is not None and groups is not None:
            self._grouped_auc.add(groups, logits, labels, weights)

        logits = logits.astype(np.float64)
        softplus = np.logaddexp(0, logits)
        scores, losses = np.exp(logits - softplus), softplus - labels * logits
        self._sums.add(weights, 1.0, labels, scores, losses)

    def merge(self, other: "BinaryMetrics") -> None:
        self._auc.merge(other._auc)
        if self._grouped_auc is not None and other._grouped_auc is not None:
            self._grouped_auc.merge(other._grouped_auc)
        self._sums.merge(other._sums)

    def compute(self) -> dict[str, float | None]:
        """Return the metrics. One that the rows do not define (AUC with no positive) is None."""
        weight, positive, predicted, loss = map(float, self._sums.totals)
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
        return result | {"rows": self._sums.rows}


class RegressionMetrics:
    """RMSE, MAE and R² for a quantity, with its mean and deviation.

    Args:
        center: A value near the mean. Squares are summed around it, to keep their precision.
        amounts: Compute calibration and the normalized Gini coefficient too.
    """

    def __init__(self, *, center: float = 0.0, amounts: bool = False) -> None:
        self._center, self._sums = center, _Sums(6)
        # How well the scores order the amounts, and how well the amounts themselves do.
        self._orders = [StreamingAuc(), StreamingAuc()] if amounts else []
        self._lowest, self._highest = math.inf, -math.inf

    def add(
        self,
        scores: np.ndarray,
        labels: np.ndarray,
        weights: np.ndarray | None = None,
        groups: np.ndarray | None = None,
    ) -> None:
        """Add rows, given as arrays of one length. No metric here reads `groups`.

        Raises:
            Diverged: If a score is not finite.
        """
        weights, labels = _checked_weights(scores, weights), labels.astype(np.float64)
        errors, centered = scores - labels, labels - self._center
        self._sums.add(weights, 1.0, labels, centered**2, scores, errors**2, np.abs(errors))
        self._lowest = labels.min(initial=self._lowest)
        self._highest = labels.max(initial=self._highest)
        for order, values in zip(self._orders, (scores, labels), strict=False):
            order.add_masses(values, weights, weights * labels.clip(min=0))

    def merge(self, other: "RegressionMetrics") -> None:
        self._sums.merge(other._sums)
        self._lowest = min(self._lowest, other._lowest)
        self._highest = max(self._highest, other._highest)
        for order, others in zip(self._orders, other._orders, strict=True):
            order.merge(others)

    def compute(self) -> dict[str, float | None]:
        """Return the metrics. One that the rows do not define (R² of a constant) is None."""
        weight, *totals = self._sums.totals
        mean, spread, predicted, squared, absolute = (float(t / (weight or 1)) for t in totals)
        varies = self._lowest < self._highest
        variance = max(spread - (mean - self._center) ** 2, 0.0) if varies else 0.0
        result = {
            "rmse": math.sqrt(squared),
            "mae": absolute,
            "r2": 1 - squared / variance if variance else None,
            "mean": mean,
            "deviation": math.sqrt(variance),
        }
        if self._orders:
            own, best = (2 * (order.value() or 0.5) - 1 for order in self._orders)
            result["calibration"] = predicted / mean if mean > 0 else None
            result["gini"] = own / best if variance and best else None
        return (result if weight else dict.fromkeys(result)) | {"rows": self._sums.rows}


class _Sums:
    """Weighted sums. They are exact, so that it does not matter which rank added which rows."""

    def __init__(self, count: int) -> None:
        self.rows, self.totals = 0, [Fraction()] * count

    def add(self, weights: np.ndarray, *terms: np.ndarray | float) -> None:
        self._add(len(weights), [Fraction(float((weights * term).sum())) for term in terms])

    def merge(self, other: "_Sums") -> None:
        self._add(other.rows, other.totals)

    def _add(self, rows: int, totals: list[Fraction]) -> None:
        self.rows += rows
        self.totals = [own + more for own, more in zip(self.totals, totals, strict=True)]


def _checked_weights(scores: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    if not np.isfinite(scores).all():
        raise Diverged("the model gave a score that is not finite: training has diverged")
    return np.ones(len(scores)) if weights is None else weights.astype(np.float64)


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
        self.add_masses(scores, weights * (1 - labels), weights * labels)

    def add_masses(self, scores: np.ndarray, negative: np.ndarray, positive: np.ndarray) -> None:
        """Add rows that each count as so much of a negative and so much of a positive."""
        masses = np.stack([negative, positive], axis=1, dtype=np.float64)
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
