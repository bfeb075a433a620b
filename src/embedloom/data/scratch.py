"""Temporary files for data that cannot be read in shuffled order where it is.

They have no name, so they vanish with the process however it ends.
"""

import math
import os
import shutil
import tempfile
import weakref
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from embedloom.data.batch import Batch

_MOST_BYTES = 32 << 30


def room() -> int:
    """Returns how many bytes one temporary file may take: a rank's part of a third of the disk."""
    try:
        free = shutil.disk_usage(tempfile.gettempdir()).free
    except OSError:
        return 0
    return min(_MOST_BYTES, free // 3 // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


class Scratch:
    """A temporary file that one thread appends to, while any may read.

    Raises:
        OSError: The disk is full.
    """

    def __init__(self) -> None:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        self.descriptor, self.size = file.fileno(), 0

    def append(self, data: Any) -> None:
        """Writes a contiguous buffer at the end."""
        rest = np.frombuffer(data, np.uint8)
        while len(rest):
            written = os.pwrite(self.descriptor, rest.data, self.size)
            self.size, rest = self.size + written, rest[written:]

    def truncate(self, size: int) -> None:
        """Gives back all but the first `size` bytes."""
        os.ftruncate(self.descriptor, size)
        self.size = size

    def read(self, offset: int, size: int) -> np.ndarray:
        """Returns a writable copy of some bytes."""
        data = np.empty(size, np.uint8)
        os.preadv(self.descriptor, [data.data], offset)
        return data


class BatchStore:
    """Numbered batches of one schema, in a temporary file."""

    def __init__(self) -> None:
        self._file = Scratch()
        self._places: dict[int, tuple[int, list[tuple[int, ...]], int]] = {}

    def put(self, number: int, batch: Batch) -> None:
        """Stores a batch."""
        offset, shapes = self._file.size, []

        def write(tensor: torch.Tensor) -> torch.Tensor:
            shapes.append(tuple(tensor.shape))
            self._file.append(np.ascontiguousarray(tensor.numpy()).reshape(-1))
            self._file.size += -self._file.size % 8
            return tensor

        if not self._places:
            self._empty = batch.take(np.empty(0, np.int64))
        batch.map(write)
        if batch.kept is not None:
            with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.kept.schema) as writer:
                writer.write_table(batch.kept)
            self._file.append(sink.getvalue())
            self._file.size += -self._file.size % 8
        self._places[number] = offset, shapes, self._file.size - offset

    def get(self, number: int) -> Batch:
        """Returns a copy of a stored batch."""
        offset, shapes, size = self._places[number]
        data, next_shape = self._file.read(offset, size), iter(shapes)

        def read(empty: torch.Tensor) -> torch.Tensor:
            nonlocal data
            shape = next(next_shape)
            values = np.frombuffer(data, empty.numpy().dtype, math.prod(shape))
            data = data[values.nbytes + -values.nbytes % 8 :]
            return torch.from_numpy(values.reshape(shape))

        batch = self._empty.map(read)
        if batch.kept is not None:
            batch.kept = pa.ipc.open_stream(pa.py_buffer(data)).read_all()
        return batch
