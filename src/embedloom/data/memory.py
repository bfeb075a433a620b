"""Rows that are already in memory, as a batch."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from embedloom.data.arrow import arrow_chunk
from embedloom.data.batch import Batch
from embedloom.data.cells import Chunk, Texts
from embedloom.data.checks import check_names
from embedloom.data.encode import Encoder
from embedloom.data.names import quoted
from embedloom.data.schema import Schema
from embedloom.data.values import WrongTypeError
from embedloom.errors import InputError
from embedloom.keys.convert import id_text
from embedloom.keys.loads import as_bytes

_SOURCE = "the input"
_SEQUENCES = list, tuple, np.ndarray
_PLAIN = str, int, type(None)
_FEW_ROWS = 16


def to_batch(rows: Any, schema: Schema) -> Batch:
    """Encode a dict of columns, a DataFrame or an Arrow table, as its file would be read.

    A dict of single values is one row. No label is needed, and other columns are passed over.
    """
    encoder = Encoder(schema, labels=False)
    chunk = _as_chunk(rows, encoder)
    list(check_names(_SOURCE, chunk.names or [""], encoder))
    try:
        batch, faults = encoder.encode(chunk)
    except WrongTypeError as error:
        raise InputError(f"{_SOURCE}: {error}") from None
    if faults:
        raise InputError(f"{_SOURCE}, {chunk.place(min(faults))}{faults[min(faults)]}")
    return batch


def _place(row: int) -> str:
    return f"row {row}"


def _as_chunk(rows: Any, encoder: Encoder) -> Chunk:
    if isinstance(rows, pa.Table | pa.RecordBatch):
        return arrow_chunk(rows, _place)
    if not hasattr(rows, "items"):
        if hasattr(rows, "__arrow_c_stream__"):
            return arrow_chunk(pa.table(rows), _place)
        raise InputError(
            f"expected a dict, a DataFrame or an Arrow table, not {type(rows).__name__}"
        )
    columns = {str(name): values for name, values in rows.items()}
    spellings = encoder.spellings(list(columns))
    if all(name in spellings for name in encoder.needed):
        columns = {spellings[name]: columns[spellings[name]] for name in encoder.needed}
    if isinstance(rows, Mapping) and any(map(_is_single, columns.values())):
        lists = {spellings.get(feature.name) for feature in encoder.schema.list_features}
        if not all(_is_single(values) or name in lists for name, values in columns.items()):
            raise InputError(f"{_SOURCE}: some columns are single values, and others are not")
        columns = {name: [value] for name, value in columns.items()}
    plain = {name: values for name, values in columns.items() if _is_short_and_plain(values)}
    arrays = {name: _as_array(name, columns[name]) for name in columns if name not in plain}
    lengths = {name: len(values) for name, values in (plain | arrays).items()}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{quoted(name)} {length}" for name, length in lengths.items())
        raise InputError(f"{_SOURCE}: the columns differ in length ({listed})")
    chunk = arrow_chunk(pa.table(arrays), _place)
    if plain:
        grid = _as_grid(list(plain.values()))
        chunk.rows, chunk.grids = len(grid), {name: (grid, i) for i, name in enumerate(plain)}
    return chunk


def _is_short_and_plain(values: Any) -> bool:
    return (
        type(values) is list
        and len(values) <= _FEW_ROWS
        and all(type(v) in _PLAIN or (type(v) is float and abs(v) < 2**53) for v in values)
    )


def _as_grid(columns: list[list[Any]]) -> Texts:
    """For a request of a few rows, one grid of text is much quicker than an array per column."""
    texts = [id_text(value) for row in zip(*columns, strict=True) for value in row]
    bounds = np.array([0, *itertools.accumulate(map(len, texts))], np.int64)
    starts, ends = (edge.reshape(-1, len(columns)) for edge in (bounds[:-1], bounds[1:]))
    return Texts(as_bytes(b"".join(texts)), starts, ends)


def _is_single(value: Any) -> bool:
    return isinstance(value, str | bytes | Mapping) or not hasattr(value, "__len__")


def _as_array(name: str, values: Any) -> pa.Array:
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
        raise InputError(f"{_SOURCE}, column {quoted(name)}: {error}") from None


def _as_texts(value: Any) -> list[bytes]:
    if isinstance(value, _SEQUENCES):
        return [id_text(item) for item in value]
    absent = value is None or (isinstance(value, float) and math.isnan(value))
    return [] if absent else [id_text(value)]
