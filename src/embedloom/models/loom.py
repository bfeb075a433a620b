"""Loom, the default model: vectors, label counts and attention to histories, under one MLP."""

from collections.abc import Sequence

import torch
from pydantic import Field
from torch import Tensor, nn

from embedloom.data import Batch
from embedloom.models import layouts
from embedloom.models.config import Steps, Width
from embedloom.models.counts import CountFeatures, countable
from embedloom.models.features import Features
from embedloom.models.heads import priors
from embedloom.models.histories import SUMMARY_WIDTH, AttentionConfig, attend
from embedloom.models.layers import Logit, mlp
from embedloom.models.registry import register
from embedloom.nn.dense import join

_QUIET_START = 0.1


class LoomConfig(AttentionConfig):
    top: list[Width] = Field(default=[256, 128])
    """The hidden layers before the output."""
    counts: bool = True
    """Loom: count the labels of each id, and of each pair in `crosses`."""
    uncounted: list[str] | None = None
    """Loom: the id columns not to count. Unset: those in which sampling gave all ids one rate."""
    crosses: list[tuple[str, str]] | None = None
    """Loom: the pairs of ids to count, as [["user", "item"]]. Unset: chosen from the data."""
    max_crosses: Steps = 16
    """Loom: the most pairs to choose."""


@register("loom", LoomConfig)
class Loom(nn.Module):
    """An MLP reads the vectors and the statistics of a row. The statistics reach the outputs too.

    The statistics are the row's numbers, the earlier labels of its ids and of some pairs of them,
    and the summaries of its histories. A vector needs many rows to learn what a count tells after
    one, and the direct path lets the model lean on counts from its first steps.

    A history is read twice. Attention in the candidate's table says how well the candidate fits it,
    and a plain mean in a table of its own says what kind of user this is.

    Args:
        features: The tables.
        top: The widths of the MLP, which all labels share.
        counts: Whether to count labels.
        uncounted: The id features not to count on their own.
        crosses: The pairs of id features to count. None is no pair.
        max_crosses: Only a new run reads it, when it chooses `crosses`.
        history_loss: As for `attend`.
    """

    def __init__(
        self,
        features: Features,
        *,
        top: Sequence[int],
        counts: bool,
        uncounted: Sequence[str] | None,
        crosses: Sequence[Sequence[str]] | None,
        max_crosses: int,
        history_loss: float,
    ) -> None:
        super().__init__()
        self.features, self.history_loss = features, history_loss
        counted = [*countable(features, uncounted or ()), *(crosses or ())] if counts else []
        self.counts = CountFeatures(features, counted) if counted and features.labels else None
        more = SUMMARY_WIDTH * len(features.histories) + (self.counts.width if self.counts else 0)
        histories = features.histories
        self.means = features.own_tables(histories, ".mean") if histories else None
        widths = [features.width + (self.means.width if self.means else 0) + more, *top]
        self.top = mlp(widths)
        if self.counts:
            first = widths[0] - more
            self.top.constant_columns = range(first, first + self.counts.width)
        self.logit = Logit(widths[-1] + features.num_numbers + more, features.num_outputs)
        with torch.no_grad():  # Each output starts near its label's mean.
            self.logit.linear.weight.mul_(_QUIET_START)[:, widths[-1] :] = 0
            self.logit.linear.bias[: len(features.labels)] = priors(features.labels)

    def layouts(self) -> list[layouts.Layout]:
        """Return what the inputs of the MLP and of the output layer stand for."""
        features = self.features
        statistics = (self.counts.layout if self.counts else []) + layouts.summaries(features)
        direct = layouts.numbers(features) + statistics
        hidden = layouts.places("hidden", [None], self.logit.linear.in_features - len(direct))
        means = {(name, "mean"): features.dims[name] for name in features.histories}
        return [
            layouts.flat(features) + layouts.places("vector", means) + statistics,
            hidden + direct,
        ]

    def forward(self, batch: Batch) -> Tensor:
        features, statistics = self.features, [self.counts(batch)] if self.counts else []
        inner = [own.detach() for own in statistics]  # One path lets backward reach the counts.
        if features.histories or batch.shared:
            vectors, summaries = attend(features, batch, self.history_loss)
            statistics, inner = [*statistics, summaries], [*inner, summaries]
            shared = [name in batch.shared and name not in features.histories for name in vectors]
            means = self.means.by_name(batch) if self.means else {}
            shared += [name in batch.shared for name in means]
            parts = [batch.numbers, *vectors.values(), *means.values(), *inner]
            inputs = join(parts, [False, *shared, *[False] * len(statistics)])
        else:
            inputs = features.flat(batch, *inner)
        return self.logit(torch.cat([self.top(inputs), batch.numbers, *statistics], dim=1))
