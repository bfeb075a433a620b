"""Choosing the pairs of id columns whose labels are worth counting.

An additive model is fitted to a sample, with an effect for each id. A pair of columns is worth
counting if rows with the same pair of ids have residuals that agree, beyond what chance explains.
"""

import itertools
from typing import NamedTuple

import numpy as np
import torch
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
_LEAST_Z = 4.5  # Chance gives this to about one pair in 300,000.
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
    passed = [pair for pair, own in scores.items() if own.z > _LEAST_Z and own.gain > _LEAST_GAIN]
    return sorted(passed, key=lambda pair: -scores[pair].gain)[:most]


def score_pairs(sample: Batch, schema: Schema) -> dict[tuple[str, str], Agreement]:
    """Test each pair of id features on the residuals of the additive model."""
    assert sample.labels is not None
    labels = schema.label_columns
    values, known = (part.T.double().numpy() for part in targets(labels, sample.labels))
    if sample.weights is not None:
        known = known * (sample.weights.numpy() > 0)
    ids = dict(zip(schema.batch_names.ids, sample.ids.T.contiguous(), strict=True))
    groups = {name: own for name, keys in ids.items() if (own := _Groups(keys)).size > 1}

    def residuals(effects: list[_Groups]) -> np.ndarray:
        fits = zip(labels, values, known, strict=True)
        return np.stack([_residuals(effects, y, w, c.label.kind == "binary") for c, y, w in fits])

    if len(groups) > _MOST_COLUMNS:
        centered = residuals([])
        best = sorted(groups, key=lambda name: -groups[name].agreement(centered).z)
        groups = {name: groups[name] for name in ids if name in best[:_MOST_COLUMNS]}
    left = residuals(list(groups.values()))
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
        self.numbers, self._counts = plan.inverse.to(torch.int64).numpy(), plan.distinct.counts
        self.size = len(self._counts)

    def sums(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.numbers, values, self.size)

    def agreement(self, residuals: np.ndarray) -> Agreement:
        """A score test for a random effect of the key. `residuals` is [labels, rows]."""
        gain, z, others = 0.0, 0.0, 1 - 1 / self._counts.numpy()
        for own in residuals:
            squares = self.sums(own * own)
            shrink = 1 / (squares + _PRIOR_PRECISION)
            # The products of different rows' residuals, which chance leaves at 0 on average.
            statistic = ((self.sums(own) ** 2 - squares) * shrink).sum()
            variance = 2 * ((squares * shrink) ** 2 * others).sum()
            gain, z = gain + max(statistic, 0) / len(own), max(z, statistic / (variance + 1) ** 0.5)
        return Agreement(float(gain), float(z))


def _residuals(
    effects: list[_Groups], labels: np.ndarray, known: np.ndarray, binary: bool
) -> np.ndarray:
    """Fit a shrunken effect for each key by backfitting, with a logistic or a squared loss."""
    mean = (labels @ known + 0.5) / (known.sum() + 1)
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
