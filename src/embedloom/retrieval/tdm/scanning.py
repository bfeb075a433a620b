"""The end of a search by dot product on the CPU: scoring every leaf under the beam's nodes.

Those leaves lie side by side in memory, so each costs a fraction of a node in the beam. In the time
that the last levels would take, the scan finds all that they would, and what they would prune.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from embedloom.kernels.cpu.jit import helper
from embedloom.kernels.cpu.lanes import dot
from embedloom.kernels.cpu.pointers import address_of, prefetch_bytes, rows_ahead
from embedloom.kernels.cpu.threads import parallel
from embedloom.retrieval.tdm.tree import Tree

_MOST_LEAVES_A_NODE = 64
_LARGEST_SHARE = 1 / 8


class LeafScan(NamedTuple):
    """What a scan needs: a leaf's score is a dot product, plus a term if it was visited."""

    height: int
    """How far above the leaves the beam ends."""
    users: Tensor
    visit_terms: Tensor
    items: Tensor


def scan_height(tree: Tree, beam: int) -> int:
    """The height at which the beam ends, so that few of all leaves are under it. At least 1.

    >>> [scan_height(Tree.even(leaves, children=2), beam=400) for leaves in (4000, 50_000, 10**6)]
    [1, 3, 6]
    """
    most, height = min(_MOST_LEAVES_A_NODE, _LARGEST_SHARE * tree.num_leaves / beam), 1
    while tree.children ** (height + 1) <= most:
        height += 1
    return height


def best_leaves(
    tree: Tree,
    scan: LeafScan,
    nodes: np.ndarray,
    visited: tuple[np.ndarray, np.ndarray],
    excluded: tuple[np.ndarray, np.ndarray],
    allowed: np.ndarray,
    top: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each user's best leaves and their scores, best first. Of equals, the first are taken.

    Args:
        tree: The tree.
        scan: The vectors.
        nodes: Each user's nodes in order, and then -1.
        visited: Each user's distinct leaves in order, end to end, and the bounds between the users.
        excluded: Likewise, the leaves that are no results.
        allowed: For each leaf, whether it may be a result. If it is empty, all may.
        top: The number of columns. A missing result has leaf -1.
    """
    leaves = np.full((len(nodes), top), -1)
    scores = np.full(leaves.shape, -np.inf, np.float32)
    vectors = (own.contiguous() for own in (scan.users, scan.visit_terms, scan.items))
    ranges = np.where(nodes < 0, 0, [tree.leaf_starts[nodes], tree.leaf_stops[nodes]])
    _scan(len(nodes), *vectors, *ranges, *visited, *excluded, allowed, leaves, scores)
    order = np.lexsort((leaves, -scores))
    return np.take_along_axis(leaves, order, 1), np.take_along_axis(scores, order, 1)


@helper
def _is_worse(score: float, leaf: int, other_score: float, other_leaf: int) -> bool:
    return (score < other_score) | ((score == other_score) & (leaf > other_leaf))


@helper
def _replace_worst(leaves: np.ndarray, scores: np.ndarray, leaf: int, score: float) -> None:
    """In a heap whose root is the worst result."""
    place, child = 0, 1
    while child < len(leaves):
        if child + 1 < len(leaves):
            child += _is_worse(scores[child + 1], leaves[child + 1], scores[child], leaves[child])
        if not _is_worse(scores[child], leaves[child], score, leaf):
            break
        leaves[place], scores[place] = leaves[child], scores[child]
        place, child = child, 2 * child + 1
    leaves[place], scores[place] = leaf, score


@parallel(grain=1)
def _scan(
    _: int,
    first: int,
    last: int,
    users: np.ndarray,
    visit_terms: np.ndarray,
    items: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    visited: np.ndarray,
    visited_bounds: np.ndarray,
    excluded: np.ndarray,
    excluded_bounds: np.ndarray,
    allowed: np.ndarray,
    leaves: np.ndarray,
    scores: np.ndarray,
) -> None:
    base, dim, count = address_of(items), items.shape[1], starts.shape[1]
    size = 4 * dim
    ahead = rows_ahead(size)
    for user in range(first, last):
        own, visit, exclusion = address_of(users[user]), visited_bounds[user], excluded_bounds[user]
        visits_end, exclusions_end = visited_bounds[user + 1], excluded_bounds[user + 1]
        for i in range(count):
            stop, following = stops[user, i], starts[user, min(i + 1, count - 1)]
            for leaf in range(starts[user, i], stop):
                coming = leaf + ahead if leaf + ahead < stop else leaf + ahead - stop + following
                prefetch_bytes(base + size * coming, size)
                score = dot(own, base + size * leaf, dim)
                while visit < visits_end and visited[visit] <= leaf:
                    score += visit_terms[user] if visited[visit] == leaf else np.float32(0)
                    visit += 1
                if score > scores[user, 0] and (not len(allowed) or allowed[leaf]):
                    while exclusion < exclusions_end and excluded[exclusion] < leaf:
                        exclusion += 1
                    if exclusion == exclusions_end or excluded[exclusion] != leaf:
                        _replace_worst(leaves[user], scores[user], leaf, score)
