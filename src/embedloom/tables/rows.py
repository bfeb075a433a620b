"""The result of a lookup: the addresses at which its vectors can be read."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from embedloom import kernels
from embedloom.kernels import memory
from embedloom.kernels.layout import FLOAT32
from embedloom.kernels.plans import lengths_to_offsets, offsets_to_lengths

STALE = -1
"""A version that no hash table ever has, for row numbers that did not come from one."""


@dataclass(slots=True)
class FetchedRows:
    """Where the vectors of a `KeySet` can be read.

    Attributes:
        addresses: The address of each key's vector.
        encodings: How each table's vectors are encoded.
        numbers: Each key's row number, or -1 if it reads the default row.
        versions: The version of each table's hash table that `numbers` hold for.
        known: Whether each key had a row before this lookup.
        copy: The memory behind `addresses`. If None, they point into the tables and are valid
            until those change.
        fallback_masks: By the number of each table with a fallback row, which keys read that row.
    """

    addresses: Tensor
    encodings: list[int]
    numbers: Tensor
    versions: list[int]
    known: Tensor
    copy: Tensor | None = None
    fallback_masks: dict[int, Tensor] = field(default_factory=dict)


def copy_vectors(
    addresses: Tensor,
    bounds: np.ndarray,
    dims: list[int] | np.ndarray,
    encodings: list[int],
    targets: np.ndarray,
) -> None:
    """Write the vectors of each segment of `addresses` to its target, as packed float32."""
    ops = kernels.on(addresses.device)
    ops.copy_vectors(addresses, bounds, np.asarray(dims), np.array(encodings), targets)


def addresses_in(
    starts: np.ndarray, sizes: np.ndarray, dims: np.ndarray, device: torch.device = kernels.CPU
) -> Tensor:
    """Return the address of each vector in segments of packed float32 that begin at `starts`."""
    return kernels.on(device).segmented_arange(starts, 4 * dims, sizes, device)


def copy_rows(rows: FetchedRows, bounds: np.ndarray, dims: list[int]) -> FetchedRows:
    """Return a copy of the rows, which later steps do not change."""
    if rows.copy is not None:
        return rows
    sizes, device = offsets_to_lengths(bounds), rows.addresses.device
    offsets = lengths_to_offsets(sizes * dims)
    copy = memory.empty(int(offsets[-1]), device=device)
    starts = copy.data_ptr() + 4 * offsets[:-1]
    copy_vectors(rows.addresses, bounds, dims, rows.encodings, starts)
    addresses = addresses_in(starts, sizes, np.array(dims), device)
    return replace(rows, addresses=addresses, encodings=[FLOAT32] * len(dims), copy=copy)
