"""Many features in one fused lookup."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar, Unpack

from torch import Tensor

from embedloom.errors import InputError
from embedloom.nn import bags
from embedloom.nn.eager import eager
from embedloom.nn.module import TableModule, TableOptions
from embedloom.nn.requests import BagsRequest, Layout, MatrixRequest, Request
from embedloom.tables import Table
from embedloom.tables.ids import checked_ids

Feature = Tensor | tuple[Tensor | None, ...]
Value = TypeVar("Value")


class EmbeddingCollection(TableModule):
    """A table for each feature, or for several, all looked up in one call.

    `tables` names the table of a feature; by default it has the feature's name. `dim` and `mode`
    hold for all, or are given by feature. `table_options` overrides options by table name.

    >>> import torch
    >>> columns = EmbeddingCollection(["user", "item", "seen"], dim=8, tables={"seen": "item"})
    >>> columns(torch.tensor([[1, 20, 30]])).shape
    torch.Size([1, 3, 8])
    >>> history = torch.tensor([20, 21, 22]), torch.tensor([0, 1])
    >>> columns({"seen": history})["seen"].shape, columns["item"].num_keys
    (torch.Size([2, 8]), 4)
    """

    def __init__(
        self,
        features: Sequence[str],
        dim: int | Mapping[str, int],
        *,
        tables: Mapping[str, str] | None = None,
        mode: bags.Mode | Mapping[str, bags.Mode] = "sum",
        table_options: Mapping[str, TableOptions] | None = None,
        **options: Unpack[TableOptions],
    ) -> None:
        if isinstance(features, str) or not features or len(set(features)) < len(features):
            raise InputError(f"features must be a list of distinct names, not {features!r}")
        tables, table_options = tables or {}, table_options or {}
        _check_known(tables, features, "tables names feature")
        names = {feature: tables.get(feature, feature) for feature in features}
        _check_known(table_options, list(names.values()), "table_options names table")
        dims = _by_feature(dim, features, "dim")

        by_name: dict[str, Table] = {}
        for feature, name in names.items():
            if name not in by_name:
                own: Any = {**options, **table_options.get(name, {})}
                by_name[name] = Table(dims[feature], name=name, **own)
            if by_name[name].dim != dims[feature]:
                raise InputError(f"the features of table {name!r} differ in dim")
        super().__init__({table: f"{name}." for name, table in by_name.items()})
        self.features = tuple(features)
        self._table_of = {feature: by_name[name] for feature, name in names.items()}
        self._modes = {
            f: bags.checked_mode(m) for f, m in _by_feature(mode, features, "mode").items()
        }
        self._layouts: dict[tuple[str, ...], Layout] = {}

    def __getitem__(self, name: str) -> Table:
        """A table by its name, or by that of a feature that uses it."""
        return self.tables[name] if name in self.tables else self._table_of[name]

    @property
    def num_keys(self) -> int:
        return sum(table.num_keys for table in self.tables.values() if not table.is_fallback)

    @eager
    def forward(
        self,
        input: Tensor | Mapping[str, Feature],
        *,
        read_only: bool = False,
        clicks: Tensor | None = None,
    ) -> Any:
        """`[batch, features]` to `[batch, features, dim]`, or features by name to vectors by name.

        A feature is a tensor of ids, for a vector each, or `(ids, offsets)` or
        `(ids, offsets, per_sample_weights)`, for a vector per bag.
        """
        if not isinstance(input, Mapping):
            return self._look_up(self._matrix_request(input), read_only, clicks)[0]
        if not input:
            return {}
        outputs = self._look_up(self._named_request(input), read_only, clicks)
        by_name = dict(zip(self._in_order(input), outputs, strict=True))
        return {name: by_name[name] for name in input}

    def _request_for(self, ids: Any) -> Request:
        return self._named_request(ids) if isinstance(ids, Mapping) else self._matrix_request(ids)

    def _in_order(self, names: Mapping[str, Feature]) -> tuple[str, ...]:
        """The collection's own order, so that sums and plans do not depend on the caller's."""
        _check_known(names, self._table_of, "the input has feature")
        return tuple(name for name in self.features if name in names)

    def _matrix_request(self, ids: Tensor) -> Request:
        ids, layout = checked_ids(ids), self._layout(self.features)
        if ids.dim() != 2 or ids.shape[1] != len(self.features):
            raise InputError(
                f"ids must have shape [batch, {len(self.features)}], a column for each feature, "
                f"not {list(ids.shape)}"
            )
        if len(set(layout.dims)) > 1:
            raise InputError("the features differ in dim, so pass them by name, not as a matrix")
        return MatrixRequest(layout, ids)

    def _named_request(self, features: Mapping[str, Feature]) -> Request:
        names, parts = self._in_order(features), []
        for name in names:
            label = f"feature {name!r}: "
            try:
                parts.append(self._bags(name, features[name]))
            except InputError as error:
                raise InputError(f"{label}{error}") from None
            parts[-1].label = label
        return BagsRequest(self._layout(names), parts)

    def _bags(self, name: str, feature: Any) -> bags.Bags:
        if not isinstance(feature, tuple | list):
            return bags.unpooled(feature)
        if len(feature) not in (2, 3):
            raise InputError("give ids, (ids, offsets) or (ids, offsets, per_sample_weights)")
        return bags.pooled(*feature, mode=self._modes[name])

    def _layout(self, features: tuple[str, ...]) -> Layout:
        if features not in self._layouts:
            self._layouts[features] = Layout([self._table_of[name] for name in features])
        return self._layouts[features]

    def extra_repr(self) -> str:
        return f"{len(self.features)} features, {len(self.tables)} tables, num_keys={self.num_keys}"


def _check_known(names: Iterable[str], known: Collection[str], what: str) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"{what} {name!r}, which is not among {list(dict.fromkeys(known))}")


def _by_feature(
    setting: Value | Mapping[str, Value], features: Sequence[str], what: str
) -> dict[str, Value]:
    if not isinstance(setting, Mapping):
        return dict.fromkeys(features, setting)
    _check_known(setting, features, f"{what} names feature")
    if missing := [feature for feature in features if feature not in setting]:
        raise InputError(f"{what} is not given for the features {missing}")
    return dict(setting)
