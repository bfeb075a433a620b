"""Per-key values, kept in pages so that a table grows without moving its rows."""

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embedloom import kernels
from embedloom.kernels import CPU, layout, memory
from embedloom.kernels.transfers import send

_PAGE_BYTES = 16 << 20

SAME, CHANGED, NEW = 0.0, 1.0, 2.0
"""The states of a row in a `ChangeTracker`."""


class Pages:
    """Rows of one size. A small first page doubles, and then whole pages are added."""

    def __init__(self, row_bytes: int, fill: float = 0.0, device: torch.device = CPU) -> None:
        self.row_bytes, self.fill, self.device = row_bytes, fill, device
        self.capacity = 0
        self._shift = max(_PAGE_BYTES // row_bytes, 1).bit_length() - 1
        self._pages: list[Tensor] = []
        self._header = torch.empty(layout.PAGES.itemsize, dtype=torch.uint8, device=device)
        self.address = self._header.data_ptr()
        self.reserve(1)

    def reserve(self, rows: int) -> None:
        """Make room for this many rows in all."""
        if rows <= self.capacity:
            return
        page_rows, pages = 1 << self._shift, list(self._pages)
        capacity = min(1 << (rows - 1).bit_length(), page_rows)
        if capacity * self.row_bytes > kernels.on(self.device).MOST_COPIED_BYTES:
            capacity = page_rows
        if self.capacity < capacity:
            first = memory.zeroed(capacity * self.row_bytes, self.device)
            if pages:
                first[: len(pages[0])] = pages[0]
            pages = [first]
        while len(pages) * capacity < rows:
            pages.append(memory.zeroed(page_rows * self.row_bytes, self.device))
        directory = send(np.array([page.data_ptr() for page in pages]), self.device)
        header = directory.data_ptr(), self._shift, self.row_bytes, self.fill
        self._header.data.copy_(send(np.array([header], layout.PAGES).view(np.uint8), self.device))
        self._pages, self._directory, self.capacity = pages, directory, len(pages) * capacity

    def copy_to(self, device: torch.device, rows: int) -> "Pages":
        """Return a copy of the first `rows` rows on another device."""
        copy = Pages(self.row_bytes, self.fill, device)
        copy.reserve(rows)
        for target, source in zip(copy.views(0, rows), self.views(0, rows), strict=True):
            target.copy_(source)
        return copy

    def pinned(self) -> "Pages":
        """Return the present pages under an address that growth, moves and `clear` leave alone."""
        pages = copy.copy(self)
        pages._header = self._header.clone()
        pages.address = pages._header.data_ptr()
        return pages

    def become(self, copy: "Pages") -> None:
        """Take over a copy's memory and address, for all the columns that share these pages."""
        vars(self).update(vars(copy))

    def clear(self) -> None:
        """Start again with new, empty memory."""
        self._pages, self.capacity = [], 0
        self.reserve(1)

    @contextlib.contextmanager
    def restored_on_error(self) -> Iterator[None]:
        """Keep the present pages alive, and undo a `clear` if the block raises."""
        state, header = dict(vars(self)), self._header.clone()
        try:
            yield
        except BaseException:
            vars(self).update(state)
            self._header.data.copy_(header)
            raise

    def views(self, start: int, stop: int) -> list[Tensor]:
        """Return views of the bytes of a range of rows, one per page. They hold until growth."""
        page_rows, size = 1 << self._shift, self.row_bytes
        return [
            self._pages[first >> self._shift][max(start - first, 0) * size : (stop - first) * size]
            for first in range(start - start % page_rows, stop, page_rows)
        ]

    def transfer(self, offset: int, size: int, rows: Tensor, values: Tensor, write: bool) -> None:
        """Copy bytes `offset` to `offset + size` of each row from or to the rows of `values`.

        Both may be on any device. Rows that are on a GPU are not checked against the capacity.
        """
        if not len(rows):
            return
        if rows.is_cpu and not 0 <= rows.numpy().min() <= rows.numpy().max() < self.capacity:
            raise IndexError("row number out of range")
        near = values
        if values.device != self.device:
            near = values.to(self.device) if write else torch.empty_like(values, device=self.device)
        ops = kernels.on(self.device)
        ops.transfer(self.address, offset, size, rows.to(self.device), near, write)
        if near is not values and not write:
            values.copy_(near)


class PagedColumn:
    """One value of a fixed dtype and shape for each row of a hash table."""

    def __init__(
        self, pages: Pages, dtype: torch.dtype, shape: tuple[int, ...] = (), offset: int = 0
    ) -> None:
        self.pages, self.dtype, self.shape = pages, dtype, shape
        self._offset, self._size = offset, math.prod(shape) * dtype.itemsize

    @property
    def device(self) -> torch.device:
        return self.pages.device

    @property
    def value_bytes(self) -> int:
        """The size of one row's value."""
        return self._size

    def gather(self, rows: Tensor, out: Tensor | None = None) -> Tensor:
        """Return the values of these rows, on the device that `rows` is on."""
        shape = (len(rows), *self.shape)
        if out is None:
            out = torch.empty(shape, dtype=self.dtype, device=rows.device)
        elif out.shape != shape or out.dtype != self.dtype or not out.is_contiguous():
            raise ValueError(f"out must be contiguous {self.dtype} of shape {shape}")
        self._transfer(_as_rows(rows), out, write=False)
        return out

    def scatter(self, rows: Tensor, values: Tensor) -> None:
        """Write `values`, converted to the column's dtype, to distinct rows."""
        if values.shape != (len(rows), *self.shape):
            raise ValueError(
                f"expected shape {(len(rows), *self.shape)}, got {tuple(values.shape)}"
            )
        self._transfer(_as_rows(rows), values.detach().to(self.dtype).contiguous(), write=True)

    def read(self, start: int, stop: int) -> Tensor:
        """Return a range of rows on the CPU. A GPU needs room for one block of them only."""
        out = torch.empty((stop - start, *self.shape), dtype=self.dtype, device=CPU)
        block = max(4 * _PAGE_BYTES // self._size, 1)
        for first in range(start, stop, block):
            rows = torch.arange(first, min(first + block, stop), device=CPU)
            self.gather(rows, out[first - start :][:block])
        return out

    def _transfer(self, rows: Tensor, values: Tensor, write: bool) -> None:
        self.pages.transfer(self._offset, self._size, rows, values, write)


def _as_rows(rows: Tensor) -> Tensor:
    return rows.to(torch.int64).reshape(len(rows)).contiguous()


class ChangeTracker:
    """Which keys of a hash table have changed or left since a mark, for deltas.

    Removing `left()` from the table as it was, and writing the rows of `mask()`, gives the table
    as it is. A key that came after the mark is not listed when it leaves, so the list never
    outgrows the table as it was.
    """

    def __init__(self, states: PagedColumn, keys: PagedColumn, label: str) -> None:
        self.label = label
        """What the mark stands for, such as a checkpoint's id."""
        self._states, self._keys = states, keys
        self._left = [torch.empty(0, dtype=torch.int64, device="cpu")]
        self._all_changed = False

    def mask(self, size: int) -> np.ndarray:
        """Return which of the `size` rows are new, or have changed in any column."""
        mask, start = np.ones(size, bool), 0
        for page in () if self._all_changed else self._states.pages.views(0, size):
            states = page.view(torch.float32).cpu().numpy()
            np.not_equal(states, SAME, out=mask[start : start + len(states)])
            start += len(states)
        return mask

    def move_mark(self, label: str, changed: Tensor) -> None:
        """Move the mark to the present, given the numbers of the rows under `mask()`."""
        self._states.scatter(changed, torch.full((len(changed),), SAME, device=changed.device))
        self.label, self._left, self._all_changed = label, [self._left[0].new_empty(0)], False

    def left(self) -> Tensor:
        """Return the keys that were there at the mark and were removed. Some may be back."""
        self._left = [torch.cat([part.cpu() for part in self._left])]
        return self._left[0]

    def note_changed(self, rows: Tensor) -> None:
        """Mark these rows as changed, ignoring -1."""
        pages = self._states.pages
        kernels.on(pages.device).raise_to_one(pages.address, rows.to(pages.device))

    def note_all_changed(self) -> None:
        """Mark every row as changed."""
        self._all_changed = True

    def note_leaving(self, rows: Tensor) -> None:
        """Remember the keys of rows that are about to be removed."""
        old = rows[self._states.gather(rows) != NEW]
        if len(old):
            self._left.append(self._keys.gather(old))


class ChangeTrackers(dict[str, ChangeTracker]):
    """A hash table's trackers, by purpose: checkpoints and a store each keep their own mark.

    A snapshot copies rows when it hears of them, so each note must come before the weights or
    slots change. Counts and times may change first.
    """

    def watch(self, snapshot: Any) -> None:
        """Give the notes to a `Snapshot` too."""
        self["snapshot"] = snapshot

    def unwatch(self) -> None:
        """Undo `watch`. Any thread may call it, which is why the notes go over a copy."""
        self.pop("snapshot", None)

    def note_changed(self, rows: Tensor) -> None:
        for tracker in [*self.values()]:
            tracker.note_changed(rows)

    def note_all_changed(self) -> None:
        for tracker in [*self.values()]:
            tracker.note_all_changed()

    def note_leaving(self, rows: Tensor) -> None:
        for tracker in [*self.values()]:
            tracker.note_leaving(rows)
