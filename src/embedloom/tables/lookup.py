"""From distinct keys to their rows, for all the tables of a lookup at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from embedloom import kernels
from embedloom.kernels import memory
from embedloom.kernels.layout import FLOAT32
from embedloom.kernels.plans import KeySet, bounds_of, sizes_of
from embedloom.tables import admission, stores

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
    borrowers: dict[int, Tensor] = field(default_factory=dict)
    """For each table with a fallback row, which of its keys read it."""


def look_up(tables: Sequence["Table"], wanted: KeySet) -> Rows:
    """Find the keys in this rank's stores. Those with a count are counted, and may get a row."""
    homes, ops = [table.store for table in tables], kernels.on(wanted.keys.device)
    frames = numbers = stores.find(homes, wanted)
    known = ops.has_row(numbers)
    if len(wanted.counts):
        admission.admit(tables, wanted, numbers)
    if any(store.is_tiered for store in homes):
        parts = zip(homes, numbers.split(wanted.sizes), strict=True)
        frames = torch.cat([store.resident(part) for store, part in parts])
    addresses = ops.locate(stores.addresses_of(homes), frames, wanted.bounds)
    encodings, versions = [s.encoding for s in homes], [s.version for s in homes]
    return Rows(addresses, encodings, numbers, versions, known)


def copy_vectors(
    addresses: Tensor,
    bounds: np.ndarray,
    dims: list[int],
    encodings: list[int],
    targets: np.ndarray,
) -> None:
    """Write the vectors of each segment of `addresses` to its target, as packed float32."""
    ops = kernels.on(addresses.device)
    ops.copy_vectors(addresses, bounds, np.array(dims), np.array(encodings), targets)


def addresses_in(
    starts: np.ndarray, sizes: np.ndarray, dims: np.ndarray, device: torch.device = kernels.CPU
) -> Tensor:
    """The address of each vector in segments of packed float32 that begin at `starts`."""
    return kernels.on(device).ramps(starts, 4 * dims, sizes, device)


def copy_rows(rows: Rows, bounds: np.ndarray, dims: list[int]) -> Rows:
    """The same rows in memory of their own, which no step changes."""
    if rows.copy is not None:
        return rows
    sizes, device = sizes_of(bounds), rows.addresses.device
    offsets = bounds_of(sizes * dims)
    copy = memory.empty(int(offsets[-1]), device=device)
    starts = copy.data_ptr() + 4 * offsets[:-1]
    copy_vectors(rows.addresses, bounds, dims, rows.encodings, starts)
    addresses = addresses_in(starts, sizes, np.array(dims), device)
    return replace(rows, addresses=addresses, encodings=[FLOAT32] * len(dims), copy=copy)
