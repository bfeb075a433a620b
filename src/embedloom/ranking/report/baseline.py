"""The simple model that a run's page puts beside the real one: a bias for each id, added up."""

import numpy as np
import pyarrow as pa

from embedloom.data import Batch
from embedloom.kernels.cpu.jit import kernel

_SWEEPS = 3
# Earlier columns hide a part of what a later one says, so its estimate is too low.
_LEAST_VARIANCE = 0.03
_QUANTILES = np.arange(1, 12) / 12
_LARGEST_STEP = 2.0
_RARE_VALUE = 5.0


def baseline_scores(train: Batch, rows: Batch, binary: dict[str, bool]) -> np.ndarray:
    """Fit logistic or linear regression on the ids and the binned numbers, and score other rows.

    Args:
        train: The rows to fit.
        rows: The rows to score.
        binary: For each label, whether it is 0 or 1.

    Returns:
        The scores as [labels, rows].
    """
    columns = [
        _numbered(*keys) for keys in zip(train.ids.numpy().T, rows.ids.numpy().T, strict=True)
    ]
    # A number that has buckets is among the ids already.
    for name in (name for name in train.names.numbers if name not in train.names.ids):
        ours, theirs = train.number(name).numpy(), rows.number(name).numpy()
        bounds = np.unique(np.quantile(ours[:: len(ours) // 4096 + 1], _QUANTILES))
        columns.append(_numbered(bounds.searchsorted(ours), bounds.searchsorted(theirs)))
    # What a column of few values can explain should not be left to the noise of rare ids.
    columns.sort(key=lambda column: column[0])
    weights = np.ones(len(train)) if train.weights is None else train.weights.double().numpy()
    return np.stack(
        [
            _fit_and_score(columns, train.label(label).numpy(), weights, is_binary, len(rows))
            for label, is_binary in binary.items()
        ]
    )


def _numbered(ours: np.ndarray, theirs: np.ndarray) -> tuple[int, np.ndarray, np.ndarray]:
    """The count of distinct values in both, and the number of each row's value."""
    encoded = pa.array(np.concatenate([ours, theirs])).dictionary_encode()
    numbers = encoded.indices.to_numpy()
    return len(encoded.dictionary), numbers[: len(ours)], numbers[len(ours) :]


def _fit_and_score(
    columns: list[tuple[int, np.ndarray, np.ndarray]],
    labels: np.ndarray,
    weights: np.ndarray,
    binary: bool,
    rows: int,
) -> np.ndarray:
    """Newton steps on one column at a time. Each column's penalty is estimated from the data."""
    weights, labels = weights * ~np.isnan(labels), np.nan_to_num(labels).astype(np.float64)
    if not weights.any():
        return np.full(rows, 0.5 if binary else 0.0)
    weights = weights / weights[weights > 0].mean()
    mean = np.average(labels, weights=weights)
    scale = np.average((labels - mean) ** 2, weights=weights) ** 0.5
    if not scale:
        return np.full(rows, mean)
    targets = labels if binary else (labels - mean) / scale
    # For a binary label the state is the odds, which a step multiplies: no row needs an exp.
    start = np.log(mean / (1 - mean)) if binary else 0.0
    state, results = np.full(len(labels), np.exp(start) if binary else 0.0), np.full(rows, start)
    biases, variances = [np.zeros(count) for count, _, _ in columns], []
    for sweep in range(_SWEEPS):
        for number, (count, ours, _) in enumerate(columns):
            sums = np.zeros((count, 2))
            _add_derivatives(ours, state, targets, weights, binary, sums)
            gradient, curvature = sums.T
            if not sweep:
                variances.append(_variance_of_biases(gradient, curvature))
            variance, bias = variances[number], biases[number]
            step = (variance * gradient - bias) / (variance * curvature + 1)
            step = step.clip(-_LARGEST_STEP, _LARGEST_STEP)
            bias += step
            if binary:
                state *= np.exp(step).take(ours)
            else:
                state += step.take(ours)
    results += sum(bias[theirs] for bias, (_, _, theirs) in zip(biases, columns, strict=True))
    return 1 / (1 + np.exp(-results)) if binary else mean + scale * results


@kernel
def _add_derivatives(
    values: np.ndarray,
    state: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    binary: bool,
    sums: np.ndarray,
) -> None:
    """Add each row's gradient and curvature to the sums of its value."""
    for row in range(len(values)):
        fitted = state[row] / (1 + state[row]) if binary else state[row]
        sums[values[row], 0] += weights[row] * (targets[row] - fitted)
        sums[values[row], 1] += weights[row] * (fitted * (1 - fitted) if binary else 1)


def _variance_of_biases(gradient: np.ndarray, curvature: np.ndarray) -> float:
    """By the method of moments: a value's squared gradient is about h + variance * h^2."""
    shares = (curvature + _RARE_VALUE) ** -2
    excess, total = (shares * (gradient**2 - curvature)).sum(), (shares * curvature**2).sum()
    return max(excess / total if total else 0.0, _LEAST_VARIANCE)
