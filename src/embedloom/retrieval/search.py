"""Beam search for a batch of users."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from embedloom.kernels.cpu.jit import kernel
from embedloom.kernels.transfers import request, send
from embedloom.retrieval.device_search import device_tree
from embedloom.retrieval.histories import Histories, ranges
from embedloom.retrieval.scorers.base import ScoreLevel, Scorer
from embedloom.retrieval.tree import Tree, levels_for

_GPU_FLOATS_AT_ONCE = 1 << 28


class Found(NamedTuple):
    """[users, top], best first. A user with fewer results has leaf -1 in the rest."""

    leaves: np.ndarray
    scores: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence["Found"], top: int) -> "Found":
        nothing = cls(np.empty((0, top), np.int64), np.empty((0, top), np.float32))
        return cls(*map(np.concatenate, zip(nothing, *parts, strict=True)))

    @classmethod
    def padded(cls, leaves: np.ndarray, scores: np.ndarray, top: int) -> "Found":
        padding = (0, 0), (0, top - leaves.shape[1])
        return cls(
            np.pad(leaves, padding, constant_values=-1),
            np.pad(scores, padding, constant_values=-np.inf),
        )


def search(
    scorer: Scorer,
    tree: Tree,
    vectors: Tensor,
    histories: Histories,
    features: Tensor | None,
    *,
    excluded: Histories | None,
    top: int,
    beam: int,
) -> Found:
    """`vectors` has a row for each node, and then any for items that have left the tree."""
    top, parts, device = min(top, tree.num_leaves), [], vectors.device
    at_once = _users_at_once(scorer, tree, beam, device)
    for start in range(0, len(histories), at_once):
        rows = slice(start, start + at_once)
        recent = histories[rows].latest(scorer.history)
        events = vectors.index_select(0, send(recent.leaves + tree.first_leaf, device))
        users = scorer.encode(events, recent, None if features is None else features[rows])
        left_out = None if excluded is None else excluded[rows]
        score = scorer.for_search(users, vectors)
        parts.append(beam_search(tree, score, recent, left_out, top, beam, device))
    return Found.joined(parts, top)


def _users_at_once(scorer: Scorer, tree: Tree, beam: int, device: torch.device) -> int:
    if device.type == "cpu":
        return scorer.users_per_search
    widest = max(device_tree(tree, device).widths(first_level(tree, beam), beam))
    return max(1, _GPU_FLOATS_AT_ONCE // scorer.floats_per_user(widest))


def first_level(tree: Tree, beam: int) -> int:
    """Above it, the beam would have room for every node."""
    return min(tree.depth, levels_for(beam * tree.children, tree.children))


def beam_search(
    tree: Tree,
    score: ScoreLevel,
    visited: Histories,
    excluded: Histories | None,
    top: int,
    beam: int,
    device: torch.device | None = None,
) -> Found:
    """A node with only excluded leaves takes no place in the beam, so no result is lost to it."""
    start = first_level(tree, beam)
    visits = _LeafSets(tree, visited)
    exclusions = None if excluded is None else _LeafSets(tree, excluded)
    if device is not None and device.type != "cpu":
        left_out = exclusions.pairs if exclusions else None
        found = device_tree(tree, device).search(
            score, len(visited), visits.pairs, left_out, start, top, beam
        )
        receive_leaves, receive_scores = map(request, found)
        scores = receive_scores().numpy()  # The later copy first, so that there is one wait.
        return Found.padded(receive_leaves().numpy(), scores, top)

    nodes = np.tile(np.arange(*tree.bounds[start : start + 2]), (len(visited), 1))
    for height in range(tree.depth - start, -1, -1):
        seen = visits.count_under(nodes).clamp_(max=1)
        scores = score(height, torch.from_numpy(nodes), seen).numpy()
        usable = nodes >= 0
        if exclusions is not None:
            sizes = tree.leaf_stops[nodes] - tree.leaf_starts[nodes] if height else 1
            usable &= exclusions.count_under(nodes).numpy() < sizes
        nodes, scores = _best(nodes, scores, usable, beam if height else top)
        if height:
            nodes = _children(tree, nodes)
    order = np.argsort(-scores, axis=1, kind="stable")
    leaves = np.take_along_axis(np.maximum(nodes - tree.first_leaf, -1), order, 1)
    return Found.padded(leaves, np.take_along_axis(scores, order, 1), top)


class _LeafSets:
    """Each user's distinct leaves, in order. Items that have left the tree are dropped."""

    def __init__(self, tree: Tree, histories: Histories) -> None:
        lengths = histories.stops - histories.starts
        leaves = histories.leaves[ranges(histories.starts, lengths)[0]]
        firsts = np.arange(len(histories) + 1) * tree.num_leaves
        pairs = np.sort((np.repeat(firsts[:-1], lengths) + leaves)[leaves < tree.num_leaves])
        pairs = pairs[np.diff(pairs, prepend=-1) > 0]
        self._tree, self.pairs = tree, pairs
        self._leaves, self._bounds = pairs % tree.num_leaves, pairs.searchsorted(firsts)

    def count_under(self, nodes: np.ndarray) -> Tensor:
        counts, tree = np.zeros(nodes.shape, np.float32), self._tree
        _count_under(nodes, tree.leaf_starts, tree.leaf_stops, self._leaves, self._bounds, counts)
        return torch.from_numpy(counts)


