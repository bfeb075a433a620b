"""The hash table under an embedding table, and the operations that serve many in one call."""

import collections
import contextlib
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from embedloom import kernels
from embedloom.kernels import CPU, layout, memory, records
from embedloom.kernels.layout import NO_ROW
from embedloom.kernels.plans import NO_COUNTS, KeySet, Screening, Selection
from embedloom.kernels.transfers import Download, send
from embedloom.tables.columns import NEW, ChangeTracker, ChangeTrackers, PagedColumn, Pages
from embedloom.tables.initializers import Constant, Distribution

ENCODINGS = {
    torch.float32: layout.FLOAT32,
    torch.bfloat16: layout.BFLOAT16,
    torch.float16: layout.FLOAT16,
}

_MAX_SLOTS = (1 << 32) - 8  # The CPU probes in buckets of eight.
_ROOMY_SLOTS = 1 << 22
_BLOCK = 1 << 16
_ZEROS = Constant().draw(1)
_CHANGES = operator.attrgetter("changes")


class HashTable:
    """An index from keys to rows, and named columns. Rows are numbered from 0 with no holes.

    Every key has a `key`, `count` and `last_seen`. Methods take keys and rows on any device, and
    answer on that device.

    Args:
        dim: The width of the `weight` column, or 0 for none.
        dtype: How weights are stored.
        seed: Seeds the weights of new rows.
        draw: The distribution of those weights.

    Attributes:
        version: Rises whenever a row number may have become another key's.
        moves: How often it has moved, which gives its columns other addresses.
        queues: Eviction candidates. Any change but a lookup or a removal must clear them.
        deferred: Bookkeeping that waits for numbers from a GPU.
        changes: What has changed since `track_changes`, until the table is cleared.
    """

    is_tiered = False

    def __init__(
        self,
        dim: int = 0,
        dtype: torch.dtype = torch.float32,
        seed: int = 0,
        draw: Distribution = _ZEROS,
    ) -> None:
        self.dim, self._seed, self.device = dim, seed, CPU
        self.version = self.moves = 0
        self.queues: dict[bool, Any] = {}
        self.deferred: collections.deque[Callable[[], None]] = collections.deque()
        self._memory = np.zeros(1, layout.STORE)
        self.header, self.address = self._memory[0], self._memory.ctypes.data
        self._size = self._memory["size"].data  # It is read far faster than the header's field.
        self.header["dim"], self.header["seed"] = dim, seed
        self.set_draw(draw)

        self._entries = Pages(layout.ENTRY.itemsize)
        self.columns = {
            name: PagedColumn(self._entries, torch.int64, offset=8 * place)
            for place, name in enumerate(layout.ENTRY.names or ())
        }
        if dim:
            self.columns["weight"] = self._new_column(dtype, (dim,))
        self._extras: list[tuple[weakref.ref[PagedColumn], Pages]] = []
        self._default_row = memory.zeroed(4 * dim + 4, CPU)
        self._link()
        self.clear()

    def __len__(self) -> int:
        if self.deferred:
            self.synchronize()
        return self.size

    @property
    def size(self) -> int:
        """The number of rows, not counting `deferred` work. `len()` is exact."""
        return self._size[0]

    def set_draw(self, draw: Distribution) -> None:
        """Draw the weights of later rows from this distribution."""
        self._draw = draw
        for field, value in draw._asdict().items():
            self.header[field] = value

    def synchronize(self) -> None:
        """Wait for the lookups that are queued on a GPU, and do their deferred bookkeeping."""
        while self.deferred:
            self.deferred.popleft()()

    @property
    def nbytes(self) -> int:
        """The bytes of the index and of the rows in use, optimizer slots included."""
        return len(self) * sum(pages.row_bytes for pages in self._row_pages()) + len(self._index)

    def find(self, keys: Tensor) -> Tensor:
        """Return each key's row, or -1."""
        return HashTables([self]).find(self._as_set(keys, NO_COUNTS)).to(keys.device)

    def append(self, keys: Tensor, *, draw_weights: bool = False) -> Tensor:
        """Give rows to distinct keys that have none. Their weights are unset unless drawn."""
        self.queues.clear()
        new = self._as_set(keys, torch.zeros_like(keys, device=self.device))
        every = torch.ones_like(new.keys, dtype=torch.bool)
        chosen, rows = kernels.on(self.device).select(every, new.bounds), torch.empty_like(new.keys)
        HashTables([self]).append(new, chosen, rows, draw_weights=draw_weights)
        return rows.to(keys.device)

    def _as_set(self, keys: Tensor, counts: Tensor) -> KeySet:
        if keys.dtype != torch.int64:
            raise TypeError(f"keys must be int64, not {keys.dtype}")
        return KeySet(keys.to(self.device).contiguous(), counts, np.array([0, len(keys)]))

    def find_or_append(self, keys: Tensor) -> Tensor:
        """Return the rows of distinct keys, adding new ones, and mark them as changed."""
        rows = self.find(keys)
        if self.changes:
            self.changes.note_changed(rows)
        absent = rows == NO_ROW
        rows[absent] = self.append(keys[absent], draw_weights=True)
        return rows

    def remove(self, rows: Tensor) -> None:
        """Remove distinct rows. The last rows move into the holes."""
        HashTables([self]).remove(rows.to(self.device).contiguous(), np.array([0, len(rows)]))

    def resident(self, rows: Tensor) -> Tensor:
        """Return where distinct rows are in the weights' and slots' pages, until the next call."""
        return rows

    def note_leaving(self, rows: Tensor) -> None:
        """Prepare for the removal of these rows."""
        if self.changes:
            self.changes.note_leaving(rows)

    def note_tombstones(self, count: int) -> None:
        """Account for `count` slots that a removal has left taken."""
        self._tombstones += count
        if self._tombstones > (slots := len(self._index) // 8) // 8:
            self._use_index(memory.zeroed(8 * slots, self.device))

    def clear(self) -> None:
        """Remove every key."""
        self.synchronize()
        self.header["size"] = self.header["room"] = self.header["clean_from"] = 0
        self.queues.clear()
        self.changes = ChangeTrackers()
        self.version += 1
        for pages in self._row_pages():
            pages.clear()
        self._use_index(memory.zeroed(8 * 16, self.device))

    @contextlib.contextmanager
    def replacing(self) -> Iterator[None]:
        """Clear the table, and put its contents back if the block raises. Nothing is copied."""
        self.synchronize()
        state, header = vars(self) | {"_extras": list(self._extras)}, self._memory.copy()
        with contextlib.ExitStack() as stack:
            for pages in self._owned_pages():
                stack.enter_context(pages.restored_on_error())
            try:
                self.clear()
                yield
            except BaseException:
                self.synchronize()
                self.queues.clear()
                vars(self).update(state, version=self.version + 1)
                self._memory[:] = header
                raise

    def move_to(self, device: torch.device) -> None:
        """Move the index and all columns. If the device has no room, nothing changes."""
        size = len(self)
        copies = {pages: pages.copy_to(device, size) for pages in self._row_pages()}
        index = memory.zeroed(len(self._index), device)
        self._default_row = memory.zeroed(len(self._default_row), device)
        for pages, copy in copies.items():
            pages.become(copy)
        self.device, self.moves = device, self.moves + 1
        self.queues.clear()
        self._link()
        self._use_index(index)

    def reserve(self, num_keys: int) -> None:
        """Make room for this many keys in all."""
        if num_keys <= self.header["room"]:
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
        for pages in self._row_pages():
            pages.reserve(num_keys)
        capacities = (pages.capacity for pages in self._row_pages())
        self.header["room"] = min(_keys_held_by(slots), *capacities)

    def attach(self, shape: tuple[int, ...], fill: float) -> PagedColumn:
        """Add a float32 column that starts at `fill`, for as long as the caller keeps it."""
        column = self._follow(self._new_column(torch.float32, shape, fill))
        if fill:
            for rows in self.row_blocks():
                column.scatter(rows, torch.full((len(rows), *shape), fill, device=self.device))
        self.note_all_changed()
        return column

    def track_changes(self, purpose: str, label: str) -> None:
        """Set a mark, in place of any earlier one for this purpose. Each takes 4 bytes per key."""
        self.synchronize()
        self.changes.pop(purpose, None)
        states = self._follow(PagedColumn(Pages(4, NEW, self.device), torch.float32))
        self.changes[purpose] = ChangeTracker(states, self.columns["key"], label)

    def note_all_changed(self) -> None:
        """Have the next delta hold every row."""
        if self.changes:
            self.changes.note_all_changed()

    def _follow(self, column: PagedColumn) -> PagedColumn:
        column.pages.reserve(len(self))
        for block in column.pages.views(0, self.size):
            memory.touch(block)
        self._extras.append((weakref.ref(column), column.pages))
        self._link()
        return column

    def convert(self, dtype: torch.dtype) -> None:
        """Store the weights in another dtype."""
        old, new = self.columns["weight"], self._new_column(dtype, (self.dim,))
        new.pages.reserve(len(self))
        for rows in self.row_blocks():
            new.scatter(rows, old.gather(rows.to(self.device)))
        self.columns["weight"] = new
        self._link()
        self.note_all_changed()

    def read(self) -> dict[str, Tensor]:
        """Return a copy of every column but the attached ones, on the CPU."""
        return {name: column.read(0, len(self)) for name, column in self.columns.items()}

    def write(self, columns: dict[str, Tensor]) -> None:
        """Make the table hold exactly these rows. Keys that stay keep their attached columns."""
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
        return HashTable, (self.dim, dtype, self._seed, self._draw), state

    def __setstate__(self, state: tuple[Tensor, dict[str, Tensor]]) -> None:
        if state[0].device != self.device:
            self.move_to(state[0].device)
        self.write(state[1])

    def _new_column(
        self, dtype: torch.dtype, shape: tuple[int, ...], fill: float = 0
    ) -> PagedColumn:
        row_bytes = dtype.itemsize * (shape[0] if shape else 1)
        return PagedColumn(Pages(row_bytes, fill, self.device), dtype, shape)

    def row_blocks(self, block: int = _BLOCK) -> Iterator[Tensor]:
        """Yield all row numbers, in blocks on the CPU."""
        for start in range(0, len(self), block):
            yield torch.arange(start, min(start + block, self.size), device=CPU)

    def _owned_pages(self) -> list[Pages]:
        return self._row_pages()

    def _row_pages(self) -> list[Pages]:
        """The pages that have an entry for every row."""
        weights = [self.columns["weight"].pages] if self.dim else []
        return [self._entries, *weights, *(pages for _, pages in self._extras)]

    def _link(self) -> None:
        """Point the header at the columns, and drop the attached ones that nobody keeps."""
        header = self.header
        extras = [(column, pages) for column, pages in self._extras if column() is not None]
        addresses = np.array([pages.address for _, pages in extras], np.int64)
        self._extra_addresses, self._extras = send(addresses, self.device), extras
        header["extras"], header["num_extras"] = self._extra_addresses.data_ptr(), len(extras)
        header["entries"], header["room"] = self._entries.address, 0  # `reserve` finds it anew.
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
        if self.size:
            kernels.on(self.device).enter(self.address, self.size, self.device)


def _keys_held_by(slots: int) -> int:
    """A small index is kept half empty for speed, a large one a quarter for memory."""
    return slots // 2 if slots <= _ROOMY_SLOTS else slots * 3 // 4


Bookkeeping = Callable[["HashTables", np.ndarray], None]


class HashTables:
    """Hash tables on one device, each with a segment of the keys of every call.

    Args:
        stores: The hash tables. None stands for one that has no keys and is given none.
    """

    def __init__(self, stores: Sequence[HashTable | None]) -> None:
        self._stores = stores
        self._numbered = [(n, store) for n, store in enumerate(stores) if store is not None]
        self.addresses = np.array([0 if s is None else s.address for s in stores], np.int64)
        self.dims = [0 if store is None else store.dim for store in stores]
        self.dim_array = np.array(self.dims, np.int64)
        self._present = [store for _, store in self._numbered]
        self._deferred = [store.deferred for store in self._present]

    def versions(self) -> list[int]:
        """Return each hash table's `version`."""
        return [store.version for store in self._present]

    def encodings(self) -> list[int]:
        """Return how each hash table's weights are encoded."""
        return [store.encoding for store in self._present]

    def synchronize(self) -> None:
        """Do all deferred bookkeeping."""
        if any(self._deferred):
            for store in self._present:
                store.synchronize()

    def defer(self, numbers: Download, work: Bookkeeping) -> None:
        """Call `work(stores, numbers)` before one of the hash tables is next used.

        On the CPU that is now. A GPU has sent the numbers by the next lookup, so nobody waits.
        """
        if numbers.is_here:
            work(self, numbers.get())
            return
        task = _Deferred(numbers, self._stores, work)
        for _, store in self._numbered:
            store.deferred.append(task)

    def find(self, wanted: KeySet) -> Tensor:
        """Return each key's row, or -1. Keys that are found are counted."""
        self.synchronize()
        rows = kernels.on(wanted.keys.device).find(self.addresses, wanted)
        if wanted.counts.numel() and self._are_tracked():
            self._note_changed(rows.masked_fill(wanted.counts == 0, NO_ROW), wanted.bounds)
        return rows

    def screen(self, thresholds: np.ndarray, wanted: KeySet, rows: Tensor) -> Screening:
        """In hash tables of waiting keys, find and count the keys whose `rows` are -1."""
        self.synchronize()
        found = kernels.on(rows.device).screen(self.addresses, thresholds, wanted, rows)
        if self._are_tracked():
            counted = (rows == NO_ROW) & (wanted.counts > 0)
            self._note_changed(found.places.masked_fill(~counted, NO_ROW), wanted.bounds)
        return found

    def append(
        self, source: KeySet, new: Selection, rows: Tensor, *, draw_weights: bool = True
    ) -> None:
        """Give the next rows to the `new` keys, which must have none, and write them to `rows`."""
        self.synchronize()
        number = -1
        while (number := records.first_without_room(self.addresses, new.most, number + 1)) >= 0:
            store = cast(HashTable, self._stores[number])
            store.reserve(store.size + int(new.most[number]))
        kernels.on(rows.device).append(self.addresses, source, new, rows, draw_weights)
        self.defer(new.known_bounds, HashTables._note_appended)

    def remove(self, rows: Tensor, bounds: np.ndarray) -> None:
        """Remove distinct rows. The last rows move into the holes."""
        if not rows.numel():
            return
        self.synchronize()
        ops, segments = kernels.on(rows.device), self._segments(bounds)
        for store, start, stop in segments:
            if store.changes or store.is_tiered:
                store.note_leaving(rows[start:stop])
        sizes = np.empty_like(self.addresses)
        records.sizes_without(self.addresses, bounds, sizes)
        ops.remove(self.addresses, sizes, rows, bounds)
        records.shrink(self.addresses, sizes)
        for store, start, stop in segments:
            store.version += 1
            if ops.LEAVES_TOMBSTONES:
                store.note_tombstones(stop - start)

    def _segments(self, bounds: np.ndarray) -> list[tuple[HashTable, int, int]]:
        cuts = bounds.tolist()
        return [
            (store, cuts[n], cuts[n + 1]) for n, store in self._numbered if cuts[n] < cuts[n + 1]
        ]

    def _note_appended(self, bounds: np.ndarray) -> None:
        records.count_rows(self.addresses, bounds)

    def _are_tracked(self) -> bool:
        return any(map(_CHANGES, self._present))

    def _note_changed(self, rows: Tensor, bounds: np.ndarray) -> None:
        for store, start, stop in self._segments(bounds):
            if store.changes:
                store.changes.note_changed(rows[start:stop])


class _Deferred:
    """Runs once. It holds the hash tables weakly, or a dropped one would keep its GPU memory."""

    def __init__(
        self, numbers: Download, stores: Sequence[HashTable | None], work: Bookkeeping
    ) -> None:
        self._numbers, self._work, self._started = numbers, work, False
        self._stores = [None if store is None else weakref.ref(store) for store in stores]

    def __call__(self) -> None:
        if not self._started:
            numbers = self._numbers.get()
            self._started = True
            stores = [None if store is None else store() for store in self._stores]
            self._work(HashTables(stores), numbers)
