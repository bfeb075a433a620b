"""Choosing the id columns, and the pairs of them, whose labels are worth counting.

An additive model is fitted to a sample, with an effect for each id. A pair of columns is worth
counting if each pair of ids has residuals in the later half of the rows like those in the earlier,
beyond what chance explains. Rows that agree only within one session are of no use tomorrow.
"""

import itertools
from typing import NamedTuple

import numpy as np
from torch import Tensor

from embedloom.data import Batch, Schema
from embedloom.models.heads import targets
from embedloom.nn.counts import pair_keys
from embedloom.tables.keys import make_plan

_MOST_COLUMNS = 64
_SAMPLE_ROWS = 1 << 15, 1 << 18
_TESTED_KEYS = 48 << 20
_SWEEPS = 4
_PRIOR_PRECISION = 2.0
_LEAST_Z = 4.0  # Chance gives this to about one pair in 30,000.
_LEAST_VARIANCE = 0.25  # A few lucky rows of a rare label prove nothing.
_LEAST_GAIN = 1e-3


class Agreement(NamedTuple):
    """How well the residuals of rows with the same key agree.

    Attributes:
        gain: The score test's statistic over the number of rows, summed over the labels.
        z: The statistic in deviations of chance, for the label where that is highest.
    """

    gain: float
    z: float


