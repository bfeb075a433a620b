"""`Embedding`, `EmbeddingBag` and `EmbeddingCollection`."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar, Unpack

from torch import Tensor
from torch.nn import Parameter

from embedloom.errors import InputError
from embedloom.nn.module import TableModule, TableOptions
from embedloom.nn.requests import (
    Bags,
    BagsRequest,
    FeatureLayout,
    MatrixRequest,
    MixedRequest,
    Mode,
    Request,
    checked_mode,
    pooled,
    unpooled,
)
from embedloom.nn.tracing import Shapes, is_traced
from embedloom.tables import Table
from embedloom.tables.arguments import explains_arguments
from embedloom.tables.keys import checked_ids

Feature = Tensor | tuple[Tensor | None, ...]
Value = TypeVar("Value")

_FEWEST_IN_MATRIX = 4
_USAGE = (
    "A table takes a name and no size: write el.{0}(dim=64, name='item'), "
    "or el.convert(nn.{0}(1000, 64)) to keep torch's arguments and weight"
)


class OneTable(TableModule):
    """The base of `Embedding` and `EmbeddingBag`."""

    def __init__(self, dim: int, name: str, options: TableOptions) -> None:
        super().__init__({})
        self._use(Table(dim, name=name, **options))

    def _use(self, table: Table) -> None:
        self._hold({table: ""})
        self.table = table

    def _request(self, bags: Bags) -> Request:
        if not self._layouts:
            self._layouts[()] = FeatureLayout([self.table])
        return BagsRequest(self._layouts[()], [bags])

    def _request_for(self, ids: Any) -> Request:
        return self._request(unpooled(ids[0] if type(ids) is tuple else ids))

    @property
    def name(self) -> str:
        """The table's name."""
        return self.table.name

    @property
    def dim(self) -> int:
        """The length of a vector."""
        return self.table.dim

    embedding_dim = dim

    @property
    def padding_idx(self) -> int | None:
        """The key that is never inserted, updated or pooled, if there is one."""
        return self.table.padding_idx

    @property
    def num_keys(self) -> int:
        """How many keys have a row. On a sharded table, how many this rank holds."""
        return self.table.num_keys

    def keys(self) -> Tensor:
        """Return the keys that have a row, in no set order. On a sharded table, this rank's."""
        return self.table.keys()

    def contains(self, keys: Any) -> Tensor:
        """Return whether each key has a row. Collective on a sharded table."""
        return self.table.contains(keys)

    def assign(self, keys: Any, rows: Any) -> None:
        """Set these keys' rows, adding the keys that are new. Collective on a sharded table."""
        self.table.assign(keys, rows)

    def remove(self, keys: Any) -> None:
        """Remove these keys and their optimizer slots. Collective on a sharded table."""
        self.table.remove(keys)

    def __getattr__(self, name: str) -> Any:
        if name in ("weight", "num_embeddings"):
            raise AttributeError(
                f"table {self.name!r} has no {name}, since it has no fixed size. For a tied layer "
                "or a penalty write module(keys), which keeps the gradient. List keys with keys(), "
                "and set rows with assign(). el.convert(nn.Embedding(size, dim)) has a weight"
            )
        return super().__getattr__(name)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if name == "weight":
            raise InputError(f"table {self.name!r} has no weight: write module.assign(keys, rows)")
        super().register_parameter(name, param)

    def extra_repr(self) -> str:
        return f"{self.dim}, name={self.name!r}, num_keys={self.num_keys}"


class Embedding(OneTable):
    """A vector for each int64 id, with no collisions and no size to choose.

    Args:
        dim: The length of a vector.
        name: Names the table in checkpoints, and seeds its rows. It must be unique in a model.
        **options: The table's options, listed in `TableOptions`.

    >>> import torch
    >>> item = Embedding(dim=4, name="item")
    >>> item(torch.tensor([[7, -1], [2**62, 7]])).shape, item.num_keys
    (torch.Size([2, 2, 4]), 3)
    """

    @explains_arguments(_USAGE)
    def __init__(self, dim: int, *, name: str, **options: Unpack[TableOptions]) -> None:
        super().__init__(dim, name, options)

    def forward(
        self, input: Tensor, *, read_only: bool = False, clicks: Tensor | None = None
    ) -> Tensor:
        """Look up ids of any shape.

        Args:
            input: Integer ids.
            read_only: Behave as in eval mode: add no key, count nothing and keep no gradient.
            clicks: One value per sample, for `click_weight`. Any but 0 is a click.

        Returns:
            The vectors, of shape `[*input.shape, dim]`.

        Raises:
            InputError: If the ids are not integers on the table's device.
        """
        return self._vectors(input, read_only, clicks)[0]

    def _request_of(self, input: Tensor) -> Request:
        return self._request(unpooled(input))

    def _shapes_of(self, input: Tensor) -> Shapes:
        return [(*input.shape, self.dim)]


