"""What a load will replace, checked against the model before anything is touched."""

import contextlib
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from embedloom.checkpoint.bundles import read_bundle
from embedloom.checkpoint.manifest import SLOT, Bundle, StoredTable
from embedloom.checkpoint.parts import TableReader
from embedloom.checkpoint.reading import listed
from embedloom.checkpoint.shrinking import fill_within_limit
from embedloom.checkpoint.stores import entry_of, fill_store
from embedloom.checkpoint.trainers import Stateful, restore
from embedloom.distributed.collectives import Group
from embedloom.errors import InputError
from embedloom.nn import dense_state_dict, load_dense_state_dict
from embedloom.storage import explained, verify_checksums
from embedloom.tables import Column, Store, Table, eviction
from embedloom.tables.stats import Stats

Fill = tuple[Store, dict[str, Column], TableReader]

_log = logging.getLogger(__name__)


def require_same(what: str, stored: Iterable[str], own: Iterable[str], root: Path) -> None:
    missing, surplus = sorted({*own} - {*stored}), sorted({*stored} - {*own})
    faults = [f"it lacks {listed(missing)}"] if missing else []
    faults += [f"the model lacks {listed(surplus)}"] if surplus else []
    if faults:
        raise InputError(
            f"{root} has other {what} than the model: {'; '.join(faults)}. "
            "A warm start takes chosen tables alone"
        )


@dataclass
class Plan:
    """All that will be replaced. Adding to it checks, and changes nothing."""

    root: Path
    model: nn.Module
    fills: dict[Table, list[Fill]] = field(default_factory=dict)
    stats: dict[Table, dict[str, int]] = field(default_factory=dict)
    crowded: list[Table] = field(default_factory=list)
    """Those whose `max_keys` is too low for the keys that were saved."""
    pairs: list[tuple[Stateful, Any]] = field(default_factory=list)
    dense: dict[str, Any] | None = None

    def add_whole(self, table: Table, stored: StoredTable, slots: dict[str, Column]) -> None:
        self._add(table, stored, slots)
        for name, column in slots.items():
            if stored.columns.get(name) != entry_of(column):
                raise InputError(
                    f"{name} of table {table.name!r} is {stored.columns.get(name, 'absent')} in "
                    f"{self.root}, but {entry_of(column)} here. A warm start resets such slots"
                )
        self.stats[table] = stored.stats
        if stored.waiting and (store := table.waiting) is not None:
            reader = TableReader(self.root, stored.waiting, list(store.columns), table.buckets)
            self.fills[table].append((store, store.columns, reader))
        elif stored.waiting and stored.waiting.num_keys:
            _log.warning("Table %r admits every key, so no waiting key is loaded", table.name)

    def add_rows(self, table: Table, stored: StoredTable, slots: dict[str, Column]) -> None:
        fitting = {n: c for n, c in slots.items() if stored.columns.get(n) == entry_of(c)}
        self._add(table, stored, fitting)
        if stored.slots and (fresh := [n.removeprefix(SLOT) for n in slots if n not in fitting]):
            _log.warning(
                "Table %r was saved with another optimizer: %s will start afresh",
                table.name,
                listed(fresh),
            )

    def add_dense(self, bundle: Bundle) -> None:
        own = dense_state_dict(self.model)
        stored = self.dense = self.read(bundle)
        require_same("dense weights", stored, own, self.root)
        for name, value in stored.items():
            sized = isinstance(own[name], Tensor) and not nn.parameter.is_lazy(own[name])
            if sized and value.shape != own[name].shape:
                raise InputError(
                    f"{name} has shape {[*value.shape]} in {self.root}, "
                    f"but {[*own[name].shape]} in the model"
                )

    def read(self, bundle: Bundle) -> Any:
        verify_checksums(self.root, filter(None, [bundle.file]))
        return read_bundle(self.root, bundle)

    def verify(self) -> None:
        readers = [reader for fills in self.fills.values() for *_, reader in fills]
        verify_checksums(self.root, dict.fromkeys(f for reader in readers for f in reader.files()))

    def apply(self, ranks: Group) -> None:
        # Only an optimizer can tell whether a state fits it, so these go first and can be undone.
        with contextlib.ExitStack() as undo:
            ranks.run(lambda: restore(self.pairs, undo, self.root))
            undo.pop_all()
        try:
            with explained(f"load {self.root}"):
                ranks.run(lambda: self._replace(ranks.rank))
        except InputError as error:  # Such as a table on disk that ran out of room.
            raise InputError(f"{error}. The model is left partly loaded") from error
        for table in self.crowded:
            with table.lock:
                eviction.trim([table])

    def _replace(self, rank: int) -> None:
        if self.dense is not None:
            load_dense_state_dict(self.model, self.dense)
        for table, fills in self.fills.items():
            with table.lock:
                table.clear()
                if table in self.stats:  # They are totals, and are added up over the ranks.
                    totals = self.stats[table] if rank == 0 else {}
                    table.stats = Stats(**{f.name: totals.get(f.name, 0) for f in fields(Stats)})
                for store, columns, reader in fills:
                    if table in self.crowded and store is table.store:
                        fill_within_limit(table, columns, reader)
                    else:
                        fill_store(store, columns, reader)

    def _add(self, table: Table, stored: StoredTable, slots: dict[str, Column]) -> None:
        self._check_weights(table, stored)
        self._check_room(table, stored)
        columns = {n: c for n, c in table.store.columns.items() if n in stored.columns} | slots
        reader = TableReader(self.root, stored, list(columns), table.buckets)
        self.fills[table] = [(table.store, columns, reader)]

    def _check_weights(self, table: Table, stored: StoredTable) -> None:
        if stored.dim != table.dim:
            raise InputError(
                f"table {table.name!r} has dim {table.dim} in the model, "
                f"but dim {stored.dim} in {self.root}"
            )
        if table.dtype not in (torch.float32, stored.columns["weight"].dtype):
            _log.warning("The rows of table %r are rounded to %s", table.name, table.dtype)

    def _check_room(self, table: Table, stored: StoredTable) -> None:
        limit = table.limits.max_keys
        # Under the same limit, a surplus is the next step's to deal with, as it was at the save.
        if not limit or stored.num_keys <= limit or limit == stored.limits.get("max_keys"):
            return
        if table.limits.when_full == "error":
            raise InputError(
                f"table {table.name!r} has {stored.num_keys:,} keys in {self.root}, and its "
                f"max_keys is {limit:,}: raise that, or set when_full to 'lru' or 'lfu'"
            )
        _log.warning("Table %r keeps %d of the %d keys saved", table.name, limit, stored.num_keys)
        self.crowded.append(table)
