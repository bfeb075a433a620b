"""Beam search down a tree for a batch of users, on the CPU or a GPU."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from embedloom.kernels.cpu.jit import kernel
from embedloom.kernels.transfers import request, send
from embedloom.retrieval.histories import Histories
from embedloom.retrieval.scorers.base import ScoreLevel
from embedloom.retrieval.tdm.scanning import LeafScan, best_leaves
from embedloom.retrieval.tdm.tree import LeafSubset, Tree, levels_for


class TopK(NamedTuple):
    """Leaves and their scores, [users, top], best first. Missing results have leaf -1."""

    leaves: np.ndarray
    scores: np.ndarray

    @classmethod
    def concat(cls, parts: Sequence["TopK"], top: int) -> "TopK":
        nothing = cls(np.empty((0, top), np.int64), np.empty((0, top), np.float32))
        return cls(*map(np.concatenate, zip(nothing, *parts, strict=True)))

    @classmethod
    def padded(cls, leaves: np.ndarray, scores: np.ndarray, top: int) -> "TopK":
        padding = (0, 0), (0, top - leaves.shape[1])
        return cls(
            np.pad(leaves, padding, constant_values=-1),
            np.pad(scores, padding, constant_values=-np.inf),
        )


def widest_level(tree: Tree, beam: int, last_height: int, device: torch.device) -> int:
    """The most nodes that a search on a GPU scores at once for one user."""
    return max(_device_tree(tree, device).widths(first_level(tree, beam), beam, last_height))


def first_level(tree: Tree, beam: int) -> int:
    """The level on which a search starts. Above it, the beam would keep every node."""
    return min(tree.depth, levels_for(beam * tree.children, tree.children))


def beam_search(
    tree: Tree,
    score: ScoreLevel,
    visited: Histories,
    excluded: Histories | None,
    top: int,
    beam: int,
    device: torch.device | None = None,
    allowed: LeafSubset | None = None,
    scan: LeafScan | None = None,
) -> TopK:
    """Find each user's `top` leaves by `score`, keeping `beam` nodes on each level.

    `score` is told which nodes have one of the user's `visited` leaves under them. A node whose
    leaves are all `excluded` or not `allowed` takes no place in the beam. With `scan`, the beam
    ends at that height, and every leaf under it is scored.
    """
    start = first_level(tree, beam)
    last_height = min(scan.height, tree.depth - start) if scan else 1
    visits = _LeafSets(tree, visited)
    exclusions = None if excluded is None else _LeafSets(tree, excluded, allowed)
    sizes = None if allowed is None else allowed.sizes
    if device is not None and device.type != "cpu":
        left_out = exclusions.pairs if exclusions else None
        found = _device_tree(tree, device).search(
            score, len(visited), visits.pairs, left_out, sizes, start, top, beam, last_height
        )
        receive_leaves, receive_scores = map(request, found)
        scores = receive_scores().numpy()  # The later copy first, so that there is one wait.
        return TopK.padded(receive_leaves().numpy(), scores, top)

    nodes = np.tile(np.arange(*tree.bounds[start : start + 2]), (len(visited), 1))
    for height in range(tree.depth - start, -1, -1):
        seen = visits.count_under(nodes).clamp_(max=1)
        scores = score(height, torch.from_numpy(nodes), seen).numpy()
        usable = nodes >= 0
        taken = 0 if exclusions is None else exclusions.count_under(nodes).numpy()
        if sizes is not None:
            usable &= taken < sizes[nodes]
        elif exclusions is not None:
            usable &= taken < (tree.leaf_stops[nodes] - tree.leaf_starts[nodes] if height else 1)
        nodes, scores = _best(nodes, scores, usable, beam if height else top)
        if scan and 0 < height == last_height:
            nothing = np.empty(0, np.int64), np.zeros(len(nodes) + 1, np.int64)
            lists = visits.lists, exclusions.lists if exclusions else nothing
            passing = np.empty(0, np.int32) if sizes is None else sizes[tree.first_leaf :]
            return TopK(*best_leaves(tree, scan, nodes, *lists, passing, top))
        if height:
            nodes = _children(tree, nodes)
    order = np.argsort(-scores, axis=1, kind="stable")
    leaves = np.take_along_axis(np.maximum(nodes - tree.first_leaf, -1), order, 1)
    return TopK.padded(leaves, np.take_along_axis(scores, order, 1), top)


class _LeafSets:
    """Each user's distinct leaves, in order. Items that have left the tree are dropped."""

    def __init__(self, tree: Tree, histories: Histories, within: LeafSubset | None = None) -> None:
        users, leaves = histories.pairs()
        kept = leaves < tree.num_leaves if within is None else within.contains(leaves)
        firsts = np.arange(len(histories) + 1) * tree.num_leaves
        pairs = np.sort((firsts[users] + leaves)[kept])
        pairs = pairs[np.diff(pairs, prepend=-1) > 0]
        self._tree, self.pairs = tree, pairs
        self.lists = pairs % tree.num_leaves, pairs.searchsorted(firsts)

    def count_under(self, nodes: np.ndarray) -> Tensor:
        counts, tree = np.zeros(nodes.shape, np.float32), self._tree
        _count_under(nodes, tree.leaf_starts, tree.leaf_stops, *self.lists, counts)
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
    """Count each user's leaves under each node. Both are sorted, so one merge does it."""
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
                # Always written, since a branch on the score cannot be predicted.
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


