"""A ranking model with its heads, as training, evaluation and prediction use it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from embedloom.data import Batch, Schema
from embedloom.errors import InputError
from embedloom.models.counts import CountFeatures
from embedloom.models.features import FeatureEncoder, Features
from embedloom.models.heads import Head, build_heads
from embedloom.models.metrics import LabelMetrics
from embedloom.nn import set_time, tables_of
from embedloom.nn.pipeline import Lookups
from embedloom.ranking.config import RankingConfig
from embedloom.training.devices import explained_memory
from embedloom.training.state import Evaluation


def build_model(
    schema: Schema, config: RankingConfig, *, trusted_class: str | None = None
) -> nn.Module:
    """Build the config's model, with starting weights that the config's seed decides.

    Args:
        schema: The columns.
        config: The run's config.
        trusted_class: The user's class that the caller named, as `named_class` finds it.

    Returns:
        A module from a `Batch` to one output per row and label.

    Raises:
        InputError: If the config names any other class, or the model does not fit in memory.
    """
    features = Features(schema, config.tables, config.seed)
    with torch.random.fork_rng(devices=[]), explained_memory("Make the model smaller"):
        torch.default_generator.manual_seed(config.seed)
        model = config.model.build(features, trusted_class)
    config.tables.check_counts(tables_of(model))
    return model


class RankingTask:
    """The `Task` of a ranking model. The loss is the sum of the heads', and the first head leads.

    Args:
        schema: The columns.
        config: The run's config.
        trusted_class: As for `build_model`.
        held_out: The evaluation rows were held out of the training files.

    Attributes:
        heads: A head for each of the schema's labels, in their order.
        score_names: The columns that `predict` returns: `score`, or `score_<label>` for several.
    """

    def __init__(
        self,
        schema: Schema,
        config: RankingConfig,
        *,
        trusted_class: str | None = None,
        held_out: bool = False,
    ) -> None:
        self._held_out = held_out
        self.model = build_model(schema, config, trusted_class=trusted_class)
        self.heads = build_heads(schema, config.data)
        self._features = [own for own in self.model.modules() if isinstance(own, Features)]
        self._encoders = [
            own for own in self.model.modules() if isinstance(own, FeatureEncoder | CountFeatures)
        ]
        architecture = config.model.architecture
        self.knows_lookups = architecture is not None and architecture.looks_up_all
        first, *others = self.heads
        self.objective, self.higher_is_better = first.objective, first.higher_is_better
        self.score_names = [f"score_{head.label}" for head in self.heads] if others else ["score"]
        self._timed = any(table.limits.ttl_seconds for table in tables_of(self.model).values())
        if self._timed and schema.time is None:
            raise InputError("ttl_seconds needs the data's clock: name its column in data.time")

    def begin_step(self, batch: Batch) -> None:
        if self._timed:
            assert batch.times is not None
            set_time(self.model, batch.times)

    def lookups(self, batch: Batch) -> Lookups:
        return [lookup for encoder in self._encoders for lookup in encoder.lookups(batch)]

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        first, *others = (head.loss(output, batch) for head, output in self._outputs(model, batch))
        for features in self._features:
            # Only their gradients count, so that the loss stays comparable with an evaluation's.
            others += [loss - loss.detach() for loss in features.losses.values()]
            features.losses.clear()
        return sum(others, first)

    def new_metrics(self) -> LabelMetrics:
        return LabelMetrics({head.label: head.new_metrics() for head in self.heads})

    def eval_step(self, model: nn.Module, batch: Batch, metrics: LabelMetrics) -> None:
        for head, output in self._outputs(model, batch):
            head.update_metrics(metrics.by_label[head.label], output, batch)

    def label_sum(self, batch: Batch) -> float:
        return float(np.nansum(batch.label(self.heads[0].label).numpy(), dtype=np.float64))

    def find_fault(self, new: Evaluation, earlier: Evaluation | None) -> str | None:
        first = self.heads[0]
        # Without an earlier model, only a whole pass shows that a class is missing.
        if earlier or new.epochs:
            known_share = _metrics_of(first, new)["rows"] / new.metrics["rows"]
            labels = round(new.train_rows * known_share), new.train_label_sum
            before = _metrics_of(first, earlier) if earlier else None
            if fault := first.find_label_fault(*labels, before):
                return fault + self._hold_out_advice(new)
        same_rows = earlier is not None and earlier.eval_data == new.eval_data
        for head in (head for head in self.heads if head.weight):
            before = _metrics_of(head, earlier) if earlier else None
            if fault := head.find_fault(_metrics_of(head, new), before, same_rows):
                return fault if len(self.heads) == 1 else f"for {head.label}, {fault}"
        return None

    def _hold_out_advice(self, new: Evaluation) -> str:
        """What to add about training rows with one label, if the held-out rows have another."""
        metrics = _metrics_of(self.heads[0], new)
        mean = metrics.get("base_rate", metrics.get("mean"))
        if not self._held_out or mean in (None, float(new.train_label_sum > 0)):
            return ""
        return (
            ", and all its other values are in the rows that were held out for validation. "
            "Train anew with --eval, or with --set data.holdout=0"
        )

    def find_shift(self, before: Evaluation, after: Evaluation, factor: float) -> str | None:
        shifts = (
            head.find_shift(_metrics_of(head, before), _metrics_of(head, after), factor)
            for head in self.heads
            if head.weight
        )
        return next(filter(None, shifts), None)

    def predict(self, model: nn.Module, batch: Batch) -> dict[str, np.ndarray]:
        """Return each head's scores for the batch's rows, under `score_names`."""
        scores = (head.predict(output) for head, output in self._outputs(model, batch))
        return dict(zip(self.score_names, scores, strict=True))

    def _outputs(self, model: nn.Module, batch: Batch) -> Iterator[tuple[Head, Tensor]]:
        outputs, rows, count = model(batch), len(batch), len(self.heads)
        if count == 1 and outputs.shape in ((rows,), (rows, 1)):
            return zip(self.heads, [outputs.flatten().float()], strict=True)
        if outputs.shape == (rows, count):
            return zip(self.heads, outputs.float().unbind(1), strict=True)
        raise InputError(
            f"the model must return one logit per row{' and label' if count > 1 else ''}, "
            f"but gave {list(outputs.shape)} for {rows} rows"
        )


def _metrics_of(head: Head, evaluation: Evaluation) -> dict[str, Any]:
    """Runs of 0.1.0 have one label, and no `labels`."""
    return evaluation.metrics.get("labels", {}).get(head.label, evaluation.metrics)
