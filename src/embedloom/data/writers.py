"""Writing results to a file. Rows are streamed, and the file appears whole or not at all."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from embedloom import storage
from embedloom.errors import InputError

_FORMATS = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".csv": ",",
    ".tsv": "\t",
    ".jsonl": "json",
    ".ndjson": "json",
}
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
_GROUP_ROWS = 131_072
_GROUP_BYTES = 32 << 20
_FORMULA = r"^(\s*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}]|[\t\r\n])"
_NUMBER = r"^[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?$"


class Writer:
    """Appends tables that have the same columns to one file. `open_writer` makes it."""

    def __init__(self, name: str, sink: Any, kind: str) -> None:
        self._name, self._sink, self._kind = name, sink, kind
        self._parquet: pq.ParquetWriter | None = None
        self._waiting: list[pa.Table] = []
        self._rows = self._bytes = 0
        self._started = False

    def write(self, table: pa.Table) -> None:
        """Appends rows. Raises `InputError` if writing fails or a column changes its type."""
        self._waiting.append(table)
        self._rows += table.num_rows
        self._bytes += table.nbytes
        if self._rows >= _GROUP_ROWS or self._bytes >= _GROUP_BYTES:
            self._flush()

    def _flush(self) -> None:
        tables, self._waiting = self._waiting, []
        self._rows = self._bytes = 0
        with _explained(self._name):
            if self._kind == "parquet" and tables:
                self._write_parquet(tables)
            else:
                for table in tables:
                    self._write_text(table)

    def _write_parquet(self, tables: list[pa.Table]) -> None:
        if self._parquet is None:
            self._parquet = pq.ParquetWriter(self._sink, _common_schema(tables))
        schema = self._parquet.schema
        self._parquet.write_table(pa.concat_tables(table.cast(schema) for table in tables))

    def _write_text(self, table: pa.Table) -> None:
        if self._kind == "json":
            lines = (_to_json(row) + "\n" for row in table.to_pylist())
            self._sink.write("".join(lines).encode())
            return
        names = _escape_formulas(pa.array(table.column_names, pa.string())).to_pylist()
        safe = pa.table([_for_spreadsheet(column) for column in table.columns], names=names)
        options = pa.csv.WriteOptions(include_header=not self._started, delimiter=self._kind)
        pa.csv.write_csv(safe, self._sink, options)
        self._started = True

    def _close(self) -> None:
        if self._parquet:
            self._parquet.close()
        self._sink.close()


@contextlib.contextmanager
def open_writer(path: str | os.PathLike[str]) -> Iterator[Writer]:
    """Opens a Parquet, CSV, TSV or JSON Lines file for writing, as its name says.

    The file appears, replacing any other of its name, only if the block ends without an error.

    Args:
        path: A local file. The name of a text file may end in `.gz` or `.zst` as well.

    Raises:
        InputError: The name has no known ending, another process is writing the file, or it
            cannot be written.
    """
    target = Path(path)
    compression = _COMPRESSIONS.get(target.suffix.lower())
    kind = _FORMATS.get((target.with_suffix("") if compression else target).suffix.lower())
    if "://" in os.fspath(path):
        raise InputError("results are written to a local file, not to a URL")
    if kind is None or (compression and kind == "parquet"):
        raise InputError(f"{path}: the name must end in .parquet, .csv, .tsv or .jsonl")
    with _explained(str(path)):
        storage.make_folder(target.parent)
    with storage.atomic_file(target) as staged:
        with _explained(str(path)):
            sink = pa.output_stream(staged, compression=compression, buffer_size=1 << 20)
        writer = Writer(str(path), sink, kind)
        try:
            yield writer
            writer._flush()
            with _explained(str(path)):
                writer._close()
        finally:
            with contextlib.suppress(OSError, pa.ArrowException):
                writer._close()


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{name}: cannot be written ({error.strerror or error})") from None
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(f"{name}: a column changes its type part-way ({error})") from None


def _common_schema(tables: list[pa.Table]) -> pa.Schema:
    """A column without one clear type is written as text."""
    fields = []
    for index, name in enumerate(tables[0].column_names):
        types = {table.schema.types[index] for table in tables} - {pa.null()}
        fields.append((name, types.pop() if len(types) == 1 else pa.large_string()))
    return pa.schema(fields)


def _for_spreadsheet(column: pa.ChunkedArray) -> pa.ChunkedArray | pa.Array:
    kind = column.type
    if pa.types.is_primitive(kind) or pa.types.is_decimal(kind):
        return column
    if pa.types.is_nested(kind):
        return pa.array([v if v is None else _to_json(v) for v in column.to_pylist()], pa.string())
    try:
        return _escape_formulas(column.cast(pa.large_string()))
    except pa.ArrowInvalid:
        return _escape_formulas(
            pa.array([v and _other(v) for v in column.to_pylist()], pa.string())
        )


def _escape_formulas(texts: pa.ChunkedArray | pa.Array) -> pa.ChunkedArray | pa.Array:
    """An apostrophe makes a spreadsheet take what follows as text. Numbers need none."""
    risky = pc.and_not(
        pc.match_substring_regex(texts, _FORMULA), pc.match_substring_regex(texts, _NUMBER)
    )
    return pc.if_else(risky, pc.utf8_replace_slice(texts, 0, 0, "'"), texts)


def _to_json(value: Any) -> str:
    return json.dumps(_finite(value), ensure_ascii=False, default=_other)


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_finite, value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _other(value: Any) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
