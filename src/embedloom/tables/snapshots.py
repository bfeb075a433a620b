"""Hash tables as they were at one moment, for another thread to read while training goes on.

Keys and counters are copied at once, and so are small tables. A large table's weights and slots
stay where they are: a row is copied just before it first changes, unless it has been read by then.
"""

import os
import threading
from collections.abc import Mapping
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from embedloom.errors import InputError
from embedloom.kernels import CPU
from embedloom.kernels.cpu import memory
from embedloom.tables.columns import PagedColumn, Pages
from embedloom.tables.hash_table import HashTable

_LEAST_ALLOWANCE = 256 << 20
_ALLOWED_SHARE = 8
# Watching a table costs time in every step, so one up to this size is copied whole.
_SMALL_BYTES = 16 << 20
_ENTRY_COLUMNS = "key", "count", "last_seen"
_BLOCK = 1 << 16
_UNCHANGED, _READ = 0, -1
"""A row's state. A positive one is its place among the copies."""


class Column(Protocol):
    """The part of a `PagedColumn` that a snapshot has too."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def device(self) -> torch.device: ...

    def gather(self, rows: Tensor, out: Tensor | None = None) -> Tensor: ...


class Snapshots:
    """The snapshots of one save. They share an allowance of memory for weights and slots.

    It is 256 MiB, or an eighth of them all if that is more. Once it is used up, a change to a row
    waits until the reader has got further.

    Args:
        tables: Each hash table's columns, and a mask of the rows to take or None for all. The
            caller holds the tables' locks.

    Attributes:
        taken: The snapshots. A large table with a row cache gets none.
    """

    def __init__(
        self, tables: Mapping[HashTable, tuple[Mapping[str, PagedColumn], np.ndarray | None]]
    ) -> None:
        self.changed, self.is_cancelled = threading.Condition(), False
        self.taken: dict[HashTable, Snapshot] = {}
        row_bytes = {store: _wide_bytes(columns) for store, (columns, _) in tables.items()}
        sizes = {
            store: row_bytes[store] * (len(store) if chosen is None else np.count_nonzero(chosen))
            for store, (_, chosen) in tables.items()
        }
        total = sum(len(store) * row_bytes[store] for store in tables if not store.is_tiered)
        self.room = max(_LEAST_ALLOWANCE, total // _ALLOWED_SHARE)
        reserved = self.room // 2
        try:
            for store in sorted(tables, key=sizes.__getitem__):
                size = sizes[store]
                is_small = size <= _SMALL_BYTES or store.is_tiered
                if is_small and size <= self.room - reserved:
                    self.taken[store] = Snapshot(self, store, *tables[store], whole=True)
                elif not store.is_tiered:
                    self.taken[store] = Snapshot(self, store, *tables[store], whole=False)
        except BaseException:
            self.close()
            raise

    def cancel(self) -> None:
        """Make any further read raise `InputError`."""
        self.is_cancelled = True

    def close(self) -> None:
        """Free the copies, and let training change every row."""
        for snapshot in self.taken.values():
            snapshot.close()


class Snapshot:
    """Chosen rows of one hash table, numbered from 0.

    Attributes:
        size: The number of rows.
        columns: Their values, which are read into tensors on the CPU.
        is_watching: Whether some rows are still read from the live table.
    """

    def __init__(
        self,
        shared: Snapshots,
        store: HashTable,
        columns: Mapping[str, PagedColumn],
        chosen: np.ndarray | None,
        *,
        whole: bool,
    ) -> None:
        self._shared, self._store, self._changes = shared, store, store.changes
        self._origins = None if chosen is None else np.flatnonzero(chosen)
        self.size = len(store) if self._origins is None else len(self._origins)
        self._row_bytes, self.is_watching = _wide_bytes(columns), not whole
        self._watched = {
            name: _WatchedColumn(self, column)
            for name, column in columns.items()
            if not whole and name not in _ENTRY_COLUMNS
        }
        copies = self._copy({n: c for n, c in columns.items() if n not in self._watched})
        self.columns: dict[str, Column] = {n: self._watched.get(n) or copies[n] for n in columns}
        self._held = self.size if whole else 0
        shared.room -= self._held * self._row_bytes
        if not whole:
            self._states = memory.zeroed(4 * len(store)).numpy().view(np.int32)
            if chosen is not None:
                np.putmask(self._states, ~chosen, _READ)
            self._free, self._process = np.empty(0, np.int32), os.getpid()
            store.changes.watch(self)

    def _copy(self, columns: Mapping[str, PagedColumn]) -> dict[str, "_CopiedColumn"]:
        copies = {name: _CopiedColumn(self._shared, c, self.size) for name, c in columns.items()}
        # In blocks, so that the entries of a block come from memory once for their three columns.
        for start in range(0, self.size, _BLOCK):
            stop = min(start + _BLOCK, self.size)
            origins = np.arange(start, stop) if self._origins is None else self._origins[start:stop]
            rows = torch.from_numpy(origins)
            for name, column in columns.items():
                column.gather(rows, copies[name].values[start:stop])
        return copies

    def note_changed(self, rows: Tensor) -> None:
        """Copy those of the hash table's rows that are still to be read. -1 is ignored."""
        if not self.is_watching or os.getpid() != self._process:  # A fork has no reader.
            return
        numbers, shared = rows.cpu().numpy(), self._shared
        with shared.changed:
            while self.is_watching:
                numbers = numbers[(numbers >= 0) & (numbers < len(self._states))]
                numbers = numbers[self._states[numbers] == _UNCHANGED]
                if max(len(numbers) - len(self._free), 0) * self._row_bytes <= shared.room:
                    return self._keep(numbers)
                shared.changed.wait()

    def note_leaving(self, rows: Tensor) -> None:
        """Copy rows that are about to be removed, and the last ones, which take their places."""
        size = self._store.size
        self.note_changed(torch.cat([rows.cpu(), torch.arange(size - len(rows), size, device=CPU)]))

    def note_all_changed(self) -> None:
        """Wait until every row has been read."""
        if os.getpid() == self._process:
            with self._shared.changed:
                self._shared.changed.wait_for(lambda: not self.is_watching)

    def _keep(self, numbers: np.ndarray) -> None:
        if not len(numbers):
            return
        reused, self._free = self._free[: len(numbers)], self._free[len(numbers) :]
        fresh = len(numbers) - len(reused)
        places = np.concatenate([reused, np.arange(self._held + 1, self._held + 1 + fresh)])
        self._held += fresh
        self._shared.room -= fresh * self._row_bytes
        for column in self._watched.values():
            column.keep(torch.from_numpy(numbers), torch.from_numpy(places), self._held + 1)
        self._states[numbers] = places

    def read(self, column: "_WatchedColumn", rows: Tensor, out: Tensor | None) -> Tensor:
        """Gather from the live table, and then put right the rows that have changed."""
        _check_wanted(self._shared)
        numbers = self._in_table(rows.numpy())
        # No lock is needed for this: a row that changes meanwhile has been copied first.
        out = column.live.gather(torch.from_numpy(numbers), out)
        with self._shared.changed:
            places = self._states[numbers]
            if len(changed := np.flatnonzero(places > 0)):
                kept = column.kept.gather(torch.from_numpy(places[changed]))
                _as_bytes(out)[changed] = _as_bytes(kept)
        return out

    def release(self, rows: np.ndarray) -> None:
        """Note that these rows will not be read again."""
        if self.is_watching:
            numbers = self._in_table(rows)
            with self._shared.changed:
                places, self._states[numbers] = self._states[numbers], _READ
                self._free = np.concatenate([self._free, places[places > 0]])
                self._shared.changed.notify_all()

    def close(self) -> None:
        """Free the copies, and stop watching the table."""
        with self._shared.changed:
            if self.is_watching:
                self._changes.unwatch()
            self._shared.room += self._held * self._row_bytes
            self.is_watching, self._held = False, 0
            self.columns.clear()
            self._watched.clear()
            self._states = self._free = np.empty(0, np.int32)
            self._shared.changed.notify_all()

    def _in_table(self, rows: np.ndarray) -> np.ndarray:
        return rows if self._origins is None else self._origins[rows]


