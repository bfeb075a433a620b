"""Parquet and ORC."""

import contextlib
import functools
from abc import abstractmethod
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embedloom.data.chunks import Chunk, arrow_chunk
from embedloom.data.formats.base import Decode, FormatReader, even_pieces, numbered
from embedloom.data.formats.text_grid import join_texts
from embedloom.data.limits import chunk_rows, rows_per_chunk

Read = Callable[[int | None], pa.RecordBatch | None]
"""Returns the next rows, or None at the end: a given number if the format allows, else a chunk."""
Batches = Callable[[int], Read]
"""Starts reading at a given row group or stripe."""

_FIRST_ROWS = 1024
_DICTIONARY_BYTES = 128 << 10
_BUFFER_BYTES = 32 << 20
"""Of all of a Parquet file's columns together."""


class _ColumnarReader(FormatReader):
    typed = True

    @abstractmethod
    def _footer(self, source: pa.NativeFile) -> tuple[pa.Schema, int]: ...

    @abstractmethod
    def _batches(self, source: pa.NativeFile, fields: list[str], coded: list[str]) -> Batches: ...

    @property
    def _coded(self) -> list[str]:
        """The text columns that are quicker to read as the dictionaries that they are stored as."""
        return []

    @abstractmethod
    def _groups(self, source: pa.NativeFile) -> tuple[list[int], int]:
        """Returns the rows in each row group or stripe, and what the footer says all take."""

    @property
    def seeks(self) -> bool:
        return False  # Only to the start of a row group.

    def stated_rows(self) -> int:
        return self._rows

    def _inspect(self) -> list[str]:
        with self.file.open() as source:
            schema, self._rows = self._footer(source)
        self._columns = [(f.name, arrow_chunk(_no_rows(f), str).names) for f in schema]
        return [name for _, names in self._columns for name in names]

    @contextlib.contextmanager
    def _open(
        self, wanted: Collection[str] | None, coded: Sequence[str] = ()
    ) -> Generator[Batches]:
        fields = [
            field
            for field, names in self._columns
            if wanted is None or any(name in wanted for name in names)
        ]
        with self.file.open() as source:
            yield self._batches(source, fields or [self._columns[0][0]], list(coded))

    @functools.cached_property
    def _layout(self) -> tuple[np.ndarray, int]:
        with self.file.open() as source:
            rows, size = self._groups(source)
        return np.cumsum([0, *rows]), size

    def _decoders(self, wanted: Collection[str] | None) -> Iterator[Decode]:
        first = 1
        with self._open(wanted) as batches:
            read = batches(0)
            while (batch := read(None)) is not None:
                yield functools.partial(arrow_chunk, batch, functools.partial(_place, first))
                first += batch.num_rows

    def _scan(self, rows: int, size: int) -> np.ndarray:
        row_bytes = self._layout[1] / max(self._rows, 1)
        with self._open(None) as batches:
            # The footer does not show how far dictionary-encoded text expands.
            if first := batches(0)(None):
                row_bytes = max(row_bytes, first.nbytes / first.num_rows)
        return even_pieces(self._rows, rows, size, row_bytes)

    def _run_decoders(
        self, runs: Iterable[np.ndarray], wanted: Collection[str] | None
    ) -> Iterator[Decode]:
        bounds = self._layout[0]
        first, end = 0, -1  # the rows of `batch`
        coded = set(self._coded)
        with self._open(wanted, self._coded) as batches:
            for run in runs:
                parts = []
                for row, stop in _joined(run):
                    group = int(bounds.searchsorted(row, "right")) - 1
                    if bounds[group] > end:
                        read, end = batches(group), bounds[group]
                    while row < stop:
                        while end <= row:
                            # Rows that are read in one go need no copy to join them.
                            if (more := read(stop - row if end == row else None)) is None:
                                raise EOFError("it has fewer rows than its footer says")
                            batch, first, end = more, end, end + more.num_rows
                        parts.append(batch.slice(row - first, stop - row))
                        row += parts[-1].num_rows
                yield functools.partial(run_chunk, pa.Table.from_batches(parts), run, 1, coded)


