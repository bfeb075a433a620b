"""`LabelCounts`: how often each id and each pair of ids was shown, and with which labels.

The counts are rows of ordinary tables. In backward, a lookup's labels take the place of its
gradient. So they are summed by key and sent to their owners as gradients are, and reach the rows
only in `step()`, after every sample of the step has read its counts.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from embedloom import kernels
from embedloom.errors import InputError
from embedloom.nn.eager import eager
from embedloom.nn.module import TableModule, TableOptions
from embedloom.nn.requests import FeatureLayout, MatrixRequest, Request
from embedloom.nn.tracing import refuse_export
from embedloom.tables import Table
from embedloom.tables.initializers import Constant
from embedloom.tables.keys import checked_ids

Counted = str | Sequence[str]
"""A feature, or a pair of features."""

# Labels are rounded to this, so that their sums are exact, and the same in any order.
_RESOLUTION = 1 / 64
# Far beyond this, float32 would lose a step's rows sooner than their labels, and the mean drift.
_MOST_COUNTED = 1 << 24
_FIXED_OPTIONS: TableOptions = {"init": Constant(), "dtype": torch.float32, "fallback": False}


def counts_name(counted: Counted) -> str:
    """Return the name of the table that counts a feature or a pair.

    >>> counts_name("item"), counts_name(("user", "item"))
    ('item.counts', 'user:item.counts')
    """
    return ":".join(_parts(counted)) + ".counts"


class LabelCounts(TableModule):
    """For each id or pair of ids, the number of earlier samples with it, and their labels' sum.

    A step's samples read the counts from before that step, so none sees its own label. Any of
    `embedloom.optim` adds them in `step()`. Call `clear()` before the same samples come again.
    A key's counts stop once they have reached 2**24 samples.

    Args:
        features: The names of the columns of the id matrix.
        counted: The features and the pairs of features to count. By default, each feature.
        labels: The number of labels.
        table_options: Overrides of `options`, by table name: `item.counts` or `user:item.counts`.
        **options: The limits of every table, listed in `TableOptions`. Rows always start at zero,
            are float32, and have no fallback.

    Raises:
        InputError: If something counted is not a feature or two different ones, or is repeated.

    >>> from embedloom import optim
    >>> counts = LabelCounts(["user", "item"], ["item", ("user", "item")])
    >>> optimizer = optim.SGD(counts)
    >>> ids = torch.tensor([[1, 20], [2, 20]])
    >>> counts(ids, torch.tensor([1.0, 0.0])).sum().backward()
    >>> optimizer.step()
    >>> counts.eval()(ids)[0, :, :, 0].tolist()  # item 20, and user 1 with item 20
    [[2.0, 1.0], [1.0, 1.0]]
    """

    def __init__(
        self,
        features: Sequence[str],
        counted: Sequence[Counted] | None = None,
        *,
        labels: int = 1,
        table_options: Mapping[str, TableOptions] | None = None,
        **options: Unpack[TableOptions],
    ) -> None:
        groups = [_parts(own) for own in (features if counted is None else counted)]
        _check_counted(groups, features)
        names, table_options = list(map(counts_name, groups)), table_options or {}
        if unknown := table_options.keys() - set(names):
            raise InputError(f"table_options names table {min(unknown)!r}, which is not in {names}")
        tables = []
        for name in names:
            own: Any = {**options, **table_options.get(name, {}), **_FIXED_OPTIONS}
            tables.append(Table(2 * labels, name=name, **own))
            tables[-1].counting = True
        super().__init__({table: f"{table.name}." for table in tables})
        self.features, self.labels = tuple(features), labels
        place = {name: number for number, name in enumerate(features)}
        # For each table: the column of its ids, and for a pair the one that is hashed, or -1.
        columns = [(place[own[-1]], place[own[0]] if len(own) == 2 else -1) for own in groups]
        self._columns = np.array(columns, np.int64)

    @eager
    def forward(
        self, input: Tensor, labels: Tensor | None = None, *, clicks: Tensor | None = None
    ) -> Tensor:
        """Read the counts. In training, backward then collects the labels for the next `step()`.

        Args:
            input: Ids of shape `[batch, features]`.
            labels: Of shape `[batch]` or `[batch, labels]`, on a scale of about 1, with NaN where
                one is unknown. They are rounded to 1/64. Without them, nothing is counted.
            clicks: One value per sample, for `click_weight`. Any but 0 is a click.

        Returns:
            Shape `[batch, counted, 2, labels]`: how many known labels there were, and their sum.

        Raises:
            InputError: If the ids or the labels have the wrong shape.
        """
        refuse_export(self)
        request = self._request_for(input)
        counts = self._look_up(request, labels is None, clicks)[0]
        if labels is not None and counts.requires_grad:
            has_room = counts.detach()[:, :, None, : self.labels] < _MOST_COUNTED
            tally = self._tally(labels, len(input)).unflatten(2, (2, self.labels)) * has_room
            counts = _Count.apply(counts, tally.flatten(2))
        return counts.unflatten(2, (2, self.labels))

    def _tally(self, labels: Tensor, batch: int) -> Tensor:
        """What each sample adds to the row of each of its keys, as [batch, 1, 2 * labels]."""
        if labels.numel() != batch * self.labels:
            shapes = f"[{batch}, {self.labels}], not {list(labels.shape)}"
            raise InputError(f"labels must have shape {shapes}")
        labels = labels.detach().float().reshape(batch, 1, self.labels)
        values = (labels.nan_to_num(0, 0, 0) / _RESOLUTION).round_().mul_(_RESOLUTION)
        return torch.cat([labels.isfinite(), values], dim=2)

    def keys_for(self, ids: Tensor) -> Tensor:
        """Return each sample's key in each table, as `[batch, counted]`.

        A feature's key is its id. A pair's is its second id XOR the hash of its first.
        """
        ids = checked_ids(ids).long()
        if ids.dim() != 2 or ids.shape[1] != len(self.features):
            raise InputError(
                f"ids must have shape [batch, {len(self.features)}], a column for each feature, "
                f"not {list(ids.shape)}"
            )
        return kernels.on(ids.device).cross_columns(ids.contiguous(), self._columns)

    def clear(self) -> None:
        """Forget all counts. On sharded tables, every rank calls this."""
        for table in self.tables.values():
            table.clear()

    def _request_for(self, ids: Any) -> Request:
        if not self._layouts:
            self._layouts[()] = FeatureLayout(list(self.tables.values()))
        return MatrixRequest(self._layouts[()], self.keys_for(ids))

    def extra_repr(self) -> str:
        return f"{len(self.tables)} tables, labels={self.labels}"


def pair_keys(first: Tensor, second: Tensor) -> Tensor:
    """Return the key of each pair of int64 ids."""
    hashes = kernels.on(first.device).hash_keys(first.reshape(-1).contiguous()).view(first.shape)
    return hashes.bitwise_xor_(second)


class _Count(torch.autograd.Function):
    """Passes the counts on, and hands their lookup the labels in place of a gradient."""

    @staticmethod
    def forward(ctx: Any, counts: Tensor, tally: Tensor) -> Tensor:
        ctx.tally = tally
        ctx.set_materialize_grads(False)
        return counts.view_as(counts)

    @staticmethod
    def backward(ctx: Any, _: Tensor | None) -> Any:
        return ctx.tally, None


def _parts(counted: Counted) -> tuple[str, ...]:
    return (counted,) if isinstance(counted, str) else tuple(counted)


def _check_counted(groups: Sequence[tuple[str, ...]], features: Sequence[str]) -> None:
    if not groups:
        raise InputError("there is no feature to count")
    known, seen = set(features), set[frozenset[str]]()
    for group in groups:
        if unknown := set(group) - known:
            raise InputError(f"cannot count {min(unknown)!r}: the ids are {', '.join(features)}")
        if len(group) not in (1, 2) or len(set(group)) < len(group):
            raise InputError(f"a pair is two different features, not {list(group)}")
        if frozenset(group) in seen:
            raise InputError(f"{counts_name(group)} would be counted twice")
        seen.add(frozenset(group))
