"""Negative sampling: the nodes that a training step scores."""

from typing import NamedTuple

import numpy as np

from embedloom.kernels.cpu.jit import kernel
from embedloom.retrieval.config import LossConfig
from embedloom.retrieval.histories import Histories
from embedloom.retrieval.tdm.tree import Tree

_POPULARITY_POWER = 0.75


class SampledLevel(NamedTuple):
    """The nodes drawn on one level. A row's columns are its positive, then all the negatives."""

    level: int
    positives: np.ndarray
    negatives: np.ndarray
    """Distinct, and shared by all rows."""
    log_probs: np.ndarray
    """For each negative, the log of its probability of being drawn."""
    accidental_hits: tuple[np.ndarray, np.ndarray]
    """The rows and columns at which a negative is that row's positive."""
    visited: np.ndarray
    """float32 [rows, columns]: 1 where the row's history has an item under the node."""


class NegativeSampler:
    """Draws negatives that a whole batch shares.

    Args:
        tree: The tree whose nodes are drawn.
        counts: The number of events of each leaf.
        config: The loss, and how many negatives and levels it takes.
    """

    def __init__(self, tree: Tree, counts: np.ndarray, config: LossConfig) -> None:
        self._tree, self._config = tree, config
        # Softmax corrects for favouring popular nodes. The binary loss cannot.
        power = _POPULARITY_POWER if config.kind == "softmax" else 0.0
        weights = (tree.sums(counts) + 1.0) ** power
        self._cumulative_probs = [
            np.append(0, _inclusion_probs(weights[tree.level(level)], self._wanted(level)).cumsum())
            for level in range(tree.depth + 1)
        ]

    def draw(self, histories: Histories, targets: np.ndarray, seed: int) -> list[SampledLevel]:
        """Sample the leaves, then some inner levels. The negatives depend only on `seed`."""
        random, depth = np.random.default_rng(seed), self._tree.depth
        kept = int(np.ceil(self._config.level_share * (depth - 1)))
        levels = [depth, *(random.permutation(depth - 1)[:kept] + 1).tolist()]
        return [self._draw_level(level, histories, targets, random.random()) for level in levels]

    def _wanted(self, level: int) -> int:
        negatives = self._config.negatives
        return negatives[min(self._tree.depth - level, len(negatives) - 1)]

    def _draw_level(
        self, level: int, histories: Histories, targets: np.ndarray, phase: float
    ) -> SampledLevel:
        """Systematic sampling: distinct nodes from all over the tree, with known probabilities."""
        tree, running = self._tree, self._cumulative_probs[level]
        points = phase + np.arange(round(running[-1]))
        places = np.unique(running[1:-1].searchsorted(points, "right"))
        negatives = places + tree.bounds[level]
        positives = tree.ancestors(targets, level)
        nodes = tree.ancestors(histories.leaves, level)

        visited = np.zeros((len(targets), 1 + len(negatives)), np.float32)
        spans = histories.starts, histories.stops
        _mark_visits(nodes, _columns(nodes, negatives), *spans, positives, visited)
        own = _columns(positives, negatives)
        log_probs = np.log(running[places + 1] - running[places]).astype(np.float32)
        accidental_hits = np.flatnonzero(own), own[own > 0]
        return SampledLevel(level, positives, negatives, log_probs, accidental_hits, visited)


def _inclusion_probs(weights: np.ndarray, wanted: int) -> np.ndarray:
    """Probabilities in proportion to the weights, capped at 1, that add up to `wanted`."""
    if wanted >= len(weights):
        return np.ones(len(weights))
    largest = -np.sort(-weights)[:wanted]
    others = weights.sum() - largest.cumsum() + largest
    scale = ((wanted - np.arange(wanted)) / others).max()
    return np.minimum(weights * scale, 1)


def _columns(nodes: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """Each node's column, or 0 if it is not among the negatives."""
    places = negatives[:-1].searchsorted(nodes)
    return np.where(negatives[places] == nodes, places + 1, 0)


@kernel
def _mark_visits(
    nodes: np.ndarray,
    columns: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    positives: np.ndarray,
    visited: np.ndarray,
) -> None:
    for row in range(len(starts)):
        done = starts[row]
        if row and starts[row - 1] == done:
            done = stops[row - 1]
            for column in range(visited.shape[1]):
                visited[row, column] = visited[row - 1, column]
        for event in range(done, stops[row]):
            visited[row, columns[event]] = 1
        history, positive, repeats = nodes[starts[row] : stops[row]], positives[row], 0
        for event in range(len(history)):
            repeats += history[event] == positive
        visited[row, 0] = repeats > 0