class EmbeddingBag(OneTable):
    """The sum or mean of the vectors of each bag of ids. An empty bag gives zeros.

    Args:
        dim: The length of a vector.
        name: Names the table in checkpoints, and seeds its rows. It must be unique in a model.
        mode: `"sum"` or `"mean"`.
        include_last_offset: Whether offsets have one more entry, for the end of the last bag.
        **options: The table's options, listed in `TableOptions`.

    >>> import torch
    >>> tags = EmbeddingBag(dim=4, name="tags", mode="sum")
    >>> tags(torch.tensor([5, 9, 5]), offsets=torch.tensor([0, 2, 2])).shape
    torch.Size([3, 4])
    """

    @explains_arguments(_USAGE)
    def __init__(
        self,
        dim: int,
        *,
        name: str,
        mode: Mode = "mean",
        include_last_offset: bool = False,
        **options: Unpack[TableOptions],
    ) -> None:
        super().__init__(dim, name, options)
        self.mode, self.include_last_offset = checked_mode(mode), include_last_offset

    def forward(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        *,
        read_only: bool = False,
        clicks: Tensor | None = None,
    ) -> Tensor:
        """Look up and pool bags of ids, as `torch.nn.EmbeddingBag` does.

        Args:
            input: 1-D ids with `offsets`, or 2-D ids with a bag in each row.
            offsets: Where each bag starts.
            per_sample_weights: A factor for each id. It needs `mode="sum"`.
            read_only: Behave as in eval mode: add no key, count nothing and keep no gradient.
            clicks: One value per bag, for `click_weight`. Any but 0 is a click.

        Returns:
            The vectors, of shape `[bags, dim]`.

        Raises:
            InputError: If the ids, offsets or weights do not fit together.
        """
        return self._vectors((input, offsets, per_sample_weights), read_only, clicks)[0]

    def _request_of(self, input: Any) -> Request:
        closed = self.include_last_offset
        return self._request(pooled(*input, mode=self.mode, include_last_offset=closed))

    def _shapes_of(self, input: Any) -> Shapes:
        return [(_count_bags(input, self.include_last_offset), self.dim)]


