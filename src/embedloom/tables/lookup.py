"""From distinct keys to their rows, for all the tables of a lookup at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from embedloom.kernels.cpu import memory, pooling
from embedloom.kernels.cpu.rows import locate
from embedloom.kernels.layout import FLOAT32, NO_ROW
from embedloom.tables import admission, store
from embedloom.tables.keyset import KeySet, bounds_of

if TYPE_CHECKING:
    from embedloom.tables.table import Table

STALE = -1
"""A version that no store ever has."""


@dataclass(slots=True)
class Rows:
    """Where the vectors of a `KeySet` can be read."""

    addresses: Tensor
    encodings: list[int]
    numbers: Tensor
    """Row numbers, or -1 for a key that reads as the default row."""
    versions: list[int]
    """Of each table's store. While it is unchanged, the numbers hold."""
    known: Tensor
    """Whether each key had a row before this lookup."""
    copy: Tensor | None = None
    """The memory behind `addresses`. Without it they point into the tables, until they change."""
    borrowers: dict[int, np.ndarray] = field(default_factory=dict)
    """For each table with a fallback row, the places among its keys of those that read it."""


def look_up(tables: Sequence["Table"], wanted: KeySet) -> Rows:
    """Find the keys in this rank's stores. Those with a count are counted, and may get a row."""
    stores = [table.store for table in tables]
    numbers = store.find(stores, wanted)
    known = numbers.numpy() != NO_ROW
    if len(wanted.counts):
        is_new = ~known & (wanted.counts.numpy() > 0)
        if is_new.any():
            new, places = wanted.select(torch.from_numpy(is_new))
            numbers.numpy()[places.numpy()] = admission.admit(tables, new).numpy()
    addresses = memory.empty(len(numbers), dtype=torch.int64)
    frames = numbers
    if any(s.on_disk for s in stores):
        parts = zip(stores, numbers.split(wanted.sizes), strict=True)
        frames = torch.cat([s.resident(part) for s, part in parts])
    locate(wanted.bounds, store.addresses_of(stores), frames, addresses)
    encodings, versions = [s.encoding for s in stores], [s.version for s in stores]
    return Rows(addresses, encodings, numbers, versions, torch.from_numpy(known))


def copy_vectors(
    addresses: Tensor,
    bounds: np.ndarray,
    dims: list[int],
    encodings: list[int],
    targets: np.ndarray,
) -> None:
    """Write the vectors of each segment of `addresses` to its target, as packed float32."""
    pooling.copy_vectors(bounds, bounds, np.array(dims), np.array(encodings), addresses, targets)


def addresses_in(starts: np.ndarray, sizes: np.ndarray, dims: np.ndarray) -> Tensor:
    """The address of each vector in segments of packed float32 that begin at `starts`."""
    strides = 4 * dims
    first = starts - strides * bounds_of(sizes)[:-1]
    return torch.from_numpy(first.repeat(sizes) + strides.repeat(sizes) * np.arange(sizes.sum()))


def copy_rows(rows: Rows, bounds: np.ndarray, dims: list[int]) -> Rows:
    """The same rows in memory of their own, which no step changes."""
    if rows.copy is not None:
        return rows
    sizes = np.diff(bounds)
    offsets = bounds_of(sizes * dims)
    copy = memory.empty(int(offsets[-1]))
    starts = copy.data_ptr() + 4 * offsets[:-1]
    copy_vectors(rows.addresses, bounds, dims, rows.encodings, starts)
    addresses = addresses_in(starts, sizes, np.array(dims))
    return replace(rows, addresses=addresses, encodings=[FLOAT32] * len(dims), copy=copy)