class _DeviceTree:
    """Beam search on a GPU. The host knows every shape, so it waits only for the result."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self.device, self._bounds, self._leaves = device, tree.bounds.tolist(), tree.num_leaves
        self._leaf_starts, self._leaf_stops, self._child_starts = (
            send(array, device) for array in (tree.leaf_starts, tree.leaf_stops, tree.child_starts)
        )
        children = np.diff(tree.child_starts)
        # For each level, the most children that 1, 2, ... of its nodes have together.
        self._most_children = [
            np.sort(children[tree.level(level)])[::-1].cumsum() for level in range(tree.depth)
        ]

    def widths(self, start: int, beam: int, last_height: int) -> list[int]:
        """The most nodes that are scored for one user on each level, from `start` down."""
        widths = [self._bounds[start + 1] - self._bounds[start]]
        for level, most in enumerate(self._most_children[start:], start):
            is_pruned = len(self._most_children) - level >= last_height
            widths.append(int(most[: beam if is_pruned else widths[-1]][-1]))
        return widths

    def search(
        self,
        score: ScoreLevel,
        users: int,
        visited: np.ndarray,
        excluded: np.ndarray | None,
        allowed: np.ndarray | None,
        start: int,
        top: int,
        beam: int,
        last_height: int,
    ) -> tuple[Tensor, Tensor]:
        """As `beam_search`, but on the device and without padding to `top`.

        `visited` and `excluded` are ordered, distinct values of user * leaves + leaf. `allowed` is
        the number of leaves under each node that may be results.
        """
        visits = self._send_pairs(visited, users)
        exclusions = None if excluded is None else self._send_pairs(excluded, users)
        sizes = None if allowed is None else send(allowed, self.device)
        firsts = torch.arange(users, device=self.device)[:, None] * self._leaves
        nodes = torch.arange(*self._bounds[start : start + 2], device=self.device).repeat(users, 1)
        _, *widths = self.widths(start, beam, last_height)
        for height in range(len(widths), -1, -1):
            if 0 < height < last_height:
                nodes = self._children(nodes, widths[-height])
                continue
            real = nodes.clamp(min=0)
            low, high = firsts + self._leaf_starts[real], firsts + self._leaf_stops[real]
            scores = score(height, nodes, (_count_between(visits, low, high) > 0).float())
            usable = (nodes >= 0) & (scores > -torch.inf)
            taken = 0 if exclusions is None else _count_between(exclusions, low, high)
            usable &= (high - low if sizes is None else sizes[real]) > taken
            scores, places = scores.where(usable, -torch.inf).sort(descending=True, stable=True)
            nodes = nodes.where(usable, -1)
            if height:  # The beam stays in order of node, so that ties fall as on the CPU.
                kept = nodes.gather(1, places[:, :beam].sort().values)
                nodes = self._children(kept, widths[-height])
        leaves = (nodes.gather(1, places[:, :top]) - self._bounds[-2]).clamp(min=-1)
        return leaves, scores[:, :top]

    def _send_pairs(self, pairs: np.ndarray, users: int) -> Tensor:
        return send(np.append(pairs, users * self._leaves), self.device)  # never empty

    def _children(self, nodes: Tensor, width: int) -> Tensor:
        """Each row's children in order, and then -1."""
        real = nodes.clamp(min=0)
        stops = self._child_starts[real + 1]
        ends = ((stops - self._child_starts[real]) * (nodes >= 0)).cumsum(1)
        columns = torch.arange(width, device=self.device).repeat(len(nodes), 1)
        parents = torch.searchsorted(ends, columns, right=True).clamp(max=nodes.shape[1] - 1)
        children = (stops - ends).gather(1, parents) + columns
        return children.where(columns < ends[:, -1:], -1)


_device_trees: weakref.WeakKeyDictionary[Tree, _DeviceTree] = weakref.WeakKeyDictionary()


def _device_tree(tree: Tree, device: torch.device) -> _DeviceTree:
    if tree not in _device_trees or _device_trees[tree].device != device:
        _device_trees[tree] = _DeviceTree(tree, device)
    return _device_trees[tree]


def _count_between(ordered: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return torch.searchsorted(ordered, high) - torch.searchsorted(ordered, low)
