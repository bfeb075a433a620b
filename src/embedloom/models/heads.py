"""Heads: what one output of a model means. A head owns its loss, its metrics and its scores."""

import math
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from embedloom.data import Batch
from embedloom.errors import InputError
from embedloom.models.metrics import BinaryMetrics, Metrics

# Rows of one class are no accident if this many of the other were expected.
_EXPECTED_OF_A_CLASS = 5
_DIVERGED_LOGLOSS = 2 * math.log(2)
_CALIBRATION_DRIFT = 2.0
_LEAST_ENTROPY_MARGIN = 0.02


class Head(Protocol):
    """Gives meaning to one output of a model, which its methods take as float32 [rows].

    A head has no weights: the layers that compute the output belong to the model.
    """

    label: str
    """The column that the output predicts."""
    objective: str
    """The metric that picks the best checkpoint."""
    higher_is_better: bool
    """The direction of `objective`."""

    def loss(self, output: Tensor, batch: Batch) -> Tensor:
        """Return the loss summed over the batch's rows, with their sample weights."""

    def predict(self, output: Tensor) -> np.ndarray:
        """Return the scores that users get, as float32 [rows]."""

    def new_metrics(self) -> Metrics:
        """Return empty metrics."""

    def update_metrics(self, metrics: Any, output: Tensor, batch: Batch) -> None:
        """Add the batch's rows to `metrics`, which came from `new_metrics`."""

    def find_fault(
        self, metrics: Mapping[str, Any], earlier: Mapping[str, Any] | None, same_rows: bool
    ) -> str | None:
        """Say why a model is clearly worse than an earlier one, or return None if it is not.

        Args:
            metrics: The model's evaluation, with `rows`.
            earlier: That of a model that was accepted, if there is one.
            same_rows: Whether both were measured on the same rows.
        """

    def find_label_fault(
        self, rows: int, label_sum: float, earlier: Mapping[str, Any] | None
    ) -> str | None:
        """Say why training rows with this sum of labels cannot teach the model, if they cannot."""


class BinaryHead:
    """A label of 0 or 1. The output is its logit, and the score is its probability.

    Args:
        label: The label's column.
        grouped: Report grouped AUC too.
        keep_negatives: The share of the rows with label 0 that training sees.
    """

    objective = "auc"
    higher_is_better = True

    def __init__(self, label: str, *, grouped: bool = False, keep_negatives: float = 1.0) -> None:
        self.label, self._grouped = label, grouped
        # Downsampling negatives raises the odds of a positive by a known factor. With that added in
        # the loss, the model learns the true odds, and its scores need no correction.
        self._logit_shift = -math.log(keep_negatives)

    def loss(self, output: Tensor, batch: Batch) -> Tensor:
        logits = output + self._logit_shift if self._logit_shift else output
        labels = batch.label(self.label)
        return binary_cross_entropy_with_logits(logits, labels, batch.weights, reduction="sum")

    def predict(self, output: Tensor) -> np.ndarray:
        logits = output.cpu().numpy().astype(np.float64)
        if np.isnan(logits).any():
            raise InputError("the model gave a score that is not a number")
        return np.exp(-np.logaddexp(0, -logits)).astype(np.float32)

    def new_metrics(self) -> BinaryMetrics:
        return BinaryMetrics(grouped=self._grouped)

    def update_metrics(self, metrics: BinaryMetrics, output: Tensor, batch: Batch) -> None:
        columns = (output, batch.label(self.label), batch.weights, batch.groups)
        arrays: list[Any] = [None if column is None else column.cpu().numpy() for column in columns]
        metrics.add(*arrays)

    def find_fault(
        self, metrics: Mapping[str, Any], earlier: Mapping[str, Any] | None, same_rows: bool
    ) -> str | None:
        rows, rate, logloss = metrics["rows"], metrics["base_rate"], metrics["logloss"]
        if earlier is None:
            if logloss is not None and logloss > _DIVERGED_LOGLOSS:
                return f"it has diverged, to a log loss of {logloss:,.4g}"
            return None
        if rate in (0, 1) and "base_rate" in earlier and _expects_both(rows, rate, earlier):
            return f"the evaluation rows are of one class only: {self.label} is always {rate:g}"
        entropy, before = metrics["normalized_entropy"], earlier.get("normalized_entropy")
        if entropy is None or before is None:
            return None

        noise = (rows * min(rate, 1 - rate)) ** -0.5
        calibration = metrics["calibration"]
        drift = _log_error(calibration) - _log_error(earlier["calibration"])
        margin = max(_LEAST_ENTROPY_MARGIN, noise)
        if entropy > max(1, before + margin):
            return (
                f"its log loss of {logloss:,.4g} is {entropy:,.3g} times that of the base rate, "
                f"and its calibration is {calibration:.3g}"
            )
        if drift > math.log(_CALIBRATION_DRIFT) + noise:
            return f"its calibration has collapsed to {calibration:.3g} times the real rate"
        if same_rows and entropy > before + max(margin, (1 - before) / 2):
            return (
                f"its normalized entropy rose from {before:.3f} to {entropy:.3f}, which is over "
                "half of the way to the base rate's"
            )
        return None

    def find_label_fault(
        self, rows: int, label_sum: float, earlier: Mapping[str, Any] | None
    ) -> str | None:
        if rows and label_sum in (0, rows) and _expects_both(rows, label_sum / rows, earlier):
            value = f"{self.label} is always {label_sum / rows:g}"
            return f"the training rows are of one class only: {value}"
        return None


def _expects_both(rows: int, label: float, earlier: Mapping[str, Any] | None) -> bool:
    """Whether so many rows with that one label are too many for chance."""
    rate = earlier.get("base_rate") if earlier else None
    return rate is None or rows * abs(rate - label) >= _EXPECTED_OF_A_CLASS


def _log_error(calibration: float) -> float:
    return abs(math.log(calibration)) if calibration else math.inf
