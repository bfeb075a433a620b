"""The tables of a tree's model, around its scorer."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from embedloom import init
from embedloom.data import Batch, Schema, to_batch
from embedloom.data.batch import take
from embedloom.kernels.transfers import send
from embedloom.nn import Embedding, EmbeddingCollection
from embedloom.retrieval.catalogue import Catalogue, node_attributes
from embedloom.retrieval.config import RetrievalConfig
from embedloom.retrieval.interactions import Histories
from embedloom.retrieval.sampler import SampledLevel
from embedloom.retrieval.scorers import Candidates, build_scorer

ROW_DEVIATION = 0.1
_NODES_AT_ONCE = 65_536


class Features(nn.Module):
    """A batch to [rows, width]: a vector for each category, a mean for each list, the numbers."""

    def __init__(self, schema: Schema, owner: str, config: RetrievalConfig) -> None:
        super().__init__()
        features = schema.id_features + schema.list_features
        self._names = [feature.name for feature in features]
        self.width = width_of(schema, config)
        self.tables = None
        if features:
            self.tables = EmbeddingCollection(
                self._names,
                config.model.feature_dim,
                tables={name: f"{owner}.{table}" for name, table in features},
                mode="mean",
                seed=config.seed,
                init=init.Normal(std=ROW_DEVIATION),
            )

    def forward(self, batch: Batch | None, device: torch.device) -> Tensor | None:
        if batch is None:
            return None
        batch = batch.map(lambda tensor: send(tensor, device))
        ids = dict(zip(self._names, batch.ids.unbind(1), strict=False))
        vectors = {} if self.tables is None else self.tables(ids | batch.lists)
        return torch.cat([*(vectors[name] for name in self._names), batch.numbers], 1)


class ScoringModel(nn.Module):
    """All that search needs beside the nodes' vectors, and so what an export keeps."""

    def __init__(self, config: RetrievalConfig, items: Schema, users: Schema) -> None:
        super().__init__()
        self.user_features = Features(users, "user", config)
        widths = width_of(items, config), self.user_features.width
        with torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(config.seed)
            self.scorer = build_scorer(config.model, config.tables.dim, *widths)


class TreeModel(nn.Module):
    """A leaf's row is kept under its item's key, so it outlives the tree. Others' are by code."""

    def __init__(self, config: RetrievalConfig, catalogue: Catalogue, users: Schema) -> None:
        super().__init__()
        self.catalogue = catalogue
        self.items, self.nodes = (
            Embedding(
                config.tables.dim, name=name, seed=config.seed, init=init.Normal(std=ROW_DEVIATION)
            )
            for name in ("item", "node")
        )
        self.attributes = Features(catalogue.schema, "item", config)
        self.head = ScoringModel(config, catalogue.schema, users)
        self._described = encoded(node_attributes(catalogue), catalogue.schema)
        self.trained_tree: str | None = None
        """The digest of the tree that the rows of `nodes` belong to."""

    @property
    def device(self) -> torch.device:
        return next(self.head.scorer.parameters()).device

    def forward(
        self, histories: Histories, draws: Sequence[SampledLevel] = (), with_vectors: bool = False
    ) -> list[Tensor] | tuple[Tensor | None, Tensor | None]:
        """Scores for each draw. Without draws, what search needs: features, and perhaps vectors.

        Sharded tables can only be read within this call.
        """
        features = self.head.user_features(histories.features, self.device)
        if not draws:
            return features, self.all_vectors() if with_vectors else None
        tree = self.catalogue.tree
        nodes = [histories.leaves + tree.first_leaf]
        nodes += [part for draw in draws for part in (draw.positives, draw.negatives)]
        events, *parts = *self._vectors_of(nodes[:3]), *self._vectors_of(nodes[3:])
        levels = [
            Candidates(
                tree.depth - draw.level, own[:, None], shared, send(draw.visited, self.device)
            )
            for draw, own, shared in zip(draws, parts[::2], parts[1::2], strict=True)
        ]
        return self.head.scorer(self.head.scorer.encode(events, histories, features), levels)

    def all_vectors(self, *, only_leaves: bool = False) -> Tensor:
        tree = self.catalogue.tree
        first = tree.first_leaf if only_leaves else 0
        out = torch.empty(tree.num_nodes - first, self.head.scorer.width, device=self.device)
        for low, high in (first, tree.first_leaf), (tree.first_leaf, tree.num_nodes):
            for start in range(low, high, _NODES_AT_ONCE):
                nodes = np.arange(start, min(start + _NODES_AT_ONCE, high))
                out[start - first : start - first + len(nodes)] = self._vectors_of([nodes])[0]
        return out

    @torch.no_grad()
    def fill_new_items(self) -> None:
        """An added item has no row yet. It takes that of the item which it was put beside."""
        keys = torch.from_numpy(self.catalogue.keys)
        known = self.items.contains(keys)
        if known.any():
            before = torch.where(known, torch.arange(len(keys)), known.byte().argmax()).cummax(0)
            beside = send(keys[before.values[~known]], self.device)
            self.items.assign(keys[~known], self.items(beside, read_only=True))

    def get_extra_state(self) -> str | None:
        return self.trained_tree

    def set_extra_state(self, state: str | None) -> None:
        self.trained_tree = state

    def _vectors_of(self, parts: list[np.ndarray]) -> Sequence[Tensor]:
        """One lookup for several arrays of nodes, which are all leaves or all inner nodes."""
        if not parts:
            return ()
        nodes, tree, device = np.concatenate(parts), self.catalogue.tree, self.device
        if nodes[0] >= tree.first_leaf:
            rows = self.items(send(self.catalogue.keys[nodes - tree.first_leaf], device))
        else:
            rows = self.nodes(send(tree.codes[nodes], device))
        described = None if self._described is None else take(self._described, nodes)
        vectors = self.head.scorer.embed(rows, self.attributes(described, device))
        return vectors.split([len(part) for part in parts])


def width_of(schema: Schema, config: RetrievalConfig) -> int:
    lookups = len(schema.id_features + schema.list_features)
    return lookups * config.model.feature_dim + schema.num_numbers


def encoded(values: dict[str, pa.Array], schema: Schema) -> Batch | None:
    return to_batch(pa.table(values), schema) if schema.columns else None
