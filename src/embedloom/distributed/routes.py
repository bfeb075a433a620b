"""Where each key of a message goes, and where its vector lies in the message that answers it.

A message has one segment for each (rank, table), ranks first. `sizes[rank, table]` counts its keys.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from embedloom.tables.buckets import owners_of
from embedloom.tables.keyset import bounds_of


@dataclass(frozen=True, slots=True)
class Route:
    order: Tensor
    """The keys' places, in the order in which they travel."""
    sizes: np.ndarray

    def restore(self, travelled: Tensor) -> Tensor:
        """Put values that are in travelling order back in the keys' order."""
        return torch.empty_like(travelled).index_copy_(0, self.order, travelled)


def route_to_owners(keys: Tensor, tables: np.ndarray, world: int, num_tables: int) -> Route:
    """Route keys, each of the table with the given number. Each segment keeps their order."""
    segments = owners_of(keys, world).numpy() * num_tables + tables
    # NumPy sorts 16-bit integers by radix, in linear time.
    order = segments.astype(np.min_scalar_type(world * num_tables)).argsort(kind="stable")
    sizes = np.bincount(segments, minlength=world * num_tables).reshape(world, num_tables)
    return Route(torch.from_numpy(order), sizes)


def route_by_table(sizes: np.ndarray) -> Route:
    """Regroup a message that has arrived: tables first, and ranks in order within each."""
    starts = bounds_of(sizes.ravel())[:-1].reshape(sizes.shape).T.ravel()
    lengths = sizes.T.ravel()
    order = (starts - bounds_of(lengths)[:-1]).repeat(lengths) + np.arange(lengths.sum())
    return Route(torch.from_numpy(order), sizes.T)
