"""Files that are a stream of rows: decompression, text decoding, and reading pieces of them."""

import codecs
import contextlib
import copy
import functools
import json
import os
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from isal import igzip
from pyarrow import fs

from embedloom.data.chunks import Chunk
from embedloom.data.config import ReadConfig
from embedloom.data.formats.base import PIECE, Decode, FormatReader, Hints, InputFile, Scanned
from embedloom.data.limits import BLOCK_BYTES, MAX_LINE_BYTES, chunk_rows
from embedloom.data.scratch import Scratch
from embedloom.errors import InputError

HEAD_BYTES = 256 << 10
NOT_UTF8 = "the text is not UTF-8; set data.encoding (Windows often uses cp1252)"

_REQUESTS = 16
"""How many ranges a thread asks an object store for at once."""
_SEARCHED_BYTES = 16 << 10, 256 << 10, 2 << 20
"""How far to look for the start of a row, in each attempt."""
_LATER_LINE = 1 << 40
"""Stands for the number of a later part's first line, so that none is taken for a header."""


class Starts(NamedTuple):
    """Where some consecutive lines or records begin."""

    offsets: np.ndarray
    """In the decompressed stream, with one more for where the last ends."""
    lines: np.ndarray
    next_line: int
    rows: np.ndarray | None = None
    """How many rows each holds. By default, one."""


def decompressed(source: pa.NativeFile, compression: str | None) -> pa.NativeFile:
    """Returns the stream within a file."""
    if compression == "gzip":  # ISA-L inflates over twice as fast as the zlib in Arrow.
        return pa.input_stream(igzip.IGzipFile(fileobj=source), None)
    return pa.input_stream(source, "gzip" if compression == "zlib" else compression)


