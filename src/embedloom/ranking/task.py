"""Predicting a click, as the training loop sees it."""

import math
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from embedloom.data import Batch, Schema
from embedloom.errors import InputError
from embedloom.nn import tables_of
from embedloom.nn.clock import set_time
from embedloom.ranking.config import RankingConfig
from embedloom.ranking.models import build_model
from embedloom.training.metrics import BinaryMetrics


class ClickTask:
    objective = "auc"

    def __init__(self, schema: Schema, config: RankingConfig) -> None:
        self.model = build_model(schema, config)
        self._timed = any(table.limits.ttl_seconds for table in tables_of(self.model).values())
        if self._timed and schema.time is None:
            raise InputError("ttl_seconds needs the data's clock: name its column in data.time")
        self._grouped = schema.group is not None
        # Dropping negatives raises the odds of a click by a known factor. Adding it in the loss
        # leaves the model to learn the true odds, so its scores need no correction afterwards.
        self._sampling_shift = -math.log(config.data.keep_negatives)

    def begin_step(self, batch: Batch) -> None:
        if self._timed:
            assert batch.times is not None
            set_time(self.model, batch.times)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        assert batch.labels is not None
        logits = _logits(model, batch)
        if self._sampling_shift:
            logits = logits + self._sampling_shift
        return binary_cross_entropy_with_logits(
            logits, batch.labels, batch.weights, reduction="sum"
        )

    def new_metrics(self) -> BinaryMetrics:
        return BinaryMetrics(grouped=self._grouped)

    def measure(self, model: nn.Module, batch: Batch, metrics: BinaryMetrics) -> None:
        columns = (_logits(model, batch), batch.labels, batch.weights, batch.groups)
        arrays: list[Any] = [None if column is None else column.cpu().numpy() for column in columns]
        metrics.add(*arrays)


def _logits(model: nn.Module, batch: Batch) -> Tensor:
    logits = model(batch)
    if logits.shape not in ((len(batch),), (len(batch), 1)):
        raise InputError(
            f"the model must return one logit per row, but gave {list(logits.shape)} "
            f"for {len(batch)} rows"
        )
    return logits.flatten().float()
