"""Gradients that wait for a step: one vector per distinct key."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from embedloom import kernels
from embedloom.kernels.layout import NO_ROW
from embedloom.kernels.plans import bounds_of, sizes_of
from embedloom.tables.lookup import STALE, addresses_in
from embedloom.tables.planning import make_plan

if TYPE_CHECKING:
    from embedloom.tables.table import Table


class Sums:
    """Several tables' gradients, end to end. A step needs no views, so those are made on demand."""

    def __init__(
        self, keys: Tensor, rows: Tensor, values: Tensor, bounds: np.ndarray, dims: list[int]
    ) -> None:
        self._keys, self._rows, self._values, self._dims = keys, rows, values, dims
        self._sizes: list[int] = sizes_of(bounds).tolist()

    @cached_property
    def views(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Each table's keys, rows and values."""
        keys, rows = (part.split_with_sizes(self._sizes) for part in (self._keys, self._rows))
        values = self._values.split_with_sizes(list(map(operator.mul, self._sizes, self._dims)))
        return list(zip(keys, rows, values, strict=True))

    def by_table(self, versions: list[int]) -> list["Gradient"]:
        keys, rows, values = self._keys.data_ptr(), self._rows.data_ptr(), self._values.data_ptr()
        gradients = []
        for number, (size, dim) in enumerate(zip(self._sizes, self._dims, strict=True)):
            gradients.append(Gradient(self, number, size, (keys, rows, values), versions[number]))
            keys, rows, values = keys + 8 * size, rows + 8 * size, values + 4 * dim * size
        return gradients


@dataclass(slots=True)
class Gradient:
    """One table's share of a backward pass."""

    _sums: Sums
    _number: int
    size: int
    addresses: tuple[int, int, int]
    """Of the keys, the rows and the values."""
    version: int
    """The store's version when `rows` were found."""

    @staticmethod
    def of(keys: Tensor, rows: Tensor, values: Tensor, version: int) -> "Gradient":
        bounds, dim = np.array([0, len(keys)]), len(values) // max(len(keys), 1)
        return Sums(keys, rows, values, bounds, [dim]).by_table([version])[0]

    @property
    def keys(self) -> Tensor:
        return self._sums.views[self._number][0]

    @property
    def rows(self) -> Tensor:
        """-1 for a key that takes no update."""
        return self._sums.views[self._number][1]

    @rows.setter
    def rows(self, rows: Tensor) -> None:
        self._sums.views[self._number] = self.keys, rows, self.values
        self.addresses = self.addresses[0], rows.data_ptr(), self.addresses[2]

    @property
    def values(self) -> Tensor:
        """`dim` float32 values for each key, flat."""
        return self._sums.views[self._number][2]

    def to(self, device: torch.device) -> "Gradient":
        keys, rows, values = (part.to(device) for part in (self.keys, self.rows, self.values))
        return Gradient.of(keys, rows, values, self.version)


def live_vectors(
    lists: Sequence[list[Gradient]], dims: list[int], device: torch.device
) -> tuple[Tensor, Tensor, np.ndarray]:
    """The keys that take an update, the addresses of their vectors, and each list's bounds."""
    gradients, lengths = [g for parts in lists for g in parts], [len(parts) for parts in lists]
    sizes = np.array([gradient.size for gradient in gradients], np.int64)
    starts = np.array([gradient.values.data_ptr() for gradient in gradients], np.int64)
    addresses = addresses_in(starts, sizes, np.repeat(dims, lengths), device)
    none = addresses[:0]
    keys = torch.cat([none, *(gradient.keys for gradient in gradients)])
    rows = torch.cat([none, *(gradient.rows for gradient in gradients)])
    live = kernels.on(device).select(rows != NO_ROW, bounds_of(sizes)[bounds_of(lengths)])
    bounds = live.known_bounds.get()
    places = live.places[: bounds[-1]]
    return keys.index_select(0, places), addresses.index_select(0, places), bounds


def combine(
    keys: Tensor, addresses: Tensor, bounds: np.ndarray, dims: list[int], scale: float = 1.0
) -> list[Gradient]:
    """Add up the vectors of each table's equal keys, in the order given."""
    plan = make_plan(keys, bounds)
    sums = kernels.on(keys.device).sum_vectors(plan, np.array(dims), addresses, scale)
    keys, bounds = plan.distinct.keys, plan.distinct.bounds
    return Sums(keys, torch.zeros_like(keys), sums, bounds, dims).by_table([STALE] * len(dims))


def merge(lists: Sequence[list[Gradient]], dims: list[int]) -> None:
    """Replace the contents of each list of several gradients by their sum."""
    by_device: dict[torch.device, list[int]] = {}
    for number, parts in enumerate(lists):
        if len(parts) > 1:
            by_device.setdefault(parts[0].keys.device, []).append(number)
    for device, numbers in by_device.items():
        several, their_dims = [lists[n] for n in numbers], [dims[n] for n in numbers]
        sums = combine(*live_vectors(several, their_dims, device), their_dims)
        for parts, total in zip(several, sums, strict=True):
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


def square_norm_bins(gradients: Sequence[tuple[Gradient, int]]) -> Tensor:
    """The squared norm of (gradient, dim) pairs, as integer sums of mantissas, one per exponent.

    Integers add up exactly, so the norm is the same however the keys are spread over ranks.
    """
    ops = kernels.on(gradients[0][0].keys.device)
    norms = torch.cat([ops.square_norms(g.values.view(-1, dim)) for g, dim in gradients])
    rows = torch.cat([gradient.rows for gradient, _ in gradients])
    bits = norms.masked_fill_(rows == NO_ROW, 0).view(torch.int32).long()
    exponents, fractions = (bits >> 23) & 0xFF, bits & 0x7FFFFF
    mantissas = torch.where(exponents == 0, fractions << 1, fractions | 0x800000)
    exponents += (exponents == 0xFF) & (fractions != 0)  # NaN gets the bin after infinity's.
    return bits.new_zeros(257).index_add_(0, exponents, mantissas)


def square_norm_of(bins: Tensor) -> float:
    *finite, infinite, nan = bins.tolist()
    if nan or infinite:
        return math.nan if nan else math.inf
    return sum(mantissa << exponent for exponent, mantissa in enumerate(finite)) / 2**150
