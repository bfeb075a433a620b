"""The training task: predict the path from the root to the next item."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from embedloom.data import Schema
from embedloom.distributed.collectives import world
from embedloom.kernels.transfers import send
from embedloom.nn.pipeline import Lookups
from embedloom.retrieval.catalogue import Catalogue
from embedloom.retrieval.config import RetrievalConfig
from embedloom.retrieval.datasets import NextItemBatch, TrainingEvents
from embedloom.retrieval.metrics import CUTOFFS, TOP, TopKMetrics
from embedloom.retrieval.model import ROW_DEVIATION, TreeModel
from embedloom.retrieval.sampler import NegativeSampler, SampledLevel
from embedloom.retrieval.search import search
from embedloom.retrieval.tdm.clustering import cooccurrence_vectors
from embedloom.training.state import Evaluation

_INNER_WEIGHT = 0.3
"""The weight of an inner level's loss. The leaves' loss has weight 1."""
_DIVERGED_LOSS, _STANDARD_ERRORS = 4, 4


class TreeTask:
    """A tree's model with its loss and its evaluation by beam search.

    Args:
        config: The run's config.
        catalogue: The tree and its items.
        users: The schema of the user features.
        events: All training events, which give the items' popularity and first rows.
        validating: The evaluation is on validation events, and its metrics are named so.
    """

    higher_is_better = True
    knows_lookups = False

    def __init__(
        self,
        config: RetrievalConfig,
        catalogue: Catalogue,
        users: Schema,
        events: TrainingEvents,
        *,
        validating: bool = False,
    ) -> None:
        self.model: Any = TreeModel(config, catalogue, users)
        self._config, self._events = config, events
        self._prefix = "validation_" if validating else ""
        self.objective = f"validation_ndcg_{TOP}" if validating else "hit_rate_10"
        self._sampler = NegativeSampler(catalogue.tree, events.counts, config.loss)
        self._vectors: Tensor | None = None

    @torch.no_grad()
    def prepare(self, earlier: Catalogue | None) -> None:
        """Give a new model its first item rows, and fit the nodes' rows to a changed tree."""
        model, catalogue = self.model, self.model.catalogue
        if model.trained_tree == catalogue.digest:
            return
        keys, own = torch.from_numpy(catalogue.keys), slice(world().rank, None, world().size)
        if model.trained_tree is None and not self._config.train.warm_start:
            model.items.assign(keys[own], self._first_rows()[own])
        model.adopt_tree(earlier)

    def begin_step(self, batch: NextItemBatch) -> None:
        pass

    def lookups(self, batch: NextItemBatch) -> Lookups:
        return []

    def loss(self, model: nn.Module, batch: NextItemBatch) -> Tensor:
        draws = self._sampler.draw(batch.histories, batch.targets, batch.seed)
        level_loss = _softmax_loss if self._config.loss.kind == "softmax" else _binary_loss
        leaves, *inner = map(level_loss, model(batch.histories, draws), draws)
        return leaves + _INNER_WEIGHT * sum(inner)

    def new_metrics(self) -> TopKMetrics:
        self._vectors = None
        return TopKMetrics(self.model.catalogue.tree.num_leaves, self._prefix)

    def eval_step(self, model: nn.Module, batch: NextItemBatch, metrics: TopKMetrics) -> None:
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
            top=TOP,
            beam=settings.beam,
        )
        metrics.add(found.leaves, batch.targets)

    def label_sum(self, batch: NextItemBatch) -> float:
        return 0.0

    def find_shift(self, before: Evaluation, after: Evaluation, factor: float) -> str | None:
        """Events have no labels that could change their meaning."""
        return None

    def find_fault(self, new: Evaluation, earlier: Evaluation | None) -> str | None:
        """A loss far above that of guessing, or a hit rate that has clearly halved.

        Other events may be harder, so on those the hit rate must also be close to chance.
        """
        tree = self.model.catalogue.tree
        guessing = (1 + _INNER_WEIGHT * tree.depth) * (1 + math.log(tree.num_leaves))
        if new.train_loss is not None and new.train_loss > _DIVERGED_LOSS * guessing:
            return f"its training loss rose to {new.train_loss:.4g}"
        if earlier is None:
            return None
        for cutoff in CUTOFFS:
            now, before = (one.metrics.get(f"hit_rate_{cutoff}", 0) for one in (new, earlier))
            comparable = new.eval_data == earlier.eval_data or now < 2 * cutoff / tree.num_leaves
            mean, rows = (now + before) / 2, [one.metrics.get("rows", 1) for one in (new, earlier)]
            error = math.sqrt(mean * (1 - mean) * sum(1 / count for count in rows))
            if comparable and now < before / 2 and before - now > _STANDARD_ERRORS * error:
                return f"its hit rate at {cutoff} fell from {before:.4f} to {now:.4f}"
        return None

    def _first_rows(self) -> np.ndarray:
        events, dim = self._events, self._config.tables.dim
        vectors = cooccurrence_vectors(events, events.counts, dim, self._config.seed)
        return vectors * np.float32(ROW_DEVIATION * dim**0.5)


def _softmax_loss(scores: Tensor, draw: SampledLevel) -> Tensor:
    """Sampled softmax. Weighting each negative by 1 / probability keeps their sum unbiased."""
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
    """Writes to `.data` to spare a copy. That is safe: both losses are flat at minus infinity."""
    scores = scores.float()
    places = tuple(send(part, scores.device) for part in draw.accidental_hits)
    scores.data[places] = scores.new_full((), -torch.inf)
    return scores
