"""Keys of several tables in one array, and the plan that maps a batch's ids onto them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from embedloom.kernels.cpu import distinct, memory

MAX_IDS = (1 << 30) - 1
"""In one lookup. Positions, and slots of the hash set that numbers them, fit in 32 bits."""

NO_COUNTS = torch.empty(0, dtype=torch.int64, device="cpu")


def bounds_of(sizes: list[int] | np.ndarray) -> np.ndarray:
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, out=bounds[1:], dtype=np.int64)
    return bounds


@dataclass(frozen=True, slots=True)
class KeySet:
    """Table `t` has `keys[bounds[t]:bounds[t + 1]]`, all distinct."""

    keys: Tensor
    counts: Tensor
    """How often each key was seen. A key with a count of 0 is only read."""
    bounds: np.ndarray

    @property
    def sizes(self) -> list[int]:
        return (self.bounds[1:] - self.bounds[:-1]).tolist()

    def select(self, mask: Tensor) -> tuple["KeySet", Tensor]:
        """The keys under `mask`, and their places in this set."""
        places = mask.numpy().nonzero()[0]
        keys, counts = (torch.from_numpy(part.numpy()[places]) for part in (self.keys, self.counts))
        return KeySet(keys, counts, places.searchsorted(self.bounds)), torch.from_numpy(places)


@dataclass(frozen=True, slots=True)
class Plan:
    """How ids relate to their distinct keys. It depends on the ids alone, not on any table."""

    ids: Tensor
    id_bounds: np.ndarray
    distinct: KeySet
    inverse: Tensor
    """`ids == distinct.keys[inverse]`."""
    starts: Tensor
    positions: Tensor
    """Key `k` occurs at `positions[starts[k]:starts[k + 1]]`, in rising order."""


def make_plan(ids: Tensor, id_bounds: np.ndarray, *, backward: bool = True) -> Plan:
    """Deduplicate contiguous int64 ids, table by table. Only `backward` needs the positions."""
    size, num_tables = len(ids), len(id_bounds) - 1
    if size > MAX_IDS:
        raise ValueError(f"one lookup takes at most {MAX_IDS:,} ids, got {size:,}")
    scratch = memory.empty(distinct.SLOTS_PER_ID * size, dtype=torch.int32)
    loose_keys = memory.empty(size, dtype=torch.int64)
    loose_counts, inverse = (memory.empty(size, dtype=torch.int32) for _ in range(2))
    sizes = np.empty(num_tables, np.int64)
    distinct.number_ids(
        num_tables, id_bounds, ids, scratch, loose_keys, loose_counts, inverse, sizes
    )

    bounds = bounds_of(sizes)
    num_keys = int(bounds[-1])
    keys, counts = (memory.empty(num_keys, dtype=torch.int64) for _ in range(2))
    starts = memory.empty(num_keys + 1, dtype=torch.int32)
    starts.numpy()[-1] = size
    positions = memory.empty(size if backward else 0, dtype=torch.int32)
    distinct.pack(
        num_tables,
        id_bounds,
        bounds,
        loose_keys,
        loose_counts,
        keys,
        counts,
        inverse,
        starts,
        positions,
    )
    return Plan(ids, id_bounds, KeySet(keys, counts, bounds), inverse, starts, positions)
