"""What every format provides."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from embedloom.data.cells import Chunk, Texts
from embedloom.data.config import DataConfig
from embedloom.data.files import File
from embedloom.data.limits import MAX_COLUMNS
from embedloom.data.names import canonical, quoted
from embedloom.errors import InputError
from embedloom.keys.loads import as_bytes

Decode = Callable[[], Chunk]
"""The part of reading a chunk that any thread may do, in any order."""


class Hints(NamedTuple):
    """What is known before a file is opened. It settles what the file leaves open."""

    config: DataConfig
    names: tuple[str, ...] = ()
    """The columns of the training data, in order."""
    label: str | None = None


@dataclass
class Reader(ABC):
    file: File
    hints: Hints

    sparse = False
    """Whether a row may leave a column out, so that `names` need not be complete."""
    typed = False
    """Whether the format stores each column's type."""

    def __post_init__(self) -> None:
        self.notices: list[str] = []
        self.bytes_read = 0
        own = self._inspect()
        if len(own) > MAX_COLUMNS:
            raise InputError(f"{self.file.name}: more than {MAX_COLUMNS:,} columns")
        counts = Counter(map(canonical, own))
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise InputError(f"{self.file.name}: two columns are named {quoted(repeated[0])}")
        self._partition = {k: v for k, v in self.file.partition if canonical(k) not in counts}
        self.names = [*own, *self._partition] if own else []

    @abstractmethod
    def _inspect(self) -> list[str]:
        """Name the columns, from the start of the file. A file without rows may have none."""

    @abstractmethod
    def _decoders(self, wanted: Collection[str] | None) -> Iterator[Decode]: ...

    def decoders(self, wanted: Collection[str] | None = None) -> Generator[Decode, None, None]:
        """The file's chunks in order, with at least the wanted columns (by default, all)."""

        def finish(decode: Decode) -> Decode:
            return lambda: self._finish(decode)

        if self.names:
            with self.file.blamed():
                for decode in self._decoders(wanted):
                    yield finish(decode)

    def stated_rows(self) -> int | None:
        """The number of rows, if the file states it."""
        return None

    def _finish(self, decode: Decode) -> Chunk:
        with self.file.blamed():
            chunk = decode()
        for name, value in self._partition.items():
            data, starts = as_bytes(value.encode()), np.zeros((chunk.rows, 1), np.int64)
            chunk.grids[name] = Texts(data, starts, starts + len(data), "."), 0
        return chunk
