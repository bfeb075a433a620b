"""Where a tiered table keeps the rows that are not in its cache: on disk, or in host memory."""

import os
import tempfile
import time
import weakref
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from embedloom.errors import InputError
from embedloom.kernels.cpu.frames import read_pieces
from embedloom.tables.columns import Pages

_SLOW_READ_SECONDS = 15e-6
_CAN_ADVISE = hasattr(os, "posix_fadvise")


class DiskStore:
    """Records in a log-structured scratch file, so that writes are sequential.

    The file is a row of segments. One is filled at a time, and used again once it is empty. The
    file has no name, so ranks can share a folder and a killed job leaves nothing behind. A failed
    read or write raises `InputError`.
    """

    def __init__(self, folder: Path, record_bytes: int, segment_records: int) -> None:
        self.record_bytes, self._folder, self._per_segment = record_bytes, folder, segment_records
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                self._file = os.dup(file.fileno())
        except OSError as error:
            raise self._failure("write", error) from None
        weakref.finalize(self, os.close, self._file)
        if _CAN_ADVISE:
            os.posix_fadvise(self._file, 0, 0, os.POSIX_FADV_RANDOM)
        self._process = os.getpid()
        self._live = np.zeros(1, np.int64)
        self._head = self._filled = 0
        self._reads_are_slow = False

    @property
    def nbytes(self) -> int:
        """The size of the file."""
        return os.fstat(self._file).st_size

    def fileno(self) -> int:
        return self._file

    def append(self, records: Tensor) -> np.ndarray:
        """Write at most a segment's worth, and return their places. On failure nothing changes."""
        self._check_process()
        room, spare = self._per_segment - self._filled, self._head
        if len(records) > room:
            empty = [s for s in (self._live == 0).nonzero()[0][:2].tolist() if s != self._head]
            spare = empty[0] if empty else len(self._live)
        places = np.arange(len(records)) + self._head * self._per_segment + self._filled
        places[room:] = np.arange(len(places[room:])) + spare * self._per_segment
        for start, part in (0, records[:room]), (room, records[room:]):
            if len(part):
                self._write(part.numpy().reshape(-1).data, int(places[start]) * self.record_bytes)
        if spare == len(self._live):
            self._live = np.append(self._live, 0)
        np.add.at(self._live, places // self._per_segment, 1)
        self._filled += len(records) - (self._per_segment if spare != self._head else 0)
        self._head = spare
        return places

    def read(self, places: np.ndarray, offset: int, size: int) -> Tensor:
        """Return bytes `offset` to `offset + size` of these records."""
        self._check_process()
        positions, started = places * self.record_bytes + offset, time.perf_counter()
        if self._reads_are_slow:  # They reach the disk, so queue them all before waiting for one.
            for position in positions.tolist():
                os.posix_fadvise(self._file, position, size, os.POSIX_FADV_WILLNEED)
        pieces = torch.empty((len(places), size), dtype=torch.uint8, device="cpu")
        results = np.empty_like(positions)
        read_pieces(len(places), self._file, positions, size, pieces.data_ptr(), results)
        if len(places) > 100:
            each = (time.perf_counter() - started) / len(places)
            limit = _SLOW_READ_SECONDS / (4 if self._reads_are_slow else 1)
            self._reads_are_slow = _CAN_ADVISE and each > limit
        for failed in (results != size).nonzero()[0].tolist():
            self._read_into(pieces[failed], int(positions[failed]))
        return pieces

    def release(self, places: np.ndarray) -> None:
        """Mark these records as dead."""
        np.subtract.at(self._live, places // self._per_segment, 1)

    def segment_to_compact(self) -> tuple[np.ndarray, Tensor] | None:
        """Return the emptiest segment's places and records, if most of the used space is dead."""
        in_use = self._live.nonzero()[0]
        in_use = in_use[in_use != self._head]
        if (len(in_use) - 2) * self._per_segment <= 2 * self._live.sum():
            return None
        first = int(in_use[self._live[in_use].argmin()]) * self._per_segment
        shape = self._per_segment, self.record_bytes
        records = torch.empty(shape, dtype=torch.uint8, device="cpu")
        self._read_into(records, first * self.record_bytes)
        return np.arange(first, first + self._per_segment), records

    def _write(self, data: memoryview, position: int) -> None:
        try:
            while data:
                written = os.pwrite(self._file, data, position)
                data, position = data[written:], position + written
        except OSError as error:
            raise self._failure("write", error) from None

    def _read_into(self, target: Tensor, position: int) -> None:
        try:
            if os.preadv(self._file, [target.numpy().reshape(-1).data], position) != target.nbytes:
                raise OSError(0, "The file is cut short")
        except OSError as error:
            raise self._failure("read", error) from None

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise InputError("a table on disk cannot be used in a forked process")

    def _failure(self, verb: str, error: OSError) -> InputError:
        return InputError(f"cannot {verb} a table's rows in {self._folder}: {error.strerror}")


class HostStore:
    """Records in host memory, with `DiskStore`'s methods. A released place is used again."""

    def __init__(self, record_bytes: int) -> None:
        self.record_bytes = record_bytes
        self._pages, self._size = Pages(record_bytes), 0
        self._free: list[np.ndarray] = []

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
        pieces = torch.empty((len(places), size), dtype=torch.uint8, device="cpu")
        self._pages.transfer(offset, size, torch.from_numpy(places), pieces, write=False)
        return pieces

    def release(self, places: np.ndarray) -> None:
        if len(places):
            self._free.append(places)

    def segment_to_compact(self) -> tuple[np.ndarray, Tensor] | None:
        return None
