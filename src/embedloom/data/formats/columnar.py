"""Parquet and ORC."""

import functools
from abc import abstractmethod
from collections.abc import Collection, Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from embedloom.data.arrow import arrow_chunk
from embedloom.data.formats.reader import Decode, Reader
from embedloom.data.limits import chunk_rows


class _ColumnarReader(Reader):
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
    def _footer(self, source: pa.NativeFile) -> tuple[pa.Schema, int]:
        parquet = pq.ParquetFile(source)
        return parquet.schema_arrow, parquet.metadata.num_rows

    def _batches(self, source: pa.NativeFile, fields: list[str]) -> Iterator[pa.RecordBatch]:
        # Buffered, so that memory depends neither on the file's size nor on its row groups'.
        parquet = pq.ParquetFile(
            source, buffer_size=256 << 10, pre_buffer=False, page_checksum_verification=True
        )
        yield from parquet.iter_batches(chunk_rows(len(fields)), columns=fields, use_threads=False)


class OrcReader(_ColumnarReader):
    def _footer(self, source: pa.NativeFile) -> tuple[pa.Schema, int]:
        from pyarrow import orc  # Some builds of PyArrow lack it.

        opened = orc.ORCFile(source)
        return opened.schema, opened.nrows

    def _batches(self, source: pa.NativeFile, fields: list[str]) -> Iterator[pa.RecordBatch]:
        from pyarrow import orc

        opened, step = orc.ORCFile(source), chunk_rows(len(fields))
        for index in range(opened.nstripes):
            stripe = opened.read_stripe(index, columns=fields)
            for start in range(0, stripe.num_rows, step):
                yield stripe.slice(start, step)


def _no_rows(field: pa.Field) -> pa.RecordBatch:
    return pa.record_batch([pa.nulls(0, field.type)], names=[field.name])


def _place(first: int, row: int) -> str:
    return f"row {first + row}"