class ParquetReader(_ColumnarReader):
    """Reads page by page, so memory depends on neither the file's size nor its row groups'."""

    def _footer(self, source: pa.NativeFile) -> tuple[pa.Schema, int]:
        parquet = pq.ParquetFile(source)
        return parquet.schema_arrow, parquet.metadata.num_rows

    def _groups(self, source: pa.NativeFile) -> tuple[list[int], int]:
        groups = list(_row_groups(pq.ParquetFile(source).metadata))
        return [rows for rows, _ in groups], sum(size for _, size in groups)

    @functools.cached_property
    def _coded(self) -> list[str]:
        with self.file.open() as source:
            parquet = pq.ParquetFile(source)
        footer, texts = parquet.metadata, (pa.string(), pa.binary())
        names = {field.name for field in parquet.schema_arrow if field.type in texts}
        groups = [*map(footer.row_group, range(footer.num_row_groups))]
        return [
            name
            for i in range(footer.num_columns)
            if (name := footer.schema.column(i).path) in names
            and all(_has_small_dictionary(group.column(i)) for group in groups)
        ]

    def _batches(self, source: pa.NativeFile, fields: list[str], coded: list[str]) -> Batches:
        buffer_size = min(256 << 10, _BUFFER_BYTES // len(fields))
        parquet = pq.ParquetFile(
            source,
            read_dictionary=coded,
            buffer_size=buffer_size,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        groups = list(_row_groups(parquet.metadata))
        most = min([chunk_rows(len(fields)), *(rows_per_chunk(*g) for g in groups if g[0])])

        def batches(first: int) -> Read:
            size = min(most, _FIRST_ROWS)
            # Arrow has as many threads as OMP_NUM_THREADS says, which a rank's launcher sets.
            stream = parquet.iter_batches(
                size, range(first, len(groups)), fields, pa.cpu_count() > 1
            )

            def read(rows: int | None) -> pa.RecordBatch | None:
                nonlocal size
                parquet.reader.set_batch_size(rows or size)
                if (batch := next(stream, None)) is not None and not rows:
                    # The footer does not show how far dictionary-encoded text expands.
                    size = min(most, rows_per_chunk(len(batch), batch.get_total_buffer_size()))
                return batch

            return read

        return batches


class OrcReader(_ColumnarReader):
    """Reads one stripe at a time."""

    def _footer(self, source: pa.NativeFile) -> tuple[pa.Schema, int]:
        from pyarrow import orc  # Some builds of PyArrow lack it.

        opened = orc.ORCFile(source)
        return opened.schema, opened.nrows

    def _groups(self, source: pa.NativeFile) -> tuple[list[int], int]:
        from pyarrow import orc

        opened, one = orc.ORCFile(source), [self._columns[0][0]]
        return [len(opened.read_stripe(i, one)) for i in range(opened.nstripes)], self.file.size

    def _batches(self, source: pa.NativeFile, fields: list[str], coded: list[str]) -> Batches:
        from pyarrow import orc

        opened = orc.ORCFile(source)

        def chunks(first: int) -> Iterator[pa.RecordBatch]:
            for index in range(first, opened.nstripes):
                stripe = opened.read_stripe(index, columns=fields)
                step = min(chunk_rows(len(fields)), rows_per_chunk(stripe.num_rows, stripe.nbytes))
                for start in range(0, stripe.num_rows, step):
                    yield stripe.slice(start, step)

        def batches(first: int) -> Read:
            stream = chunks(first)
            return lambda _: next(stream, None)

        return batches


def run_chunk(
    table: pa.Table, run: np.ndarray, first_row: int, coded: Collection[str] = ()
) -> Chunk:
    """Wraps the rows of some pieces. Messages give a file's first row the number `first_row`."""
    numbers = numbered(first_row + run["row"], run["rows"])
    chunk = arrow_chunk(table, lambda row: f"row {numbers[row]}", coded)
    join_texts(chunk)
    return chunk


def _joined(run: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yields the start and stop of each range of consecutive pieces."""
    starts, stops = run["row"], run["row"] + run["rows"]
    gaps = starts[1:] != stops[:-1]
    return zip(starts[np.append(True, gaps)], stops[np.append(gaps, True)], strict=True)


def _row_groups(footer: pq.FileMetaData) -> Iterator[tuple[int, int]]:
    """Yields each row group's rows, and about how many bytes they take once they are decoded."""
    lists = [i for i in range(footer.num_columns) if footer.schema.column(i).max_repetition_level]
    for group in map(footer.row_group, range(footer.num_row_groups)):
        keys = sum(group.column(i).num_values for i in lists)
        yield group.num_rows, max(group.total_byte_size, 8 * keys)


def _has_small_dictionary(column: pq.ColumnChunkMetaData) -> bool:
    """Arrow copies a dictionary for every batch, and builds one where the writer gave up."""
    if not column.has_dictionary_page:
        return False
    size = column.data_page_offset - column.dictionary_page_offset
    is_only_codes = column.total_uncompressed_size <= 2 * (column.num_values + _DICTIONARY_BYTES)
    return bool(is_only_codes and size <= min(_DICTIONARY_BYTES, column.num_values))


def _no_rows(field: pa.Field) -> pa.RecordBatch:
    return pa.record_batch([pa.nulls(0, field.type)], names=[field.name])


def _place(first: int, row: int) -> str:
    return f"row {first + row}"
