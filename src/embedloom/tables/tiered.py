"""A hash table whose weights and optimizer slots outgrow the memory of its device.

Keys, counts and the index stay on the device. The rest of a row is in a frame of the row cache, or
is a record in the backing store, or has not been drawn yet. Kernels work on frames only, so results
have the same bits as with everything in memory.
"""

import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embedloom.kernels import CPU
from embedloom.kernels.cpu import memory
from embedloom.kernels.cpu.frames import FREE, HOTTEST, PINNED, choose_frames
from embedloom.kernels.cpu.rows import draw_rows
from embedloom.kernels.layout import NO_ROW
from embedloom.tables.backing_stores import DiskStore, HostStore
from embedloom.tables.columns import PagedColumn, Pages
from embedloom.tables.hash_table import HashTable
from embedloom.tables.initializers import Distribution
from embedloom.tables.lock import Lock

_BYTES_PER_FRAME = 9
_KEY_BYTES = 8
_MOST_CHUNK_BYTES, _MOST_GPU_CHUNK_BYTES = 2 << 20, 32 << 20
_NO_BUDGET = 1 << 60
_BLANK = 0
"""A row's location. Frame `f` is `f + 1`, and place `p` in the backing store is `~p`."""


@dataclass(frozen=True)
class Tiers:
    """A table's options of these names. Without a folder, the backing store is host memory."""

    disk_folder: Path | None
    memory_budget: int | None
    gpu_budget: int | None

    def budget_on(self, device: torch.device) -> tuple[str, int]:
        """Return the name and value of the option that limits the row cache on this device."""
        if device != CPU and self.gpu_budget:
            return "gpu_budget", self.gpu_budget
        return "memory_budget", self.memory_budget or _NO_BUDGET


