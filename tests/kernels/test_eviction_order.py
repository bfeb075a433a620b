"""Eviction's selection and sorting, against NumPy's."""

import numpy as np
import pytest
import torch

from embedloom.kernels.cpu import ops
from tests.oracle import mix64

NEVER = np.iinfo(np.int64).max


@pytest.mark.parametrize("size", [1, 2, 50, 5000])
@pytest.mark.parametrize("span", [1, 30, 5000, 1 << 40, NEVER])
def test_victims_come_by_score_and_then_by_hash(size, span):
    random = np.random.default_rng(size)
    scores = random.choice(random.integers(span, size=200), size)
    scores[::7] += random.integers(2, size=len(scores[::7])) * (NEVER - scores[::7])  # Spared keys
    keys = random.permutation(size) << random.integers(50)
    order = ops.order_victims(torch.from_numpy(scores), torch.from_numpy(keys))
    hashes = np.array([mix64(key) for key in keys.tolist()], np.uint64)
    assert order.tolist() == np.lexsort([hashes, scores]).tolist()
    for number in {0, size // 8, size // 2, size - 1}:
        assert ops.nth_lowest(torch.from_numpy(scores), number) == np.sort(scores)[number]
