"""Item vectors from the log alone, for the first tree and the first rows."""

import numpy as np
import torch

from embedloom.kernels.cpu.jit import kernel
from embedloom.retrieval.histories import Histories

_WINDOW = 5
_ITERATIONS = 6
_SPARE_COLUMNS = 8


def cooccurrence_vectors(users: Histories, num_items: int, dim: int, seed: int) -> np.ndarray:
    """Unit vectors that are close for items that occur close together. Zeros for absent items.

    They are the leading eigenvectors of the normalized co-occurrence matrix, which is applied but
    never stored.
    """
    items, bounds = users.leaves, np.append(0, users.stops)
    counts = np.bincount(items, minlength=num_items)
    # Without the added constant, each small closed group of items would claim an eigenvector.
    scales = ((counts + counts.mean() / 2 + 1e-9) ** -0.5).astype(np.float32)
    shape = num_items, min(num_items, dim + _SPARE_COLUMNS)
    basis = np.random.default_rng(seed).standard_normal(shape, np.float32)
    for _ in range(_ITERATIONS):
        product = 2 * basis  # The shift keeps negative eigenvalues from leading.
        _add_neighbours(items, bounds, scales, basis, product)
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
