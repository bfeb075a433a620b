"""Records of one size in host memory: the tier below a GPU."""

import numpy as np
import torch
from torch import Tensor

from embedloom.tables.columns import Pages


class HostLog:
    """Serves a `TieredStore` as a `Log` does. A released place is used again, so none is wasted."""

    def __init__(self, record_bytes: int) -> None:
        self.record_bytes = record_bytes
        self._pages, self._size = Pages(record_bytes), 0
        self._free: list[np.ndarray] = []

    @property
    def nbytes(self) -> int:
        return self._size * self.record_bytes

    def append(self, records: Tensor) -> np.ndarray:
        self._pages.reserve(self._size + len(records))
        parts, lacking = [], len(records)
        while lacking and self._free:
            free = self._free.pop()
            parts.append(free[:lacking])
            self.release(free[lacking:])
            lacking -= len(parts[-1])
        places = np.concatenate([*parts, np.arange(self._size, self._size + lacking)])
        self._size += lacking
        self._pages.transfer(0, self.record_bytes, torch.from_numpy(places), records, write=True)
        return places

    def read(self, places: np.ndarray, offset: int, size: int) -> Tensor:
        """Bytes `offset` to `offset + size` of these records."""
        pieces = torch.empty((len(places), size), dtype=torch.uint8, device="cpu")
        self._pages.transfer(offset, size, torch.from_numpy(places), pieces, write=False)
        return pieces

    def release(self, places: np.ndarray) -> None:
        if len(places):
            self._free.append(places)

    def wasteful_segment(self) -> tuple[np.ndarray, Tensor] | None:
        return None
