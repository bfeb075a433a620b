"""What the readers of all formats share: opening, decompression, text decoding and errors."""

import codecs
import contextlib
import functools
import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import fs

from embedloom.data.chunks import Chunk, Texts
from embedloom.data.config import ReadConfig
from embedloom.data.limits import BLOCK_BYTES, MAX_COLUMNS, MAX_LINE_BYTES
from embedloom.data.names import canonical, quoted
from embedloom.errors import InputError
from embedloom.keys.loads import as_bytes

HEAD_BYTES = 256 << 10
NOT_UTF8 = "the text is not UTF-8; set data.encoding (Windows often uses cp1252)"

Decode = Callable[[], Chunk]
"""Decodes one chunk whose bytes have been read. Any thread may call it, in any order."""


class Hints(NamedTuple):
    """What is known before a file is opened. It decides what the file itself leaves ambiguous."""

    config: ReadConfig
    names: tuple[str, ...] = ()
    """The columns of the training data, in order."""
    label: str | None = None
    lines: bool = False
    """Whether plain text holds `user item item ...` lines, and not columns."""


@dataclass(frozen=True)
class InputFile:
    """A data file on one of PyArrow's file systems."""

    system: fs.FileSystem
    path: str
    name: str
    """For messages: as the user would write it, without a URL's credentials."""
    size: int
    partition: tuple[tuple[str, str], ...]
    """The columns and values of the Hive partition folders above it."""

    def open(self) -> pa.NativeFile:
        return self.system.open_input_file(self.path)

    @contextlib.contextmanager
    def explained(self, place: str = "") -> Iterator[None]:
        """Turns errors in reading this file into an `InputError` that names it."""
        where = f"{self.name}, {place}" if place else self.name
        try:
            yield
        except PermissionError:
            raise InputError(f"{self.name}: permission denied") from None
        except UnicodeError as error:
            raise InputError(f"{where}: the text cannot be decoded ({error})") from None
        except MemoryError:
            raise
        except (OSError, pa.ArrowException) as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"{where}: damaged, cut off or unreadable ({cause})") from None


class ChunkReader(ABC):
    """Reads one file or table as chunks.

    Raises:
        InputError: There are too many columns, or two have the same name.
    """

    sparse = False
    """Whether a row may omit a column, so that `names` may be incomplete."""
    typed = False
    """Whether the format stores each column's type."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.warnings: list[str] = []
        self.bytes_read = 0
        self.names = self._inspect()
        if len(self.names) > MAX_COLUMNS:
            raise InputError(f"{name}: more than {MAX_COLUMNS:,} columns")
        counts = Counter(map(canonical, self.names))
        if repeated := [column for column, count in counts.items() if count > 1]:
            raise InputError(f"{name}: two columns are named {quoted(repeated[0])}")

    @abstractmethod
    def _inspect(self) -> list[str]:
        """Returns the columns, from the first rows. A file without rows may have none."""

    @abstractmethod
    def decoders(self, wanted: Collection[str] | None = None) -> Generator[Decode, None, None]:
        """Yields a decoder per chunk, in order, for at least the `wanted` columns (None: all)."""

    def stated_rows(self) -> int | None:
        """Returns the number of rows, if that is known without reading them."""
        return None


class FormatReader(ChunkReader):
    """A reader of one file. It adds the file's Hive partitions as columns."""

    def __init__(self, file: InputFile, hints: Hints) -> None:
        self.file, self.hints = file, hints
        super().__init__(file.name)
        own = set(map(canonical, self.names))
        self._partition = {k: v for k, v in file.partition if canonical(k) not in own}
        self.names = [*self.names, *self._partition] if own else []

    @abstractmethod
    def _decoders(self, wanted: Collection[str] | None) -> Iterator[Decode]: ...

    def decoders(self, wanted: Collection[str] | None = None) -> Generator[Decode, None, None]:
        if self.names:
            with self.file.explained():
                for decode in self._decoders(wanted):
                    yield functools.partial(self._finish, decode)

    def _finish(self, decode: Decode) -> Chunk:
        with self.file.explained():
            chunk = decode()
        for name, value in self._partition.items():
            data, starts = as_bytes(value.encode()), np.zeros((chunk.rows, 1), np.int64)
            chunk.grids[name] = Texts(data, starts, starts + len(data), "."), 0
        return chunk


class StreamReader(FormatReader):
    """A reader of a file that is read from start to end, and may be compressed."""

    def __init__(self, file: InputFile, hints: Hints, compression: str | None) -> None:
        self._compression = compression
        super().__init__(file, hints)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        with self.file.open() as self._source:
            yield pa.input_stream(self._source, self._compression)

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


def text_encoding(start: bytes, config: ReadConfig) -> str:
    """Returns the encoding that a file's byte order mark declares, or else the configured one."""
    declared = json.detect_encoding(start)
    return declared if declared in ("utf-8-sig", "utf-16", "utf-32") else config.encoding or "utf-8"


class TextReader(StreamReader):
    """A reader of lines of text. Subclasses see UTF-8 without a byte order mark."""

    def __init__(
        self, file: InputFile, hints: Hints, compression: str | None, encoding: str
    ) -> None:
        self._encoding = encoding
        super().__init__(file, hints, compression)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        with super()._open() as stream:
            if self._encoding == "utf-8-sig":  # The rest is UTF-8 already, and needs no copy.
                stream.read(len(codecs.BOM_UTF8))
                yield stream
            else:
                yield pa.transcoding_input_stream(stream, self._encoding, "utf-8")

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
