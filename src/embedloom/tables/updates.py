"""Applying gradients to the rows of many tables, in one kernel call for each rule and device."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from embedloom import kernels
from embedloom.kernels import layout, records
from embedloom.tables.columns import PagedColumn
from embedloom.tables.gradients import Gradient
from embedloom.tables.state import TableState

_MOST_SETTINGS = 5
_PART_BYTES = layout.GRADIENT.itemsize


def packed(*settings: float) -> bytes:
    """Return a rule's settings for one table, in the form that `Updater.apply` takes."""
    return np.array(settings, np.float32).tobytes().ljust(4 * _MOST_SETTINGS, b"\0")


class _Launch(NamedTuple):
    rule: str
    device: torch.device
    tables: np.ndarray
    updates: np.ndarray
    bounds: np.ndarray


class Updater:
    """An optimizer's `UPDATE` records, which last between steps. The caller holds the locks.

    Args:
        tables: The tables.
        rules: The name of each table's kernel, in each device's `optimizers.py`.
        slots: The columns that the rules work on, by table and slot name.
    """

    def __init__(
        self,
        tables: Sequence[TableState],
        rules: Sequence[str],
        slots: Mapping[str, Mapping[str, PagedColumn]],
    ) -> None:
        self._tables, self._rules, self._slots = tables, rules, slots
        self._stores = [table.store for table in tables]
        self._tiered = [number for number, store in enumerate(self._stores) if store.is_tiered]
        self._moves = -1
        self._launches: list[_Launch] = []

    def apply(self, gradients: Sequence[Gradient | None], settings: bytes) -> None:
        """Update the rows.

        Args:
            gradients: Each table's, if it has one.
            settings: Each table's `packed` settings, end to end.
        """
        # First, since a full disk must stop the step before it has changed anything.
        resident, moves = list(gradients), 0
        for number in self._tiered:
            if own := gradients[number]:
                store = self._stores[number]
                resident[number] = Gradient.of(
                    store, own.keys, store.resident(own.rows), own.values
                )
        for store, gradient in zip(self._stores, gradients, strict=True):
            moves += store.moves
            if store.changes and gradient:
                store.changes.note_changed(gradient.rows)
        if moves != self._moves:
            self._launches, self._moves = self._plan_launches(), moves
        parts = np.array([g[0].address + _PART_BYTES * g[1] if g else 0 for g in resident])
        values = np.frombuffer(settings, np.float32)
        for rule, device, tables, updates, bounds in self._launches:
            if records.fill_updates(updates, bounds, tables, parts, values):
                kernels.on(device).update(rule, updates, bounds, device)

    def _plan_launches(self) -> list[_Launch]:
        together: dict[tuple[str, torch.device], list[int]] = {}
        updates = np.zeros(len(self._stores), layout.UPDATE)
        for number, table in enumerate(self._tables):
            store, slots = table.store, self._slots[table.name].values()
            together.setdefault((self._rules[number], store.device), []).append(number)
            first, second, *_ = *(column.pages.address for column in slots), 0, 0
            updates[["store", "first_slot", "second_slot"]][number] = store.address, first, second
        return [
            _Launch(*kind, np.array(tables), updates[tables], np.empty(len(tables) + 1, np.int64))
            for kind, tables in together.items()
        ]
