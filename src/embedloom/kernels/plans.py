"""Keys of several tables in one array, and the plan that maps a batch's ids onto them.

Per-key and per-id values are contiguous tensors on the tables' device. Per-table values are NumPy
arrays, which the host can read without waiting for a GPU.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from embedloom.kernels.transfers import Download

NO_COUNTS = torch.empty(0, dtype=torch.int64, device="cpu")


def lengths_to_offsets(lengths: list[int] | np.ndarray) -> np.ndarray:
    """Return where each segment starts, and where the last ends: [2, 3] gives [0, 2, 5]."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=offsets[1:], dtype=np.int64)
    return offsets


def offsets_to_lengths(offsets: np.ndarray) -> np.ndarray:
    """Return each segment's length: [0, 2, 5] gives [2, 3]."""
    return offsets[1:] - offsets[:-1]


@dataclass(slots=True)
class Route:
    """The order in which keys travel between ranks, and how many there are in each segment."""

    order: Tensor
    sizes: np.ndarray

    def restore(self, travelled: Tensor) -> Tensor:
        """Put values that are in travelling order back in the keys' order."""
        return torch.empty_like(travelled).index_copy_(0, self.order, travelled)


@dataclass(slots=True)
class KeySet:
    """Table `t` has `keys[bounds[t]:bounds[t + 1]]`. Those that have a count are distinct."""

    keys: Tensor
    counts: Tensor
    """How often each key was seen. A key with a count of 0 is only read."""
    bounds: np.ndarray
    by_owner: np.ndarray | None = None
    """How many of the keys belong to each (rank, table), if that is known already."""
    times: Tensor | None = None
    """When each key was seen. Its `last_seen` rises to this. If None, it becomes its store's `now`.

    Kernels may raise a found key's time, in place, to its `last_seen`. `screen` always does.
    """
    route: Route | None = None
    """How the keys go to their owners, if that is known already."""

    @property
    def sizes(self) -> list[int]:
        return offsets_to_lengths(self.bounds).tolist()


@dataclass(slots=True)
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


@dataclass(slots=True)
class Selection:
    """The indices where a mask is true, by table. On a GPU, the host learns their number later."""

    places: Tensor
    """In rising order. Whatever follows the last table's is padding."""
    bounds: Tensor | None
    """On a GPU, for its kernels."""
    known_bounds: Download
    most: np.ndarray
    """No table has more places than this."""


@dataclass(slots=True)
class Screening:
    """The admission decision for each key of a `KeySet`. All masks are false if it has a row."""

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