class EmbeddingCollection(TableModule):
    """A table for each feature, or for several, all looked up in one call.

    Args:
        features: The features' names, in the order of the columns of an id matrix.
        dim: The length of a vector, for all features or by feature.
        tables: The table of each feature that shares one. By default it has the feature's name.
        mode: How bags are pooled, `"sum"` or `"mean"`, for all features or by feature.
        table_options: Overrides of `options`, by table name.
        **options: The options of every table, listed in `TableOptions`.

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
        mode: Mode | Mapping[str, Mode] = "sum",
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
        self._modes = {f: checked_mode(m) for f, m in _by_feature(mode, features, "mode").items()}

    def __getitem__(self, name: str) -> Table:
        """Return a table by its name, or by that of a feature that uses it."""
        return self.tables[name] if name in self.tables else self._table_of[name]

    @property
    def num_keys(self) -> int:
        """How many keys have a row, in all tables together."""
        return sum(table.num_keys for table in self.tables.values() if not table.is_fallback)

    def forward(
        self,
        input: Tensor | Mapping[str, Feature],
        *,
        read_only: bool = False,
        clicks: Tensor | None = None,
    ) -> Any:
        """Look up all features, or some of them.

        Args:
            input: Ids of shape `[batch, features]`, or features by name. A feature is a tensor of
                ids, for a vector each, or `(ids, offsets)` or `(ids, offsets, per_sample_weights)`,
                for a vector per bag.
            read_only: Behave as in eval mode: add no key, count nothing and keep no gradient.
            clicks: One value per sample, for `click_weight`. Any but 0 is a click.

        Returns:
            Vectors of shape `[batch, features, dim]`, or each feature's vectors by name.

        Raises:
            InputError: If a feature is unknown or malformed.
        """
        if not isinstance(input, Mapping):
            return self._vectors(input, read_only, clicks)[0]
        if not input:
            return {}
        ordered = {name: input[name] for name in self._in_order(input)}
        by_name = dict(zip(ordered, self._vectors(ordered, read_only, clicks), strict=True))
        return {name: by_name[name] for name in input}

    def _request_of(self, input: Any) -> Request:
        if isinstance(input, Mapping):
            return self._named_request(input, tuple(input))
        return self._matrix_request(input)

    def _shapes_of(self, input: Any) -> Shapes:
        if not isinstance(input, Mapping):
            return [(*input.shape, self._table_of[self.features[0]].dim)]
        return [
            (
                *(own.shape if isinstance(own, Tensor) else [_count_bags(own)]),
                self._table_of[name].dim,
            )
            for name, own in input.items()
        ]

    def _request_for(self, ids: Any) -> Request:
        if isinstance(ids, Mapping):
            return self._named_request(ids, self._in_order(ids))
        if not isinstance(ids, tuple):
            return self._matrix_request(ids)
        matrix, others = ids  # As `by_name` takes them.
        first = self.features[: matrix.shape[1]]
        if not self._suits_matrix(first):
            return self._request_for({**dict(zip(first, matrix.unbind(1), strict=True)), **others})
        request = MatrixRequest(self._layout(first), matrix)
        if not others:
            return request
        bags: Any = self._request_for(others)
        return MixedRequest(self._layout(first + self._in_order(others)), request, bags)

    def _suits_matrix(self, features: tuple[str, ...]) -> bool:
        return len(features) >= _FEWEST_IN_MATRIX and self._layout(features).has_one_dim

    def _in_order(self, names: Mapping[str, Feature]) -> tuple[str, ...]:
        """The collection's own order, so that sums and plans do not depend on the caller's."""
        _check_known(names, self._table_of, "the input has feature")
        return tuple([name for name in self.features if name in names])

    def _matrix_request(self, ids: Tensor) -> Request:
        ids, layout = checked_ids(ids), self._layout(self.features)
        if ids.dim() != 2 or ids.shape[1] != len(self.features):
            raise InputError(
                f"ids must have shape [batch, {len(self.features)}], a column for each feature, "
                f"not {list(ids.shape)}"
            )
        if not layout.has_one_dim:
            raise InputError("the features differ in dim, so pass them by name, not as a matrix")
        return MatrixRequest(layout, ids)

    def _named_request(self, features: Mapping[str, Feature], names: tuple[str, ...]) -> Request:
        parts = []
        for name in names:
            label = f"feature {name!r}: "
            try:
                parts.append(self._bags(name, features[name]))
            except InputError as error:
                raise InputError(f"{label}{error}") from None
            parts[-1].label = label
        return BagsRequest(self._layout(names), parts)

    def by_name(
        self, ids: Tensor, others: Mapping[str, Feature], *, clicks: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Look up the first features from a matrix, which is faster than naming many of them.

        Args:
            ids: Shape `[batch, n]`, for the first n features.
            others: Any of the later features, as for `forward`.
            clicks: As for `forward`.

        Returns:
            Each feature's vectors by name.

        Raises:
            InputError: If a feature is unknown, malformed or given twice.
        """
        if (ids := checked_ids(ids)).dim() != 2 or ids.shape[1] > len(self.features):
            raise InputError(f"ids must have shape [batch, n], not {list(ids.shape)}")
        first, later = self.features[: ids.shape[1]], self._in_order(others)
        if later and later[0] in first:
            raise InputError(f"feature {later[0]!r} is in the matrix, and is named too")
        if is_traced() or not self._suits_matrix(first):
            return self({**dict(zip(first, ids.unbind(1), strict=True)), **others}, clicks=clicks)
        matrix, *rest = self._look_up(self._request_for((ids, others)), False, clicks)
        return dict(zip(first + later, [*matrix.unbind(1), *rest], strict=True))

    def _bags(self, name: str, feature: Any) -> Bags:
        if not isinstance(feature, tuple | list):
            return unpooled(feature)
        if len(feature) not in (2, 3):
            raise InputError("give ids, (ids, offsets) or (ids, offsets, per_sample_weights)")
        return pooled(*feature, mode=self._modes[name])

    def _layout(self, features: tuple[str, ...]) -> FeatureLayout:
        if features not in self._layouts:
            self._layouts[features] = FeatureLayout([self._table_of[name] for name in features])
        return self._layouts[features]

    def extra_repr(self) -> str:
        return f"{len(self.features)} features, {len(self.tables)} tables, num_keys={self.num_keys}"


def _count_bags(feature: Sequence[Any], include_last_offset: bool = False) -> int:
    ids, offsets = feature[0], feature[1]
    return ids.shape[0] if offsets is None else offsets.shape[0] - int(include_last_offset)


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
