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

_MAX_CALIBRATION = 3.0
_MAX_NORMALIZED_ENTROPY = 1.1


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

    def find_fault(self, metrics: Mapping[str, Any]) -> str | None:
        """Say why a model with this evaluation is unfit for use, or return None if it is fit."""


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

    def find_fault(self, metrics: Mapping[str, Any]) -> str | None:
        if metrics["auc"] is None:
            return f"the evaluation rows all have the same {self.label}"
        entropy, calibration = metrics["normalized_entropy"], metrics["calibration"]
        if not 1 / _MAX_CALIBRATION <= calibration <= _MAX_CALIBRATION:
            return f"it predicts {calibration:.3g} times the real rate of {self.label}"
        if entropy > _MAX_NORMALIZED_ENTROPY:
            return (
                f"its log loss of {metrics['logloss']:,.4g} is {entropy:,.3g} times that of always "
                f"predicting the mean of {self.label}"
            )
        return None