class StreamReader(FormatReader):
    """A reader of lines or records. It seeks in a plain file, or in an unpacked copy of another."""

    def __init__(self, file: InputFile, hints: Hints, compression: str | None) -> None:
        self._compression = compression
        self._copy: tuple[Scratch, int, int] | None = None
        """The temporary file that holds the unpacked stream, with its start and end there."""
        self._part: tuple[int, int] | None = None
        """In a copy that scans a part of the file: the start and end of that."""
        self._first_line, self._has_end = 1, True
        super().__init__(file, hints)
        self.packed = self._first_byte is None

    @abstractmethod
    def _starts(self) -> Iterator[Starts]:
        """Finds every line or record that `_decoders` would make rows of."""

    @abstractmethod
    def _row_start(self, data: bytes) -> int:
        """Returns where a line or record first seems to begin in bytes from anywhere, or -1."""

    @abstractmethod
    def _decode_run(self, data: np.ndarray, run: np.ndarray) -> Chunk:
        """Decodes pieces whose bytes lie one after the other."""

    @property
    def seeks(self) -> bool:
        return self._copy is not None or not self.packed

    @property
    def _first_byte(self) -> int | None:
        """Where the stream begins in the file, if the file holds it as it is."""
        return None if self._compression else 0

    def unpack(self, scratch: Scratch, room: int) -> None:
        start, block = scratch.size, np.empty(BLOCK_BYTES, np.uint8)
        if start + 3 * self.file.size > room:
            return
        # A damaged file fails again when it is read, and the error then says where.
        with contextlib.suppress(InputError), self.file.explained(), self._open() as stream:
            while scratch.size <= room and (count := stream.readinto(block.data)):
                scratch.append(block[:count])
            if scratch.size <= room:
                self._copy = scratch, start, scratch.size
        if not self._copy:
            scratch.truncate(start)

    def scan_part(self, rows: int, size: int, start: int, stop: int | None) -> Scanned | None:
        first = self._first_byte
        if first is None or not self.names or (not start and stop is None):
            return super().scan_part(rows, size, start, stop)
        with self.file.explained(), self.file.open() as source:
            end = source.size()
            low = self._cut(source, start) if start else first
            high = end if stop is None else self._cut(source, stop)
        if low is None or high is None:
            return None
        reader = copy.copy(self)
        reader._part, reader._has_end = (low, high), high == end
        reader._first_line = _LATER_LINE if start else 1
        try:
            with self.file.explained():
                pieces, reached, next_line = reader._pieces(rows, size)
        except InputError:  # If the file is damaged, a scan of all of it says where.
            return None
        if reached < high - low or not (start or len(pieces)):  # A header may go on.
            return None
        pieces["offset"] += low - first
        pieces["line"] -= reader._first_line - 1
        return Scanned(pieces, next_line - reader._first_line)

    def _cut(self, source: pa.NativeFile, at: int) -> int | None:
        """Returns where the first row from about `at` on seems to begin, or the file's end."""
        for size in _SEARCHED_BYTES:
            data = source.read_at(size, at)
            if (found := self._row_start(data)) >= 0:
                return at + found
            if len(data) < size:
                return at + len(data)
        return None

    def _scan(self, rows: int, size: int) -> np.ndarray:
        return self._pieces(rows, size)[0]

    def _pieces(self, rows: int, size: int) -> tuple[np.ndarray, int, int]:
        """Returns the pieces, and the offset and the line that follow the last whole line."""
        firsts: list[tuple[int, int, int]] = []
        total = end = reached = next_row = next_offset = 0
        following = self._first_line
        for offsets, lines, next_line, counts in self._starts():
            reached, following = offsets[-1], next_line
            numbers = np.arange(len(offsets)) if counts is None else np.append(0, counts.cumsum())
            numbers += total
            while True:
                i = min(numbers.searchsorted(next_row), offsets.searchsorted(next_offset))
                if i >= len(lines):
                    break
                firsts.append((numbers[i], offsets[i], lines[i]))
                next_row, next_offset = numbers[i] + rows, offsets[i] + size
            total, end = numbers[-1], offsets[-1] if len(lines) else end
        pieces = np.zeros(len(firsts), PIECE)
        pieces["row"], pieces["offset"], pieces["line"] = np.reshape(firsts, (-1, 3)).T
        pieces["rows"] = np.diff(pieces["row"], append=total)
        pieces["size"] = np.diff(pieces["offset"], append=end)
        return pieces, reached, following

    def _run_decoders(
        self, runs: Iterable[np.ndarray], wanted: Collection[str] | None
    ) -> Iterator[Decode]:
        if self.seeks:
            yield from (functools.partial(self._fetch_and_decode, run) for run in runs)
            return
        reader, at = copy.copy(self), 0  # Another thread may have a stream of this file open.
        skipped = np.empty(BLOCK_BYTES, np.uint8)
        with reader._open() as stream:
            for run in runs:
                data, ranges = _ranges(run)
                for offset, view in ranges:
                    while at < offset and (count := stream.readinto(skipped[: offset - at].data)):
                        at += count
                    at += reader._fill(stream, view, 0)
                    self._check_size(at, offset + len(view))
                yield functools.partial(self._decode_run, data, run)

    def _fetch_and_decode(self, run: np.ndarray) -> Chunk:
        data, ranges = _ranges(run)
        first = self._copy[1] if self._copy else self._first_byte or 0
        with contextlib.ExitStack() as stack:
            if self._copy or isinstance(self.file.system, fs.LocalFileSystem):
                if self._copy:
                    descriptor = self._copy[0].descriptor
                else:
                    descriptor = stack.enter_context(Path(self.file.path).open("rb", 0)).fileno()
                for offset, view in ranges:
                    self._check_size(os.preadv(descriptor, [view.data], first + offset), len(view))
            else:
                source = stack.enter_context(self.file.open())
                pool = stack.enter_context(ThreadPoolExecutor(_REQUESTS, "embedloom-fetch"))
                asked = [pool.submit(source.read_at, len(v), first + at) for at, v in ranges]
                for (_, view), answer in zip(ranges, asked, strict=True):
                    self._check_size(len(answer.result()), len(view))
                    view[:] = np.frombuffer(answer.result(), np.uint8)
        return self._decode_run(data, run)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        if self._copy:
            scratch, start, stop = self._copy
            self._source = _Region(
                lambda v, at: os.preadv(scratch.descriptor, [v], at), start, stop
            )
            yield self._source
        elif self._part:
            with self.file.open() as source:
                source.seek(self._part[0])
                self._source = _Region(lambda view, _: source.readinto(view), *self._part)
                yield self._source
        else:
            with self.file.open() as self._source:
                yield self._decoded(decompressed(self._source, self._compression))

    def _decoded(self, stream: pa.NativeFile) -> pa.NativeFile:
        return stream

    def _extend(self, stream: Any, rest: bytes | bytearray, size: int) -> tuple[bytearray, bool]:
        """Returns `rest` with up to `size` further bytes, and whether the stream has ended."""
        block = bytearray(len(rest) + size)
        block[: len(rest)] = rest
        filled = self._fill(stream, block, len(rest))
        return (block, False) if filled == len(block) else (block[:filled], True)

    def _fill(self, stream: Any, block: Any, filled: int) -> int:
        """Reads into `block` from position `filled` on, and returns the position reached."""
        while filled < len(block) and (count := stream.readinto(memoryview(block)[filled:])):
            filled += count
        self.bytes_read = self._source.tell()
        return filled


