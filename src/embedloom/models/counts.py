"""Label counts as inputs of a model: for each id and each chosen pair, its earlier labels' mean."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from embedloom.data import Batch
from embedloom.data.schema import Label
from embedloom.kernels.dense.counts import smoothed_means
from embedloom.models.features import Features
from embedloom.models.heads import targets
from embedloom.models.layouts import places
from embedloom.nn import LabelCounts
from embedloom.nn.counts import counts_name
from embedloom.nn.dense import fused_dtype
from embedloom.nn.eager import eager
from embedloom.nn.pipeline import Lookups

_SMOOTHING = 0.5, 4.0, 32.0
"""Each mean is taken with so many more rows at the label's overall mean."""
_RAREST_RATE = 1e-4


def countable(features: Features, uncounted: Sequence[str]) -> list[tuple[str]]:
    """Return the id features to count on their own, as `CountFeatures` takes them."""
    names = [feature.name for feature in features.schema.id_features]
    # A column may itself be named as a table of counts would be.
    free = (name for name in names if counts_name(name) not in features.tables.tables)
    return [(name,) for name in free if name not in uncounted]


class CountFeatures(nn.Module):
    """Maps a batch to [rows, width]: how far the earlier labels of its ids were from the mean.

    A binary label gives log-odds, and any other the mean of its `targets`. A new id gives zeros.
    The smoothings differ most for an id with few rows, which says how far to trust it.

    Args:
        features: Has the columns, and the settings of the tables.
        counted: The id features to count, alone or in pairs.

    Attributes:
        width: The number of values for a row.
        layout: What each of them stands for.

    Raises:
        InputError: If a pair is not two different id features, or is there twice.
    """

    def __init__(self, features: Features, counted: Sequence[Sequence[str]]) -> None:
        super().__init__()
        table_of = dict(features.schema.id_features)
        options: dict[str, Any] = {}
        for names in counted:
            tables = [table_of[name] for name in names if name in table_of]
            options[counts_name(names)] = features.config.for_counts(counts_name(names), tables)
        self._labels = labels = features.labels
        self.tables = LabelCounts(
            list(table_of), counted, labels=len(labels), table_options=options
        )
        self.layout = places("count", counted, len(_SMOOTHING) * len(labels))
        self.width = len(self.layout)
        self._counts_clicks = any(own["click_weight"] for own in options.values())

        means = torch.tensor([_mean_target(own.label) for own in labels])
        binary = torch.tensor([own.label.kind == "binary" for own in labels])
        # A rare label takes more rows to say as much.
        rarity = torch.where(binary, (4 * means * (1 - means)).rsqrt(), 1)
        rows, repeats = torch.tensor(_SMOOTHING)[:, None] * rarity, self.width // len(labels)
        centers = torch.where(binary, means.logit(1e-6), means)
        self._all_binary = all(own.label.kind == "binary" for own in labels)
        self.register_buffer("_rows", rows, persistent=False)
        self.register_buffer("_sums", rows * means, persistent=False)
        self.register_buffer("_binary", binary.repeat(repeats), persistent=False)
        self.register_buffer("_centers", centers.repeat(repeats), persistent=False)

    _rows: Tensor
    _sums: Tensor
    _binary: Tensor
    _centers: Tensor

    def lookups(self, batch: Batch) -> Lookups:
        """Return the lookup that a call makes."""
        return [(self.tables, batch.ids)]

    @eager  # A compiler would drop `_Following`, which gives no gradient.
    def forward(self, batch: Batch) -> Tensor:
        labels = clicks = None
        if self.training and batch.labels is not None:
            values, known = targets(self._labels, batch.labels)
            if batch.weights is not None:
                known = known & (batch.weights > 0)[:, None]
            labels = values.masked_fill(~known, math.nan)
            if self._counts_clicks:
                clicks = batch.label(self._labels[0].name).nan_to_num()
        counts = self.tables(batch.ids, labels, clicks=clicks)
        features = self._from_counts(counts.detach())
        return _Following.apply(features, counts) if counts.requires_grad else features

    def _from_counts(self, counts: Tensor) -> Tensor:
        if fused_dtype(counts, self._rows) and self._rows.dtype == torch.float32:
            means = smoothed_means(counts, self._rows, self._sums).flatten(1)
        else:
            rows, sums = counts.split(1, dim=2)
            means = ((sums + self._sums) / (rows + self._rows)).flatten(1)
        if self._all_binary:
            return means.logit_(1e-6).sub_(self._centers)
        log_odds = means.logit(1e-6).sub_(self._centers)
        return torch.where(self._binary, log_odds, means.sub_(self._centers).mul_(2))


class _Following(torch.autograd.Function):
    """Has backward reach the counts, which then collect their labels, with no gradient for them."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, counts: Tensor) -> Tensor:
        return features.view_as(features)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        return None, None


def _mean_target(label: Label) -> float:
    """The mean of a label's `targets`."""
    if label.kind == "binary":
        return min(max(label.mean, _RAREST_RATE), 1 - _RAREST_RATE)
    if label.kind == "tweedie" and label.mean:
        # That of an amount with the same mean and deviation, which is either 0 or one value.
        value = 1 + (label.deviation / label.mean) ** 2
        return math.log1p(value) / value
    return 0.0
