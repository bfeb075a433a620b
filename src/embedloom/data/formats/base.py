"""What the readers of all formats share: opening a file, its pieces, and its errors."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from isal import isal_zlib
from pyarrow import fs

from embedloom.data.chunks import Chunk, Texts
from embedloom.data.config import ReadConfig
from embedloom.data.limits import MAX_COLUMNS
from embedloom.data.names import canonical, quoted
from embedloom.data.scratch import Scratch
from embedloom.errors import InputError
from embedloom.keys.loads import as_bytes

PIECE = np.dtype([(field, np.int64) for field in ("row", "rows", "offset", "size", "line")])
"""Consecutive rows of a file that can be read by themselves: the first and their number, their
bytes once decompressed, and the line or record that they begin on."""

Decode = Callable[[], Chunk]
"""Decodes one chunk whose bytes have been read. Any thread may call it, in any order."""


class Scanned(NamedTuple):
    """The pieces of part of a file. Their rows and lines are numbered as if it were the first."""

    pieces: np.ndarray
    lines: int = 0
    """The lines or records in the part."""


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
    modified: float = 0.0
    """When it was last written, in seconds since 1970."""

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
        except (OSError, EOFError, isal_zlib.error, pa.ArrowException) as error:  # type: ignore[misc]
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
    kinds: Mapping[str, str] = MappingProxyType({})
    """The columns that the file itself says are an `id`, a `list`, a `number` or a `vector`."""
    packed = False
    """Whether the file is a compressed or transcoded stream, which `unpack` can copy."""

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

    @abstractmethod
    def scan(self, rows: int, size: int) -> np.ndarray:
        """Returns the file's `PIECE`s. Each ends after `rows` rows, or about `size` bytes."""

    def scan_part(self, rows: int, size: int, start: int, stop: int | None) -> Scanned | None:
        """Like `scan`, for the rows from about byte `start` to `stop`, or with None to the end.

        Consecutive parts from 0 on have each row once. If the file cannot be divided, the first
        has them all.

        Returns:
            None if a part does not end with a row, as within quotes. Then no part can be trusted.
        """
        return Scanned(np.empty(0, PIECE) if start else self.scan(rows, size))

    @abstractmethod
    def run_decoders(
        self, runs: Iterable[np.ndarray], wanted: Collection[str] | None
    ) -> Generator[Decode, None, None]:
        """Yields a decoder for each run: some of the pieces, which make up one chunk.

        The pieces must rise from run to run. Several threads may each use such a generator.
        """

    @property
    def seeks(self) -> bool:
        """Whether a piece can be read without going through the rows before it."""
        return True

    def unpack(self, scratch: Scratch, room: int) -> None:  # noqa: B027
        """Copies the stream to `scratch`, so that it seeks, if that stays within `room` bytes."""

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

    @abstractmethod
    def _scan(self, rows: int, size: int) -> np.ndarray: ...

    @abstractmethod
    def _run_decoders(
        self, runs: Iterable[np.ndarray], wanted: Collection[str] | None
    ) -> Iterator[Decode]: ...

    def decoders(self, wanted: Collection[str] | None = None) -> Generator[Decode, None, None]:
        if self.names:
            with self.file.explained():
                for decode in self._decoders(wanted):
                    yield functools.partial(self._finish, decode)

    def scan(self, rows: int, size: int) -> np.ndarray:
        with self.file.explained():
            return self._scan(rows, size) if self.names else np.empty(0, PIECE)

    def run_decoders(
        self, runs: Iterable[np.ndarray], wanted: Collection[str] | None
    ) -> Generator[Decode, None, None]:
        with self.file.explained():
            for decode in self._run_decoders(runs, wanted):
                yield functools.partial(self._finish, decode)

    def _check_size(self, found: int, scanned: int) -> None:
        if found != scanned:
            raise InputError(f"{self.name}: the file has changed while it was being read")

    def _finish(self, decode: Decode) -> Chunk:
        with self.file.explained():
            chunk = decode()
        for name, value in self._partition.items():
            data, starts = as_bytes(value.encode()), np.zeros((chunk.rows, 1), np.int64)
            chunk.grids[name] = Texts(data, starts, starts + len(data), "."), 0
        return chunk


def even_pieces(total: int, rows: int, size: int, row_bytes: float) -> np.ndarray:
    """Returns what `ChunkReader.scan` does, for `total` rows of about `row_bytes` each."""
    step = max(1, min(rows, int(size / max(row_bytes, 1))))
    pieces = np.zeros(-(-total // step), PIECE)
    pieces["row"] = np.arange(0, total, step)
    pieces["rows"] = np.diff(pieces["row"], append=total)
    pieces["size"] = pieces["rows"] * row_bytes
    return pieces


def numbered(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns `counts[i]` consecutive numbers from each `firsts[i]` on."""
    return np.repeat(firsts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