class _Region:
    """Part of a file, as a stream. `read` fills a buffer from a position, and returns how far."""

    def __init__(self, read: Callable[[memoryview, int], int], start: int, stop: int) -> None:
        self._read, self._at, self._stop = read, start, stop

    def readinto(self, view: memoryview) -> int:
        count = self._read(view[: self._stop - self._at], self._at)
        self._at += count
        return count

    def tell(self) -> int:
        return self._at


def _ranges(run: np.ndarray) -> tuple[np.ndarray, list[tuple[int, np.ndarray]]]:
    """Returns a buffer for some pieces, and each offset to read from with its part of that."""
    offsets, sizes = run["offset"], run["size"]
    firsts = np.flatnonzero(np.append(True, offsets[1:] != (offsets + sizes)[:-1]))
    data = np.empty(sizes.sum(), np.uint8)
    parts = np.split(data, (sizes.cumsum() - sizes)[firsts[1:]])
    return data, list(zip(offsets[firsts].tolist(), parts, strict=True))


def text_encoding(start: bytes, config: ReadConfig) -> str:
    """Returns the encoding that a file's byte order mark declares, or else the configured one."""
    declared = json.detect_encoding(start)
    return declared if declared in ("utf-8-sig", "utf-16", "utf-32") else config.encoding or "utf-8"


class TextReader(StreamReader):
    """A reader of text. Subclasses see UTF-8 without a byte order mark."""

    def __init__(
        self, file: InputFile, hints: Hints, compression: str | None, encoding: str
    ) -> None:
        self._encoding = codecs.lookup(encoding).name
        super().__init__(file, hints, compression)

    @property
    def _first_byte(self) -> int | None:
        marks = {"utf-8": 0, "utf-8-sig": len(codecs.BOM_UTF8)}
        return None if self._compression else marks.get(self._encoding)

    def _row_start(self, data: bytes) -> int:
        return data.find(b"\n") + 1 or -1

    def _decoded(self, stream: pa.NativeFile) -> pa.NativeFile:
        if self._encoding == "utf-8-sig":  # The rest is UTF-8 already, and needs no copy.
            stream.read(len(codecs.BOM_UTF8))
            return stream
        return pa.transcoding_input_stream(stream, self._encoding, "utf-8")

    def _text(self, block: bytes | bytearray, line: int, ended: bool = True) -> str:
        """Decodes a block that starts on `line`. Unless `ended`, it may end within a character."""
        try:
            return codecs.utf_8_decode(block, "strict", ended)[0]
        except UnicodeDecodeError as error:
            line += block.count(b"\n", 0, error.start) or block.count(b"\r", 0, error.start)
            raise InputError(f"{self.name}, line {line}: {NOT_UTF8}") from None

    def _head(self) -> bytes:
        """Returns the first lines, whole: at least a few, however long they are."""
        with self.file.explained("line 1 or later"), self._open() as stream:
            head, ended = self._extend(stream, b"", HEAD_BYTES)
            while not ended and head.count(b"\n") + head.count(b"\r") < 16:
                if len(head) > MAX_LINE_BYTES:
                    break
                head, ended = self._extend(stream, head, len(head))
        end = len(head) if ended else (head.rfind(b"\n") + 1 or head.rfind(b"\r") + 1)
        if not end and not ended:
            raise self._too_long(1)
        return bytes(head[:end])

    def _next_block(self, stream: Any, rest: bytearray, line: int) -> tuple[bytearray, bool]:
        """Extends the unfinished line `rest` by a block, but never far beyond the line limit."""
        if len(rest) > MAX_LINE_BYTES:
            raise self._too_long(line)
        with self.file.explained(f"line {line} or later"):
            return self._extend(stream, rest, min(BLOCK_BYTES, MAX_LINE_BYTES + 1 - len(rest)))

    def _too_long(self, line: int) -> InputError:
        return InputError(
            f"{self.name}, line {line}: longer than the limit of {MAX_LINE_BYTES >> 20} MiB,"
            " or a quote is never closed"
        )


