"""Balanced clustering of item vectors into a tree, and first vectors from co-occurrence."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from embedloom.errors import InputError
from embedloom.kernels.cpu import lanes
from embedloom.kernels.cpu.jit import helper, kernel
from embedloom.kernels.cpu.pointers import address_of, prefetch_bytes
from embedloom.kernels.cpu.threads import parallel
from embedloom.retrieval.histories import Histories
from embedloom.retrieval.tdm.tree import Tree

_AHEAD = 8
_WINDOW = 5
_ITERATIONS = 6
_SPARE_COLUMNS = 8
_GROUPED_FROM = 1 << 16
"""A smaller catalogue is searched by scoring every item."""
_SAMPLES_A_GROUP, _ROWS_AT_ONCE, _OWN_SHARE = 32, 512, 1 / 64


def cluster(vectors: np.ndarray, children: int, seed: int) -> tuple[Tree, np.ndarray]:
    """Arrange vectors in a balanced tree.

    Each range of leaves is cut in two by 2-means, with the sizes of both sides fixed by the tree.
    More than two children take several such cuts.
    A large catalogue is first gathered into groups, which the cuts then leave whole.

    Returns:
        The tree, and the row of `vectors` that each of its leaves holds.

    Raises:
        InputError: If a vector is not finite.
    """
    vectors = np.ascontiguousarray(vectors, np.float32)
    if not np.isfinite([vectors.min(), vectors.max()]).all():
        raise InputError("the item vectors are not finite: training has diverged")
    tree, order = Tree.even(len(vectors), children), np.arange(len(vectors))
    projections = np.empty(len(vectors), np.float32)
    random = np.random.default_rng(seed)
    if len(vectors) >= _GROUPED_FROM:
        vectors = _gathered(torch.from_numpy(vectors), random).numpy()
    cuts = _cuts(tree, np.array([0]), np.array([len(vectors)]))
    while len(cuts):
        starts, middles, stops = cuts.T
        seeds = random.integers(starts, middles), random.integers(middles, stops)
        directions = np.empty((len(cuts), vectors.shape[1]), np.float32)
        _bisect(len(cuts), cuts, *seeds, vectors, directions, order, projections)
        cuts = _cuts(tree, np.append(starts, middles), np.append(middles, stops))
    return tree, order


def _gathered(vectors: Tensor, random: np.random.Generator) -> Tensor:
    """Move each vector nearly onto its centre, by k-means on a sample.

    In many dimensions, a cut at the median goes through most clumps. Ten such cuts would scatter
    each one among strangers, where a search does not look for it.
    """
    count = 2 * math.isqrt(len(vectors))
    sample = vectors[random.choice(len(vectors), _SAMPLES_A_GROUP * count, replace=False)]
    centres = sample[:count]
    for _ in range(_ITERATIONS):
        nearest = _nearest(sample, centres)
        sizes = nearest.bincount(minlength=count)[:, None]
        means = torch.zeros_like(centres).index_add_(0, nearest, sample) / sizes
        centres = means.where(sizes > 0, centres)
    return centres[_nearest(vectors, centres)].lerp_(vectors, _OWN_SHARE)


def _nearest(vectors: Tensor, centres: Tensor) -> Tensor:
    offsets = centres.square().sum(1) / -2
    scores = (torch.addmm(offsets, part, centres.T) for part in vectors.split(_ROWS_AT_ONCE))
    return torch.from_numpy(np.concatenate([part.numpy().argmax(1) for part in scores]))


def _cuts(tree: Tree, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The start, middle and stop of each range. A range of siblings needs no cut."""
    first, last = tree.slots[starts], tree.slots[stops - 1]
    borders = np.zeros_like(starts)
    for height in range(1, tree.depth):
        unit = tree.children**height
        low, high = first // unit, last // unit
        borders = np.where(low < high, (low + high + 1) // 2 * unit, borders)
    return np.column_stack([starts, tree.slots.searchsorted(borders), stops])[borders > 0]


@helper
def _partition(values: np.ndarray, order: np.ndarray, low: int, middle: int, high: int) -> bool:
    """Quickselect on `low:high`, moving `order` along. Returns whether anything moved."""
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
                projections[i] = lanes.dot(direction, base + size * order[i], dim)
            if not _partition(projections, order, start, middle, stop) and iteration:
                break
            for j in range(dim):
                directions[cut, j] = 0
            for i in range(start, stop):  # from the left mean to the right one
                prefetch_bytes(base + size * order[min(i + _AHEAD, stop - 1)], size)
                factor = -1 / (middle - start) if i < middle else 1 / (stop - middle)
                lanes.add_multiple(direction, factor, base + size * order[i], dim)


def cooccurrence_vectors(
    blocks: Iterable[Histories], counts: np.ndarray, dim: int, seed: int
) -> np.ndarray:
    """Unit vectors that are close for items that occur close together in histories.

    They are the leading eigenvectors of the normalized co-occurrence matrix, which is applied but
    never stored.

    Args:
        blocks: All users' events, which are read several times.
        counts: The number of events of each item.
        dim: The vectors' length.
        seed: Seeds the first guess.

    Returns:
        float32 [items, dim], with zeros for the items that have no events.
    """
    num_items = len(counts)
    # Without the added constant, each small closed group of items would claim an eigenvector.
    scales = ((counts + counts.mean() / 2 + 1e-9) ** -0.5).astype(np.float32)
    shape = num_items, min(num_items, dim + _SPARE_COLUMNS)
    basis = np.random.default_rng(seed).standard_normal(shape, np.float32)
    for _ in range(_ITERATIONS):
        product = 2 * basis  # The shift keeps negative eigenvalues from leading.
        for users in blocks:
            _add_neighbours(users.leaves, np.append(0, users.stops), scales, basis, product)
        basis = torch.linalg.qr(torch.from_numpy(product)).Q.contiguous().numpy()
    vectors = np.zeros((num_items, dim), np.float32)
    informative = basis[:, 1 : dim + 1]  # The first only tells how common an item is.
    vectors[:, : informative.shape[1]] = informative
    vectors[counts == 0] = 0
    return torch.nn.functional.normalize(torch.from_numpy(vectors), dim=1).numpy()


@kernel
def _add_neighbours(
    items: np.ndarray, bounds: np.ndarray, scales: np.ndarray, rows: np.ndarray, out: np.ndarray
) -> None:
    for user in range(len(bounds) - 1):
        start, stop = bounds[user], bounds[user + 1]
        for event in range(start, stop):
            item = items[event]
            for near in range(max(start, event - _WINDOW), min(stop, event + _WINDOW + 1)):
                if near != event:
                    other = items[near]
                    weight = scales[item] * scales[other]
                    for j in range(rows.shape[1]):
                        out[item, j] += weight * rows[other, j]
