"""The tables of a lookup or an optimizer as one record, which one kernel call serves."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from embedloom import kernels
from embedloom.kernels import records
from embedloom.kernels.plans import KeySet, Plan, offsets_to_lengths
from embedloom.tables.hash_table import HashTables
from embedloom.tables.rows import FetchedRows
from embedloom.tables.state import Stats, TableState


class TableGroup:
    """Tables that are looked up or updated together. It is made once, and used at every step.

    The caller holds the tables' locks. For a lookup, the tables must be on one device.

    Attributes:
        names: Each table's name.
        dims: Each table's dim.
        stores: The hash tables with the rows.
        has_admission: Whether some table makes new keys wait.
        timed: The tables with `ttl_seconds`, by their number.
    """

    def __init__(self, tables: Sequence[TableState]) -> None:
        self.tables = list(tables)
        self.names = [table.name for table in tables]
        self.stores = HashTables([table.store for table in tables])
        self.dims = self.stores.dims
        self._waiting = HashTables([table.waiting for table in tables])
        self._thresholds = np.array([table.limits.admit_after for table in tables], np.int64)
        self._stats = _GroupStats([table.totals for table in tables])
        self._is_tiered = any(table.store.is_tiered for table in tables)
        self.has_admission = any(table.waiting is not None for table in tables)
        self.timed = {n: table for n, table in enumerate(tables) if table.limits.ttl_seconds}
        clocks = [(s.address, not t.limits.ttl_seconds) for t in tables for s in t.stores]
        self._clocks = tuple(np.array(clocks, np.int64).reshape(-1, 2).T.copy())

    def look_up(self, wanted: KeySet) -> FetchedRows:
        """Find keys among this rank's rows. Keys with a count are counted, and may be admitted."""
        stores, ops = self.stores, kernels.on(wanted.keys.device)
        places = numbers = stores.find(wanted)
        known = ops.has_row(numbers)
        if wanted.counts.numel():
            self._admit(wanted, numbers)
            self._note_late_keys(wanted)
        if self._is_tiered:
            parts = zip(self.tables, numbers.split(wanted.sizes), strict=True)
            places = torch.cat([table.store.resident(part) for table, part in parts])
        addresses = ops.locate(stores.addresses, places, wanted.bounds)
        encodings = stores.encodings()
        return FetchedRows(addresses, encodings, numbers, stores.versions(), known)

    def present_times(self, bounds: np.ndarray, device: torch.device) -> Tensor:
        """Return, for each key of each table's segment, the present time of that table."""
        times = np.array([table.present for table in self.tables], np.int64)
        return kernels.on(device).segmented_arange(times, 0, offsets_to_lengths(bounds), device)

    def _note_late_keys(self, wanted: KeySet) -> None:
        """Tell eviction queues of keys that may be dated earlier than their last scan assumed."""
        for number, table in self.timed.items():
            if table.batch_times is not None:
                keys = wanted.keys[wanted.bounds[number] : wanted.bounds[number + 1]]
                for store in table.stores:
                    for queue in store.queues.values():
                        queue.note_lookup(keys, table.batch_times.earliest)

    def _admit(self, wanted: KeySet, rows: Tensor) -> None:
        """Count the keys whose `rows` are -1, and fill in the rows of those that get one."""
        ops, stats = kernels.on(rows.device), self._stats
        if self.has_admission:
            wanted, ready = self._count_waiting(wanted, rows)
            new = ops.select(ready, wanted.bounds)
        else:
            new = ops.select_new(wanted, rows)
        if any(new.most.tolist()):
            self.stores.append(wanted, new, rows)
            self.stores.defer(new.known_bounds, lambda _, ends: stats.count_admitted(ends))

    def _count_waiting(self, wanted: KeySet, rows: Tensor) -> tuple[KeySet, Tensor]:
        """Return the keys with their total counts, and which have reached `admit_after`."""
        ops = kernels.on(rows.device)
        found = self._waiting.screen(self._thresholds, wanted, rows)
        arriving = ops.select(found.arriving, wanted.bounds)
        self._waiting.append(wanted, arriving, torch.empty_like(rows))
        leaving = ops.select(found.leaving, wanted.bounds)

        def remove(waiting: HashTables, bounds: np.ndarray) -> None:
            waiting.remove(found.places.index_select(0, leaving.places[: bounds[-1]]), bounds)

        self._waiting.defer(leaving.known_bounds, remove)
        return replace(wanted, counts=found.totals), found.ready

    def count_lookup(self, plan: Plan, known: Tensor, training: bool) -> None:
        """Add a lookup to the tables' statistics. `known` says which distinct keys had a row."""
        stats, bounds = self._stats, plan.id_bounds
        unknown = kernels.on(known.device).count_unknown(plan.distinct, known)
        self.stores.defer(unknown, lambda _, sums: stats.count_ids(bounds, sums, training))

    def count_step(self) -> None:
        """Move every table's step clock on by one, and forget the batch's times."""
        records.count_step(*self._clocks)
        for table in self.timed.values():
            table.batch_times = None

    def discard_gradients(self) -> None:
        """Drop every table's gradients."""
        for table in self.tables:
            table.pending.clear()
            table.delivered.clear()


class _GroupStats:
    """The statistics of several tables. It keeps them alive for a GPU's deferred bookkeeping."""

    def __init__(self, stats: list[Stats]) -> None:
        self._stats, self._addresses = stats, np.array([own.address for own in stats], np.int64)

    def count_admitted(self, bounds: np.ndarray) -> None:
        records.count_admitted(self._addresses, bounds)

    def count_ids(self, bounds: np.ndarray, unknown: np.ndarray, training: bool) -> None:
        records.count_ids(self._addresses, bounds, unknown, training)
