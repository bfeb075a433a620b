"""An index of where a source's rows are, by which any piece of them is read without the rest."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Collection, Generator, Iterator
from typing import Any, TypeVar

import numpy as np

from embedloom.data import scratch
from embedloom.data.chunks import Chunk
from embedloom.data.formats import ChunkReader, Decode
from embedloom.data.formats.base import Scanned, numbered
from embedloom.data.limits import CHUNK_BYTES, chunk_rows
from embedloom.data.parts import Part, divide, map_parts
from embedloom.data.prefetch import Workers
from embedloom.data.sources import DataSource
from embedloom.distributed.collectives import Group

Item = TypeVar("Item")

# These decide the order of an epoch, so changing one changes what a resumed run reads.
_PIECES_PER_WINDOW = 256
_FEWEST_PIECE_ROWS = 64
_PIECE_BYTES = 512 << 10
_BYTES_PER_ROW = 512
_PIECES_PER_PART = 8


class Index:
    """The pieces of all of a source's files, in order. Making one is collective.

    The ranks divide the files among them, and the bytes of a large one. To find the pieces, text
    and TFRecords are searched for the ends of rows. No value is decoded.

    Args:
        source: The files.
        shuffle_rows: The most rows in a shuffle window, which decides the size of a piece.
        check: Takes a file's reader, and returns warnings or raises.
        group: The ranks that make this index together.

    Attributes:
        rows: The rows in each piece, bad ones included.
        sizes: The bytes in each piece, once it is decompressed.
        starts: The number of each piece's first row among all rows, and then their total.
        files: The position in `source.splits` of each piece's file.
        window_rows: How many rows to shuffle together: fewer than `shuffle_rows` if they are large.

    Raises:
        InputError: A file is damaged, or `check` raised.
    """

    def __init__(
        self,
        source: DataSource,
        shuffle_rows: int,
        check: Callable[[ChunkReader], list[str]],
        group: Group,
    ) -> None:
        self._source, self._readers = source, dict[int, ChunkReader]()
        self._lock, self._process = threading.Lock(), -1
        rows = max(_FEWEST_PIECE_ROWS, shuffle_rows // _PIECES_PER_WINDOW)
        size = max(_PIECE_BYTES, rows * _BYTES_PER_ROW)

        source.check_same(group)
        found = self._scan(rows, size, check, group)
        self._pieces = np.concatenate(found)
        self.files = np.repeat(np.arange(len(found)), [*map(len, found)])
        self.rows, self.sizes = self._pieces["rows"], self._pieces["size"]
        self.starts = np.append(0, self.rows.cumsum())
        fitting = _PIECES_PER_WINDOW * size * int(self.starts[-1]) // max(int(self.sizes.sum()), 1)
        self.window_rows = min(shuffle_rows, fitting)

    def _scan(
        self, rows: int, size: int, check: Callable[[ChunkReader], list[str]], group: Group
    ) -> list[np.ndarray]:
        """Returns each file's pieces. They do not depend on the number of ranks."""

        def scan(part: Part) -> tuple[Scanned | None, str, list[str]]:
            reader = self._reader(part.file)
            found = reader.scan_part(rows, size, part.start, part.stop)
            return found, reader.name, [] if part.start else check(reader)

        sizes = [split.size for split in self._source.splits]
        parts = divide(sizes, _PIECES_PER_PART * size)
        files: list[list[Any]] = [[] for _ in sizes]
        for part, (found, name, warnings) in zip(parts, map_parts(scan, parts, group), strict=True):
            self._source.warn(name, warnings)
            files[part.file].append(found)
        if again := [Part(i, 0, None, sizes[i]) for i, own in enumerate(files) if not all(own)]:
            for part, (found, _, _) in zip(again, map_parts(scan, again, group), strict=True):
                files[part.file] = [found]
        return [*map(_joined, files)]

    def row_numbers(self, pieces: np.ndarray) -> np.ndarray:
        """Returns the numbers, among all rows, of the rows of some pieces."""
        return numbered(self.starts[pieces], self.rows[pieces])

    def begins_file(self, piece: int) -> bool:
        """Returns whether a piece is the first of its file."""
        return bool(self._pieces["row"][piece] == 0)

    def cannot_seek(self, pieces: np.ndarray) -> np.ndarray:
        """Returns those of some pieces that can only be reached through the rows before them."""
        files = self.files[pieces]
        slow = [file for file in np.unique(files).tolist() if not self._reader(file).seeks]
        return pieces[np.isin(files, slow)]

    def read(
        self,
        pieces: np.ndarray,
        wanted: Callable[[ChunkReader], Collection[str]],
        convert: Callable[[ChunkReader, Chunk, np.ndarray], Item],
        workers: Workers,
    ) -> Generator[Item, None, None]:
        """Decodes pieces, as many at a time as make a chunk.

        Args:
            pieces: Their numbers, rising.
            wanted: Gives the columns to decode from a file.
            convert: Takes a chunk with its reader and its pieces. It may run on any thread.
            workers: The threads that decode.

        Yields:
            What `convert` returned, in order.
        """

        def task(reader: ChunkReader, decode: Decode, run: np.ndarray) -> Item:
            return convert(reader, decode(), run)

        def tasks() -> Generator[Callable[[], Item], None, None]:
            by_file = np.split(pieces, np.flatnonzero(np.diff(self.files[pieces])) + 1)
            for own in filter(len, by_file):
                reader = self._reader(int(self.files[own[0]]))
                runs = list(self.runs(own, chunk_rows(len(reader.names))))
                decoders = reader.run_decoders((self._pieces[run] for run in runs), wanted(reader))
                with contextlib.closing(decoders):
                    for decode, run in zip(decoders, runs, strict=True):
                        yield functools.partial(task, reader, decode, run)

        with contextlib.closing(tasks()) as pending:
            yield from workers.map(pending)

    def runs(self, pieces: np.ndarray, most_rows: int) -> Iterator[np.ndarray]:
        """Cuts some pieces into runs of about `most_rows` rows, or fewer if those are large."""
        loads = np.maximum(self.rows[pieces] / most_rows, 2 * self.sizes[pieces] / CHUNK_BYTES)
        yield from np.split(pieces, np.flatnonzero(np.diff((loads.cumsum() - loads) // 1)) + 1)

    def _reader(self, file: int) -> ChunkReader:
        """Opens a file once. A compressed one is unpacked then, as long as there is room."""
        with self._lock:
            if file not in self._readers:
                reader = self._source.open(self._source.splits[file])
                if reader.packed and self._process != os.getpid():  # A fork shares the file.
                    self._room, self._process = scratch.room(), os.getpid()
                    self._unpacked = scratch.Scratch() if self._room else None
                if reader.packed and self._unpacked:
                    reader.unpack(self._unpacked, self._room)
                self._readers[file] = reader
            return self._readers[file]


def _joined(parts: list[Scanned]) -> np.ndarray:
    """Returns a file's pieces, with their rows and lines numbered through all its parts."""
    pieces = np.concatenate([part.pieces for part in parts])
    lines, counts = np.array([(part.lines, len(part.pieces)) for part in parts]).T
    pieces["line"] += np.repeat(lines.cumsum() - lines, counts)
    pieces["row"] = pieces["rows"].cumsum() - pieces["rows"]
    return pieces
