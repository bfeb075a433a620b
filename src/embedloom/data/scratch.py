"""Temporary files for data that cannot be read in shuffled order where it is.

They have no name, so they vanish with the process however it ends.
"""

import dataclasses
import itertools
import math
import os
import shutil
import tempfile
import threading
import weakref
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from embedloom.data.batch import Batch, join_tables
from embedloom.kernels.cpu import memory

_MOST_BYTES = 32 << 30


def room() -> int:
    """Returns how many bytes one temporary file may take: a rank's part of a third of the disk."""
    try:
        free = shutil.disk_usage(tempfile.gettempdir()).free
    except OSError:
        return 0
    return min(_MOST_BYTES, free // 3 // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


class Scratch:
    """A temporary file that threads append to and read.

    Raises:
        OSError: The disk is full.
    """

    def __init__(self) -> None:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        self.descriptor, self.size = file.fileno(), 0
        self._lock = threading.Lock()

    def append(self, data: Any) -> int:
        """Writes a contiguous buffer at the end, and returns where it begins."""
        rest = np.frombuffer(data, np.uint8)
        with self._lock:
            start, self.size = self.size, self.size + len(rest)
        written = 0
        while written < len(rest):
            written += os.pwrite(self.descriptor, rest[written:].data, start + written)
        return start

    def truncate(self, size: int) -> None:
        """Gives back all but the first `size` bytes."""
        os.ftruncate(self.descriptor, size)
        self.size = size

    def read(self, spans: np.ndarray) -> np.ndarray:
        """Returns a writable copy of the bytes in some spans, given as rows of start and stop."""
        data, at = memory.empty_array(int(np.diff(spans).sum()), dtype=np.dtype(np.uint8)), 0
        view = data.data
        for start, stop in spans.tolist():
            os.preadv(self.descriptor, [view[at : at + stop - start]], start)
            at += stop - start
        return data


class BatchStore:
    """Numbered pieces of rows of one schema, in a temporary file. Threads may share it."""

    def __init__(self) -> None:
        self._file = Scratch()
        # Each piece's span of the file for each tensor, and then for its kept columns.
        self._spans: dict[int, np.ndarray] = {}
        self._rows: dict[int, int] = {}

    def put(self, numbers: list[int], counts: np.ndarray, batch: Batch) -> None:
        """Stores a batch as pieces that have so many of its rows."""
        self._empty, rows = batch.take(np.empty(0, np.int64)), np.append(0, counts.cumsum())
        arrays = [(tensor.numpy(), rows) for tensor in batch.per_row().values()]
        for name, (keys, offsets) in batch.lists.items():
            bounds = np.append(offsets.numpy(), len(keys))
            arrays += [(keys.numpy(), bounds[rows]), (np.diff(bounds), rows)]
            if name in batch.list_weights:
                arrays.append((batch.list_weights[name].numpy(), bounds[rows]))
        if (kept := batch.kept) is not None:
            parts = [_serialized(kept[start:stop]) for start, stop in itertools.pairwise(rows)]
            joined = np.frombuffer(b"".join(parts), np.uint8)
            arrays.append((joined, np.cumsum([0, *map(len, parts)])))
        places = np.stack(
            [
                self._file.append(np.ascontiguousarray(array).reshape(-1))
                + cuts * array.itemsize * math.prod(array.shape[1:])
                for array, cuts in arrays
            ],
            axis=1,
        )
        self._rows.update(zip(numbers, counts.tolist(), strict=True))
        self._spans.update(zip(numbers, np.stack([places[:-1], places[1:]], axis=2), strict=True))

    def get(self, numbers: list[int]) -> Batch:
        """Returns a copy of the rows of some pieces."""
        spans = iter(np.stack([self._spans[number] for number in numbers], axis=1))
        empty = self._empty

        def read(like: Tensor) -> Tensor:
            return torch.from_numpy(self._file.read(next(spans)).view(like.numpy().dtype))

        flat = {name: read(like) for name, like in empty.per_row().items()}
        batch = dataclasses.replace(empty, lists={}, list_weights={})
        for name, (keys, offsets) in empty.lists.items():
            keys, lengths = read(keys), read(offsets).numpy()
            batch.lists[name] = keys, torch.from_numpy(lengths.cumsum() - lengths)
            if name in empty.list_weights:
                batch.list_weights[name] = read(empty.list_weights[name])
        batch.global_rows = rows = sum(map(self._rows.__getitem__, numbers))
        for name, values in flat.items():
            setattr(batch, name, values.view(rows, *getattr(empty, name).shape[1:]))
        if batch.kept is not None:
            streams = (pa.py_buffer(self._file.read(span[None])) for span in next(spans))
            batch.kept = join_tables([pa.ipc.open_stream(own).read_all() for own in streams])
        return batch


def _serialized(table: pa.Table) -> pa.Buffer:
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()
