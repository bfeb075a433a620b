"""The feature encoder: from a batch's ids, lists and vectors to a vector for each feature."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from embedloom import init
from embedloom.data import Batch, Schema
from embedloom.data.batch import Bags
from embedloom.errors import InputError
from embedloom.models.config import TablesConfig
from embedloom.nn import EmbeddingCollection
from embedloom.nn.module import TableOptions
from embedloom.nn.pipeline import Lookups

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class FeatureEncoder(nn.Module):
    """The tables of a schema's id and list features. Ranking and retrieval both use it.

    Args:
        schema: Says which features there are, and which of them share a table.
        dim: The length of a vector.
        dims: Other lengths for some tables, by table name.
        prefix: Goes before the name of each table.
        table_options: Options for single tables, by table name.
        **options: Options for all tables.

    Attributes:
        names: The id features, then the list features, then the vector features.
        dims: The length of each feature's vector, by feature name.
        num_numbers: The width of `batch.numbers`.
        width: The length of all the vectors and the numbers together.
        tables: The `EmbeddingCollection`, or None if there are no ids or lists.
    """

    def __init__(
        self,
        schema: Schema,
        dim: int,
        *,
        dims: Mapping[str, int] | None = None,
        prefix: str = "",
        table_options: Mapping[str, TableOptions] | None = None,
        **options: Unpack[TableOptions],
    ) -> None:
        super().__init__()
        tables = {name: prefix + table for name, table in schema.id_features + schema.list_features}
        if unknown := set(dims or ()) - set(tables.values()):
            raise InputError(f"dims names the table {min(unknown)!r}, which no feature uses")
        self.dims = {name: (dims or {}).get(table, dim) for name, table in tables.items()}
        self.tables: Any = None
        if tables:
            weighted = {column.name for column in schema.columns if column.weight_separator}
            self.tables = EmbeddingCollection(
                list(tables),
                self.dims,
                tables=tables,
                mode={name: "sum" if name in weighted else "mean" for name in tables},
                table_options=table_options,
                **options,
            )
        random = torch.Generator().manual_seed(options.get("seed") or 0)
        self._projections = {
            name: _Projection(length, dim, random) for name, length in schema.vector_dims.items()
        }
        for name, projection in self._projections.items():
            self.add_module(f"{name} projection".replace(".", "%2E"), projection)
        self.dims = self.dims | dict.fromkeys(self._projections, dim)
        self.names = list(self.dims)
        self.num_numbers = schema.num_numbers
        self.width = self.num_numbers + sum(self.dims.values())
        self._id_names = [feature.name for feature in schema.id_features]
        self._counts_clicks = any(own.get("click_weight") for own in (table_options or {}).values())

    def by_name(
        self, batch: Batch, names: Iterable[str] | None = None, *, unpooled: Collection[str] = ()
    ) -> dict[str, Tensor]:
        """Look up features in one call.

        Args:
            batch: The rows, on the tables' device.
            names: The features to look up. By default, all of them.
            unpooled: Lists that give [ids, dim]: a vector for each id of `bags(batch, name)`.

        Returns:
            [rows, dim] for each feature, in the order of `names`. A list gives the mean of its ids'
            vectors, or zeros if it is empty. A weighted list gives their weighted sum over the root
            of its length, and a vector feature a trained linear map of its values.

        Raises:
            KeyError: If a name is not a feature's.
        """
        names = self.names if names is None else list(names)
        if unknown := set(names) - self.dims.keys():
            raise KeyError(f"there is no feature {min(unknown)!r}; there are {self.names}")
        pooled = (name for name in names if name in batch.lists and name not in unpooled)
        wanted: dict[str, Any] = {name: _pooled(batch, name) for name in pooled}
        apart = {name: bags(batch, name)[0] for name in unpooled}
        found: dict[str, Tensor] = {}
        if (clicks := self._clicks(batch)) is None:
            wanted |= apart
        else:  # Such a list has a click for each id, and the others one for each row.
            for name, keys in apart.items():
                each = clicks.repeat_interleave(lengths(batch.lists[name]), output_size=len(keys))
                found |= self.tables({name: keys}, clicks=each)
        ids = [name for name in names if name not in batch.lists and name not in self._projections]
        if ids and ids == self._id_names:
            found |= self.tables.by_name(batch.ids, wanted, clicks=clicks)
        else:
            wanted |= {name: batch.ids[:, self._id_names.index(name)] for name in ids}
            found |= self.tables(wanted, clicks=clicks) if wanted else {}
        for name in names:
            if name in self._projections:
                found[name] = self._projections[name](batch.vector(name))
            elif name in batch.shared and name in batch.lists and name not in unpooled:
                found[name] = found[name].expand(len(batch), -1)
        return {name: found[name] for name in names}

    def lookups(self, batch: Batch) -> Lookups:
        """Return the lookup that `by_name` makes for all features, pooled or not."""
        if self.tables is None:
            return []
        lists = {name: bags(batch, name)[0] for name in self.tables.features[len(self._id_names) :]}
        return [(self.tables, (batch.ids, lists) if self._id_names else lists)]

    def sequence(self, batch: Batch, name: str) -> tuple[Tensor, Tensor]:
        """Look up a list feature without pooling it.

        Returns:
            Each row's vectors in the list's order, padded with zeros to [rows, longest list, dim],
            and a mask of shape [rows, longest list] that is true where there is an id.
        """
        vectors = self.by_name(batch, [name], unpooled=[name])[name]
        sizes = lengths(bags(batch, name))
        longest = int(sizes.max()) if len(sizes) else 0
        mask = torch.arange(longest, device=vectors.device) < sizes[:, None]
        padded = vectors.new_zeros(*mask.shape, self.dims[name])
        padded = padded.masked_scatter(mask[..., None], vectors)
        return padded.expand(len(batch), -1, -1), mask.expand(len(batch), -1)

    def _clicks(self, batch: Batch) -> Tensor | None:
        """The first label, which `click_weight` counts toward admission."""
        if not (self._counts_clicks and self.training) or batch.labels is None:
            return None
        return (batch.labels if batch.labels.ndim == 1 else batch.labels[:, 0]).nan_to_num()


class Features(FeatureEncoder):
    """The tables of a ranking model. Calling it on a batch gives [rows, len(names), dim].

    Each feature gives the vector that `by_name` describes. If tables differ in dim, the shorter
    vectors are padded with zeros. `by_name`, `sequence` and `flat` give them unpadded.

    Args:
        schema: Says which features there are, and which of them share a table.
        config: The `[tables]` section of the config.
        seed: Decides the values of new rows.

    Attributes:
        schema: As given, and so is `config`.
        dim: The length of the longest vector.
        labels: `schema.label_columns`.
        num_outputs: The number of outputs that the model returns for a row: one per label.
        histories: `schema.histories`.
        losses: Where a forward pass may leave losses of its own, by name, each summed over the
            rows. Training minimizes them too, but reports only the labels' loss.

    Raises:
        InputError: If the schema has nothing to look up, or a history's dim is not its candidate's.
    """

    def __init__(self, schema: Schema, config: TablesConfig, seed: int) -> None:
        tables = [feature.table for feature in schema.id_features + schema.list_features]
        if not tables:
            raise InputError("the data has no ids, lists or bucketed numbers to look up")
        start = init.Normal(std=0.01) if config.init == "normal" else init.VarianceScaling()
        options: dict[str, Any] = config.by_table(dict.fromkeys(tables))
        dims = {table: own.pop("dim") for table, own in options.items()}
        for own in options.values():
            own["dtype"] = _DTYPES[own["dtype"]]
        super().__init__(
            schema, config.dim, dims=dims, table_options=options, seed=seed, init=start
        )
        self.schema, self.config = schema, config
        self._options = {name: own | {"seed": seed, "init": start} for name, own in options.items()}
        self.dim = max(self.dims.values())
        self.labels, self.histories = schema.label_columns, schema.histories
        for history, candidate in self.histories.items():
            if self.dims[history] != self.dims[candidate]:
                raise InputError(
                    f"the history {history!r} and its candidate {candidate!r} differ in dim"
                )
        self.losses: dict[str, Tensor] = {}
        self.num_outputs = max(len(self.labels), 1)
        self._is_matrix = self.names == self._id_names and min(self.dims.values()) == self.dim

    def own_tables(self, lists: Collection[str], suffix: str) -> FeatureEncoder:
        """Return a second encoder of some lists, each with a new table named after it.

        A new table has the settings of the list's first one.
        """
        columns = [column for column in self.schema.of_kind("list") if column.name in lists]
        tables = {column.name + suffix: column for column in columns}
        schema = Schema(columns=tuple(c.model_copy(update={"table": t}) for t, c in tables.items()))
        dims = {table: self.dims[column.name] for table, column in tables.items()}
        options = {table: self._options[column.feature.table] for table, column in tables.items()}
        return FeatureEncoder(schema, self.dim, dims=dims, table_options=options)

    def forward(self, batch: Batch) -> Tensor:
        if self._is_matrix:
            return self.tables(batch.ids, clicks=self._clicks(batch))
        vectors = self.by_name(batch).values()
        padded = [pad(v, (0, more)) if (more := self.dim - v.shape[1]) else v for v in vectors]
        return torch.stack(padded, dim=1)

    def flat(self, batch: Batch, *more: Tensor) -> Tensor:
        """Return [rows, width]: the numbers and each feature's vector. `more` columns follow."""
        vectors = [self(batch).flatten(1)] if self._is_matrix else self.by_name(batch).values()
        return torch.cat([batch.numbers, *vectors, *more], dim=1)


