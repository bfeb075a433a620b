"""Per-key values, kept in pages so that a table grows without moving its rows."""

import math

import numpy as np
import torch
from torch import Tensor

from embedloom.kernels import layout
from embedloom.kernels.cpu import memory
from embedloom.kernels.cpu.rows import transfer

_PAGE_BYTES = 16 << 20
_MOST_COPIED_BYTES = 512 << 10


class Pages:
    """Rows of one size. A small first page doubles; whole pages take memory as they fill."""

    def __init__(self, row_bytes: int, fill: float = 0.0) -> None:
        self.row_bytes, self.fill = row_bytes, fill
        self.capacity = 0
        self._shift = max(_PAGE_BYTES // row_bytes, 1).bit_length() - 1
        self._pages: list[Tensor] = []
        self._header = np.array([(0, self._shift, row_bytes, fill)], layout.PAGES)
        self.address = self._header.ctypes.data
        self.reserve(1)

    def reserve(self, rows: int) -> None:
        if rows <= self.capacity:
            return
        page_rows, pages = 1 << self._shift, list(self._pages)
        capacity = min(1 << (rows - 1).bit_length(), page_rows)
        if capacity * self.row_bytes > _MOST_COPIED_BYTES:
            capacity = page_rows
        if self.capacity < capacity:
            first = memory.zeroed(capacity * self.row_bytes)
            if pages:
                first[: len(pages[0])] = pages[0]
            pages = [first]
        while len(pages) * capacity < rows:
            pages.append(memory.zeroed(page_rows * self.row_bytes))
        self._directory = np.array([page.data_ptr() for page in pages], np.int64)
        self._header["directory"] = self._directory.ctypes.data
        self._pages, self.capacity = pages, len(pages) * capacity

    def clear(self) -> None:
        self._pages, self.capacity = [], 0
        self.reserve(1)

    def views(self, start: int, stop: int) -> list[Tensor]:
        """The bytes of a range of rows themselves, page by page. Growth may leave them stale."""
        page_rows, size = 1 << self._shift, self.row_bytes
        return [
            self._pages[first >> self._shift][max(start - first, 0) * size : (stop - first) * size]
            for first in range(start - start % page_rows, stop, page_rows)
        ]

    def transfer(self, offset: int, size: int, rows: Tensor, values: Tensor, write: bool) -> None:
        """Copy bytes `offset` to `offset + size` of each row from or to the rows of `values`."""
        numbers, stride = rows.numpy(), values.stride(0) * values.itemsize
        if len(numbers) and not 0 <= numbers.min() <= numbers.max() < self.capacity:
            raise IndexError("row number out of range")
        transfer(
            len(numbers), self.address, offset, size, numbers, values.data_ptr(), stride, write
        )


class Column:
    """One value of a fixed dtype and shape for each row of a store."""

    device = torch.device("cpu")

    def __init__(
        self, pages: Pages, dtype: torch.dtype, shape: tuple[int, ...] = (), offset: int = 0
    ) -> None:
        self.pages, self.dtype, self.shape = pages, dtype, shape
        self._offset, self._size = offset, math.prod(shape) * dtype.itemsize

    def gather(self, rows: Tensor, out: Tensor | None = None) -> Tensor:
        shape = (len(rows), *self.shape)
        if out is None:
            out = torch.empty(shape, dtype=self.dtype, device=self.device)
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
        values = values.detach().to(self.device, self.dtype).contiguous()
        self._transfer(_as_rows(rows), values, write=True)

    def read(self, start: int, stop: int) -> Tensor:
        return self.gather(torch.arange(start, stop, device=self.device))

    def _transfer(self, rows: Tensor, values: Tensor, write: bool) -> None:
        self.pages.transfer(self._offset, self._size, rows, values, write)


def _as_rows(rows: Tensor) -> Tensor:
    return rows.to(torch.int64).reshape(len(rows)).contiguous()
