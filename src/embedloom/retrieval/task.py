"""Predicting the path to the next item, as the training loop sees it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from embedloom.data import Schema
from embedloom.distributed.collectives import world
from embedloom.kernels.transfers import send
from embedloom.retrieval.catalogue import Catalogue
from embedloom.retrieval.config import RetrievalConfig
from embedloom.retrieval.interactions import Histories, NextItemBatch
from embedloom.retrieval.model import ROW_DEVIATION, TreeModel
from embedloom.retrieval.sampler import NegativeSampler, SampledLevel
from embedloom.retrieval.tdm.beam_search import search
from embedloom.retrieval.tdm.clustering import cooccurrence_vectors

CUTOFFS = (10, 50, 200)
INNER_WEIGHT = 0.3
"""Of an inner level's loss, beside the leaves'."""


class HitRates:
    def __init__(self) -> None:
        self._rows, self._hits = 0, np.zeros(len(CUTOFFS), np.int64)

    def add(self, leaves: np.ndarray, targets: np.ndarray) -> None:
        hits = (leaves == targets[:, None]) & (leaves >= 0)
        self._rows += len(targets)
        self._hits += [hits[:, :cutoff].sum() for cutoff in CUTOFFS]

    def merge(self, other: "HitRates") -> None:
        self._rows += other._rows
        self._hits += other._hits

    def compute(self) -> dict[str, Any]:
        pairs = zip(CUTOFFS, self._hits.tolist(), strict=True)
        return {f"hit_rate_{cutoff}": hits / self._rows for cutoff, hits in pairs}


class TreeTask:
    objective = "hit_rate_10"
    higher_is_better = True

    def __init__(
        self, config: RetrievalConfig, catalogue: Catalogue, users: Schema, events: Histories
    ) -> None:
        self.model: Any = TreeModel(config, catalogue, users)
        self._config, self._events = config, events
        counts = np.bincount(events.leaves, minlength=catalogue.tree.num_leaves)
        self._sampler = NegativeSampler(catalogue.tree, counts, config.loss)
        self._vectors: Tensor | None = None

    @torch.no_grad()
    def prepare(self) -> None:
        """Give a new model its first item rows, and the nodes of a new tree their items' means."""
        model, catalogue, tree = self.model, self.model.catalogue, self.model.catalogue.tree
        if model.trained_tree == catalogue.digest:
            return
        keys, own = torch.from_numpy(catalogue.keys), slice(world().rank, None, world().size)
        if model.trained_tree is None and not self._config.train.warm_start:
            model.items.assign(keys[own], self._first_rows()[own])
        model.fill_new_items()
        rows = model.items(send(keys, model.device), read_only=True)
        sums = tree.sums(rows.cpu().numpy())[: tree.first_leaf]
        sums /= (tree.leaf_stops - tree.leaf_starts)[: tree.first_leaf, None]
        model.nodes.remove(model.nodes.keys())
        model.nodes.assign(tree.codes[: tree.first_leaf][own], sums[own])
        model.trained_tree = catalogue.digest

    def begin_step(self, batch: NextItemBatch) -> None:
        pass

    def loss(self, model: nn.Module, batch: NextItemBatch) -> Tensor:
        draws = self._sampler.draw(batch.histories, batch.targets, batch.seed)
        level_loss = _softmax_loss if self._config.loss.kind == "softmax" else _binary_loss
        leaves, *inner = map(level_loss, model(batch.histories, draws), draws)
        return leaves + INNER_WEIGHT * sum(inner)

    def new_metrics(self) -> HitRates:
        self._vectors = None
        return HitRates()

    def eval_step(self, model: nn.Module, batch: NextItemBatch, metrics: HitRates) -> None:
        features, vectors = model(batch.histories, with_vectors=self._vectors is None)
        self._vectors = vectors if self._vectors is None else self._vectors
        histories, settings = replace(batch.histories, features=None), self._config.eval
        found = search(
            self.model.head.scorer,
            self.model.catalogue.tree,
            self._vectors,
            histories,
            features,
            excluded=histories.latest(settings.exclude_seen),
            top=max(CUTOFFS),
            beam=settings.beam,
        )
        metrics.add(found.leaves, batch.targets)

    def find_fault(self, metrics: Mapping[str, Any]) -> str | None:
        return None

    def _first_rows(self) -> np.ndarray:
        count, dim = self.model.catalogue.tree.num_leaves, self._config.tables.dim
        vectors = cooccurrence_vectors(self._events, count, dim, self._config.seed)
        return vectors * np.float32(ROW_DEVIATION * dim**0.5)


def _softmax_loss(scores: Tensor, draw: SampledLevel) -> Tensor:
    """Each negative stands for 1 / chance of its kind, which makes their sum an unbiased one."""
    scores = _mask_accidental_hits(scores, draw)
    scores.data[:, 1:] -= send(draw.log_probs, scores.device)
    return nn.functional.cross_entropy(
        scores, scores.new_zeros(len(scores), dtype=torch.int64), reduction="sum"
    )


def _binary_loss(scores: Tensor, draw: SampledLevel) -> Tensor:
    """The prior odds are added here, so that a score of 0 is an average node's from the start."""
    scores = _mask_accidental_hits(scores, draw) - math.log(len(draw.negatives))
    return softplus(scores).sum() - scores[:, 0].sum()


def _mask_accidental_hits(scores: Tensor, draw: SampledLevel) -> Tensor:
    """Behind autograd's back, which spares a copy: both losses are flat at minus infinity."""
    scores = scores.float()
    places = tuple(send(part, scores.device) for part in draw.accidental_hits)
    scores.data[places] = scores.new_full((), -torch.inf)
    return scores