class RowCache:
    """Which key is in each frame, and which frame to reuse next, by the CLOCK algorithm."""

    def __init__(self, limit: int) -> None:
        self.limit, self.count, self._hand = limit, 0, 0
        self.keys = np.empty(0, np.int64)
        self._heat = np.empty(0, np.uint8)

    def use(self, frames: np.ndarray) -> None:
        """Count a use of these frames, and pin them."""
        self._heat[frames] = np.minimum(self._heat[frames] + 1, HOTTEST) | PINNED

    def unpin(self, frames: np.ndarray) -> None:
        """Let these frames be reused."""
        self._heat[frames] &= PINNED - 1

    def take(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Pin `count` frames. Returns them, and those of them that still hold a row."""
        fresh = min(count, self.limit - self.count)
        if self.count + fresh > len(self.keys):
            size = min(16 * (self.count + fresh), self.limit)  # It takes memory only as it fills.
            self.keys, self._heat = _grown(self.keys, size), _grown(self._heat, size)
        self._heat[self.count : self.count + fresh] = FREE | PINNED
        taken = np.arange(self.count, self.count + count)
        self.count += fresh
        self._hand = choose_frames(self._heat[: self.count], self._hand, taken[fresh:])
        return taken, taken[self._heat[taken] == PINNED]

    def free(self, frames: np.ndarray) -> None:
        """Mark these frames as empty."""
        self._heat[frames] = FREE

    def assign(self, frames: np.ndarray, keys: np.ndarray) -> None:
        """Record the keys whose rows are now in these frames, which stay pinned."""
        self.keys[frames], self._heat[frames] = keys, PINNED


def _grown(values: np.ndarray, size: int) -> np.ndarray:
    grown = memory.zeroed(size * values.itemsize).numpy().view(values.dtype)
    grown[: len(values)] = values
    return grown


class TieredColumn(PagedColumn):
    """A column whose pages hold frames. Only writing brings rows into the cache."""

    def __init__(self, store: "TieredHashTable", column: PagedColumn) -> None:
        super().__init__(column.pages, column.dtype, column.shape)
        self._store = weakref.proxy(store)

    def _transfer(self, rows: Tensor, values: Tensor, write: bool) -> None:
        on_host = values.cpu()
        as_bytes = on_host.view(-1).view(torch.uint8).view(len(rows), self.pages.row_bytes)
        move = self._store.write_bytes if write else self._store.read_bytes
        move(self.pages, rows.cpu(), as_bytes)
        if not (write or values.is_cpu):
            values.copy_(on_host)


class TieredHashTable(HashTable):
    """A `HashTable` with a row cache within a budget, over a backing store."""

    is_tiered = True

    def __init__(
        self, dim: int, dtype: torch.dtype, seed: int, draw: Distribution, tiers: Tiers
    ) -> None:
        self._tiers, self._lock = tiers, Lock()
        self._slots: list[weakref.ref[PagedColumn]] = []
        super().__init__(dim, dtype, seed, draw)
        self.header["tiered"] = True
        self._locations = self._follow(PagedColumn(Pages(8), torch.int64))

    @property
    def index_bytes(self) -> int:
        """The bytes of the keys, counts and index, which are outside the budget."""
        return super().nbytes

    @property
    def nbytes(self) -> int:
        frame_bytes = self.backing.record_bytes - _KEY_BYTES + _BYTES_PER_FRAME
        return self.index_bytes + self._cache.count * frame_bytes

    def clear(self) -> None:
        super().clear()
        self._adopt(*self._lay_out(self._wide_columns(), self.device))

    def move_to(self, device: torch.device) -> None:
        columns = self._wide_columns()
        self._rewrite(columns, device)  # No row is left in a frame.
        frames = [column.pages.copy_to(device, 0) for column in columns]
        super().move_to(device)
        for column, pages in zip(columns, frames, strict=True):
            column.pages.become(pages)
        self._link()

    def attach(self, shape: tuple[int, ...], fill: float) -> PagedColumn:
        column = self._new_column(torch.float32, shape, fill)
        self._rewrite([*self._wide_columns(), column], self.device)
        self._slots.append(weakref.ref(column))
        self.note_all_changed()
        return column

    def convert(self, dtype: torch.dtype) -> None:
        column = self._new_column(dtype, (self.dim,))
        self._rewrite([column, *self._wide_columns()[1:]], self.device)
        self.columns["weight"] = column
        self._link()
        self.note_all_changed()

    def write(self, columns: dict[str, Tensor]) -> None:
        """As a `HashTable`'s. If the disk fills up, nothing changes."""
        rows = self.find(columns["key"])
        staying = rows != NO_ROW
        slots = {slot: slot.gather(rows[staying]) for slot in self._wide_columns()[1:]}
        with self.replacing():
            super().write(columns)
            rows = self.find(columns["key"][staying])
            for slot, values in slots.items():
                slot.scatter(rows, values)

    def resident(self, rows: Tensor) -> Tensor:
        if not rows.is_cpu:  # On a GPU, a key that several ranks ask for is listed for each.
            distinct, inverse = rows.unique(return_inverse=True)
            return self.resident(distinct.cpu()).to(rows.device)[inverse]
        with self._lock:
            if len(columns := self._wide_columns()) < len(self._offsets):
                self._rewrite(columns, self.device)  # An optimizer is gone.
            present = rows.numpy() != NO_ROW
            frames = np.full(len(rows), NO_ROW)
            frames[present] = self._fetch(rows.numpy()[present])
        return torch.from_numpy(frames)

    def read_bytes(self, pages: Pages, rows: Tensor, target: Tensor) -> None:
        """Copy one column of these rows into `target`, from whichever tier has them."""
        with self._lock:
            for chunk in self._chunks(len(rows)):
                locations = self._locations.gather(rows[chunk]).numpy()
                cold, hot = locations <= _BLANK, locations > _BLANK
                span = self._offsets[pages], pages.row_bytes
                values = target[chunk].numpy()
                values[cold] = self._load(rows[chunk].numpy()[cold], locations[cold], *span).numpy()
                values[hot] = self._pack(locations[hot] - 1, {pages: 0}, pages.row_bytes).numpy()

    def write_bytes(self, pages: Pages, rows: Tensor, source: Tensor) -> None:
        """Bring these rows into the cache, and overwrite one column of them."""
        with self._lock:
            for chunk in self._chunks(len(rows)):
                frames = torch.from_numpy(self._fetch(rows[chunk].numpy()))
                pages.transfer(0, pages.row_bytes, frames, source[chunk], write=True)

    def note_leaving(self, rows: Tensor) -> None:
        super().note_leaving(rows)
        locations = self._locations.gather(rows).cpu().numpy()
        self._cache.free(locations[locations > _BLANK] - 1)
        self.backing.release(~locations[locations < _BLANK])

    def _fetch(self, rows: np.ndarray) -> np.ndarray:
        """Bring distinct rows into the cache, all at once, and return their frames."""
        if len(rows) > self._cache.limit:
            option, _ = self._tiers.budget_on(self.device)
            warnings.warn(
                f"one step touches more rows of a table than its {option} holds, so the table "
                "takes more memory than that",
                stacklevel=1,
            )
            self._cache.limit = len(rows)
        locations = self._locations.gather(torch.from_numpy(rows)).numpy()
        self._cache.use(locations[locations > _BLANK] - 1)
        missing = (locations <= _BLANK).nonzero()[0]
        try:
            for chunk in self._chunks(len(missing)):
                at = missing[chunk]
                locations[at] = self._promote(rows[at], locations[at]) + 1
        finally:
            self._cache.unpin(locations[locations > _BLANK] - 1)
        while segment := self.backing.segment_to_compact():
            self._compact(*segment)
        return locations - 1

    def _promote(self, rows: np.ndarray, locations: np.ndarray) -> np.ndarray:
        records = self._load(rows, locations, 0, self.backing.record_bytes)
        frames, occupied = self._cache.take(len(rows))
        try:
            for pages in self._offsets:
                pages.reserve(self._cache.count)
            self._demote(occupied)
        except BaseException:
            self._cache.unpin(frames)
            raise
        for pages, offset in self._offsets.items():
            piece = records[:, offset : offset + pages.row_bytes]
            pages.transfer(0, pages.row_bytes, torch.from_numpy(frames), piece, write=True)
        self._cache.assign(frames, self.columns["key"].gather(torch.from_numpy(rows)).numpy())
        self._locations.scatter(torch.from_numpy(rows), torch.from_numpy(frames + 1))
        self.backing.release(~locations[locations < _BLANK])
        return frames

    def _demote(self, frames: np.ndarray) -> None:
        keys = self._cache.keys[frames]
        records = self._pack(frames, self._offsets, self.backing.record_bytes)
        _keys_in(records)[:] = keys
        places = self.backing.append(records)
        self._locations.scatter(self.find(torch.from_numpy(keys)), torch.from_numpy(~places))

    def _compact(self, places: np.ndarray, records: Tensor) -> None:
        rows = self.find(torch.from_numpy(_keys_in(records).copy()))
        locations = self._locations.gather(rows.clamp(min=0)).numpy()
        live = (rows.numpy() != NO_ROW) & (locations == ~places)
        moved = self.backing.append(torch.from_numpy(records.numpy()[live]))
        self._locations.scatter(rows[torch.from_numpy(live)], torch.from_numpy(~moved))
        self.backing.release(places[live])

    def _load(self, rows: np.ndarray, locations: np.ndarray, offset: int, size: int) -> Tensor:
        """Bytes `offset` to `offset + size` of the records of rows that are in no frame."""
        blank = locations == _BLANK
        stored = self.backing.read(~locations[~blank], offset, size)
        if not blank.any():
            return stored
        keys = self.columns["key"].gather(torch.from_numpy(rows[blank]))
        drawn = np.empty((len(keys), self.backing.record_bytes), np.uint8)
        draw_rows(len(keys), self.address, keys, drawn.ctypes.data + _KEY_BYTES, drawn.shape[1])
        for pages, start in list(self._offsets.items())[1:]:
            drawn[:, start : start + pages.row_bytes].view(np.float32)[:] = pages.fill
        pieces = np.empty((len(rows), size), np.uint8)
        pieces[blank], pieces[~blank] = drawn[:, offset : offset + size], stored.numpy()
        return torch.from_numpy(pieces)

    def _pack(self, frames: np.ndarray, offsets: dict[Pages, int], size: int) -> Tensor:
        records = torch.empty((len(frames), size), dtype=torch.uint8, device="cpu")
        for pages, offset in offsets.items():
            piece = records[:, offset : offset + pages.row_bytes]
            pages.transfer(0, pages.row_bytes, torch.from_numpy(frames), piece, write=False)
        return records

    def _rewrite(self, columns: list[PagedColumn], device: torch.device) -> None:
        """Move every row to a new backing store with these columns. On failure nothing changes."""
        with self._lock:
            offsets, backing, cache, chunk_rows = self._lay_out(columns, device)
            locations = torch.empty(len(self), dtype=torch.int64, device=CPU)
            for rows in self.row_blocks(chunk_rows):
                records = rows.new_empty((len(rows), backing.record_bytes), dtype=torch.uint8)
                _keys_in(records)[:] = self.columns["key"].gather(rows).numpy()
                for column, start in zip(columns, offsets.values(), strict=True):
                    if column is columns[0]:
                        values = self.columns["weight"].gather(rows).to(column.dtype)
                    elif column.pages in self._offsets:
                        values = column.gather(rows)
                    else:
                        shape = len(rows), *column.shape
                        values = rows.new_full(shape, column.pages.fill, dtype=torch.float32)
                    piece = values.view(len(rows), -1).view(torch.uint8)
                    records[:, start : start + piece.shape[1]] = piece
                locations[rows] = torch.from_numpy(~backing.append(records))
            for rows in self.row_blocks():
                self._locations.scatter(rows, locations[rows])
            self._adopt(offsets, backing, cache, chunk_rows)

    def _lay_out(
        self, columns: list[PagedColumn], device: torch.device
    ) -> tuple[dict[Pages, int], DiskStore | HostStore, RowCache, int]:
        offsets, size = {}, _KEY_BYTES
        for column in columns:
            offsets[column.pages], size = size, size + column.pages.row_bytes
        folder, (_, budget) = self._tiers.disk_folder, self._tiers.budget_on(device)
        most = _MOST_CHUNK_BYTES if device == CPU else _MOST_GPU_CHUNK_BYTES
        chunk_rows = max(min(budget // 32, most) // size, 16)
        # Rows on their way in and out count against the budget too, as does a fetch's bookkeeping.
        for_frames = budget * 9 // 10 - 4 * chunk_rows * size
        limit = for_frames // (size - _KEY_BYTES + _BYTES_PER_FRAME)
        backing = HostStore(size) if folder is None else DiskStore(folder, size, chunk_rows)
        return offsets, backing, RowCache(max(limit, chunk_rows)), chunk_rows

    def _adopt(
        self,
        offsets: dict[Pages, int],
        backing: DiskStore | HostStore,
        cache: RowCache,
        chunk_rows: int,
    ) -> None:
        self._offsets, self.backing, self._cache, self._chunk_rows = (
            offsets,
            backing,
            cache,
            chunk_rows,
        )
        for pages in offsets:
            pages.clear()

    def _chunks(self, size: int) -> Iterator[slice]:
        return (slice(at, at + self._chunk_rows) for at in range(0, size, self._chunk_rows))

    def _wide_columns(self) -> list[PagedColumn]:
        return [self.columns["weight"], *(c for slot in self._slots if (c := slot()) is not None)]

    def _new_column(
        self, dtype: torch.dtype, shape: tuple[int, ...], fill: float = 0
    ) -> PagedColumn:
        return TieredColumn(self, super()._new_column(dtype, shape, fill))

    def _owned_pages(self) -> list[Pages]:
        return [*self._row_pages(), *self._offsets]

    def _row_pages(self) -> list[Pages]:
        return [self._entries, *(pages for _, pages in self._extras)]

    def __reduce__(self) -> tuple[Any, ...]:
        _, arguments, state = super().__reduce__()
        return TieredHashTable, (*arguments, self._tiers), state


def _keys_in(records: Tensor) -> np.ndarray:
    return records.numpy()[:, :_KEY_BYTES].view(np.int64)[:, 0]
