"""Permutation importance: how much worse a model does when one column is shuffled among rows."""

import dataclasses
from typing import Any

import numpy as np
import torch

from embedloom.data import Batch, Column, Dataset, Schema
from embedloom.data.batch import concatenate, tensor_bytes
from embedloom.data.schema import INPUTS
from embedloom.distributed.collectives import world
from embedloom.models.heads import BinaryHead, Head
from embedloom.ranking.task import RankingTask
from embedloom.training.devices import Replica
from embedloom.training.inference import synchronized

_BATCH_ROWS = 4096
_SAMPLE_BYTES = 64 << 20


def read_sample(data: Dataset, most: int, replica: Replica, *, lists: bool = True) -> Batch | None:
    """Read all the rows, or else a shuffled part of them, in at most 64 MB. This is collective.

    Args:
        data: Labelled rows.
        most: The most rows to return.
        replica: Says which of them this rank reads. Every rank gets them all.
        lists: Whether the list features are needed.

    Returns:
        The rows, or None if there are none.
    """
    shuffled, parts, size = data.estimate_rows() > most, [], 0
    step = min(most, _BATCH_ROWS)
    with data.batches(
        step, stop=-(-most // step), training=shuffled, share=replica.share
    ) as batches:
        for batch in synchronized(batches, None):
            own = batch if lists else dataclasses.replace(batch, lists={}, list_weights={})
            part = concatenate(world().all_gather_object(own.clone()))
            parts.append(part[:most])
            most, size = most - len(part), size + tensor_bytes(part)
            if most <= 0 or size > _SAMPLE_BYTES:
                break
    if not parts:
        return None
    rows = concatenate(parts)
    if shuffled and (kept := data.config.keep_negatives) < 1:
        # The shuffled order is that of training, where a kept negative stands for several.
        factors = torch.where(rows.label(data.schema.labels[0]) == 0, 1 / kept, 1.0)
        rows.weights = factors if rows.weights is None else factors * rows.weights
    return rows


def score(task: RankingTask, replica: Replica, rows: Batch) -> np.ndarray:
    """Return the scores as [labels, rows]. All ranks call it with the same rows, and share them."""
    scores = []
    for start in range(0, len(rows), _BATCH_ROWS):
        batch = rows[start : start + _BATCH_ROWS]
        batch.global_rows = len(batch)
        own = replica.infer(task.predict, batch[slice(*replica.share(len(batch)))])
        for parts in world().all_gather_object(own):
            scores += [np.stack(list(part.values())) for part in parts]
    return np.concatenate(scores, axis=1)


def measure(
    head: Head, scores: np.ndarray, rows: Batch, chosen: np.ndarray | None = None
) -> dict[str, Any]:
    """Return the metrics of one label's scores, over the rows where it is known and `chosen`."""
    labels = rows.label(head.label).numpy()
    known = ~np.isnan(labels) if chosen is None else chosen & ~np.isnan(labels)
    scores = scores[known].astype(np.float64)
    if isinstance(head, BinaryHead):  # Its metrics take logits.
        scores = scores.clip(1e-30, 1 - 2**-25)
        scores = np.log(scores / (1 - scores))
    metrics = head.new_metrics()
    metrics.add(
        scores, labels[known], None if rows.weights is None else rows.weights.numpy()[known]
    )
    return metrics.compute()


def permutation_importance(
    task: RankingTask, replica: Replica, schema: Schema, rows: Batch
) -> dict[str, dict[str, float]]:
    """Score the rows once for each input column, with that column shuffled. This is collective.

    Returns:
        For each label, how far each column's shuffling lowers the AUC or raises the RMSE, the
        largest first. A label whose metric the rows do not define has no columns.
    """
    donors = rows.take(np.random.RandomState(0).permutation(len(rows)))

    def objectives(batch: Batch) -> list[float | None]:
        scored = zip(task.heads, score(task, replica, batch), strict=True)
        return [measure(head, scores, rows)[head.objective] for head, scores in scored]

    intact = objectives(rows)
    losses: dict[str, dict[str, float]] = {head.label: {} for head in task.heads}
    for column in schema.of_kind(*INPUTS):
        shuffled = objectives(_with_column_of(donors, column, rows))
        for head, before, after in zip(task.heads, intact, shuffled, strict=True):
            if before is not None and after is not None:
                loss = before - after if head.higher_is_better else after - before
                losses[head.label][column.name] = loss
    return {
        label: dict(sorted(own.items(), key=lambda item: -item[1])) for label, own in losses.items()
    }


def _with_column_of(donors: Batch, column: Column, rows: Batch) -> Batch:
    """Return `rows`, with every feature that is made from one column taken from `donors`."""
    own = Schema(columns=(column,)).batch_names
    mixed = rows.clone()
    for name in own.ids:
        mixed.id(name).copy_(donors.id(name))
    for name in own.numbers:
        mixed.number(name).copy_(donors.number(name))
    for name, _ in own.vectors:
        mixed.vector(name).copy_(donors.vector(name))
    if column.name in donors.lists:
        mixed.lists[column.name] = donors.lists[column.name]
    if column.name in donors.list_weights:
        mixed.list_weights[column.name] = donors.list_weights[column.name]
    return mixed
