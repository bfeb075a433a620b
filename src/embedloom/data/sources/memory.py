"""Rows in memory as a source: a DataFrame, an Arrow table or a dict of columns."""

import functools
import math
from collections.abc import Collection, Generator, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import xxhash

from embedloom.data.chunks import arrow_chunk
from embedloom.data.formats import ChunkReader, Decode, Hints
from embedloom.data.formats.base import even_pieces
from embedloom.data.formats.columnar import run_chunk
from embedloom.data.limits import chunk_rows, rows_per_chunk
from embedloom.data.names import quoted
from embedloom.data.sources.base import DataSource, Split
from embedloom.distributed.collectives import Group
from embedloom.errors import InputError
from embedloom.keys.convert import id_text

NAME = "the input"
"""What messages call rows in memory."""

_SEQUENCES = list, tuple, np.ndarray


class MemorySource(DataSource):
    """A table in memory, as one split. Arrow data is not copied.

    Raises:
        InputError: `rows` is not a table, or it has no rows.
    """

    def __init__(self, rows: Any, hints: Hints) -> None:
        if hasattr(rows, "items"):
            columns = [(str(name), values) for name, values in rows.items()]
            if single := [name for name, values in columns if is_single(values)]:
                raise InputError(f"{NAME}: {quoted(single[0])} is a single value, not a column")
            arrays = [as_array(name, values) for name, values in columns]
            check_lengths(dict(columns))
            self._table = pa.table(arrays, names=[name for name, _ in columns])
        else:
            self._table = as_table(rows)
        if not self._table.num_rows:
            raise InputError(f"{NAME}: there are no rows")
        super().__init__(NAME, [max(self._table.nbytes, 1)], hints)

    def open(self, split: Split) -> ChunkReader:
        return _TableReader(self._table)

    def _digest(self, numbers: Sequence[int], group: Group) -> str:
        digest = xxhash.xxh3_128()
        for index in range(self._table.num_columns):
            for name, array in arrow_chunk(self._table.select([index]), str).arrays.items():
                digest.update(f"{name}: {array.type}".encode())
                # The copy drops what a slice's buffers hold beyond its own rows.
                digest.update(pa.record_batch({name: pa.concat_arrays([array])}).serialize())
        return digest.hexdigest()


class _TableReader(ChunkReader):
    typed = True

    def __init__(self, table: pa.Table) -> None:
        self._table = table
        super().__init__(NAME)

    def _inspect(self) -> list[str]:
        empty = self._table.slice(0, 0)
        fields = (empty.select([index]) for index in range(empty.num_columns))
        return [name for field in fields for name in arrow_chunk(field, str).names]

    def stated_rows(self) -> int:
        return int(self._table.num_rows)

    def decoders(self, wanted: Collection[str] | None = None) -> Generator[Decode, None, None]:
        table = self._table
        step = min(chunk_rows(table.num_columns), rows_per_chunk(table.num_rows, table.nbytes))
        for start in range(0, table.num_rows, step):
            place = functools.partial(_place, start=start)
            yield functools.partial(arrow_chunk, table.slice(start, step), place)

    def scan(self, rows: int, size: int) -> np.ndarray:
        return even_pieces(len(self._table), rows, size, self._table.nbytes / len(self._table))

    def run_decoders(
        self, runs: Iterable[np.ndarray], wanted: Collection[str] | None
    ) -> Generator[Decode, None, None]:
        for run in runs:
            parts = map(self._table.slice, run["row"].tolist(), run["rows"].tolist())
            yield functools.partial(run_chunk, pa.concat_tables(parts), run, 0)


def _place(row: int, start: int = 0) -> str:
    return f"row {start + row}"


def as_table(rows: Any) -> pa.Table:
    """Converts what has Arrow's stream interface. Raises `InputError` for anything else."""
    if isinstance(rows, pa.Table):
        return rows
    if not hasattr(rows, "__arrow_c_stream__"):
        kind = type(rows).__name__
        raise InputError(f"expected a dict, a DataFrame or an Arrow table, not {kind}")
    return pa.table(rows)


def check_lengths(columns: Mapping[str, Any]) -> None:
    """Raises `InputError` unless all columns are equally long."""
    if len(set(map(len, columns.values()))) > 1:
        listed = ", ".join(f"{quoted(name)} {len(values)}" for name, values in columns.items())
        raise InputError(f"{NAME}: the columns differ in length ({listed})")


def is_single(value: Any) -> bool:
    """Returns whether this is one value, and not a column of them."""
    return isinstance(value, str | bytes | Mapping) or not hasattr(value, "__len__")


def as_array(name: str, values: Any) -> pa.Array:
    """Converts a column. Raises `InputError` if a value is neither a number, text nor a list."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, torch.Tensor):
        values = values.numpy(force=True)
    if isinstance(values, np.ndarray) and values.ndim > 1:
        values = list(values)
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):
        pass  # Mixed types, or integers beyond int64. As text, each value decides for itself.
    try:
        if any(isinstance(value, _SEQUENCES) for value in values):
            return pa.array([_as_texts(value) for value in values], pa.list_(pa.binary()))
        return pa.array([id_text(value) for value in values], pa.binary())
    except InputError as error:
        raise InputError(f"{NAME}, column {quoted(name)}: {error}") from None


def _as_texts(value: Any) -> list[bytes]:
    if isinstance(value, _SEQUENCES):
        return [id_text(item) for item in value]
    absent = value is None or (isinstance(value, float) and math.isnan(value))
    return [] if absent else [id_text(value)]
