"""Sparse gradients between `backward()` and `step()`: one vector per distinct key."""

from collections.abc import Sequence
from functools import cached_property
from itertools import count, repeat
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from embedloom import kernels
from embedloom.kernels import records
from embedloom.kernels.layout import GRADIENT, NO_ROW
from embedloom.kernels.plans import NO_COUNTS, KeySet, lengths_to_offsets, offsets_to_lengths
from embedloom.tables.hash_table import HashTable, HashTables
from embedloom.tables.keys import make_plan
from embedloom.tables.rows import addresses_in

_serials = count()


class GroupGradient:
    """The gradients of several tables, end to end in three tensors.

    Args:
        stores: The tables' hash tables.
        keys: Each table's distinct keys.
        bounds: Where each table's keys start, and where the last table's end.
        rows: Each key's row number, or -1 if it takes no update.
        values: `dim` float32 values for each key, flat.
        versions: The versions of `stores` that `rows` hold for, or None if they must be found.

    Attributes:
        parts: A `GRADIENT` record for each table. A step needs these, and no views.
        address: That of the first record.
        serial: Higher for a gradient that was made later.
    """

    def __init__(
        self,
        stores: HashTables,
        keys: Tensor,
        bounds: np.ndarray,
        rows: Tensor,
        values: Tensor,
        versions: list[int] | None = None,
    ) -> None:
        self.stores, self.keys, self.bounds, self.values = stores, keys, bounds, values
        self.parts, self._versions = np.empty(len(bounds) - 1, GRADIENT), versions
        self.serial = next(_serials)
        self.replace_rows(rows)

    def split(self) -> list["Gradient"]:
        """Return each table's part."""
        return list(map(Gradient, zip(repeat(self), range(len(self.parts)))))

    @cached_property
    def views(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Each table's keys, rows and values."""
        sizes = offsets_to_lengths(self.bounds)
        keys, rows = (part.split_with_sizes(sizes.tolist()) for part in (self.keys, self.rows))
        values = self.values.split_with_sizes((sizes * self.stores.dim_array).tolist())
        return list(zip(keys, rows, values, strict=True))

    def refresh_rows(self) -> None:
        """Find the keys again if their row numbers may have changed."""
        if (versions := self.stores.versions()) != self._versions:
            found = self.stores.find(KeySet(self.keys, NO_COUNTS, self.bounds))
            self.replace_rows(found.masked_fill_(self.rows == NO_ROW, NO_ROW))
            self._versions = versions

    def replace_rows(self, rows: Tensor) -> None:
        """Use another tensor of row numbers. The old one may be shared with a lookup."""
        self.rows = rows
        tensors = self.keys.data_ptr(), rows.data_ptr(), self.values.data_ptr()
        dims = self.stores.dim_array
        self.address = records.describe_gradients(self.parts, self.bounds, dims, *tensors)
        vars(self).pop("views", None)


class Gradient(tuple[GroupGradient, int]):
    """One table's part of a `GroupGradient`: that gradient, and the table's number in it."""

    __slots__ = ()

    @staticmethod
    def of(store: HashTable, keys: Tensor, rows: Tensor, values: Tensor) -> "Gradient":
        """Make a gradient for one table. Of `rows`, it only matters which are -1."""
        bounds = np.array([0, len(keys)])
        return GroupGradient(HashTables([store]), keys, bounds, rows, values).split()[0]

    @property
    def keys(self) -> Tensor:
        """The distinct keys."""
        return self[0].views[self[1]][0]

    @property
    def rows(self) -> Tensor:
        """Each key's row number, or -1 if it takes no update."""
        return self[0].views[self[1]][1]

    @property
    def values(self) -> Tensor:
        """`dim` float32 values for each key, flat."""
        return self[0].views[self[1]][2]

    def exclude(self, keys: Tensor) -> None:
        """Let these keys take no update."""
        self[0].replace_rows(self[0].rows.clone())
        self.rows.masked_fill_(torch.isin(self.keys, keys), NO_ROW)

    def moved_to(self, store: HashTable) -> "Gradient":
        """Return a gradient for this table alone, on the device of its hash table."""
        parts = self.keys, self.rows, self.values
        return Gradient.of(store, *(part.to(store.device) for part in parts))


class HasGradients(Protocol):
    """What this module needs of a table."""

    store: HashTable
    is_local: bool
    pending: list[Gradient]
    delivered: list[Gradient]


def _live_vectors(
    lists: Sequence[list[Gradient]], device: torch.device
) -> tuple[Tensor, Tensor, np.ndarray]:
    """Return the keys that take an update, their vectors' addresses, and each list's bounds."""
    gradients = [gradient for parts in lists for gradient in parts]
    described = [(*g.parts.item(n), g.stores.dims[n]) for g, n in gradients]
    *_, starts, sizes, dims = np.array(described, np.int64).reshape(-1, 5).T
    addresses = addresses_in(starts, sizes, dims, device)
    if gradients and gradients == (whole := gradients[0][0]).split():
        keys, rows = whole.keys, whole.rows
    else:
        keys = torch.cat([addresses[:0], *[gradient.keys for gradient in gradients]])
        rows = torch.cat([addresses[:0], *[gradient.rows for gradient in gradients]])
    list_bounds = lengths_to_offsets(sizes)[lengths_to_offsets(list(map(len, lists)))]
    live = kernels.on(device).select(rows != NO_ROW, list_bounds)
    bounds = live.known_bounds.get()
    places = live.places[: bounds[-1]]
    return keys.index_select(0, places), addresses.index_select(0, places), bounds


def sum_by_key(
    stores: HashTables,
    keys: Tensor,
    addresses: Tensor,
    bounds: np.ndarray,
    scales: np.ndarray | None = None,
) -> list[Gradient]:
    """Add up the vectors of each table's equal keys, in the order given, times its scale."""
    plan = make_plan(keys, bounds)
    sums = kernels.on(keys.device).sum_vectors(plan, stores.dim_array, addresses, scales)
    keys, bounds = plan.distinct.keys, plan.distinct.bounds
    return GroupGradient(stores, keys, bounds, torch.zeros_like(keys), sums).split()


def merge(stores: Sequence[HashTable], lists: Sequence[list[Gradient]]) -> None:
    """Replace the contents of each table's list of gradients by their sum."""
    by_device: dict[torch.device, list[int]] = {}
    for number, parts in enumerate(lists):
        if len(parts) > 1:
            by_device.setdefault(stores[number].device, []).append(number)
    for device, numbers in by_device.items():
        several = [lists[n] for n in numbers]
        sums = sum_by_key(HashTables([stores[n] for n in numbers]), *_live_vectors(several, device))
        for parts, total in zip(several, sums, strict=True):
            parts[:] = [total]


def ready_gradients(tables: Sequence[HasGradients]) -> list[Gradient | None]:
    """Return each table's summed gradient for this rank's keys, with their present row numbers."""
    lists = [table.pending if table.is_local else table.delivered for table in tables]
    if max(map(len, lists), default=0) > 1:
        merge([table.store for table in tables], lists)
    gradients = [parts[0] if parts else None for parts in lists]
    for whole in {gradient[0] for gradient in gradients if gradient}:
        whole.refresh_rows()
    return gradients
