"""A key index and its columns. Rows are numbered from 0 with no holes."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embedloom.kernels import layout
from embedloom.kernels.cpu import index, memory
from embedloom.kernels.cpu import rows as row_kernels
from embedloom.tables.changes import NEW, Changes
from embedloom.tables.columns import Column, Pages
from embedloom.tables.initializers import Constant, Draw
from embedloom.tables.keyset import NO_COUNTS, KeySet, bounds_of

ENCODINGS = {
    torch.float32: layout.FLOAT32,
    torch.bfloat16: layout.BFLOAT16,
    torch.float16: layout.FLOAT16,
}

_MAX_SLOTS = (1 << 32) - 1
_ROOMY_SLOTS = 1 << 22
_BLOCK = 1 << 16
_ZEROS = Constant().draw(1)


class Store:
    """Holds `key`, `count` and `last_seen` for each key and, given a dim, its `weight`."""

    on_disk = False

    def __init__(
        self, dim: int = 0, dtype: torch.dtype = torch.float32, seed: int = 0, draw: Draw = _ZEROS
    ) -> None:
        self.dim, self._seed, self._draw = dim, seed, draw
        self.version = 0
        """Rises whenever a row number that was handed out may have become another key's."""
        self.queues: dict[bool, Any] = {}
        """Candidates for eviction. Any change but a lookup or a removal must drop them."""
        self._memory = np.zeros(1, layout.STORE)
        self.header, self.address = self._memory[0], self._memory.ctypes.data
        for field, value in {"dim": dim, "seed": seed, **draw._asdict()}.items():
            self.header[field] = value

        self._entries = Pages(layout.ENTRY.itemsize)
        self.header["entries"] = self._entries.address
        self.columns = {
            name: Column(self._entries, torch.int64, offset=8 * place)
            for place, name in enumerate(layout.ENTRY.names or ())
        }
        self._extras: list[tuple[weakref.ref[Column], Pages]] = []
        self._default_row = memory.zeroed(4 * dim + 4)
        self.header["default_row"] = self._default_row.data_ptr()
        if dim:
            self._set_weights(self._new_column(dtype, (dim,)))
        self.clear()

    def __len__(self) -> int:
        return self._size

    @property
    def nbytes(self) -> int:
        """The index and the rows in use, optimizer slots included."""
        return len(self._index) + self._size * sum(pages.row_bytes for pages in self._all_pages())

    def find(self, keys: Tensor) -> Tensor:
        """Each key's row, or -1."""
        return find([self], KeySet(keys.contiguous(), NO_COUNTS, np.array([0, len(keys)])))

    def append(self, keys: Tensor, *, draw_weights: bool = False) -> Tensor:
        """Give rows to distinct keys that have none. Their weights are unset unless drawn."""
        self.queues.clear()
        new = KeySet(keys.contiguous(), torch.zeros_like(keys), np.array([0, len(keys)]))
        return append([self], new, draw_weights=draw_weights)

    def find_or_append(self, keys: Tensor) -> Tensor:
        """The rows of distinct keys, for the caller to write to."""
        rows = self.find(keys)
        if self.changes:
            self.changes.note_changed(rows)
        absent = rows == layout.NO_ROW
        rows[absent] = self.append(keys[absent], draw_weights=True)
        return rows

    def remove(self, rows: Tensor) -> None:
        """Remove distinct rows. The last rows move into the holes."""
        remove([self], [rows.numpy()])

    def resident(self, rows: Tensor) -> Tensor:
        """Where distinct rows (or -1) are among the weights and slots, until the next call."""
        return rows

    def let_go(self, rows: np.ndarray) -> None:
        """These rows are about to be removed."""
        if self.changes:
            self.changes.note_leaving(torch.from_numpy(rows))

    def clear(self) -> None:
        self._size = self._room = self.header["clean_from"] = 0
        self.queues.clear()
        self.changes: Changes | None = None
        """Kept from `track_changes` until the store is cleared."""
        self.version += 1
        for pages in self._all_pages():
            pages.clear()
        self._rebuild_index(16)

    def reserve(self, num_keys: int) -> None:
        if num_keys <= self._room:
            return
        self._link_extras()
        slots = len(self._index) // 8
        while _keys_held_by(slots) < num_keys:
            if slots == _MAX_SLOTS:
                raise MemoryError(f"a table holds {_keys_held_by(slots):,} keys per rank at most")
            slots = min(2 * slots, _MAX_SLOTS)
        if slots > len(self._index) // 8:
            self._rebuild_index(slots)
        for pages in self._all_pages():
            pages.reserve(num_keys)
        self._room = min(_keys_held_by(slots), *(pages.capacity for pages in self._all_pages()))

    def attach(self, shape: tuple[int, ...], fill: float) -> Column:
        """A further float32 column that follows the rows for as long as the caller keeps it."""
        column = self._follow(self._new_column(torch.float32, shape, fill))
        if fill:
            for rows in self.row_blocks():
                column.scatter(rows, torch.tensor(fill).expand(len(rows), *shape))
        self.note_all_changed()
        return column

    def track_changes(self, label: str) -> None:
        """Set a mark, in place of any earlier one. Tracking takes 4 bytes per key."""
        self.changes = None
        states = self._follow(Column(Pages(4, NEW), torch.float32))
        self.changes = Changes(states, self.columns["key"], label)

    def note_all_changed(self) -> None:
        if self.changes:
            self.changes.note_all_changed()

    def _follow(self, column: Column) -> Column:
        column.pages.reserve(self._size)
        self._extras.append((weakref.ref(column), column.pages))
        self._link_extras()
        self._room = 0
        return column

    def convert(self, dtype: torch.dtype) -> None:
        old, new = self.columns["weight"], self._new_column(dtype, (self.dim,))
        new.pages.reserve(self._size)
        for rows in self.row_blocks():
            new.scatter(rows, old.gather(rows))
        self._set_weights(new)
        self.note_all_changed()
        self._room = 0

    def read(self) -> dict[str, Tensor]:
        """A copy of every column of the store's own."""
        return {name: column.read(0, self._size) for name, column in self.columns.items()}

    def write(self, columns: dict[str, Tensor]) -> None:
        """Make the store hold exactly these rows. Keys that stay keep their attached columns."""
        keys = columns["key"].contiguous()
        stays = torch.zeros(self._size + 1, dtype=torch.bool)
        stays[self.find(keys)] = True
        self.remove((~stays[:-1]).nonzero()[:, 0])
        rows = self.find_or_append(keys)
        for name, values in columns.items():
            self.columns[name].scatter(rows, values)

    def __reduce__(self) -> tuple[Any, ...]:
        dtype = self.columns["weight"].dtype if self.dim else torch.float32
        return Store, (self.dim, dtype, self._seed, self._draw), self.read()

    __setstate__ = write

    def _new_column(self, dtype: torch.dtype, shape: tuple[int, ...], fill: float = 0) -> Column:
        return Column(Pages(dtype.itemsize * (shape[0] if shape else 1), fill), dtype, shape)

    def _set_weights(self, column: Column) -> None:
        self.columns["weight"], self.encoding = column, ENCODINGS[column.dtype]
        self.header["weights"], self.header["encoding"] = column.pages.address, self.encoding

    def row_blocks(self, block: int = _BLOCK) -> Iterator[Tensor]:
        for start in range(0, self._size, block):
            yield torch.arange(start, min(start + block, self._size))

    def _all_pages(self) -> list[Pages]:
        weights = [self.columns["weight"].pages] if self.dim else []
        return [self._entries, *weights, *(pages for _, pages in self._extras)]

    def _link_extras(self) -> None:
        extras = [(column, pages) for column, pages in self._extras if column() is not None]
        self._extra_addresses = np.array([pages.address for _, pages in extras], np.int64)
        self.header["extras"] = self._extra_addresses.ctypes.data
        self.header["num_extras"] = len(extras)
        self._extras = extras

    def _rebuild_index(self, slots: int) -> None:
        # The entries hold every key, so the old index is freed before the new one is written.
        self._index = memory.zeroed(8 * slots)
        self.header["index"], self.header["index_slots"] = self._index.data_ptr(), slots
        if self._size:
            index.enter(self._size, addresses_of([self]), np.zeros(1, np.int64))


