"""Parquet and ORC."""

import functools
from abc import abstractmethod
from collections.abc import Collection, Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from embedloom.data.chunks import arrow_chunk
from embedloom.data.formats.base import Decode, FormatReader
from embedloom.data.limits import chunk_rows, rows_per_chunk

_FIRST_ROWS = 4096
_BUFFER_BYTES = 32 << 20
"""Of all of a Parquet file's columns together."""


class _ColumnarReader(FormatReader):
    typed = True

    @abstractmethod
    def _footer(self, source: pa.NativeFile) -> tuple[pa.Schema, int]: ...

    @abstractmethod
    def _batches(self, source: pa.NativeFile, fields: list[str]) -> Iterator[pa.RecordBatch]: ...

    def stated_rows(self) -> int:
        return self._rows

    def _inspect(self) -> list[str]:
        with self.file.open() as source:
            schema, self._rows = self._footer(source)
        self._columns = [(f.name, arrow_chunk(_no_rows(f), str).names) for f in schema]
        return [name for _, names in self._columns for name in names]

    def _decoders(self, wanted: Collection[str] | None) -> Iterator[Decode]:
        fields = [
            field
            for field, names in self._columns
            if wanted is None or any(name in wanted for name in names)
        ]
        first = 1
        with self.file.open() as source:
            for batch in self._batches(source, fields or [self._columns[0][0]]):
                yield functools.partial(arrow_chunk, batch, functools.partial(_place, first))
                first += batch.num_rows


class ParquetReader(_ColumnarReader):
    """Reads page by page, so memory depends on neither the file's size nor its row groups'."""

    def _footer(self, source: pa.NativeFile) -> tuple[pa.Schema, int]:
        parquet = pq.ParquetFile(source)
        return parquet.schema_arrow, parquet.metadata.num_rows

    def _batches(self, source: pa.NativeFile, fields: list[str]) -> Iterator[pa.RecordBatch]:
        buffer_size = min(256 << 10, _BUFFER_BYTES // len(fields))
        parquet = pq.ParquetFile(
            source, buffer_size=buffer_size, pre_buffer=False, page_checksum_verification=True
        )
        most = min([chunk_rows(len(fields)), *_rows_per_chunk_by_group(parquet.metadata)])
        first = min(most, _FIRST_ROWS)
        for batch in parquet.iter_batches(first, columns=fields, use_threads=False):
            # The footer does not show how far dictionary-encoded text expands.
            fitting = rows_per_chunk(batch.num_rows, batch.get_total_buffer_size())
            parquet.reader.set_batch_size(min(most, fitting))
            yield batch


class OrcReader(_ColumnarReader):
    """Reads one stripe at a time."""

    def _footer(self, source: pa.NativeFile) -> tuple[pa.Schema, int]:
        from pyarrow import orc  # Some builds of PyArrow lack it.

        opened = orc.ORCFile(source)
        return opened.schema, opened.nrows

    def _batches(self, source: pa.NativeFile, fields: list[str]) -> Iterator[pa.RecordBatch]:
        from pyarrow import orc

        opened = orc.ORCFile(source)
        for index in range(opened.nstripes):
            stripe = opened.read_stripe(index, columns=fields)
            step = min(chunk_rows(len(fields)), rows_per_chunk(stripe.num_rows, stripe.nbytes))
            for start in range(0, stripe.num_rows, step):
                yield stripe.slice(start, step)


def _rows_per_chunk_by_group(footer: pq.FileMetaData) -> Iterator[int]:
    lists = [i for i in range(footer.num_columns) if footer.schema.column(i).max_repetition_level]
    for group in map(footer.row_group, range(footer.num_row_groups)):
        if group.num_rows:
            keys = sum(group.column(i).num_values for i in lists)
            yield rows_per_chunk(group.num_rows, max(group.total_byte_size, 8 * keys))


def _no_rows(field: pa.Field) -> pa.RecordBatch:
    return pa.record_batch([pa.nulls(0, field.type)], names=[field.name])


def _place(first: int, row: int) -> str:
    return f"row {first + row}"
