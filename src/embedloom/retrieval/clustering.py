"""Balanced clustering: the order in which items fill the leaves of an even tree."""

import numpy as np

from embedloom.errors import InputError
from embedloom.kernels.cpu import lanes
from embedloom.kernels.cpu.jit import helper
from embedloom.kernels.cpu.pointers import address_of, prefetch_bytes
from embedloom.kernels.cpu.threads import parallel
from embedloom.retrieval.scorers.dots import dot
from embedloom.retrieval.tree import Tree

_ITERATIONS = 10
_AHEAD = 8


def cluster(vectors: np.ndarray, children: int, seed: int) -> tuple[Tree, np.ndarray]:
    """An even tree, and the row of `vectors` that each of its leaves holds.

    Each range of leaves is cut in two by 2-means, with the sizes of both sides fixed by the tree.
    More than two children take several such cuts. The thread count does not change the result.
    """
    vectors = np.ascontiguousarray(vectors, np.float32)
    if not np.isfinite([vectors.min(), vectors.max()]).all():
        raise InputError("the item vectors are not finite: training has diverged")
    tree, order = Tree.even(len(vectors), children), np.arange(len(vectors))
    projections = np.empty(len(vectors), np.float32)
    random = np.random.default_rng(seed)
    cuts = _cuts(tree, np.array([0]), np.array([len(vectors)]))
    while len(cuts):
        starts, middles, stops = cuts.T
        seeds = random.integers(starts, middles), random.integers(middles, stops)
        directions = np.empty((len(cuts), vectors.shape[1]), np.float32)
        _bisect(len(cuts), cuts, *seeds, vectors, directions, order, projections)
        cuts = _cuts(tree, np.append(starts, middles), np.append(middles, stops))
    return tree, order


def _cuts(tree: Tree, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Start, middle and stop of each range, but for ranges of siblings, whose order is idle."""
    first, last = tree.slots[starts], tree.slots[stops - 1]
    borders = np.zeros_like(starts)
    for height in range(1, tree.depth):
        unit = tree.children**height
        low, high = first // unit, last // unit
        borders = np.where(low < high, (low + high + 1) // 2 * unit, borders)
    return np.column_stack([starts, tree.slots.searchsorted(borders), stops])[borders > 0]


@helper
def _add(target: int, source: int, dim: int, factor: float) -> None:
    for j in range(0, dim, lanes.WIDTH):
        value = lanes.load(target, j, dim) + lanes.load(source, j, dim) * factor
        lanes.store(target, j, dim, value)


@helper
def _partition(values: np.ndarray, order: np.ndarray, low: int, middle: int, high: int) -> bool:
    """Quickselect on `low:high`, moving `order` along. Says whether anything had to move."""
    below, above = -np.inf, np.inf
    for i in range(low, middle):
        below = max(below, values[i])
    for i in range(middle, high):
        above = min(above, values[i])
    high -= 1
    while below > above and low < high:
        pivot, i, j = values[(low + high) // 2], low, high
        while i <= j:
            while values[i] < pivot:
                i += 1
            while values[j] > pivot:
                j -= 1
            if i <= j:
                values[i], values[j] = values[j], values[i]
                order[i], order[j] = order[j], order[i]
                i, j = i + 1, j - 1
        low, high = (i if j < middle else low), (j if middle < i else high)
    return below > above


@parallel(grain=1)
def _bisect(
    _: int,
    first_cut: int,
    last_cut: int,
    cuts: np.ndarray,
    left_seeds: np.ndarray,
    right_seeds: np.ndarray,
    vectors: np.ndarray,
    directions: np.ndarray,
    order: np.ndarray,
    projections: np.ndarray,
) -> None:
    base, dim = address_of(vectors), vectors.shape[1]
    size = 4 * dim
    for cut in range(first_cut, last_cut):
        start, middle, stop = cuts[cut, 0], cuts[cut, 1], cuts[cut, 2]
        direction = address_of(directions) + size * cut
        left, right = order[left_seeds[cut]], order[right_seeds[cut]]
        for j in range(dim):
            directions[cut, j] = vectors[right, j] - vectors[left, j]
        for iteration in range(_ITERATIONS):
            for i in range(start, stop):
                prefetch_bytes(base + size * order[min(i + _AHEAD, stop - 1)], size)
                projections[i] = dot(direction, base + size * order[i], dim)
            if not _partition(projections, order, start, middle, stop) and iteration:
                break
            for j in range(dim):
                directions[cut, j] = 0
            for i in range(start, stop):  # from the left mean to the right one
                prefetch_bytes(base + size * order[min(i + _AHEAD, stop - 1)], size)
                factor = -1 / (middle - start) if i < middle else 1 / (stop - middle)
                _add(direction, base + size * order[i], dim, factor)