def _best(
    nodes: np.ndarray, scores: np.ndarray, usable: np.ndarray, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """The best usable nodes of each row, in their own order. Of equals, the first are taken."""
    most = min(most, nodes.shape[1])
    scores = np.where(usable, scores, -np.inf)
    thresholds = np.partition(scores, -most, axis=1)[:, -most].copy()
    kept = np.full((len(nodes), most), -1), np.full((len(nodes), most), -np.inf, np.float32)
    _keep_from(thresholds, nodes, scores, *kept)
    return kept


def _children(tree: Tree, nodes: np.ndarray) -> np.ndarray:
    widths = np.empty(len(nodes), np.int64)
    _list_children(nodes, tree.child_starts, widths, np.empty((len(nodes), 0), np.int64))
    children = np.full((len(nodes), widths.max(initial=1)), -1)
    _list_children(nodes, tree.child_starts, widths, children)
    return children


@kernel
def _count_under(
    nodes: np.ndarray,
    leaf_starts: np.ndarray,
    leaf_stops: np.ndarray,
    leaves: np.ndarray,
    bounds: np.ndarray,
    counts: np.ndarray,
) -> None:
    """A row's nodes are in order, and so are its leaves: one merge."""
    for user in range(len(nodes)):
        at, end = bounds[user], bounds[user + 1]
        for i in range(nodes.shape[1]):
            node = nodes[user, i]
            if node < 0 or at == end:
                break
            while at < end and leaves[at] < leaf_stops[node]:
                counts[user, i] += leaves[at] >= leaf_starts[node]
                at += 1


@kernel
def _keep_from(
    thresholds: np.ndarray,
    nodes: np.ndarray,
    scores: np.ndarray,
    kept_nodes: np.ndarray,
    kept_scores: np.ndarray,
) -> None:
    for user in range(len(nodes)):
        threshold, ties, count = thresholds[user], kept_nodes.shape[1], 0
        for i in range(nodes.shape[1]):
            ties -= scores[user, i] > threshold
        for i in range(nodes.shape[1]):
            score = scores[user, i]
            if count < kept_nodes.shape[1]:
                # Always written, since a branch on the score would be a coin toss.
                kept_nodes[user, count], kept_scores[user, count] = nodes[user, i], score
                tied = (score == threshold) & (ties > 0) & (score > -np.inf)
                count += tied | (score > threshold)
                ties -= tied
        if count < kept_nodes.shape[1]:
            kept_nodes[user, count], kept_scores[user, count] = -1, -np.inf


@kernel
def _list_children(
    nodes: np.ndarray, child_starts: np.ndarray, widths: np.ndarray, children: np.ndarray
) -> None:
    """Count each row's children, and list them if there is room."""
    for user in range(len(nodes)):
        count = 0
        for node in nodes[user]:
            if node >= 0:
                first, last = child_starts[node], child_starts[node + 1]
                if children.shape[1]:
                    for child in range(first, last):
                        children[user, count + child - first] = child
                count += last - first
        widths[user] = count
