"""The shape of a tree, as flat arrays."""

import functools
from dataclasses import dataclass

import numpy as np

MAX_SLOTS = 2**62


@dataclass(frozen=True, eq=False)
class Tree:
    """Leaves at one depth, in some of the `children ** depth` slots of a complete tree.

    Nodes are numbered level by level from the root, without gaps, so the children of a node are a
    range and the leaves come last. A leaf added to a fitted tree shares the slot of a similar one.

    >>> tree = Tree.even(6, children=2)
    >>> tree.slots.tolist(), tree.bounds.tolist()
    ([0, 1, 2, 4, 5, 6], [0, 1, 3, 7, 13])
    """

    children: int
    depth: int
    """The level of the leaves. The root is level 0, and never a leaf."""
    slots: np.ndarray
    """Each leaf's slot, in order."""

    @classmethod
    def even(cls, leaves: int, children: int) -> "Tree":
        """A balanced tree: the nodes of a level differ by at most one in their number of leaves."""
        depth = levels_for(leaves, children)
        whole, rest = divmod(children**depth, leaves)
        places = np.arange(leaves)
        return cls(children, depth, places * whole + places * rest // leaves)

    @property
    def num_leaves(self) -> int:
        return len(self.slots)

    @property
    def num_nodes(self) -> int:
        return int(self.bounds[-1])

    @property
    def first_leaf(self) -> int:
        """The node number of leaf 0, which is also the number of inner nodes."""
        return int(self.bounds[-2])

    @functools.cached_property
    def bounds(self) -> np.ndarray:
        """Level l is the nodes `bounds[l]:bounds[l + 1]`."""
        return np.append(np.flatnonzero(self.leaf_starts == 0), len(self.leaf_starts))

    @functools.cached_property
    def leaf_starts(self) -> np.ndarray:
        """Each node's first leaf."""
        starts = [np.arange(self.num_leaves)]
        for height in range(1, self.depth + 1):
            places = self.slots[starts[-1]] // self.children**height
            starts.append(starts[-1][np.diff(places, prepend=-1) > 0])
        return np.concatenate(starts[::-1])

    @functools.cached_property
    def leaf_stops(self) -> np.ndarray:
        """One past each node's last leaf."""
        following = np.append(self.leaf_starts[1:], 0)
        return np.where(following == 0, self.num_leaves, following)

    @functools.cached_property
    def child_starts(self) -> np.ndarray:
        """The children of inner node n are `child_starts[n]:child_starts[n + 1]`."""
        firsts = [
            self.ancestors(self.leaf_starts[self.level(level)], level + 1)
            for level in range(self.depth)
        ]
        return np.concatenate([*firsts, [self.num_nodes]])

    @functools.cached_property
    def codes(self) -> np.ndarray:
        """Each node's number in the complete tree: the children of c are kc + 1 to kc + k."""
        k = self.children
        return np.concatenate(
            [
                self.slots[self.leaf_starts[self.level(level)]] // k ** (self.depth - level)
                + first_code(level, k)
                for level in range(self.depth + 1)
            ]
        )

    def level(self, level: int) -> slice:
        """The node numbers of a level."""
        return slice(*self.bounds[level : level + 2].tolist())

    def ancestors(self, leaves: np.ndarray, level: int) -> np.ndarray:
        """Each leaf's ancestor on `level`. On the last level, that is the leaf's own node."""
        nodes = self.level(level)
        if level == self.depth:
            return leaves + nodes.start
        return self.leaf_starts[nodes].searchsorted(leaves, "right") + (nodes.start - 1)

    def balanced(self) -> "Tree":
        """Return a tree with the leaves in this order, and no parent of over twice `children`.

        As in a packed memory array, leaves are spread evenly over the smallest subtree that has
        room for a crowded parent's, and the rest of the tree stays. A full tree gets more levels.
        """
        k = self.children
        depth = max(self.depth, levels_for(self.num_leaves, k))
        slots, crowded = self.slots * k ** (depth - self.depth), np.ones(self.num_leaves, bool)
        for height in range(1, depth + 1):
            room = k**height
            starts = np.flatnonzero(np.diff(slots // room, prepend=-1))
            sizes = np.diff(starts, append=len(slots))
            crowded = np.repeat(np.logical_or.reduceat(crowded, starts), sizes)
            places, sizes = (
                np.arange(len(slots)) - np.repeat(starts, sizes),
                np.repeat(sizes, sizes),
            )
            fits = sizes <= room * (2 - (height - 1) / max(1, depth - 1))
            even = (
                slots // room * room + places * (room // sizes) + places * (room % sizes) // sizes
            )
            slots, crowded = np.where(crowded & fits & (height > 1), even, slots), crowded & ~fits
        return Tree(k, depth, slots)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """For each node, the sum of `values` (a number or a row per leaf) over its leaves."""
        sums = np.empty((self.num_nodes, *values.shape[1:]), values.dtype)
        sums[self.first_leaf :] = values
        for level in reversed(range(self.depth)):
            nodes, below = self.level(level), self.level(level + 1)
            sums[nodes] = np.add.reduceat(sums[below], self.child_starts[nodes] - below.start)
        return sums


@dataclass(frozen=True, eq=False)
class LeafSubset:
    """Some of a tree's leaves, in order."""

    tree: Tree
    leaves: np.ndarray

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """For each node, how many of these leaves are under it."""
        before = np.zeros(self.tree.num_leaves + 1, np.int32)
        before[self.leaves + 1] = 1
        before.cumsum(out=before)
        return before[self.tree.leaf_stops] - before[self.tree.leaf_starts]

    def contains(self, leaves: np.ndarray) -> np.ndarray:
        """Whether each of `leaves` is one of these."""
        return self.leaves.searchsorted(leaves, "right") > self.leaves.searchsorted(leaves)


def levels_for(leaves: int, children: int) -> int:
    """The depth, at least 1, that a tree needs for so many leaves."""
    depth = 1
    while children**depth < leaves:
        depth += 1
    return depth


def first_code(level: int, children: int) -> int:
    """The code of a level's first node in a complete tree."""
    return (children**level - 1) // (children - 1)