class _CopiedColumn:
    device = CPU

    def __init__(self, shared: Snapshots, column: PagedColumn, size: int) -> None:
        self.dtype, self.shape, self._shared = column.dtype, column.shape, shared
        block = memory.zeroed(size * column.value_bytes)
        self._rows = block.numpy().view(f"V{column.value_bytes}")
        self.values = block.view(self.dtype).view(size, *self.shape) if size else block

    def gather(self, rows: Tensor, out: Tensor | None = None) -> Tensor:
        _check_wanted(self._shared)
        if out is None:
            out = torch.empty(len(rows), *self.shape, dtype=self.dtype, device=CPU)
        # Without `mode`, NumPy would go through a buffer.
        self._rows.take(rows.numpy(), out=_as_bytes(out), mode="clip")
        return out


class _WatchedColumn:
    def __init__(self, snapshot: Snapshot, column: PagedColumn) -> None:
        self.dtype, self.shape, self.device = column.dtype, column.shape, column.device
        self._snapshot = snapshot
        self.live = PagedColumn(column.pages.pinned(), self.dtype, self.shape)
        self.kept = PagedColumn(Pages(column.value_bytes), self.dtype, self.shape)

    def keep(self, rows: Tensor, places: Tensor, capacity: int) -> None:
        self.kept.pages.reserve(capacity)
        values = memory.empty(len(rows), *self.shape, dtype=self.dtype)
        self.kept.scatter(places, self.live.gather(rows, values))

    def gather(self, rows: Tensor, out: Tensor | None = None) -> Tensor:
        return self._snapshot.read(self, rows, out)


def _wide_bytes(columns: Mapping[str, PagedColumn]) -> int:
    return sum(c.value_bytes for name, c in columns.items() if name not in _ENTRY_COLUMNS)


def _as_bytes(values: Tensor) -> np.ndarray:
    """A view with one opaque element for each row, which NumPy moves whole, whatever the dtype."""
    return values.view(-1).view(torch.uint8).numpy().view(f"V{values.nbytes // len(values)}")


def _check_wanted(shared: Snapshots) -> None:
    if shared.is_cancelled:
        raise InputError("the save was cancelled")