def _keys_held_by(slots: int) -> int:
    """A small index is kept half empty for speed, a large one a quarter for memory."""
    return slots // 2 if slots <= _ROOMY_SLOTS else slots * 3 // 4


def addresses_of(stores: Sequence[Store]) -> np.ndarray:
    return np.array([store.address for store in stores], np.int64)


def find(stores: Sequence[Store], wanted: KeySet) -> Tensor:
    """Each key's row in its store, or -1. Keys that are found are counted."""
    if wanted.keys.dtype != torch.int64:
        raise TypeError(f"keys must be int64, not {wanted.keys.dtype}")
    rows = memory.empty(len(wanted.keys), dtype=torch.int64)
    index.find(wanted.bounds, addresses_of(stores), wanted.keys, wanted.counts, rows)
    if len(wanted.counts):
        for number, store in enumerate(stores):
            if store.changes:
                own = slice(*wanted.bounds[number : number + 2])
                store.changes.note_changed(rows[own][wanted.counts[own] > 0])
    return rows


def append(stores: Sequence[Store], new: KeySet, *, draw_weights: bool = True) -> Tensor:
    """Give each key, which its store must not have, the next row."""
    sizes, addresses = new.sizes, addresses_of(stores)
    for store, size in zip(stores, sizes, strict=True):
        store.reserve(store._size + size)
    offsets = np.array([store._size for store in stores], np.int64) - new.bounds[:-1]
    row_kernels.create(new.bounds, addresses, offsets, new.keys, new.counts, draw_weights)
    index.enter(new.bounds, addresses, offsets)
    for store, size in zip(stores, sizes, strict=True):
        store._size += size
    return torch.from_numpy(np.arange(len(new.keys)) + offsets.repeat(sizes))


def remove(stores: Sequence[Store], rows: Sequence[np.ndarray]) -> None:
    """Remove distinct rows from each store."""
    counts = [len(part) for part in rows]
    if not any(counts):
        return
    for store, part in zip(stores, rows, strict=True):
        if len(part):
            store.let_go(part)
    bounds, addresses, doomed = bounds_of(counts), addresses_of(stores), np.concatenate(rows)
    sizes = np.array([store._size for store in stores], np.int64) - counts
    sources, targets = np.empty_like(doomed), np.empty_like(doomed)
    index.erase(len(stores), bounds, addresses, sizes, doomed, sources, targets)
    row_kernels.move(bounds, addresses, sources, targets)
    for store, count in zip(stores, counts, strict=True):
        if count:
            store.header["clean_from"] = max(store.header["clean_from"], store._size)
            store._size -= count
            store.version += 1


def read_counts(
    stores: Sequence[Store], bounds: np.ndarray, rows: np.ndarray, counts: Tensor
) -> None:
    """Overwrite `counts` with the stored ones, wherever there is a row."""
    row_kernels.read_counts(bounds, addresses_of(stores), rows, counts)