class _Projection(nn.Module):
    """Maps standardized values to a feature's vector, which starts small as a new row does."""

    def __init__(self, length: int, dim: int, random: torch.Generator) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(dim, length, generator=random) * 0.1 / dim**0.5)
        # Or else a step would move a long vector's output far more than a short one's.
        self._scale = min((dim / length) ** 0.5, 1.0)

    def forward(self, values: Tensor) -> Tensor:
        return self._scale * linear(values, self.weight).float()


def bags(batch: Batch, name: str) -> Bags:
    """Return a list's keys and offsets: of one row only, if all rows share the list."""
    keys, offsets = batch.lists[name]
    if name in batch.shared and len(offsets):
        return keys[: len(keys) // len(offsets)], offsets[:1]
    return keys, offsets


def lengths(lists: Bags) -> Tensor:
    """Return the number of keys in each row."""
    keys, offsets = lists
    return offsets.diff(append=offsets.new_full((1,), len(keys)))


def _pooled(batch: Batch, name: str) -> tuple[Tensor, ...]:
    """A list as `EmbeddingCollection` takes it."""
    keys, offsets = bags(batch, name)
    if name not in batch.list_weights:
        return keys, offsets
    sizes = lengths((keys, offsets))
    scales = sizes.rsqrt().repeat_interleave(sizes, output_size=len(keys))
    return keys, offsets, batch.list_weights[name][: len(keys)] * scales
