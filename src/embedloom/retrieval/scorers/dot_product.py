"""What the scorers share whose score is a dot product of a user's vector and a node's."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from embedloom.kernels.transfers import send
from embedloom.retrieval.config import ScorerConfig
from embedloom.retrieval.histories import Histories
from embedloom.retrieval.scorers.base import Candidates, ScoreLevel, Scorer
from embedloom.retrieval.scorers.recurrent_kernels import dot_rows

_HEIGHTS = 8
"""Levels further above the leaves share the last weight for visits."""
_MASKS = 4093
GAP_BUCKETS = 64


class DotProductScorer(Scorer):
    """A causal network reads the history, and a node's score is a dot product with the result.

    One pass over a sequence learns from every event in it, and all of those targets meet the same
    negatives in one matrix product. A subclass gives the network's blocks.
    """

    users_per_search = 64
    items_per_searched_node = 12

    def __init__(self, config: ScorerConfig, dim: int, attributes: int, features: int) -> None:
        super().__init__()
        self.width, self.history, self._dropout = dim, config.history, config.dropout or 0
        self._hidden, self.training_history = config.hidden, config.history
        self.targets_per_history = max(1, config.history * 9 // 10)
        self.attributes = nn.Linear(attributes, dim, bias=False) if attributes else None
        self.features = _two_layers(features, config.hidden, dim) if features else None
        self.first_norm, self.last_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.blocks = nn.ModuleList(self.new_block(config, dim) for _ in range(config.layers or 1))
        self.no_history = nn.Parameter(torch.randn(1, dim))
        self.visits = nn.Linear(dim, _HEIGHTS)
        """Per height, the term added to a visited node's score: it learns whether users return."""
        nn.init.zeros_(self.visits.weight)
        self.waits = nn.Parameter(torch.zeros(GAP_BUCKETS, dim)) if config.times else None
        """What is added to an event, by the time from it to the next request."""

    def new_block(self, config: ScorerConfig, dim: int) -> nn.Module:
        """Make a module from the events' states and `layout`'s result to a change of the states."""
        raise NotImplementedError

    def layout(self, histories: Histories, bounds: np.ndarray, device: torch.device) -> object:
        """Return what all blocks need to know of sequences that start and end at `bounds`."""
        return bounds

    def times_of(self, histories: Histories) -> np.ndarray | None:
        """Return `histories.times`, as NaN if there are none, or None if the model reads none."""
        if self.waits is None:
            return None
        unknown = histories.times is None
        return np.full((len(histories.leaves), 2), np.nan) if unknown else histories.times

    def floats_per_user(self, nodes: int) -> int:
        return nodes * (self.width + 32) + 8 * self.history * (self.width + self._hidden)

    def embed(self, rows: Tensor, attributes: Tensor | None) -> Tensor:
        return rows if self.attributes is None else rows + self.attributes(attributes)

    def encode(self, events: Tensor, histories: Histories, features: Tensor | None) -> Tensor:
        bounds = np.unique(np.append(histories.starts, len(events)))
        layout = self.layout(histories, bounds, events.device)
        states = self._drop(self.first_norm(events), histories, 0)
        if (times := self.times_of(histories)) is not None and self.waits is not None:
            buckets = gap_buckets(send(times[:, 1] - times[:, 0], events.device))
            states = states + self.waits.index_select(0, buckets)
        for number, block in enumerate(self.blocks, 1):
            states = states + self._drop(block(states, layout), histories, number)
        last = np.where(histories.stops > histories.starts, histories.stops, 0)
        users = torch.cat([self.no_history, states]).index_select(0, send(last, states.device))
        return self.last_norm(users if self.features is None else users + self.features(features))

    def forward(
        self,
        events: Tensor,
        histories: Histories,
        features: Tensor | None,
        levels: Sequence[Candidates],
    ) -> list[Tensor]:
        users = self.encode(events, histories, features)
        visits, scores = self._visits(users), []
        for height, own, shared, visited in levels:
            products = torch.cat([(own * users[:, None]).sum(2), users @ shared.T], 1)
            scores.append(products.addcmul_(visited, visits[min(height, _HEIGHTS - 1)]))
        return scores

    def for_search(self, users: Tensor, vectors: Tensor) -> ScoreLevel:
        users, visits = users.float(), self._visits(users)

        def score(height: int, nodes: Tensor, visited: Tensor) -> Tensor:
            products = dot_rows(users, vectors, nodes)
            return products.addcmul_(visited, visits[min(height, _HEIGHTS - 1)])

        return score

    def score_items(self, users: Tensor, items: Tensor, visited: tuple[Tensor, Tensor]) -> Tensor:
        visits = self.item_visits(users)
        with torch.autocast(users.device.type, enabled=False):
            scores = users.float() @ items.T
        scores[visited] += visits[visited[0]]
        return scores

    def item_visits(self, users: Tensor) -> Tensor:
        """Return what each user adds to the score of an item in their history."""
        return self.visits(users)[:, 0].float()

    def _visits(self, users: Tensor) -> Sequence[Tensor]:
        return self.visits(users).split(1, dim=1)

    def _drop(self, values: Tensor, histories: Histories, place: int) -> Tensor:
        if histories.noise is None or not self._dropout:
            return values
        rows = send(histories.noise // (place + 1) % _MASKS, values.device)
        return values * _masks(self.width, self._dropout, values.device).index_select(0, rows)


def gap_buckets(seconds: Tensor) -> Tensor:
    """Two buckets for each doubling of a time gap, and the last bucket for NaN."""
    buckets = seconds.float().clamp_(min=0).add_(1).log2_().mul_(2).clamp_(max=GAP_BUCKETS - 2)
    return buckets.nan_to_num_(GAP_BUCKETS - 1).int()


def _two_layers(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


@functools.cache
def _masks(width: int, dropout: float, device: torch.device) -> Tensor:
    """Picking a ready mask is many times faster than drawing one."""
    kept = np.random.default_rng(0).random((_MASKS, width)) >= dropout
    return send((kept / (1 - dropout)).astype(np.float32), device)
