"""Where each key of a message goes, and where its vector lies in the message that answers it.

A message has one segment for each (rank, table), ranks first. `sizes[rank, table]` counts its keys.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from embedloom import kernels
from embedloom.kernels.plans import KeySet, bounds_of, sizes_of
from embedloom.tables.buckets import owners_of


@dataclass(frozen=True, slots=True)
class Route:
    order: Tensor
    """The keys' places, in the order in which they travel."""
    sizes: np.ndarray

    def restore(self, travelled: Tensor) -> Tensor:
        """Put values that are in travelling order back in the keys' order."""
        return torch.empty_like(travelled).index_copy_(0, self.order, travelled)


def route_to_owners(keys: KeySet, tables: np.ndarray, world: int, num_tables: int) -> Route:
    """Route the keys of the tables with the given numbers. Each segment keeps their order."""
    device, ops = keys.keys.device, kernels.on(keys.keys.device)
    segments = owners_of(keys.keys, world).mul_(num_tables)
    segments += ops.ramps(tables, 0, sizes_of(keys.bounds), device)
    order, counted = ops.group(segments, world * num_tables)
    if keys.by_owner is None:
        return Route(order, counted.get().reshape(world, num_tables))
    sizes = np.zeros((world, num_tables), np.int64)
    sizes[:, tables] = keys.by_owner
    return Route(order, sizes)


def route_by_table(sizes: np.ndarray, device: torch.device) -> Route:
    """Regroup a message that has arrived: tables first, and ranks in order within each."""
    starts = bounds_of(sizes.ravel())[:-1].reshape(sizes.shape).T.ravel()
    return Route(kernels.on(device).ramps(starts, 1, sizes.T.ravel(), device), sizes.T)
