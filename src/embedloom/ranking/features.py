"""The tables of a click model."""

import torch
from torch import Tensor, nn

from embedloom import init
from embedloom.data import Batch, Schema
from embedloom.errors import InputError
from embedloom.nn import EmbeddingCollection
from embedloom.training.config import TablesConfig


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
        self.tables = EmbeddingCollection(
            self.names,
            config.dim,
            tables=dict(features),
            mode="mean",
            seed=seed,
            init=init.Normal(std=0.01) if config.init == "normal" else init.VarianceScaling(),
            admit_after=config.admit_after,
        )

    def forward(self, batch: Batch) -> Tensor:
        if not batch.lists:
            return self.tables(batch.ids)
        ids = dict(zip(self.names, batch.ids.unbind(1), strict=False))
        vectors = self.tables(ids | batch.lists)
        return torch.stack([vectors[name] for name in self.names], dim=1)
