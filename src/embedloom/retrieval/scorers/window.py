"""TDM's window attention, arranged so that no history is repeated for each node.

An event h gets the weight PReLU(Linear(PReLU(Linear([h, h*q, q])))) for node q. The weighted events
are averaged in windows, and an MLP takes [windows, q, user's features].

For a given user, the attention's first layer is linear in q, and the MLP's first layer is linear in
the weights and q. So each becomes one matrix per user, and [h, h*q, q] is never formed.

A weight depends on the event and the node alone. So in training, where consecutive targets share
their events and a batch shares its negatives, each such pair is weighed once.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from embedloom.kernels.transfers import send
from embedloom.retrieval.config import ScorerConfig
from embedloom.retrieval.histories import Histories
from embedloom.retrieval.scorers import window_kernel
from embedloom.retrieval.scorers.base import Candidates, ScoreLevel, Scorer


class WindowScorer(Scorer):
    """The scorer of the TDM paper."""

    targets_per_history = 16
    users_per_search = 8

    def __init__(self, config: ScorerConfig, dim: int, attributes: int, features: int) -> None:
        super().__init__()
        self.windows, self.history = list(config.windows), sum(config.windows)
        self.training_history = self.history + self.targets_per_history - 1
        self.width = width = dim + attributes
        self._input_sizes = [len(self.windows) * width, width, features]
        self.hidden, self.hidden_slope = nn.Linear(3 * width, config.attention), nn.PReLU()
        self.weight, self.weight_slope = nn.Linear(config.attention, 1), nn.PReLU()
        sizes = [sum(self._input_sizes), *config.top]
        pairs = itertools.pairwise(sizes)
        self.layers: Any = nn.ModuleList(nn.Linear(*pair, bias=False) for pair in pairs)
        self.norms: Any = nn.ModuleList(nn.BatchNorm1d(size) for size in config.top)
        self.output = nn.Linear(sizes[-1], 1)

    def floats_per_user(self, nodes: int) -> int:
        widest = self.history * self.hidden.out_features + self.layers[0].out_features
        return 2 * (nodes + self.width) * widest

    def embed(self, rows: Tensor, attributes: Tensor | None) -> Tensor:
        return rows if attributes is None else torch.cat([rows, attributes], 1)

    def encode(self, events: Tensor, histories: Histories, features: Tensor | None) -> Tensor:
        """Side by side: the events, newest first; each one's share of its window; the features."""
        places, shares = self._places(histories, events.device)
        parts = [_rows_at(places, events).flatten(1), shares]
        return torch.cat(parts if features is None else [*parts, features], 1)

    def forward(
        self,
        events: Tensor,
        histories: Histories,
        features: Tensor | None,
        levels: Sequence[Candidates],
    ) -> list[Tensor]:
        """All levels go through BatchNorm together, so that its statistics suit each of them."""
        own = torch.cat([level.own for level in levels], 1)
        shared = torch.cat([level.shared for level in levels])
        longest = int((histories.stops - histories.starts).max(initial=1))
        places, shares = (part[:, :longest] for part in self._places(histories, events.device))
        recent = _rows_at(places, events)
        of_shared = _rows_at(places, self._weights(events[None], shared[None])[0])
        weights = torch.cat([self._weights(recent, own), of_shared], 2) * shares[..., None]

        on_node, constant, on_weights = self._first_layer(recent, features)
        of_nodes = own @ on_node, (shared @ on_node).expand(len(own), -1, -1)
        values = torch.cat(of_nodes, 1) if constant is None else torch.cat(of_nodes, 1) + constant
        scores = self._top(torch.baddbmm(values, weights.mT, on_weights), own.shape[1])
        sizes = [level.own.shape[1] for level in levels] + [len(level.shared) for level in levels]
        parts = scores.split(sizes, 1)
        return [torch.cat(parts[level :: len(levels)], 1) for level in range(len(levels))]

    def for_search(self, users: Tensor, vectors: Tensor) -> ScoreLevel:
        in_float32 = torch.autocast(users.device.type, enabled=False)
        with in_float32:
            to_attention, to_top = self._fold(users.float())
        if not users.is_cpu:

            def score(height: int, nodes: Tensor, visited: Tensor) -> Tensor:
                with in_float32:
                    return self._score(vectors[nodes.clamp(min=0)], to_attention, to_top)

            return score
        (scale, shift), *affines = map(_as_affine, self.norms)
        to_top *= scale
        to_top[:, self.width] += shift
        later = [
            torch.vstack([layer.weight.T * scale, shift])
            for layer, (scale, shift) in zip(self.layers[1:], affines, strict=True)
        ]
        network = window_kernel.pack(
            self._split(users)[1].count_nonzero(1),
            to_attention,
            (self.hidden_slope, self.weight, self.weight_slope),
            to_top,
            [*later, torch.vstack([self.output.weight.T, self.output.bias])],
        )
        return lambda height, nodes, visited: window_kernel.score(network, vectors, nodes)

    def _score(self, nodes: Tensor, to_attention: Tensor, to_top: Tensor) -> Tensor:
        """From [users, nodes, width] and the users' matrices."""
        nodes = _with_ones(nodes)
        hidden = (nodes @ to_attention.flatten(2)).unflatten(2, to_attention.shape[2:])
        weights = self.weight_slope(self.weight(self.hidden_slope(hidden)))[..., 0]
        return self._top(torch.cat([nodes, weights], 2) @ to_top, 0)

    def _top(self, first: Tensor, own: int) -> Tensor:
        """The MLP, from its first layer's [users, nodes, units]. `own` nodes are not shared."""
        values = _normalized(self.norms[0], first, own).relu_()
        for layer, norm in zip(self.layers[1:], self.norms[1:], strict=True):
            values = _normalized(norm, layer(values), own).relu_()
        return self.output(values)[..., 0]

    def _places(self, histories: Histories, device: torch.device) -> tuple[Tensor, Tensor]:
        """Each user's events, newest first: their numbers from 1, and shares of their windows."""
        places = histories.stops[:, None] - np.arange(self.history)
        present = places > histories.starts[:, None]
        in_window = np.add.reduceat(present, np.cumsum([0, *self.windows[:-1]]), 1, np.float32)
        shares = present / np.repeat(in_window.clip(min=1), self.windows, 1)
        return send(places * present, device), send(shares, device)

    def _weights(self, events: Tensor, nodes: Tensor) -> Tensor:
        """The attention's [users, events, nodes], by a matrix for each of a few nodes."""
        # PReLU is a ReLU plus a linear part, and two more ReLU units carry the sum of those parts.
        slope, outputs = self.hidden_slope.weight, self.weight.weight[0]
        units = torch.cat([self.hidden.weight.T, self.hidden.bias[None]])
        linear = units @ (slope * outputs)[:, None]
        on_event, on_product, on_node, bias = torch.cat([units, linear, -linear], 1).split(
            self.width
        )
        ones = outputs.new_ones(1)
        outputs = torch.cat([(1 - slope) * outputs, ones, -ones])

        slopes = torch.addcmul(on_event[:, None], nodes.mT[..., None], on_product[:, None])
        matrix = torch.cat([slopes, (nodes @ on_node + bias)[:, None]], 1)
        hidden = (_with_ones(events) @ matrix.flatten(2)).relu_().unflatten(2, matrix.shape[2:])
        return self.weight_slope(hidden @ outputs + self.weight.bias)

    def _first_layer(
        self, events: Tensor, features: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Its matrix for the node, what the features add, and each user's matrix for the weights.

        `events` may lack the oldest places.
        """
        on_windows, on_node, on_features = self.layers[0].weight.T.split(self._input_sizes)
        cuts = [cut for cut in itertools.accumulate(self.windows) if cut < events.shape[1]]
        parts = map(torch.matmul, events.tensor_split(cuts, 1), on_windows.split(self.width))
        constant = None if features is None else (features @ on_features)[:, None]
        return on_node, constant, torch.cat([*parts], 1)

    def _split(self, users: Tensor) -> Sequence[Tensor]:
        return users.split([self.history * self.width, self.history, self._input_sizes[2]], 1)

    def _fold(self, users: Tensor) -> tuple[Tensor, Tensor]:
        """Each user's two matrices.

        The first takes [q, 1] to the attention's units: [users, width + 1, history, units].
        The second takes [q, 1, weights] to the MLP's first layer, before its BatchNorm.
        """
        events, shares, features = self._split(users)
        events = events.unflatten(1, (self.history, self.width))
        on_event, on_product, on_node = self.hidden.weight.T.chunk(3)
        slopes = torch.addcmul(on_node[:, None], events.mT[..., None], on_product[:, None])
        to_attention = torch.cat([slopes, (events @ on_event + self.hidden.bias)[:, None]], 1)

        on_node, constant, on_weights = self._first_layer(events * shares[..., None], features)
        assert constant is not None
        return to_attention, torch.cat(
            [on_node.expand(len(users), -1, -1), constant, on_weights], 1
        )


def _rows_at(places: Tensor, rows: Tensor) -> Tensor:
    """The rows by their numbers from 1, and zeros for 0."""
    padded = nn.functional.pad(rows, (0, 0, 1, 0))
    return padded.index_select(0, places.flatten()).unflatten(0, places.shape)


def _with_ones(values: Tensor) -> Tensor:
    return nn.functional.pad(values, (0, 1), value=1)


def _normalized(norm: Any, values: Tensor, own: int) -> Tensor:
    """BatchNorm of [users, nodes, units], with the statistics of the first `own` nodes.

    A shared negative has a row for every user, and so would move the statistics. The network would
    learn outliers that are damped when their node is a negative, and win whenever it is not.
    """
    if not norm.training:
        return norm(values.flatten(0, 1)).view(values.shape)
    sample = values[:, :own].flatten(0, 1).float()
    mean = sample.mean(0)
    variance = (sample - mean).square().mean(0)
    norm.running_mean.lerp_(mean.detach(), norm.momentum)
    norm.running_var.lerp_(variance.detach(), norm.momentum)
    scale = norm.weight * (variance + norm.eps).rsqrt()
    return torch.addcmul(norm.bias - mean * scale, values, scale)


def _as_affine(norm: Any) -> tuple[Tensor, Tensor]:
    """What a BatchNorm multiplies by and then adds, in eval mode."""
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale, norm.bias - norm.running_mean * scale
