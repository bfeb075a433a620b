"""Users' events in a temporary file, so that memory does not grow with the log."""

import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from embedloom.storage import explained

BLOCK = 1 << 19
"""About this many events are in memory at a time."""
_BYTES_IN_MEMORY = 32 << 20


class Records:
    """An array that moves to the temporary folder once it is large. It is for one thread."""

    def __init__(self, dtype: np.dtype, length: int = 0) -> None:
        self.dtype, self._length = dtype, length
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.truncate(length * dtype.itemsize)

    def __len__(self) -> int:
        return self._length

    def append(self, values: np.ndarray) -> None:
        self.write(self._length, values)

    def write(self, start: int, values: np.ndarray) -> None:
        with explained(f"keep the log in {tempfile.gettempdir()}, which TMPDIR can change"):
            self._file.seek(start * self.dtype.itemsize)
            self._file.write(values.view(np.uint8).data)
        self._length = max(self._length, start + len(values))

    def read(self, starts: np.ndarray | int, stops: np.ndarray | int) -> np.ndarray:
        """Return one range, or several end to end."""
        size = self.dtype.itemsize
        lengths = np.atleast_1d(stops - starts) * size
        out = np.empty(lengths.sum(), np.uint8)
        rest = out.data
        for start, length in zip(np.atleast_1d(starts).tolist(), lengths.tolist(), strict=True):
            self._file.seek(start * size)
            self._file.readinto(rest[:length])
            rest = rest[length:]
        return out.view(self.dtype)


@dataclass(frozen=True)
class Sequences:
    """User u has the records from `bounds[u]` to `bounds[u + 1]`, oldest first."""

    records: Records
    bounds: np.ndarray

    def blocks(self) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Yield some whole users at a time: their numbers, records, and bounds in those records."""
        for users in block_slices(self.bounds):
            bounds = self.bounds[users.start : users.stop + 1]
            yield users, self.records.read(bounds[0], bounds[-1]), bounds - bounds[0]


def block_slices(bounds: np.ndarray) -> list[slice]:
    """Cut users into runs of about `BLOCK` events."""
    users = len(bounds) - 1
    starts = np.unique(bounds.searchsorted(np.arange(0, bounds[-1] + 1, BLOCK)))
    starts = starts[starts < users].tolist()
    return list(map(slice, starts, [*starts[1:], users]))
