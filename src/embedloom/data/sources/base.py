"""The data source: the one reader and the one policy for bad rows, for ranking and retrieval."""

import contextlib
import copy
import functools
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa

from embedloom.data import names
from embedloom.data.batch import Batch
from embedloom.data.chunks import Chunk
from embedloom.data.columns import Columns, WrongTypeError
from embedloom.data.formats import ChunkReader, Decode, Hints
from embedloom.data.prefetch import Workers
from embedloom.distributed.collectives import Group
from embedloom.errors import InputError

log = logging.getLogger("embedloom.data")

Rows = TypeVar("Rows", Batch, pa.Table)

_COUNTED_BYTES = 64 << 20
_SKIPS_SHOWN = 5


class Split(NamedTuple):
    """The rows of one file or table."""

    number: int
    """Which of the source's files it is."""
    size: int
    """The size of that whole file, in bytes."""
    start: int = 0
    """The first row to read. Bad rows count too."""


class Converted(NamedTuple, Generic[Rows]):
    """What a caller of `DataSource.read` made of one chunk."""

    rows: Rows
    faults: Mapping[int, str]
    """`Columns.faults`."""
    warnings: Sequence[str] = ()


class DataSource(ABC):
    """An iterator of Arrow record batches, whose position can be saved and restored.

    A source is a list of splits, each of which is read from first row to last. A subclass says
    how to open a split and how to hash it. Iteration follows `splits` as it is at that moment, so
    a source may append to it.

    A batch has the columns as the format stores them: all strings from CSV, for example.

    Args:
        name: The first file or the table, for messages.
        sizes: The size in bytes of each split.
        hints: How to read the splits.
    """

    def __init__(self, name: str, sizes: Iterable[int], hints: Hints) -> None:
        self.name = name
        self.splits = [Split(number, size) for number, size in enumerate(sizes)]
        self.hints = hints
        self.skipped_rows = 0
        """The bad rows that the latest pass has skipped so far."""
        self._split = self._row = 0
        self._batches: Iterator[pa.RecordBatch] = iter(())
        # Copies share these.
        self._warned: set[str] = set()
        self._skips_shown: set[str] = set()
        self._digests: dict[tuple[int, ...], str] = {}

    @abstractmethod
    def open(self, split: Split) -> ChunkReader:
        """Returns a reader of the whole file or table that a split is in."""

    @abstractmethod
    def _digest(self, numbers: Sequence[int], group: Group) -> str:
        """Returns a hash of all the content of these files. This is collective."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> pa.RecordBatch:
        if (batch := next(self._batches, None)) is not None:
            return batch
        self._batches = (batch for table in self.tables() for batch in table.to_batches())
        return next(self._batches)

    def state_dict(self) -> dict[str, int]:
        """Returns the position after the last batch that was yielded. JSON can hold it."""
        return {"split": self._split, "row": self._row, "skipped_rows": self.skipped_rows}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Moves to a position that `state_dict` gave for the same data."""
        self._split, self._row = state["split"], state["row"]
        self.skipped_rows = state["skipped_rows"]
        self._batches = iter(())

    def with_hints(self, hints: Hints) -> Self:
        """Returns a source of the same rows that is at its start and reads by other hints."""
        source = copy.copy(self)
        source.hints = hints
        source.load_state_dict({"split": 0, "row": 0, "skipped_rows": 0})
        return source

    def tables(
        self,
        wanted: Sequence[str] | None = None,
        convert: Callable[[Columns], Mapping[str, Any]] | None = None,
    ) -> Iterator[pa.Table]:
        """Yields a table per chunk from the present position on, and moves the position along.

        Args:
            wanted: The columns that every split must have, in any spelling. By default, all.
            convert: Makes a table's columns from a chunk's. By default they stay as they are.

        Raises:
            InputError: A column is absent, or a row is bad and may not be skipped.
        """

        def to_table(chunk: Chunk, first: bool) -> Converted[pa.Table]:
            chosen = chunk.names if wanted is None else wanted
            columns = Columns(chunk, names.match(chosen, chunk.names))
            arrays = convert(columns) if convert else {name: columns.raw(name) for name in chosen}
            return Converted(pa.table(dict(arrays) or {"": pa.nulls(chunk.rows)}), columns.faults)

        while self._split < len(self.splits):
            split = self.splits[self._split]
            reader = self.open(split)
            spellings = names.match(wanted or reader.names, reader.names)
            absent = [name for name in wanted or () if name not in spellings]
            if absent and reader.names and not reader.sparse:
                raise InputError(f"{reader.name}: it lacks {names.listing(absent)}")
            self.warn(reader.name, reader.warnings)
            rest, skipped = split._replace(start=split.start + self._row), self.skipped_rows
            for table in self.read(reader, rest, set(spellings.values()), to_table):
                self._row += len(table) + self.skipped_rows - skipped
                skipped = self.skipped_rows
                if len(table):
                    yield table
            self._split, self._row = self._split + 1, 0

    def read(
        self,
        reader: ChunkReader,
        split: Split,
        wanted: set[str],
        convert: Callable[[Chunk, bool], Converted[Rows]],
        workers: Workers | None = None,
    ) -> Generator[Rows, None, None]:
        """Yields the good rows of one split, converted chunk by chunk.

        Args:
            reader: What `open` gave for the split.
            split: The rows to read.
            wanted: The columns to decode, as the reader spells them.
            convert: Takes a chunk, and whether it is the first. It may run on any thread.
            workers: Threads that decode and convert. The results keep their order.

        Raises:
            InputError: A row is bad and may not be skipped, or the file is damaged.
        """

        def good_rows(decode: Decode, rows: slice, first: bool) -> Converted[Rows]:
            chunk = decode()
            try:
                result, faults, warnings = convert(chunk, first)
            except WrongTypeError as error:
                raise InputError(f"{reader.name}: {error}") from None
            span = range(chunk.rows)[rows]
            if bad := sorted(row for row in faults if row in span):
                result = result.take(np.setdiff1d(np.arange(span.start, span.stop), bad))
            elif len(span) < chunk.rows:
                result = result[rows]
            return Converted(result, {row: chunk.place(row) + faults[row] for row in bad}, warnings)

        with contextlib.closing(reader.decoders(wanted)) as decoders:
            tasks = (
                functools.partial(good_rows, decode, rows, i == 0)
                for i, (decode, rows) in enumerate(_from_row(decoders, split.start))
            )
            for result, faults, warnings in (workers or Workers()).map(tasks):
                self.warn(reader.name, warnings)
                self.skip(reader.name, list(faults.values()), len(result))
                yield result

    def warn(self, name: str, warnings: Iterable[str], own: bool = False) -> None:
        """Logs each warning once, with the name of the first file that it applies to.

        With `own` it is about rows that no other rank reads, so it is shown on any rank.
        """
        for warning in warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                log.warning("%s: %s", name, warning, extra={"own": True} if own else None)

    def check_same(self, group: Group) -> None:  # noqa: B027
        """Raises `InputError` on all ranks if a quick look shows that they have different data."""

    def fingerprint(self, group: Group | None = None) -> str:
        """Returns a hash of every byte of the data. It does not depend on names or dates.

        The ranks of a `group` divide the work, so all of them must call this.
        """
        numbers = tuple(split.number for split in self.splits)
        if numbers not in self._digests:
            self._digests[numbers] = self._digest(numbers, group or Group())
        return self._digests[numbers]

    def matches(self, stored: str, group: Group | None = None) -> bool:
        """Returns whether a fingerprint that a run has stored is of this data."""
        return stored == self.fingerprint(group)

    def estimate_rows(self) -> int:
        """Counts the rows in the first 64 MB, and takes the rest to be as dense."""
        rows = size = 0
        for split in self.splits:
            more_rows, more_size = self._count(split, _COUNTED_BYTES - size)
            rows, size = rows + more_rows, size + more_size
            if size >= _COUNTED_BYTES:
                break
        return round(rows * sum(split.size for split in self.splits) / size)

    def _count(self, split: Split, max_bytes: int) -> tuple[int, int]:
        """Returns the rows in about the first `max_bytes` of a file, and the bytes they take."""
        reader = self.open(split)
        if (rows := reader.stated_rows()) is not None:
            return rows, split.size
        rows = size = 0
        with contextlib.closing(reader.decoders(())) as decoders:
            for decode in decoders:
                if max_bytes <= size < reader.bytes_read:
                    return rows, size
                rows, size = rows + decode().rows, reader.bytes_read
        return rows, split.size

    def skip(self, name: str, faults: list[str], good_rows: int, own: bool = False) -> None:
        """Counts a chunk's bad rows and shows a few, or raises if they may not be skipped."""
        if faults and not self.hints.config.skip_bad_rows:
            # Where many rows are bad, skipping them would lose data that a setting can read.
            few = len(faults) <= max(1, good_rows // 10) and "set data." not in faults[0]
            advice = " (data.skip_bad_rows=true skips such rows)" if few else ""
            raise InputError(f"{name}, {faults[0]}{advice}")
        self.skipped_rows += len(faults)
        for fault in faults[:_SKIPS_SHOWN]:
            message = f"{name}, {fault}"
            if len(self._skips_shown) < _SKIPS_SHOWN and message not in self._skips_shown:
                self._skips_shown.add(message)
                log.warning("skipped %s", message, extra={"own": True} if own else None)


def _from_row(decoders: Iterator[Decode], start: int) -> Iterator[tuple[Decode, slice]]:
    """Yields the chunks that hold the rows from `start` on, and which of their rows those are."""
    for decode in decoders:
        if start <= 0:
            yield decode, slice(None)
            continue
        chunk = decode()
        if chunk.rows > start:
            yield _decoded(chunk), slice(start, None)
        start -= chunk.rows


def _decoded(chunk: Chunk) -> Decode:
    return lambda: chunk
