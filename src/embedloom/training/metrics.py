"""How well scores predict labels of 0 and 1."""

import math
from fractions import Fraction

import numpy as np

from embedloom.errors import InputError
from embedloom.training.auc import GroupedAuc, StreamingAuc


class BinaryMetrics:
    """AUC, log loss, calibration and normalized entropy; with `grouped`, grouped AUC too."""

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
        if not np.isfinite(logits).all():
            raise InputError(
                "the model gave a score that is not finite: training has diverged. "
                "Lower dense.lr or sparse.lr, or set train.clip_norm"
            )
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
        """A metric is None where the rows do not define it, as AUC with no positive."""
        weight, positive, predicted, loss = map(float, self._sums.values())
        entropy = -sum(
            part * math.log(part / weight) for part in (positive, weight - positive) if part
        )
        result = {
            "auc": self._auc.value(),
            "logloss": loss / weight if weight else None,
            "calibration": predicted / positive if positive else None,
            "normalized_entropy": loss / entropy if entropy else None,
        }
        if self._grouped_auc is not None:
            result["grouped_auc"] = self._grouped_auc.value()
        return result
