"""The places in memory for the hot rows of a store on disk."""

import numpy as np

from embedloom.kernels.cpu import memory
from embedloom.kernels.cpu.frames import FREE, HOTTEST, PINNED, choose_frames

BYTES_PER_FRAME = 9


class Frames:
    """Knows each frame's key and how much it is used. A row that is used once goes first."""

    def __init__(self, limit: int) -> None:
        self.limit, self.count, self._hand = limit, 0, 0
        self.keys = np.empty(0, np.int64)
        self._heat = np.empty(0, np.uint8)

    def use(self, frames: np.ndarray) -> None:
        """Warm these frames, and keep them until `unpin`."""
        self._heat[frames] = np.minimum(self._heat[frames] + 1, HOTTEST) | PINNED

    def unpin(self, frames: np.ndarray) -> None:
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
        self._heat[frames] = FREE

    def give(self, frames: np.ndarray, keys: np.ndarray) -> None:
        self.keys[frames], self._heat[frames] = keys, PINNED


def _grown(values: np.ndarray, size: int) -> np.ndarray:
    grown = memory.zeroed(size * values.itemsize).numpy().view(values.dtype)
    grown[: len(values)] = values
    return grown
