"""What a run's page says about each label, measured on a sample of the evaluation rows."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from embedloom.data import Batch, Dataset
from embedloom.data.schema import INPUTS, Schema
from embedloom.distributed.collectives import world
from embedloom.models.heads import BinaryHead, Head
from embedloom.nn import tables_of
from embedloom.ranking.importance import measure, permutation_importance, read_sample, score
from embedloom.ranking.report.baseline import baseline_scores
from embedloom.ranking.task import RankingTask
from embedloom.training.devices import Replica
from embedloom.training.state import Evaluation

Metrics = dict[str, Any]

_EVAL_ROWS = 1 << 15
_BASELINE_ROWS = 1 << 18
# Importance scores its rows once for each column. It may score a quarter as many rows in all as
# were trained on, and on small data still enough to tell the columns apart.
_IMPORTANCE_SHARE = 0.25
_LEAST_IMPORTANCE_BUDGET = 1 << 16
_IMPORTANCE_ROWS = 256, 1 << 14
_CALIBRATION_BINS = 10
_COLUMNS_WITH_NEW_IDS, _LEAST_NEW_ROWS = 6, 10
_COLUMNS_WITH_VALUES, _VALUES = 3, 8


class Measured(NamedTuple):
    """A model in eval mode, its evaluation, and the rows that it was trained and measured on."""

    replica: Replica
    evaluation: Evaluation
    train_data: Dataset
    eval_data: Dataset


class Group(NamedTuple):
    """Some of the rows, with the metrics of both models on them."""

    model: Metrics
    baseline: Metrics


class Value(NamedTuple):
    """The rows that have one id, with their mean label and mean score."""

    key: int
    rows: int
    actual: float
    predicted: float


@dataclass
class LabelFindings:
    """The findings about one label.

    Attributes:
        calibration: For each model, the mean label by the mean score, in bins of equal size.
        importance: As `permutation_importance` gives it.
        new_ids: By id column, the rows whose id the model has a row for, and the others.
        values: The most frequent ids of the most important id columns.
    """

    head: Head
    overall: Group
    calibration: dict[str, dict[float, float]]
    importance: dict[str, float]
    new_ids: dict[str, tuple[Group, Group]]
    values: dict[str, list[Value]]


@dataclass
class Findings:
    """The findings about each label, and the numbers of rows that they rest on."""

    labels: list[LabelFindings]
    rows: int
    baseline_rows: int
    importance_rows: int


def examine(task: RankingTask, measured: Measured) -> Findings | None:
    """Study a model on its evaluation rows. All ranks call it, and only rank 0 gets a result.

    Raises:
        InputError: On all ranks, if the data cannot be read.
    """
    replica, evaluation, train, held = measured
    schema, most = held.schema, min(_EVAL_ROWS, evaluation.metrics["rows"])
    rows = read_sample(held, most, replica)
    taught = read_sample(
        train, min(evaluation.train_rows or _BASELINE_ROWS, _BASELINE_ROWS), replica, lists=False
    )
    if rows is None or taught is None:
        return None
    scores, known = score(task, replica, rows), _known_ids(task, schema, rows)

    budget = max(_LEAST_IMPORTANCE_BUDGET, _IMPORTANCE_SHARE * evaluation.train_rows)
    count = min(int(budget / len(schema.of_kind(*INPUTS))), _IMPORTANCE_ROWS[1])
    few = rows.take(np.random.RandomState(0).permutation(len(rows))[:count])
    enough = count >= _IMPORTANCE_ROWS[0]
    importance = permutation_importance(task, replica, schema, few) if enough else {}

    def conclude() -> Findings | None:
        if world().rank:
            return None
        binary = {head.label: isinstance(head, BinaryHead) for head in task.heads}
        both = zip(task.heads, scores, baseline_scores(taught, rows, binary), strict=True)
        labels = [
            _about_label(head, rows, own, simple, known, importance.get(head.label, {}))
            for head, own, simple in both
        ]
        return Findings(labels, len(rows), len(taught), len(few) if enough else 0)

    return world().run(conclude)


def _known_ids(task: RankingTask, schema: Schema, rows: Batch) -> dict[str, np.ndarray]:
    """For each id column, which rows have an id that its table holds. This is collective."""
    tables = tables_of(task.model)
    return {
        name: tables[table].contains(rows.id(name).contiguous()).cpu().numpy()
        for name, table in (column.feature for column in schema.id_columns)
        if table in tables
    }


def _about_label(
    head: Head,
    rows: Batch,
    scores: np.ndarray,
    baseline: np.ndarray,
    known: dict[str, np.ndarray],
    importance: dict[str, float],
) -> LabelFindings:
    def group(chosen: np.ndarray | None = None) -> Group:
        return Group(*(measure(head, own, rows, chosen) for own in (scores, baseline)))

    labels = rows.label(head.label).numpy().astype(np.float64)
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights.numpy()
    counted = ~np.isnan(labels) & (weights > 0)
    ranked = sorted(known, key=lambda name: -importance.get(name, 0))
    with_new = [name for name in ranked if (counted & ~known[name]).sum() >= _LEAST_NEW_ROWS]

    def values(keys: np.ndarray, own: np.ndarray) -> list[Value]:
        return _by_value(keys[counted], labels[counted], own[counted], weights[counted])

    def calibration(own: np.ndarray) -> dict[float, float]:
        bounds = np.quantile(own, np.arange(1, _CALIBRATION_BINS) / _CALIBRATION_BINS)
        return {v.predicted: v.actual for v in values(bounds.searchsorted(own), own)}

    return LabelFindings(
        head,
        group(),
        {"model": calibration(scores), "baseline": calibration(baseline)},
        importance,
        {n: (group(known[n]), group(~known[n])) for n in with_new[:_COLUMNS_WITH_NEW_IDS]},
        {n: values(rows.id(n).numpy(), scores)[:_VALUES] for n in ranked[:_COLUMNS_WITH_VALUES]},
    )


def _by_value(
    keys: np.ndarray, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> list[Value]:
    """The most frequent keys, as many as a table or a chart shows."""
    distinct, numbers, counts = np.unique(keys, return_inverse=True, return_counts=True)
    totals = np.bincount(numbers, weights)
    actual, predicted = (np.bincount(numbers, weights * own) / totals for own in (labels, scores))
    top = np.argsort(-counts, kind="stable")[: max(_VALUES, _CALIBRATION_BINS)]
    columns = (own[top].tolist() for own in (distinct, counts, actual, predicted))
    return [Value(*fields) for fields in zip(*columns, strict=True)]
