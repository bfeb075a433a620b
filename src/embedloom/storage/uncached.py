"""Writing and reading large files past the page cache, where the file system allows it.

Filling the cache takes several times the CPU time of the transfer itself, and for a checkpoint it
takes as much memory as the tables have.
"""

import contextlib
import errno
import fcntl
import mmap
import os
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from embedloom.storage.files import FileReader

LARGE_BYTES = 16 << 20
"""A smaller file is not worth it."""

_BLOCK_BYTES = 4 << 20
_DIRECT = getattr(os, "O_DIRECT", 0)


class UncachedWriter:
    """Writes whole blocks of an empty file straight to the disk. `flush` writes the rest."""

    def __init__(self, stream: BinaryIO) -> None:
        self._descriptor, self._block, self._filled = stream.fileno(), _new_block(), 0
        _set_direct(self._descriptor, True)

    def write(self, buffer: Any) -> None:
        """Append a contiguous buffer."""
        data = np.frombuffer(buffer, np.uint8)
        while size := min(len(data), len(self._block) - self._filled):
            self._block[self._filled : self._filled + size], data = data[:size], data[size:]
            self._filled += size
            if self._filled == len(self._block):
                self._write_block()

    def flush(self) -> None:
        """End the file. Its last part is not a whole block, so it goes through the cache."""
        _set_direct(self._descriptor, False)
        self._write_block()

    def _write_block(self) -> None:
        data, self._filled = self._block[: self._filled], 0
        while len(data):
            data = data[_transfer(self._descriptor, os.write, data) :]


class UncachedReader(FileReader):
    """Reads a block at a time straight from the disk, for one thread that goes front to back."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._block, self._span = _new_block(), range(0)
        _set_direct(self._descriptor, True)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        target = np.frombuffer(buffer, np.uint8)
        while len(target):
            if offset not in self._span:
                start = offset - offset % len(self._block)
                size = _transfer(self._descriptor, os.preadv, [self._block], start)
                self._span = range(start, start + size)
                if offset not in self._span:
                    raise self._cut_off()
            data = self._block[offset - self._span.start : len(self._span)][: len(target)]
            target[: len(data)] = data
            target, offset = target[len(data) :], offset + len(data)


def open_for_one_pass(path: Path, size: int) -> FileReader:
    """Return a reader that goes past the cache, if the file is large and is not in the cache."""
    if size >= LARGE_BYTES and hasattr(os, "RWF_NOWAIT"):
        with path.open("rb", buffering=0) as stream, contextlib.suppress(OSError):
            try:
                os.preadv(stream.fileno(), [bytearray(1)], size // 2, os.RWF_NOWAIT)
            except BlockingIOError:
                return UncachedReader(path)
    return FileReader(path)


def _new_block() -> np.ndarray:
    """A mapping, since the disk needs memory that starts at a page."""
    memory = mmap.mmap(-1, _BLOCK_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # The system may have no huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def _set_direct(descriptor: int, direct: bool) -> None:
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~_DIRECT
    with contextlib.suppress(OSError):  # Some file systems have only the cache.
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | _DIRECT * direct)


def _transfer(descriptor: int, call: Any, *arguments: Any) -> int:
    """Others refuse only the transfer, as all do after one that was cut short."""
    try:
        return call(descriptor, *arguments)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    _set_direct(descriptor, False)
    return call(descriptor, *arguments)
