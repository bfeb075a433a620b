"""The tables of a lookup or an optimizer as one record, which one kernel call serves."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from embedloom import kernels
from embedloom.kernels import layout
from embedloom.kernels.plans import KeySet, Plan, lengths_to_offsets, offsets_to_lengths
from embedloom.tables.gradients import Gradient
from embedloom.tables.hash_table import HashTables
from embedloom.tables.rows import FetchedRows
from embedloom.tables.state import TableState

_MOST_SETTINGS = 5

Update = tuple[TableState, Gradient, Iterable[int], tuple[float, ...]]
"""A table, its gradient, the addresses of its optimizer slots' pages, and the rule's settings."""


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
        self._totals = [table.totals for table in tables]
        self._is_tiered = any(table.store.is_tiered for table in tables)
        self.has_admission = any(table.waiting is not None for table in tables)
        self.timed = {n: table for n, table in enumerate(tables) if table.limits.ttl_seconds}

    @cached_property
    def _step_stamps(self) -> list[tuple[TableState, np.void]]:
        counting = [table for table in self.tables if not table.limits.ttl_seconds]
        return [(table, store.header) for table in counting for store in table.stores]

    def look_up(self, wanted: KeySet) -> FetchedRows:
        """Find keys among this rank's rows. Keys with a count are counted, and may be admitted."""
        stores, ops = self.stores, kernels.on(wanted.keys.device)
        places = numbers = stores.find(wanted)
        known = ops.has_row(numbers)
        if len(wanted.counts):
            self._admit(wanted, numbers)
            self._note_late_keys(wanted)
        if self._is_tiered:
            parts = zip(self.tables, numbers.split(wanted.sizes), strict=True)
            places = torch.cat([table.store.resident(part) for table, part in parts])
        addresses = ops.locate(stores.addresses, places, wanted.bounds)
        encodings = [table.store.encoding for table in self.tables]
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
        ops, totals = kernels.on(rows.device), self._totals
        if self.has_admission:
            wanted, ready = self._count_waiting(wanted, rows)
        else:
            ready = ops.wants_row(rows, wanted.counts)
        new = ops.select(ready, wanted.bounds)
        if not new.most.any():
            return

        def count(_: HashTables, bounds: np.ndarray) -> None:
            for stats, size in zip(totals, offsets_to_lengths(bounds).tolist(), strict=True):
                stats.admitted += size

        self.stores.append(wanted, new, rows)
        self.stores.defer(new.known_bounds, count)

    def _count_waiting(self, wanted: KeySet, rows: Tensor) -> tuple[KeySet, Tensor]:
        """Return the keys with their total counts, and which have reached `admit_after`."""
        ops = kernels.on(rows.device)
        found = self._waiting.screen(self._thresholds, wanted, rows)
        arriving = ops.select(found.arriving, wanted.bounds)
        self._waiting.append(wanted, arriving, torch.empty_like(rows))
        leaving = ops.select(found.leaving, wanted.bounds)

        def remove(waiting: HashTables, bounds: np.ndarray) -> None:
            waiting.remove(found.places[leaving.places[: bounds[-1]]], bounds)

        self._waiting.defer(leaving.known_bounds, remove)
        return replace(wanted, counts=found.totals), found.ready

    def count_lookup(self, plan: Plan, known: Tensor, training: bool) -> None:
        """Add a lookup to the tables' statistics. `known` says which distinct keys had a row."""
        totals, sizes = self._totals, offsets_to_lengths(plan.id_bounds).tolist()

        def count(_: HashTables, unknown: np.ndarray) -> None:
            for stats, ids, misses in zip(totals, sizes, unknown.tolist(), strict=True):
                if training:
                    stats.train_ids += ids
                    stats.train_unknown += misses
                else:
                    stats.eval_ids += ids
                    stats.eval_unknown += misses

        self.stores.defer(kernels.on(known.device).count_unknown(plan.distinct, known), count)

    def update(self, rule: str, updates: Sequence[Update], factor: Tensor | None = None) -> None:
        """Apply gradients to the rows, in one kernel call for each device.

        Args:
            rule: The name of the optimizer's kernel.
            updates: What to apply, for each of the group's tables that has a gradient.
            factor: What to multiply the gradients by first.
        """
        # First, since a full disk must stop the step before it has changed anything.
        cached = {t: t.store.resident(g.rows) for t, g, _, _ in updates if t.store.is_tiered}
        launches: dict[torch.device, tuple[list[tuple[float, ...]], list[int]]] = {}
        for table, gradient, slots, settings in updates:
            store, (whole, number) = table.store, gradient
            if factor is not None:
                gradient.values.mul_(factor.to(store.device))
            if store.changes:
                store.changes.note_changed(gradient.rows)
            keys, rows, values = whole.addresses[number]
            if store.is_tiered:
                rows = cached[table].data_ptr()
            first, second, *_ = *slots, 0, 0
            padding = (0,) * (_MOST_SETTINGS - len(settings))
            records, sizes = launches.setdefault(store.device, ([], []))
            records.append(
                (store.address, keys, rows, values, first, second, table.steps, *settings, *padding)
            )
            sizes.append(whole.sizes[number])
        for device, (records, sizes) in launches.items():
            array = np.array(records, layout.UPDATE)
            kernels.on(device).update(rule, array, lengths_to_offsets(sizes), device)

    def count_step(self) -> None:
        """Move every table's step clock on by one, and forget the batch's times."""
        for table in self.tables:
            table.steps, table.batch_times = table.steps + 1, None
        for table, header in self._step_stamps:
            header["now"] = table.steps

    def discard_gradients(self) -> None:
        """Drop every table's gradients."""
        for table in self.tables:
            table.pending, table.delivered = [], []
