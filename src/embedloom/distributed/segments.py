"""How keys and vectors lie in a message: one segment for each (rank, table), ranks first."""

import numpy as np
import torch
from torch import Tensor

from embedloom import kernels
from embedloom.kernels import memory
from embedloom.kernels.cpu.arrays import lay_out_segments
from embedloom.kernels.plans import KeySet, Route
from embedloom.tables import addresses_in, copy_vectors


def route_to_owners(
    keys: KeySet, tables: np.ndarray, shape: tuple[int, ...], rows: Tensor | None = None
) -> Route:
    """Put keys in segments, each of which keeps their order. See `Kernels.group_by_owner`."""
    order, counted = kernels.on(keys.keys.device).group_by_owner(keys, tables, shape, rows)
    if keys.by_owner is None:
        sizes = counted.get().reshape(shape)
        return Route(order if rows is None else order[: int(sizes.sum())], sizes)
    sizes = np.zeros(shape, np.int64)
    np.add.at(sizes.T, tables, keys.by_owner.T)  # Several lookups may have one table.
    return Route(order, sizes)


class Segments:
    """The segments of one message.

    Args:
        sizes: The keys of each (rank, table). A negative size is none.
        dims: The length of each segment's vectors, flat.
        trailer: Whether a rank's vectors are followed by one more float for each of its keys.

    Attributes:
        keys: For each rank, the number of its keys.
        floats: For each rank, the number of its floats.
        table_bounds: Where each table's keys start in the order of `by_table`.
    """

    def __init__(self, sizes: np.ndarray, dims: np.ndarray, trailer: bool = False) -> None:
        by_segment, by_rank = (
            np.empty((5, len(dims) + 1), np.int64),
            np.empty((3, len(sizes)), np.int64),
        )
        self._dims, self.table_bounds = dims, np.empty(sizes.shape[1] + 1, np.int64)
        lay_out_segments(sizes, dims, trailer, by_segment, by_rank, self.table_bounds)
        self._bounds = by_segment[0]
        self._sizes, self._offsets, *self._transposed = by_segment[1:, :-1]
        self.keys, self._trailers, self.floats = by_rank.tolist()

    def by_table(self, device: torch.device) -> Tensor:
        """Return the order that has tables first, and ranks in order within each."""
        firsts, sizes = self._transposed
        return kernels.on(device).segmented_arange(firsts, 1, sizes, device)

    def addresses(self, floats: Tensor) -> Tensor:
        """Return the address of each key's vector in the message's floats."""
        starts = self._offsets + floats.data_ptr()
        return addresses_in(starts, self._sizes, self._dims, floats.device)

    def pack(self, addresses: Tensor, encodings: list[int]) -> Tensor:
        """Return the message's floats, with the vectors at these addresses and unset trailers."""
        floats = memory.empty(sum(self.floats), device=addresses.device)
        starts = self._offsets + floats.data_ptr()
        copy_vectors(addresses, self._bounds, self._dims, encodings, starts)
        return floats

    def trailers(self, floats: Tensor) -> list[Tensor]:
        """Return what follows each rank's vectors: a value for each of its keys."""
        spans = zip(self._trailers, self.keys, strict=True)
        return [floats[start : start + length] for start, length in spans]