def sample_rows(schema: Schema) -> int:
    """Return how many rows to give `choose_crosses`. More columns get fewer, to bound the time."""
    columns = min(len(schema.id_features), _MOST_COLUMNS)
    return int(np.clip(_TESTED_KEYS // max(columns * (columns - 1) // 2, 1), *_SAMPLE_ROWS))


def choose_crosses(sample: Batch, schema: Schema, most: int) -> list[tuple[str, str]]:
    """Return the pairs of id features that tell more about a label than their two parts do.

    Of more than 64 features, only the 64 that tell most on their own are paired.

    Args:
        sample: Training rows with labels, on the CPU.
        schema: Their columns.
        most: The most pairs to return.

    Returns:
        The pairs, the best first. Labels that are pure chance give none.
    """
    scores = score_pairs(sample, schema)
    passed: dict[float, tuple[str, str]] = {}
    for pair, (gain, z) in scores.items():
        if z > _LEAST_Z and gain > _LEAST_GAIN:
            passed.setdefault(gain, pair)  # Pairs that group the rows alike have the same gain.
    return [passed[gain] for gain in sorted(passed, reverse=True)[:most]]


def find_balanced(sample: Batch, schema: Schema) -> list[str]:
    """Return the id features whose ids differ less in some label's mean than chance would have it.

    That happens when negatives are drawn for each positive, so that every user has the same rate.
    A count would then tell a training row which labels are still to come, its own among them.

    Args:
        sample: Training rows with labels, on the CPU.
        schema: Their columns.
    """
    centered = _residuals_by_label(sample, schema, [])
    ids = zip(schema.batch_names.ids, sample.ids.T.contiguous(), strict=True)
    return [name for name, keys in ids if _Groups(keys).dispersion(centered) < -_LEAST_Z]


def score_pairs(sample: Batch, schema: Schema) -> dict[tuple[str, str], Agreement]:
    """Test each pair of id features on the residuals of the additive model."""
    if sample.times is not None:
        sample = sample.take(sample.times.numpy().argsort(kind="stable"))
    ids = dict(zip(schema.batch_names.ids, sample.ids.T.contiguous(), strict=True))
    groups = {name: own for name, keys in ids.items() if (own := _Groups(keys)).size > 1}
    if len(groups) > _MOST_COLUMNS:
        centered = _residuals_by_label(sample, schema, [])
        best = sorted(groups, key=lambda name: -groups[name].agreement(centered).gain)
        groups = {name: groups[name] for name in ids if name in best[:_MOST_COLUMNS]}
    left = _residuals_by_label(sample, schema, list(groups.values()))
    scores = {}
    for first, second in itertools.combinations(groups, 2):
        pairs = _Groups(pair_keys(ids[first], ids[second]))
        # If one column decides the other, as an item does its brand, the pair adds nothing.
        if pairs.size > max(groups[first].size, groups[second].size):
            scores[first, second] = pairs.agreement(left)
    return scores


class _Groups:
    """Rows grouped by their key."""

    def __init__(self, keys: Tensor) -> None:
        plan = make_plan(keys, np.array([0, len(keys)]), backward=False)
        self.numbers, self.size = plan.inverse.numpy().astype(np.intp), len(plan.distinct.keys)

    def sums(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.numbers, values, self.size)

    def agreement(self, residuals: np.ndarray) -> Agreement:
        """Test whether the first half of the residuals, [labels, rows], predicts the second."""
        cut, gain, z = residuals.shape[1] // 2, 0.0, 0.0
        for own in residuals:
            early, late, early_squares, late_squares = (
                np.bincount(self.numbers[half], values[half], self.size)
                for values in (own, own * own)
                for half in (slice(cut), slice(cut, None))
            )
            shrink = 1 / (early_squares + late_squares + _PRIOR_PRECISION)
            if (statistic := _dot(early * shrink, late)) <= 0:
                continue
            variance = _dot(early_squares * shrink, late_squares * shrink)
            # Rows that repeat within one half are less evidence than their number suggests.
            for sums, squares in (early, early_squares), (late, late_squares):
                variance *= max((_dot(sums * shrink, sums) - statistic) / _dot(squares, shrink), 1)
            gain += 4 * statistic / len(own)
            z = max(z, statistic / (variance + _LEAST_VARIANCE) ** 0.5)
        return Agreement(gain, z)

    def dispersion(self, residuals: np.ndarray) -> float:
        """The spread of the keys' sums in deviations of chance, for the label with the least."""
        lowest = 0.0
        for own in residuals:
            repeated = self.sums(own != 0) > 1
            if (freedom := int(repeated.sum()) - 1) > 0:
                chi_square = (self.sums(own)[repeated] ** 2 / self.sums(own * own)[repeated]).sum()
                variance = 2 / (9 * freedom)  # of its cube root, which is close to normal
                z = ((chi_square / freedom) ** (1 / 3) - 1 + variance) / variance**0.5
                lowest = min(lowest, z)
        return lowest


def _dot(left: np.ndarray, right: np.ndarray) -> float:
    """Unlike a BLAS, this gives the same bits on any number of threads."""
    return float(np.einsum("i,i", left, right))


def _residuals_by_label(sample: Batch, schema: Schema, effects: list[_Groups]) -> np.ndarray:
    """Return [labels, rows], with 0 where a label is unknown or has no weight."""
    assert sample.labels is not None
    values, known = (own.T.double().numpy() for own in targets(schema.label_columns, sample.labels))
    if sample.weights is not None:
        known = known * (sample.weights.numpy() > 0)
    fits = zip(values, known, schema.label_columns, strict=True)
    return np.stack([_residuals(effects, y, w, c.label.kind == "binary") for y, w, c in fits])


def _residuals(
    effects: list[_Groups], labels: np.ndarray, known: np.ndarray, binary: bool
) -> np.ndarray:
    """Fit a shrunken effect for each key by backfitting, with a logistic or a squared loss."""
    mean = (_dot(labels, known) + 0.5) / (known.sum() + 1)
    outputs = np.full(len(labels), np.log(mean / (1 - mean)) if binary else mean)

    def slopes() -> tuple[np.ndarray, np.ndarray]:
        if not binary:
            return (labels - outputs) * known, known
        chances = 0.5 + 0.5 * np.tanh(outputs / 2)
        return (labels - chances) * known, chances * (1 - chances) * known

    weights = [np.zeros(groups.size) for groups in effects]
    prior = _PRIOR_PRECISION * (1 if binary else 4)
    for _, (groups, own) in itertools.product(range(_SWEEPS), zip(effects, weights, strict=True)):
        first, second = map(groups.sums, slopes())
        step = ((first - prior * own) / (second + prior)).clip(-2, 2)
        own += step
        outputs += step[groups.numbers]
    # Halved, a quantity's residuals are about as large as a binary label's.
    return slopes()[0] * (1 if binary else 0.5)
