"""Keys of several tables in one array, and the plan that maps a batch's ids onto them.

What there is one of per key or id is a tensor on the tables' device. What there is one of per
table is a NumPy array, which the host can read without waiting.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from embedloom.kernels.transfers import Download

NO_COUNTS = torch.empty(0, dtype=torch.int64, device="cpu")


def bounds_of(sizes: list[int] | np.ndarray) -> np.ndarray:
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, out=bounds[1:], dtype=np.int64)
    return bounds


def sizes_of(bounds: np.ndarray) -> np.ndarray:
    return bounds[1:] - bounds[:-1]


@dataclass(frozen=True, slots=True)
class KeySet:
    """Table `t` has `keys[bounds[t]:bounds[t + 1]]`. Those that have a count are distinct."""

    keys: Tensor
    counts: Tensor
    """How often each key was seen. A key with a count of 0 is only read."""
    bounds: np.ndarray
    by_owner: np.ndarray | None = None
    """How many of the keys belong to each (rank, table), if that is known already."""

    @property
    def sizes(self) -> list[int]:
        return sizes_of(self.bounds).tolist()


@dataclass(frozen=True, slots=True)
class Plan:
    """How ids relate to their distinct keys. It depends on the ids alone, not on any table."""

    ids: Tensor
    id_bounds: np.ndarray
    distinct: KeySet
    """In order of first appearance."""
    inverse: Tensor
    """`ids == distinct.keys[inverse]`."""
    starts: Tensor
    positions: Tensor
    """Key `k` occurs at `positions[starts[k]:starts[k + 1]]`, in rising order."""


@dataclass(frozen=True, slots=True)
class Selection:
    """The places under a mask, table by table, before the host knows how many there are."""

    places: Tensor
    """In rising order. Whatever follows the last table's is padding."""
    bounds: Tensor
    known_bounds: Download
    most: np.ndarray
    """No table has more places than this."""


@dataclass(frozen=True, slots=True)
class Screening:
    """What waiting stores say of a `KeySet`. The masks are false for a key that has a row."""

    totals: Tensor
    """Each key's count, with what was counted while it waited."""
    places: Tensor
    """Its row in the waiting store, if it has one."""
    ready: Tensor
    """It has been seen often enough."""
    arriving: Tensor
    """It must wait, and is not waiting yet."""
    leaving: Tensor
    """It is ready, and was waiting."""