class LineReader(TextReader):
    """A reader of text with a row on each line that is not blank."""

    @abstractmethod
    def _decode(self, lines: list[bytes], numbers: np.ndarray) -> Chunk:
        """Decodes lines, given with their line ends and their numbers."""

    def _split(self, text: bytes) -> list[bytes]:
        return text.splitlines(keepends=True)

    def _holds_row(self, line: bytes) -> bool:
        return not line.isspace()

    def _rows(self, lines: list[bytes], first: int) -> tuple[list[bytes], np.ndarray]:
        """Returns the lines that hold rows, and their numbers."""
        filled = np.flatnonzero(list(map(self._holds_row, lines)))
        if len(filled) < len(lines):
            lines = [lines[i] for i in filled.tolist()]
        return lines, first + filled

    def _strings(self, lines: list[bytes], numbers: np.ndarray) -> pa.Array:
        """Returns lines as Arrow strings. Raises `InputError` for the first that is not UTF-8."""
        try:
            return pa.array(lines, pa.string())
        except pa.ArrowInvalid:
            return pa.array(map(self._text, lines, numbers.tolist()), pa.string())

    def _blocks(self) -> Iterator[tuple[list[bytes], int]]:
        """Yields all lines, some at a time, with the number of the first."""
        rest, number, ended = bytearray(), self._first_line, False
        with self._open() as stream:
            while not ended:
                block, ended = self._next_block(stream, rest, number)
                lines = self._split(bytes(block))
                rest = bytearray(b"" if ended else lines.pop())
                yield lines, number
                number += len(lines)

    def _decoders(self, wanted: Collection[str] | None) -> Iterator[Decode]:
        step = chunk_rows(len(self.names))
        for block, first in self._blocks():
            lines, numbers = self._rows(block, first)
            for start in range(0, len(lines), step):
                rows = slice(start, start + step)
                yield functools.partial(self._decode, lines[rows], numbers[rows])

    def _starts(self) -> Iterator[Starts]:
        offset = 0
        for lines, first in self._blocks():
            offsets = np.cumsum([offset, *map(len, lines)])
            numbers = self._rows(lines, first)[1]
            starts = np.append(offsets[numbers - first], offset := offsets[-1])
            yield Starts(starts, numbers, first + len(lines))

    def _decode_run(self, data: np.ndarray, run: np.ndarray) -> Chunk:
        texts = np.split(data, run["size"].cumsum()[:-1])
        parts = [
            self._rows(self._split(text.tobytes()), first)
            for text, first in zip(texts, run["line"].tolist(), strict=True)
        ]
        lines = [line for some, _ in parts for line in some]
        return self._decode(lines, np.concatenate([numbers for _, numbers in parts]))
