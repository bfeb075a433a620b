"""A tree's model: tables for items, inner nodes and features, around a scorer."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from embedloom import init
from embedloom.data import Batch, Schema, to_batch
from embedloom.distributed.collectives import world
from embedloom.kernels.transfers import send
from embedloom.models.features import FeatureEncoder
from embedloom.nn import Embedding
from embedloom.retrieval.catalogue import Catalogue, forward_fill, lasting_nodes, node_attributes
from embedloom.retrieval.config import RetrievalConfig
from embedloom.retrieval.histories import Histories
from embedloom.retrieval.sampler import SampledLevel
from embedloom.retrieval.scorers import Candidates, build_scorer

ROW_DEVIATION = 0.1
_NODES_AT_ONCE = 65_536


class FlatFeatures(FeatureEncoder):
    """Encodes the features of items or of users as [rows, width]: the vectors, then the numbers."""

    def __init__(self, schema: Schema, owner: str, config: RetrievalConfig) -> None:
        dim, start = config.model.feature_dim, init.Normal(std=ROW_DEVIATION)
        super().__init__(schema, dim, prefix=f"{owner}.", seed=config.seed, init=start)

    def forward(self, batch: Batch | None, device: torch.device) -> Tensor | None:
        if batch is None:
            return None
        batch = batch.map(lambda tensor: send(tensor, device))
        return torch.cat([*self.by_name(batch).values(), batch.numbers], 1)


class ScoringModel(nn.Module):
    """The scorer and the user features' tables: all that a search needs but the nodes' vectors."""

    def __init__(self, config: RetrievalConfig, items: Schema, users: Schema) -> None:
        super().__init__()
        self.user_features = FlatFeatures(users, "user", config)
        widths = _width_of(items, config), self.user_features.width
        with torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(config.seed)
            self.scorer = build_scorer(config.model, config.tables.dim, *widths)


class TreeModel(nn.Module):
    """The model that is trained.

    A leaf's row is stored under its item's key, so it survives reclustering. An inner node's row is
    stored under the node's code.
    """

    def __init__(self, config: RetrievalConfig, catalogue: Catalogue, users: Schema) -> None:
        super().__init__()
        self.catalogue = catalogue
        self.items, self.nodes = (
            Embedding(
                config.tables.dim, name=name, seed=config.seed, init=init.Normal(std=ROW_DEVIATION)
            )
            for name in ("item", "node")
        )
        self.attributes = FlatFeatures(catalogue.schema, "item", config)
        self.head = ScoringModel(config, catalogue.schema, users)
        self._node_features = feature_batch(node_attributes(catalogue), catalogue.schema)
        self.trained_tree: str | None = None
        """The digest of the tree that the rows of `nodes` belong to."""

    @property
    def device(self) -> torch.device:
        return next(self.head.scorer.parameters()).device

    def forward(
        self, histories: Histories, draws: Sequence[SampledLevel] = (), with_vectors: bool = False
    ) -> list[Tensor] | tuple[Tensor | None, Tensor | None]:
        """Return the scores [rows, columns] for each of `draws`.

        Without draws, return the users' encoded features and, if `with_vectors`, every node's
        vector. A search gets them here because sharded tables can be read only in this call.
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
        return self.head.scorer(events, histories, features, levels)

    def all_vectors(self, *, only_leaves: bool = False) -> Tensor:
        """Every node's vector as the scorer sees it, with its attributes, in order of node."""
        tree = self.catalogue.tree
        first = tree.first_leaf if only_leaves else 0
        out = torch.empty(tree.num_nodes - first, self.head.scorer.width, device=self.device)
        for low, high in (first, tree.first_leaf), (tree.first_leaf, tree.num_nodes):
            for start in range(low, high, _NODES_AT_ONCE):
                nodes = np.arange(start, min(start + _NODES_AT_ONCE, high))
                out[start - first : start - first + len(nodes)] = self._vectors_of([nodes])[0]
        return out

    @torch.no_grad()
    def served_vectors(self) -> tuple[np.ndarray, np.ndarray]:
        """Return an export's `vectors` and `removed`."""
        vectors, removed = self.all_vectors(), self.catalogue.removed
        if removed is None or not len(removed.keys):
            return vectors.cpu().numpy(), np.empty(0, np.int64)
        trained = self.items.contains(torch.from_numpy(removed.keys)).numpy()
        keys, _, values = removed.take(np.flatnonzero(trained))
        attributes = self.attributes(feature_batch(values, self.catalogue.schema), self.device)
        own = self.head.scorer.embed(self.items(send(keys, self.device)), attributes)
        return torch.cat([vectors, own]).cpu().numpy(), keys

    @torch.no_grad()
    def fill_new_items(self) -> None:
        """Give each added item the row of the item that it was put beside."""
        keys = torch.from_numpy(self.catalogue.keys)
        known = self.items.contains(keys)
        if known.any():
            beside = send(keys[forward_fill(known.numpy())][~known], self.device)
            self.items.assign(keys[~known], self.items(beside, read_only=True))

    @torch.no_grad()
    def adopt_tree(self, earlier: Catalogue | None) -> None:
        """Give new items their rows, and new nodes the mean of their items'. It is collective.

        Args:
            earlier: If the rows were trained on that tree, nodes that have hardly changed since
                keep theirs.
        """
        catalogue, tree = self.catalogue, self.catalogue.tree
        self.fill_new_items()
        rows = self.items(send(catalogue.keys, self.device), read_only=True)
        sums = tree.sums(rows.cpu().numpy())[: tree.first_leaf]
        sums /= (tree.leaf_stops - tree.leaf_starts)[: tree.first_leaf, None]
        codes, kept = tree.codes[: tree.first_leaf], np.zeros(tree.first_leaf, bool)
        if earlier is not None and earlier.digest == self.trained_tree:
            kept = lasting_nodes(earlier, catalogue)
        self.nodes.remove(torch.from_numpy(np.setdiff1d(self.nodes.keys().cpu(), codes[kept])))
        own = np.flatnonzero(~kept)[world().rank :: world().size]
        self.nodes.assign(codes[own], sums[own])
        self.trained_tree = catalogue.digest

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
        features = None if self._node_features is None else self._node_features.take(nodes)
        vectors = self.head.scorer.embed(rows, self.attributes(features, device))
        return vectors.split([len(part) for part in parts])


def _width_of(schema: Schema, config: RetrievalConfig) -> int:
    lookups = len(schema.id_features + schema.list_features)
    return lookups * config.model.feature_dim + schema.num_numbers


def feature_batch(values: dict[str, pa.Array], schema: Schema) -> Batch | None:
    """Turn columns of attributes or user features into a batch, or None if there are none."""
    return to_batch(pa.table(values), schema) if schema.columns else None
