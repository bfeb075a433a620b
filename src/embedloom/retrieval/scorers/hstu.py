"""HSTU (Zhai et al., 2024): a transformer whose attention is biased by position and time gaps."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, silu

from embedloom.kernels.transfers import send
from embedloom.retrieval.config import ScorerConfig
from embedloom.retrieval.histories import Histories
from embedloom.retrieval.scorers.dot_product import GAP_BUCKETS, DotProductScorer, gap_buckets

_LENGTH_RATIO = 1.5
"""Sequences are padded together with those whose length is within this factor."""
_MASKED = -1e4
"""SiLU of this is exactly 0."""


class _Group(NamedTuple):
    """Sequences that are padded to one length."""

    sequences: int
    length: int
    distances: Tensor
    """[length, length]: 1 + how many events before the query a key is, or 0 for a later one."""
    gaps: Tensor | None
    """[count, length, length], flat: the bucket of the time between a query and a key."""


class _Padding(NamedTuple):
    events: Tensor
    """The event at each padded place, group by group. Padding repeats a sequence's last event."""
    places: Tensor
    """The padded place of each event."""
    groups: list[_Group]


class HSTUScorer(DotProductScorer):
    """Hierarchical sequential transduction units read the history."""

    def new_block(self, config: ScorerConfig, dim: int) -> nn.Module:
        return _HSTUBlock(dim, config.hidden, config.history, bool(config.times))

    def floats_per_user(self, nodes: int) -> int:
        return super().floats_per_user(nodes) + 6 * self.history**2

    def layout(self, histories: Histories, bounds: np.ndarray, device: torch.device) -> _Padding:
        starts, lengths = bounds[:-1], np.diff(bounds)
        classes = (np.log(np.maximum(lengths, 8)) / np.log(_LENGTH_RATIO)).astype(np.int64)
        times = self.times_of(histories)
        padded, groups, places, filled = [], [], np.empty(bounds[-1], np.int64), 0
        for chosen in (classes == own for own in np.unique(classes)):
            steps = np.arange(lengths[chosen].max())
            is_real = steps < lengths[chosen, None]
            events = starts[chosen, None] + np.minimum(steps, lengths[chosen, None] - 1)
            places[events[is_real]] = filled + np.flatnonzero(is_real)
            filled += events.size
            distances = send(np.maximum(steps[:, None] - steps + 1, 0), device)
            gaps = None
            if times is not None:
                own = send(times[events, 0], device)
                gaps = gap_buckets(own[:, :, None] - own[:, None]).view(-1)
            padded.append(events.ravel())
            groups.append(_Group(len(events), len(steps), distances, gaps))
        events = np.concatenate([places[:0], *padded])
        return _Padding(send(events, device), send(places, device), groups)


class _HSTUBlock(nn.Module):
    def __init__(self, dim: int, hidden: int, history: int, times: bool) -> None:
        super().__init__()
        self.gate, self.query_key_value = nn.Linear(dim, hidden), nn.Linear(dim, 3 * hidden)
        self.out = nn.Linear(hidden, dim)
        # Attention starts out favouring recent events, which saves many epochs.
        self.distance_bias = nn.Parameter(3 / torch.arange(1, history + 1).sqrt() - 0.5)
        self.gap_bias = nn.Parameter(torch.zeros(GAP_BUCKETS)) if times else None
        self._scale = hidden**-0.5

    def forward(self, states: Tensor, padding: _Padding) -> Tensor:
        states = layer_norm(states, states.shape[1:])
        vectors = silu(self.query_key_value(states)).index_select(0, padding.events)
        by_distance = torch.cat([self.distance_bias.new_full((1,), _MASKED), self.distance_bias])
        sizes = [group.sequences * group.length for group in padding.groups]
        results = [vectors[:0, : self.out.in_features]]
        for group, part in zip(padding.groups, vectors.split(sizes), strict=False):
            query, key, value = part.view(group.sequences, group.length, -1).chunk(3, 2)
            bias = _look_up(by_distance, group.distances)
            if group.gaps is not None and self.gap_bias is not None:
                bias = bias + _look_up(self.gap_bias, group.gaps).view(-1, *bias.shape)
            weights = silu(torch.baddbmm(bias, query, key.mT, alpha=self._scale))
            results.append((weights @ value).flatten(0, 1))
        attended = torch.cat(results).index_select(0, padding.places)
        return self.out(layer_norm(attended, attended.shape[1:]) * silu(self.gate(states)))


def _look_up(table: Tensor, places: Tensor) -> Tensor:
    return _Lookup.apply(table, places) if table.is_cpu else table[places]


class _Lookup(torch.autograd.Function):
    """`table[places]` for a short table, with a faster backward than indexing has on the CPU."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, places: Tensor) -> Tensor:
        ctx.places, ctx.size = places.view(-1), len(table)
        return table.index_select(0, ctx.places).view(places.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return torch.bincount(ctx.places, gradient.reshape(-1), ctx.size), None
