"""Beam search on a GPU. Every shape is known to the host, so it waits only for the result."""

import weakref

import numpy as np
import torch
from torch import Tensor

from embedloom.kernels.transfers import send
from embedloom.retrieval.scorers.base import ScoreLevel
from embedloom.retrieval.tree import Tree


class DeviceTree:
    """A tree's arrays on a device. Get one through `device_tree`."""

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

    def widths(self, start: int, beam: int) -> list[int]:
        """The most nodes that a user has scored on each level, from `start` down."""
        below = (int(most[:beam][-1]) for most in self._most_children[start:])
        return [self._bounds[start + 1] - self._bounds[start], *below]

    def search(
        self,
        score: ScoreLevel,
        users: int,
        visited: np.ndarray,
        excluded: np.ndarray | None,
        start: int,
        top: int,
        beam: int,
    ) -> tuple[Tensor, Tensor]:
        """As `search.beam_search`, but on the device and without padding to `top`.

        `visited` and `excluded` are ordered, distinct values of user * leaves + leaf.
        """
        visits = self._send_pairs(visited, users)
        exclusions = None if excluded is None else self._send_pairs(excluded, users)
        firsts = torch.arange(users, device=self.device)[:, None] * self._leaves
        nodes = torch.arange(*self._bounds[start : start + 2], device=self.device).repeat(users, 1)
        _, *widths = self.widths(start, beam)
        for height in range(len(widths), -1, -1):
            real = nodes.clamp(min=0)
            low, high = firsts + self._leaf_starts[real], firsts + self._leaf_stops[real]
            scores = score(height, nodes, (_count_between(visits, low, high) > 0).float())
            usable = (nodes >= 0) & (scores > -torch.inf)
            if exclusions is not None:
                usable &= _count_between(exclusions, low, high) < high - low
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


_sent: weakref.WeakKeyDictionary[Tree, DeviceTree] = weakref.WeakKeyDictionary()


def device_tree(tree: Tree, device: torch.device) -> DeviceTree:
    if tree not in _sent or _sent[tree].device != device:
        _sent[tree] = DeviceTree(tree, device)
    return _sent[tree]


def _count_between(ordered: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return torch.searchsorted(ordered, high) - torch.searchsorted(ordered, low)
