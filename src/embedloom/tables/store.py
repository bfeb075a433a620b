"""A key index and its columns. Rows are numbered from 0 with no holes."""

import collections
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embedloom import kernels
from embedloom.kernels import CPU, layout, memory
from embedloom.kernels.plans import NO_COUNTS, KeySet
from embedloom.kernels.transfers import send
from embedloom.tables import stores
from embedloom.tables.changes import NEW, Changes
from embedloom.tables.columns import Column, Pages
from embedloom.tables.initializers import Constant, Draw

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
    """Holds `key`, `count` and `last_seen` for each key and, given a dim, its `weight`.

    Methods take keys and rows on any device, and answer on that one.
    """

    is_tiered = False

    def __init__(
        self, dim: int = 0, dtype: torch.dtype = torch.float32, seed: int = 0, draw: Draw = _ZEROS
    ) -> None:
        self.dim, self._seed, self._draw, self.device = dim, seed, draw, CPU
        self.version = 0
        """Rises whenever a row number that was handed out may have become another key's."""
        self.queues: dict[bool, Any] = {}
        """Candidates for eviction. Any change but a lookup or a removal must drop them."""
        self.backlog: collections.deque[Callable[[], None]] = collections.deque()
        self._memory = np.zeros(1, layout.STORE)
        self.header, self.address = self._memory[0], self._memory.ctypes.data
        for field, value in {"dim": dim, "seed": seed, **draw._asdict()}.items():
            self.header[field] = value

        self._entries = Pages(layout.ENTRY.itemsize)
        self.columns = {
            name: Column(self._entries, torch.int64, offset=8 * place)
            for place, name in enumerate(layout.ENTRY.names or ())
        }
        if dim:
            self.columns["weight"] = self._new_column(dtype, (dim,))
        self._extras: list[tuple[weakref.ref[Column], Pages]] = []
        self._default_row = memory.zeroed(4 * dim + 4, CPU)
        self._link()
        self.clear()

    def __len__(self) -> int:
        if self.backlog:
            self.settle()
        return self._size

    def settle(self) -> None:
        """Catch up with what lookups on a GPU have done."""
        while self.backlog:
            self.backlog.popleft()()

    @property
    def nbytes(self) -> int:
        """The index and the rows in use, optimizer slots included."""
        return len(self) * sum(pages.row_bytes for pages in self._all_pages()) + len(self._index)

    def find(self, keys: Tensor) -> Tensor:
        """Each key's row, or -1."""
        return stores.find([self], self._as_set(keys, NO_COUNTS)).to(keys.device)

    def append(self, keys: Tensor, *, draw_weights: bool = False) -> Tensor:
        """Give rows to distinct keys that have none. Their weights are unset unless drawn."""
        self.queues.clear()
        new = self._as_set(keys, torch.zeros_like(keys, device=self.device))
        every = torch.ones_like(new.keys, dtype=torch.bool)
        chosen, rows = kernels.on(self.device).select(every, new.bounds), torch.empty_like(new.keys)
        stores.append([self], new, chosen, rows, draw_weights=draw_weights)
        return rows.to(keys.device)

    def _as_set(self, keys: Tensor, counts: Tensor) -> KeySet:
        if keys.dtype != torch.int64:
            raise TypeError(f"keys must be int64, not {keys.dtype}")
        return KeySet(keys.to(self.device).contiguous(), counts, np.array([0, len(keys)]))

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
        stores.remove([self], rows.to(self.device).contiguous(), np.array([0, len(rows)]))

    def resident(self, rows: Tensor) -> Tensor:
        """Where distinct rows (or -1) are among the weights and slots, until the next call."""
        return rows

    def let_go(self, rows: Tensor) -> None:
        """These rows are about to be removed."""
        if self.changes:
            self.changes.note_leaving(rows)

    def note_appended(self, count: int) -> None:
        self._size += count

    def note_removed(self, count: int) -> None:
        self.header["clean_from"] = max(self.header["clean_from"], self._size)
        self._size -= count
        self.version += 1
        if kernels.on(self.device).LEAVES_TOMBSTONES:
            self._tombstones += count
            if self._tombstones > (slots := len(self._index) // 8) // 8:
                self._use_index(memory.zeroed(8 * slots, self.device))

    def clear(self) -> None:
        self.settle()
        self._size = self._room = self.header["clean_from"] = 0
        self.queues.clear()
        self.changes: Changes | None = None
        """Kept from `track_changes` until the store is cleared."""
        self.version += 1
        for pages in self._all_pages():
            pages.clear()
        self._use_index(memory.zeroed(8 * 16, self.device))

    def move_to(self, device: torch.device) -> None:
        """If the device has no room, nothing changes."""
        size = len(self)
        copies = {pages: pages.copy_to(device, size) for pages in self._all_pages()}
        index = memory.zeroed(len(self._index), device)
        self._default_row = memory.zeroed(len(self._default_row), device)
        for pages, copy in copies.items():
            pages.become(copy)
        self.device, self._room = device, 0
        self.queues.clear()
        self._link()
        self._use_index(index)

    def reserve(self, num_keys: int) -> None:
        if num_keys <= self._room:
            return
        if any(column() is None for column, _ in self._extras):
            self._link()
        slots = len(self._index) // 8
        while _keys_held_by(slots) < num_keys:
            if slots == _MAX_SLOTS:
                raise MemoryError(f"a table holds {_keys_held_by(slots):,} keys per rank at most")
            slots = min(2 * slots, _MAX_SLOTS)
        if slots > len(self._index) // 8:
            self._use_index(memory.zeroed(8 * slots, self.device))
        for pages in self._all_pages():
            pages.reserve(num_keys)
        self._room = min(_keys_held_by(slots), *(pages.capacity for pages in self._all_pages()))

    def attach(self, shape: tuple[int, ...], fill: float) -> Column:
        """A further float32 column that follows the rows for as long as the caller keeps it."""
        column = self._follow(self._new_column(torch.float32, shape, fill))
        if fill:
            for rows in self.row_blocks():
                column.scatter(rows, torch.full((len(rows), *shape), fill, device=self.device))
        self.note_all_changed()
        return column

    def track_changes(self, label: str) -> None:
        """Set a mark, in place of any earlier one. Tracking takes 4 bytes per key."""
        self.settle()
        self.changes = None
        states = self._follow(Column(Pages(4, NEW, self.device), torch.float32))
        self.changes = Changes(states, self.columns["key"], label)

    def note_all_changed(self) -> None:
        if self.changes:
            self.changes.note_all_changed()

    def _follow(self, column: Column) -> Column:
        column.pages.reserve(len(self))
        for block in column.pages.views(0, self._size):
            memory.touch(block)
        self._extras.append((weakref.ref(column), column.pages))
        self._link()
        self._room = 0
        return column

    def convert(self, dtype: torch.dtype) -> None:
        old, new = self.columns["weight"], self._new_column(dtype, (self.dim,))
        new.pages.reserve(len(self))
        for rows in self.row_blocks():
            new.scatter(rows, old.gather(rows.to(self.device)))
        self.columns["weight"] = new
        self._link()
        self.note_all_changed()
        self._room = 0

    def read(self) -> dict[str, Tensor]:
        """A copy of every column of the store's own, on the CPU."""
        return {name: column.read(0, len(self)) for name, column in self.columns.items()}

    def write(self, columns: dict[str, Tensor]) -> None:
        """Make the store hold exactly these rows. Keys that stay keep their attached columns."""
        keys = columns["key"]
        stays = torch.zeros(len(self) + 1, dtype=torch.bool, device=keys.device)
        stays[self.find(keys)] = True
        self.remove((~stays[:-1]).nonzero()[:, 0])
        rows = self.find_or_append(keys)
        for name, values in columns.items():
            self.columns[name].scatter(rows, values)

    def __reduce__(self) -> tuple[Any, ...]:
        dtype = self.columns["weight"].dtype if self.dim else torch.float32
        # As a tensor, the device heeds the `map_location` of `torch.load`.
        state = torch.empty(0, device=self.device), self.read()
        return Store, (self.dim, dtype, self._seed, self._draw), state

    def __setstate__(self, state: tuple[Tensor, dict[str, Tensor]]) -> None:
        if state[0].device != self.device:
            self.move_to(state[0].device)
        self.write(state[1])

    def _new_column(self, dtype: torch.dtype, shape: tuple[int, ...], fill: float = 0) -> Column:
        row_bytes = dtype.itemsize * (shape[0] if shape else 1)
        return Column(Pages(row_bytes, fill, self.device), dtype, shape)

    def row_blocks(self, block: int = _BLOCK) -> Iterator[Tensor]:
        """All row numbers, on the CPU."""
        for start in range(0, len(self), block):
            yield torch.arange(start, min(start + block, self._size), device=CPU)

    def _all_pages(self) -> list[Pages]:
        weights = [self.columns["weight"].pages] if self.dim else []
        return [self._entries, *weights, *(pages for _, pages in self._extras)]

    def _link(self) -> None:
        """Point the header at the columns, and drop the attached ones that nobody keeps."""
        header = self.header
        extras = [(column, pages) for column, pages in self._extras if column() is not None]
        addresses = np.array([pages.address for _, pages in extras], np.int64)
        self._extra_addresses, self._extras = send(addresses, self.device), extras
        header["extras"], header["num_extras"] = self._extra_addresses.data_ptr(), len(extras)
        header["entries"] = self._entries.address
        header["default_row"] = self._default_row.data_ptr()
        if self.dim:
            weights = self.columns["weight"]
            self.encoding = header["encoding"] = ENCODINGS[weights.dtype]
            header["weights"] = weights.pages.address

    def _use_index(self, empty: Tensor) -> None:
        # The entries hold every key, so the old index is freed before the new one is written.
        self._index, self._tombstones = empty, 0
        memory.touch(empty)
        self.header["index"], self.header["index_slots"] = empty.data_ptr(), len(empty) // 8
        if self._size:
            kernels.on(self.device).enter(self.address, self._size, self.device)


def _keys_held_by(slots: int) -> int:
    """A small index is kept half empty for speed, a large one a quarter for memory."""
    return slots // 2 if slots <= _ROOMY_SLOTS else slots * 3 // 4
