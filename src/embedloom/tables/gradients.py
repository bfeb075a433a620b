"""Gradients that wait for a step: one vector per distinct key."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from embedloom.kernels.cpu import memory, pooling, updates
from embedloom.kernels.layout import NO_ROW
from embedloom.tables.keyset import NO_COUNTS, Plan, bounds_of, make_plan
from embedloom.tables.lookup import STALE

if TYPE_CHECKING:
    from embedloom.tables.table import Table

NO_SCALES = torch.empty(0, dtype=torch.float32, device="cpu")


@dataclass(slots=True)
class Gradient:
    """One table's share of a backward pass."""

    keys: Tensor
    values: Tensor
    """`dim` float32 values for each key, flat."""
    rows: Tensor
    """-1 for a key that takes no update."""
    version: int
    """The store's version when `rows` were found."""

    def live(self, dim: int) -> tuple[Tensor, Tensor]:
        """The keys that take an update, and the addresses of their vectors."""
        places = (self.rows.numpy() != NO_ROW).nonzero()[0]
        addresses = self.values.data_ptr() + 4 * dim * places
        return torch.from_numpy(self.keys.numpy()[places]), torch.from_numpy(addresses)


def sum_by_key(plan: Plan, dims: list[int], sources: Tensor, scales: Tensor) -> list[Tensor]:
    """For each table, the sums of the vectors at `sources` over each key's positions."""
    bounds = plan.distinct.bounds
    sizes = [size * dim for size, dim in zip(plan.distinct.sizes, dims, strict=True)]
    offsets = bounds_of(sizes)
    sums = memory.empty(int(offsets[-1]))
    outputs = sums.data_ptr() + 4 * offsets
    pooling.sum_by_key(
        bounds, bounds, np.array(dims), outputs, plan.starts, plan.positions, sources, scales
    )
    return list(sums.split_with_sizes(sizes))


def sum_columns(plan: Plan, features: np.ndarray) -> list[Tensor]:
    """`sum_by_key` where each feature is a column of one matrix and has a table of its own."""
    bounds, dim = plan.distinct.bounds, int(features[0]["dim"])
    groups = min(torch.get_num_threads(), len(features))
    cuts = np.arange(groups + 1) * len(features) // groups
    unseen = np.empty((groups, len(bounds) + 8), np.int64)  # No two threads share a cache line.
    unseen[:, : len(bounds)] = bounds
    sums = memory.empty(int(bounds[-1]) * dim)
    pooling.sum_columns(groups, cuts, features, plan.inverse, unseen, sums.data_ptr())
    return list(sums.split_with_sizes([size * dim for size in plan.distinct.sizes]))


def concatenate(
    parts: Sequence[Sequence[tuple[Tensor, Tensor]]],
) -> tuple[Tensor, Tensor, list[int]]:
    """Each table's (keys, addresses) pairs as all keys, all addresses and a size per table."""
    flat = [(NO_COUNTS, NO_COUNTS), *(part for table_parts in parts for part in table_parts)]
    sizes = [sum(len(keys) for keys, _ in table_parts) for table_parts in parts]
    return torch.cat([keys for keys, _ in flat]), torch.cat([at for _, at in flat]), sizes


def combine(
    keys: Tensor, addresses: Tensor, sizes: list[int], dims: list[int], scale: float = 1.0
) -> list[Gradient]:
    """Add up the vectors of each table's equal keys, in the order given."""
    plan = make_plan(keys, bounds_of(sizes))
    scales = NO_SCALES if scale == 1 else torch.full((len(keys),), scale, dtype=torch.float32)
    sums = sum_by_key(plan, dims, addresses, scales)
    return [
        Gradient(keys, values, torch.zeros_like(keys), STALE)
        for keys, values in zip(plan.distinct.keys.split(plan.distinct.sizes), sums, strict=True)
    ]


def merge(lists: Sequence[list[Gradient]], dims: list[int]) -> None:
    """Replace the contents of each list of several gradients by their sum."""
    several = [(parts, dim) for parts, dim in zip(lists, dims, strict=True) if len(parts) > 1]
    if several:
        live = [[gradient.live(dim) for gradient in parts] for parts, dim in several]
        sums = combine(*concatenate(live), [dim for _, dim in several])
        for (parts, _), total in zip(several, sums, strict=True):
            parts[:] = [total]


def ready_gradients(tables: Sequence["Table"]) -> list[Gradient | None]:
    """Each table's whole gradient for the keys that this rank owns, with their present rows."""
    lists = [table.pending if table.is_local else table.delivered for table in tables]
    merge(lists, [table.dim for table in tables])
    ready: list[Gradient | None] = []
    for table, gradients in zip(tables, lists, strict=True):
        gradient = gradients[0] if gradients else None
        if gradient is not None and gradient.version != table.store.version:
            found = table.store.find(gradient.keys)
            gradient.rows = found.masked_fill_(gradient.rows == NO_ROW, NO_ROW)
            gradient.version = table.store.version
        ready.append(gradient)
    return ready


def square_norm_bins(gradient: Gradient, dim: int) -> Tensor:
    """The squared norm as integer sums of mantissas, one per exponent.

    Integers add up exactly, so the norm is the same however the keys are spread over ranks.
    """
    norms = torch.empty(len(gradient.keys), dtype=torch.float32)
    updates.square_norms(len(norms), gradient.values.data_ptr(), dim, norms)
    bits = norms[gradient.rows != NO_ROW].view(torch.int32).long()
    exponents, fractions = (bits >> 23) & 0xFF, bits & 0x7FFFFF
    mantissas = torch.where(exponents == 0, fractions << 1, fractions | 0x800000)
    exponents += (exponents == 0xFF) & (fractions != 0)  # NaN gets the bin after infinity's.
    return torch.zeros(257, dtype=torch.int64).index_add_(0, exponents, mantissas)


def square_norm_of(bins: Tensor) -> float:
    *finite, infinite, nan = bins.tolist()
    if nan or infinite:
        return math.nan if nan else math.inf
    return sum(mantissa << exponent for exponent, mantissa in enumerate(finite)) / 2**150
