"""Random rows, and the form in which tests compare them."""

import numpy as np

from tests.checkpoint.support import EXTREME_KEYS

_random = np.random.default_rng(0)


def some_keys(count):
    return _random.permutation(np.r_[EXTREME_KEYS, _random.integers(-(2**62), 2**62, count - 4)])


def some_rows(count, dim):
    return _random.standard_normal((count, dim), np.float32)


def expected(keys, **columns):
    return {int(k): {n: c[i].tobytes() for n, c in columns.items()} for i, k in enumerate(keys)}


def only(rows, *columns):
    return {key: {name: row[name] for name in columns} for key, row in rows.items()}
