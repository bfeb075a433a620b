"""The tables of a click model."""

import torch
from torch import Tensor, nn

from embedloom.data import Batch, Schema
from embedloom.errors import InputError
from embedloom.nn import EmbeddingCollection
from embedloom.training.config import TablesConfig
from embedloom.training.table_options import table_options


class Features(nn.Module):
    """A batch -> [rows, len(names), dim]: a vector for each id, and for each list its mean."""

    def __init__(self, schema: Schema, config: TablesConfig, seed: int) -> None:
        super().__init__()
        features = schema.id_features + schema.list_features
        if not features:
            raise InputError("the data has no ids, lists or bucketed numbers to look up")
        self.names = [feature.name for feature in features]
        self.dim = config.dim
        self.num_numbers = schema.num_numbers
        options = table_options(config, [feature.table for feature in features], seed)
        self.tables = EmbeddingCollection(
            self.names, config.dim, tables=dict(features), mode="mean", table_options=options
        )
        self._counts_clicks = any(own["click_weight"] for own in options.values())

    def forward(self, batch: Batch) -> Tensor:
        clicks = batch.labels if self._counts_clicks and self.training else None
        if not batch.lists:
            return self.tables(batch.ids, clicks=clicks)
        ids = dict(zip(self.names, batch.ids.unbind(1), strict=False))
        vectors = self.tables(ids | batch.lists, clicks=clicks)
        return torch.stack([vectors[name] for name in self.names], dim=1)
