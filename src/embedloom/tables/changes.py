"""Which keys of a store have changed or left since a mark, for delta checkpoints."""

import numpy as np
import torch
from torch import Tensor

from embedloom import kernels
from embedloom.tables.columns import Column

SAME, CHANGED, NEW = 0.0, 1.0, 2.0
_BLOCK = 1 << 20


class Changes:
    """Removing `left()` from the store as it was, and writing `mask()`, gives it as it is.

    A key that came after the mark is not listed when it leaves, so the list never outgrows the
    store as it was, however long the stream.
    """

    def __init__(self, states: Column, keys: Column, label: str) -> None:
        self.label = label
        """What the mark stands for, such as a checkpoint's id."""
        self._states, self._keys = states, keys
        self._left = [torch.empty(0, dtype=torch.int64, device="cpu")]
        self._all_changed = False

    def mask(self, size: int) -> np.ndarray:
        """Which of the store's `size` rows are new, or have changed in any column."""
        mask = np.full(size, self._all_changed)
        for start in range(0, size, _BLOCK):
            stop = min(start + _BLOCK, size)
            mask[start:stop] |= self._states.read(start, stop).numpy() != SAME
        return mask

    def left(self) -> Tensor:
        """The distinct keys that were there at the mark and were removed. Some may be back."""
        self._left = [torch.cat([part.cpu() for part in self._left])]
        return self._left[0]

    def note_changed(self, rows: Tensor) -> None:
        """Rows of -1 are passed over."""
        pages = self._states.pages
        kernels.on(pages.device).raise_to_one(pages.address, rows.to(pages.device))

    def note_all_changed(self) -> None:
        self._all_changed = True

    def note_leaving(self, rows: Tensor) -> None:
        old = rows[self._states.gather(rows) != NEW]
        if len(old):
            self._left.append(self._keys.gather(old))
