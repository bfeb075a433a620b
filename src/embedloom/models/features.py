"""The feature encoder: from a batch's ids and lists to their vectors."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from embedloom import init
from embedloom.data import Batch, Schema
from embedloom.errors import InputError
from embedloom.models.config import TablesConfig
from embedloom.nn import EmbeddingCollection
from embedloom.nn.module import TableOptions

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
        names: The id features, then the list features.
        dims: The length of each feature's vector, by feature name.
        num_numbers: The width of `batch.numbers`.
        width: The length of all the vectors and the numbers together.
        tables: The `EmbeddingCollection`, or None if there are only numbers.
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
        self.names = list(tables)
        self.dims = {name: (dims or {}).get(table, dim) for name, table in tables.items()}
        self.num_numbers = schema.num_numbers
        self.width = self.num_numbers + sum(self.dims.values())
        self.tables: Any = None
        if tables:
            self.tables = EmbeddingCollection(
                self.names,
                self.dims,
                tables=tables,
                mode="mean",
                table_options=table_options,
                **options,
            )
        self._counts_clicks = any(own.get("click_weight") for own in (table_options or {}).values())

    def by_name(self, batch: Batch, names: Iterable[str] | None = None) -> dict[str, Tensor]:
        """Look up features in one call.

        Args:
            batch: The rows, on the tables' device.
            names: The features to look up. By default, all of them.

        Returns:
            [rows, dim] for each feature, in the order of `names`. A list gives the mean of its ids'
            vectors, or zeros if it is empty.
        """
        ids = dict(zip(self.names, batch.ids.unbind(1), strict=False)) | batch.lists
        wanted = {name: ids[name] for name in (self.names if names is None else names)}
        return self.tables(wanted, clicks=self._clicks(batch)) if wanted else {}

    def sequence(self, batch: Batch, name: str) -> tuple[Tensor, Tensor]:
        """Look up a list feature without pooling it.

        Returns:
            Each row's vectors in the list's order, padded with zeros to [rows, longest list, dim],
            and a mask of shape [rows, longest list] that is true where there is an id.
        """
        keys, offsets = batch.lists[name]
        lengths = offsets.diff(append=offsets.new_full((1,), len(keys)))
        longest = int(lengths.max()) if len(lengths) else 0
        mask = torch.arange(longest, device=keys.device) < lengths[:, None]
        clicks = self._clicks(batch)
        clicks = None if clicks is None else clicks.repeat_interleave(lengths)
        vectors = self.tables({name: keys}, clicks=clicks)[name]
        padded = vectors.new_zeros(*mask.shape, self.dims[name])
        return padded.masked_scatter(mask[..., None], vectors), mask

    def _clicks(self, batch: Batch) -> Tensor | None:
        """The first label, which `click_weight` counts toward admission."""
        if not (self._counts_clicks and self.training) or batch.labels is None:
            return None
        return (batch.labels if batch.labels.ndim == 1 else batch.labels[:, 0]).nan_to_num()


class Features(FeatureEncoder):
    """The tables of a ranking model. Calling it on a batch gives [rows, len(names), dim].

    Each id gives its vector, and each list the mean of its ids' vectors. `by_name`, `sequence` and
    `flat` give other views of the features, and work for tables of different dims too.

    Args:
        schema: Says which features there are, and which of them share a table.
        config: The `[tables]` section of the config.
        seed: Decides the values of new rows.
        dims: Other lengths than `config.dim` for some tables, by table name.

    Attributes:
        dim: `config.dim`.
        num_outputs: The number of logits that the model returns for a row: one per label.

    Raises:
        InputError: If the schema has nothing to look up.
    """

    def __init__(
        self,
        schema: Schema,
        config: TablesConfig,
        seed: int,
        *,
        dims: Mapping[str, int] | None = None,
    ) -> None:
        tables = [feature.table for feature in schema.id_features + schema.list_features]
        if not tables:
            raise InputError("the data has no ids, lists or bucketed numbers to look up")
        start = init.Normal(std=0.01) if config.init == "normal" else init.VarianceScaling()
        options: dict[str, Any] = config.by_table(dict.fromkeys(tables))
        for own in options.values():
            own["dtype"] = _DTYPES[own["dtype"]]
        super().__init__(
            schema, config.dim, dims=dims, table_options=options, seed=seed, init=start
        )
        self.dim = config.dim
        self.num_outputs = max(len(schema.labels), 1)
        self._one_dim = set(self.dims.values()) == {self.dim}

    def forward(self, batch: Batch) -> Tensor:
        if not self._one_dim:
            raise InputError("the tables differ in dim: use features.by_name or features.flat")
        if not batch.lists:
            return self.tables(batch.ids, clicks=self._clicks(batch))
        return torch.stack(list(self.by_name(batch).values()), dim=1)

    def flat(self, batch: Batch) -> Tensor:
        """Return [rows, width]: the numbers, then each feature's vector."""
        vectors = [self(batch).flatten(1)] if self._one_dim else self.by_name(batch).values()
        return torch.cat([batch.numbers, *vectors], dim=1)
