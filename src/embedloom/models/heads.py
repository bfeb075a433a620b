"""Heads: what one output of a model means. A head owns its loss, its metrics and its scores.

Every loss is a negative log-likelihood in nats, whatever the label's unit. So the losses of several
labels can be added up, and a spend in cents does not swamp a click.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, huber_loss

from embedloom.data import Batch, Column, DataConfig, LabelConfig, Schema
from embedloom.data.names import match
from embedloom.errors import InputError
from embedloom.models.metrics import BinaryMetrics, RegressionMetrics

# Rows of one class are no accident if this many of the other were expected.
_EXPECTED_OF_A_CLASS = 5
_DIVERGED_LOGLOSS = 2 * math.log(2)
_DIVERGED_DEVIATIONS = 3.0
_CALIBRATION_DRIFT = 2.0
_ODDS_DRIFT = 3.0
_LEAST_AUC_MARGIN = 0.02
_SHIFTED_VARIANCE = 0.125
_LEAST_ENTROPY_MARGIN = 0.02
_LEAST_VARIANCE_MARGIN = 0.05
_OUTLIER_DEVIATIONS = 8.0
_DISPERSIONS = 0.1, 1000.0
_REFUND_FLOOR = 0.3
_LARGEST_LOG_AMOUNT = 30.0


class Head(ABC):
    """Gives meaning to one output of a model, which its methods take as float32 [rows].

    A head has no weights: the layers that compute the output belong to the model.

    Args:
        schema: The columns.
        label: The one that the output predicts.
        config: Has the label's weight, and says how training downsamples the rows.
    """

    objective: str
    """The metric that picks the best checkpoint."""
    higher_is_better: bool
    """The direction of `objective`."""

    def __init__(self, schema: Schema, label: Column, config: DataConfig) -> None:
        self.label, self.meaning = label.name, label.label
        key = match([label.name], list(config.labels)).get(label.name, "")
        self.weight = config.labels.get(key, LabelConfig()).weight
        self._grouped = bool(schema.group)
        self._may_be_unknown = self.meaning.empty == "unknown" or self.meaning.unknown is not None
        self._first_label, self._keep_negatives = schema.labels[0], config.keep_negatives

    def loss(self, output: Tensor, batch: Batch) -> Tensor:
        """Return the weighted loss, summed over the rows whose label is known."""
        labels, weights = batch.label(self.label), batch.weights
        if self._may_be_unknown:
            labels, weights = labels.nan_to_num(), _times(weights, ~labels.isnan())
        if self._keep_negatives < 1:
            # Each row that downsampling kept stands for those like it that it dropped.
            downsampled = batch.label(self._first_label) == 0
            weights = _times(weights, torch.where(downsampled, 1 / self._keep_negatives, 1.0))
        loss = self._summed_loss(output, labels, weights)
        return loss if self.weight == 1 else self.weight * loss

    def predict(self, output: Tensor) -> np.ndarray:
        """Return the scores that users get, as float32 [rows]: the label's expected value."""
        values = output.cpu().numpy().astype(np.float64)
        if np.isnan(values).any():
            raise InputError("the model gave a score that is not a number")
        return self._scores(values).astype(np.float32)

    def update_metrics(self, metrics: Any, output: Tensor, batch: Batch) -> None:
        """Add the rows whose label is known to `metrics`, which came from `new_metrics`."""
        labels = batch.label(self.label).cpu().numpy()
        known = ~np.isnan(labels)
        weights, groups = (
            None if column is None else column.cpu().numpy()[known]
            for column in (batch.weights, batch.groups)
        )
        metrics.add(self._measured(output.cpu().numpy()[known]), labels[known], weights, groups)

    @abstractmethod
    def new_metrics(self) -> BinaryMetrics | RegressionMetrics:
        """Return empty metrics."""

    @abstractmethod
    def find_fault(
        self, metrics: Mapping[str, Any], earlier: Mapping[str, Any] | None, same_rows: bool
    ) -> str | None:
        """Say why a model is clearly worse than an earlier one, or return None if it is not.

        Args:
            metrics: The model's evaluation on this label, with `rows`.
            earlier: That of a model that was accepted, if there is one.
            same_rows: Whether both were measured on the same rows.
        """

    @abstractmethod
    def find_shift(
        self, before: Mapping[str, Any], after: Mapping[str, Any], factor: float
    ) -> str | None:
        """Say why new rows' labels contradict what a model has learned, if they do.

        Training adapts the model to such rows, so it would pass an evaluation on their like.

        Args:
            before: The model's evaluation on the rows that it knew.
            after: That on the new rows, before it has learned from them.
            factor: By how much the label's mean may move.
        """

    @abstractmethod
    def find_label_fault(
        self, rows: int, label_sum: float, earlier: Mapping[str, Any] | None
    ) -> str | None:
        """Say why training rows with this sum of labels cannot teach the model, if they cannot."""

    @abstractmethod
    def _summed_loss(self, output: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor: ...

    @abstractmethod
    def _scores(self, output: np.ndarray) -> np.ndarray: ...

    def _measured(self, output: np.ndarray) -> np.ndarray:
        """What the metrics take for an output."""
        return self._scores(output.astype(np.float64))


class BinaryHead(Head):
    """A label of 0 or 1. The output is its logit, and the score is its probability."""

    objective = "auc"
    higher_is_better = True

    def __init__(self, schema: Schema, label: Column, config: DataConfig) -> None:
        super().__init__(schema, label, config)
        self._logit_shift = 0.0
        if self.label == self._first_label:
            # Downsampling raises this label's odds by a known factor. Adding that in the loss
            # teaches the true odds, with less noise than weights would.
            self._logit_shift, self._keep_negatives = -math.log(self._keep_negatives), 1.0

    def new_metrics(self) -> BinaryMetrics:
        return BinaryMetrics(grouped=self._grouped)

    def find_fault(
        self, metrics: Mapping[str, Any], earlier: Mapping[str, Any] | None, same_rows: bool
    ) -> str | None:
        rows, rate, logloss = metrics["rows"], metrics["base_rate"], metrics["logloss"]
        if earlier is None:
            if logloss is not None and logloss > _DIVERGED_LOGLOSS + _EXPECTED_OF_A_CLASS / rows:
                return f"it has diverged, to a log loss of {logloss:,.4g}"
            return None
        comparable = earlier.get("base_rate") is not None
        if rate in (0, 1) and comparable and _expects_both(rows, rate, earlier):
            return f"the evaluation rows are of one class only: {self.label} is always {rate:g}"
        entropy, before = metrics["normalized_entropy"], earlier.get("normalized_entropy")
        if entropy is None or before is None:
            return None

        noise = (rows * min(rate, 1 - rate)) ** -0.5
        calibration = metrics["calibration"]
        drift = _log_error(calibration) - _log_error(earlier["calibration"])
        # On other rows the two measures err independently, so they differ more by chance.
        margin = max(_LEAST_ENTROPY_MARGIN, noise if same_rows else 2 * noise)
        if not same_rows and _ranks_at_random(metrics, earlier):
            return (
                f"its AUC fell from {earlier['auc']:.3f} to {metrics['auc']:.3f}, as if "
                f"{self.label} no longer belonged to its rows"
            )
        if entropy > max(1, before + margin):
            return (
                f"its log loss of {logloss:,.4g} is {entropy:,.3g} times that of the base rate, "
                f"and its calibration is {calibration:.3g}"
            )
        if drift > math.log(_CALIBRATION_DRIFT) + noise:
            return f"its calibration has collapsed to {calibration:.3g} times the real rate"
        # A model learns a broken day's rate at once, and then looks calibrated on that day.
        if comparable and _odds_moved(metrics, earlier):
            return f"the rate of {self.label} moved from {earlier['base_rate']:.3g} to {rate:.3g}"
        if same_rows and entropy > before + max(margin, (1 - before) / 2):
            return (
                f"its normalized entropy rose from {before:.3f} to {entropy:.3f}, which is over "
                "half of the way to the base rate's"
            )
        return None

    def find_shift(
        self, before: Mapping[str, Any], after: Mapping[str, Any], factor: float
    ) -> str | None:
        old, new = before.get("base_rate"), after["base_rate"]
        if old is None or new is None or old in (0, 1):
            return None
        if new in (0, 1):
            if after["rows"] * abs(old - new) >= factor**2 * _EXPECTED_OF_A_CLASS:
                return f"the new rows are of one class only: {self.label} is always {new:g}"
            return None
        margin = _LEAST_AUC_MARGIN + 3 * (12 * after["rows"] * new * (1 - new)) ** -0.5
        if after["auc"] < 0.5 - margin and before["auc"] > 0.5 + _LEAST_AUC_MARGIN:
            return (
                f"the model ranks the new rows backwards, with an AUC of {after['auc']:.3f} after "
                f"{before['auc']:.3f}, as if the values of {self.label} were swapped"
            )
        noise = math.hypot(*((own["rows"] * own["base_rate"]) ** -0.5 for own in (before, after)))
        # A rate that moves with the features is no surprise to the model.
        unforeseen = _log_error(after["calibration"]) > math.log(factor) / 2
        if unforeseen and _log_error(new / old) > math.log(factor) + 2 * noise:
            return (
                f"the rate of {self.label} moved from {old:.3g} to {new:.3g}, which left the "
                f"model's calibration at {after['calibration']:.3g}"
            )
        return None

    def find_label_fault(
        self, rows: int, label_sum: float, earlier: Mapping[str, Any] | None
    ) -> str | None:
        if rows and label_sum in (0, rows) and _expects_both(rows, label_sum / rows, earlier):
            value = f"{self.label} is always {label_sum / rows:g}"
            return f"the training rows are of one class only: {value}"
        return None

    def _summed_loss(self, output: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        logits = output + self._logit_shift if self._logit_shift else output
        return binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")

    def _scores(self, output: np.ndarray) -> np.ndarray:
        return np.exp(-np.logaddexp(0, -output))

    def _measured(self, output: np.ndarray) -> np.ndarray:
        return output


class RegressionHead(Head):
    """A quantity such as a rating. The output is in deviations from its mean, with a squared loss.

    Far out the loss turns linear, so that one wild value cannot wreck the model.
    """

    objective = "rmse"
    higher_is_better = False

    def new_metrics(self) -> RegressionMetrics:
        return RegressionMetrics(center=self.meaning.mean)

    def find_fault(
        self, metrics: Mapping[str, Any], earlier: Mapping[str, Any] | None, same_rows: bool
    ) -> str | None:
        rows, rmse, deviation = metrics["rows"], metrics["rmse"], metrics["deviation"]
        if rmse is None:
            return None
        # A few rows of a skewed label can have far less spread than the label has.
        scale = max(deviation, self.meaning.deviation)
        if earlier is None or earlier["rmse"] is None:
            shift = abs(metrics["mean"] - self.meaning.mean)
            diverged = rmse > _DIVERGED_DEVIATIONS * scale + shift
            return f"it has diverged, to an RMSE of {rmse:,.4g}" if diverged else None
        if not deviation and _expects_others(rows, metrics["mean"], earlier):
            value = f"{self.label} is always {metrics['mean']:g}"
            return f"the evaluation rows have one value only: {value}"

        # The squared error beyond that of a constant: -1 for a perfect model, 0 for a useless one.
        excess, before = (
            (own["rmse"] ** 2 - own["deviation"] ** 2) / scale**2 for own in (metrics, earlier)
        )
        margin = max(_LEAST_VARIANCE_MARGIN, 3 * rows**-0.5)
        if excess > max(0, before) + margin:
            return f"its RMSE of {rmse:,.4g} is above the {deviation:,.4g} of a constant"
        if same_rows and excess > before + max(margin, -before / 2):
            return (
                f"its RMSE rose from {earlier['rmse']:,.4g} to {rmse:,.4g}, which is over half of "
                "the way to a constant's"
            )
        return None

    def find_shift(
        self, before: Mapping[str, Any], after: Mapping[str, Any], factor: float
    ) -> str | None:
        if before["rmse"] is None or after["rmse"] is None:
            return None
        scale = max(after["deviation"], self.meaning.deviation)
        old, new = (
            (own["rmse"] ** 2 - own["deviation"] ** 2) / scale**2 for own in (before, after)
        )
        if new > max(0, old) + factor * _SHIFTED_VARIANCE + 5 * after["rows"] ** -0.5:
            return (
                f"the model has an RMSE of {after['rmse']:,.4g} on the new rows, where a constant "
                f"has {after['deviation']:,.4g}, as if {self.label} had changed its meaning"
            )
        return None

    def find_label_fault(
        self, rows: int, label_sum: float, earlier: Mapping[str, Any] | None
    ) -> str | None:
        if label_sum == 0 and earlier and earlier["mean"] is not None:
            mean, deviation = earlier["mean"], earlier["deviation"]
            # Gains and losses can add up to 0 too, but not this far from their mean.
            if mean and rows * mean**2 >= (_EXPECTED_OF_A_CLASS * deviation) ** 2:
                return f"the training rows have one value only: {self.label} is always 0"
        return None

    def _summed_loss(self, output: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        targets = (labels - self.meaning.mean) / self.meaning.deviation
        return _times(weights, huber_loss(output, targets, "none", _OUTLIER_DEVIATIONS)).sum()

    def _scores(self, output: np.ndarray) -> np.ndarray:
        return self.meaning.mean + self.meaning.deviation * output


class TweedieHead(RegressionHead):
    """A skewed amount that may mostly be 0, such as a spend, with Tweedie's loss of power 1.5.

    The output is the log of the expected amount over the label's mean. Unlike a squared loss on
    the amount's log, this gives scores that add up to the real total.
    """

    def __init__(self, schema: Schema, label: Column, config: DataConfig) -> None:
        super().__init__(schema, label, config)
        self._unit = _unit(label)
        self._dispersion = float(np.clip((label.label.deviation / self._unit) ** 2, *_DISPERSIONS))

    def new_metrics(self) -> RegressionMetrics:
        return RegressionMetrics(center=self.meaning.mean, amounts=True)

    def find_fault(
        self, metrics: Mapping[str, Any], earlier: Mapping[str, Any] | None, same_rows: bool
    ) -> str | None:
        if fault := super().find_fault(metrics, earlier, same_rows):
            return fault
        calibration = metrics["calibration"]
        if calibration is None or earlier is None or earlier["calibration"] is None:
            return None
        spread = max(self._dispersion**0.5, metrics["deviation"] / metrics["mean"])
        drift = _log_error(calibration) - _log_error(earlier["calibration"])
        if drift > math.log(_CALIBRATION_DRIFT) + 3 * spread * metrics["rows"] ** -0.5:
            return f"its calibration has collapsed to {calibration:.3g} times the real total"
        return None

    def find_shift(
        self, before: Mapping[str, Any], after: Mapping[str, Any], factor: float
    ) -> str | None:
        if before["calibration"] and after["calibration"]:
            spreads = (
                own["deviation"] / own["mean"] / own["rows"] ** 0.5 for own in (before, after)
            )
            moved = _log_error(after["mean"] / before["mean"]) - 3 * math.hypot(*spreads)
            if min(moved, 2 * _log_error(after["calibration"])) > math.log(factor):
                return (
                    f"the mean of {self.label} moved from {before['mean']:,.4g} to "
                    f"{after['mean']:,.4g}, which the model did not foresee"
                )
        return super().find_shift(before, after, factor)

    def _summed_loss(self, output: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        amounts, root = labels / self._unit, (output / 2).exp()
        losses = (root - amounts.relu().sqrt()).square() / root
        # A refund pulls the score down as an amount pulls it up, but only down to a floor.
        refunds = (-amounts).relu() * (1 / _REFUND_FLOOR - 1 / root.clamp(min=_REFUND_FLOOR))
        return _times(weights, losses + refunds).sum() * (2 / self._dispersion)

    def _scores(self, output: np.ndarray) -> np.ndarray:
        return self._unit * np.exp(output.clip(max=_LARGEST_LOG_AMOUNT))


_HEADS: dict[str, type[Head]] = {
    "binary": BinaryHead,
    "regression": RegressionHead,
    "tweedie": TweedieHead,
}


def build_heads(schema: Schema, config: DataConfig) -> list[Head]:
    """Return a head of the right kind for each of the schema's labels, in their order."""
    return [_HEADS[label.label.kind](schema, label, config) for label in schema.label_columns]


def priors(labels: Sequence[Column]) -> Tensor:
    """Return, as [labels], the output at which each head predicts its label's mean."""
    means = [own.label.mean if own.label.kind == "binary" else 0 for own in labels]
    return torch.tensor([mean if 0 < mean < 1 else 0.5 for mean in means]).logit()


def targets(labels: Sequence[Column], values: Tensor) -> tuple[Tensor, Tensor]:
    """Put labels on a scale of about 1, so that averages of them make good features.

    Args:
        labels: `schema.label_columns`.
        values: `batch.labels`.

    Returns:
        The targets and a mask of the known ones, each [rows, labels]. An unknown target is 0. A
        binary label stays as it is, a quantity is in deviations from its mean, and an amount
        becomes log(1 + amount / mean). None is beyond ±8.
    """
    columns = []
    for own, column in zip(labels, values.view(len(values), len(labels)).unbind(1), strict=True):
        if own.label.kind == "regression":
            column = (column - own.label.mean) / own.label.deviation
        elif own.label.kind == "tweedie":
            column = (column.clamp(min=0) / _unit(own)).log1p()
        columns.append(column)
    joined = torch.stack(columns, dim=1).clamp(-_OUTLIER_DEVIATIONS, _OUTLIER_DEVIATIONS)
    return joined.nan_to_num(), ~joined.isnan()


def _unit(amount: Column) -> float:
    """The amount's mean, or 1 if none of the sampled rows had any."""
    return amount.label.mean or 1.0


def _times(weights: Tensor | None, factors: Tensor) -> Tensor:
    return factors.float() if weights is None else weights * factors


def _expects_others(rows: int, value: float, earlier: Mapping[str, Any]) -> bool:
    """Whether so many rows with that one value are too many for chance."""
    # By Cauchy-Schwarz, at least this share of the earlier rows had another value.
    offset, variance = (earlier["mean"] - value) ** 2, earlier["deviation"] ** 2
    return offset > 0 and rows * offset / (offset + variance) >= _EXPECTED_OF_A_CLASS


def _expects_both(rows: int, label: float, earlier: Mapping[str, Any] | None) -> bool:
    """Whether so many rows with that one label are too many for chance."""
    rate = earlier.get("base_rate") if earlier else None
    return rate is None or rows * abs(rate - label) >= _EXPECTED_OF_A_CLASS


def _odds_moved(*evaluations: Mapping[str, Any]) -> bool:
    rates = [own["base_rate"] for own in evaluations]
    now, before = (math.log(rate / (1 - rate)) for rate in rates)
    variance = sum(
        1 / (own["rows"] * r * (1 - r)) for own, r in zip(evaluations, rates, strict=True)
    )
    return abs(now - before) > math.log(_ODDS_DRIFT) + 3 * math.sqrt(variance)


def _ranks_at_random(metrics: Mapping[str, Any], earlier: Mapping[str, Any]) -> bool:
    """Whether three quarters of an AUC's gain over chance are gone, and by more than chance."""
    rate, rows = metrics["base_rate"], min(metrics["rows"], earlier["rows"])
    margin = _LEAST_AUC_MARGIN + 3 * (6 * rows * rate * (1 - rate)) ** -0.5
    return earlier["auc"] - metrics["auc"] > max(margin, 0.75 * (earlier["auc"] - 0.5))


def _log_error(calibration: float) -> float:
    return abs(math.log(calibration)) if calibration else math.inf
