"""Rows that are already in memory, as a batch."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from embedloom.data.arrow import arrow_chunk
from embedloom.data.batch import Batch
from embedloom.data.checks import check_names
from embedloom.data.encode import Encoder
from embedloom.data.names import quoted
from embedloom.data.schema import Schema
from embedloom.data.values import WrongTypeError
from embedloom.errors import InputError
from embedloom.keys.convert import id_text

_SOURCE = "the input"
_SEQUENCES = list, tuple, np.ndarray


def to_batch(rows: Any, schema: Schema) -> Batch:
    """Encode a dict of columns, a DataFrame or an Arrow table, as its file would be read.

    A dict of single values is one row. No label is needed, and other columns are passed over.
    """
    encoder = Encoder(schema, labels=False)
    chunk = arrow_chunk(_as_table(rows, encoder), lambda row: f"row {row}")
    list(check_names(_SOURCE, chunk.names or [""], encoder))
    try:
        batch, faults = encoder.encode(chunk)
    except WrongTypeError as error:
        raise InputError(f"{_SOURCE}: {error}") from None
    if faults:
        raise InputError(f"{_SOURCE}, {chunk.place(min(faults))}{faults[min(faults)]}")
    return batch


def _as_table(rows: Any, encoder: Encoder) -> pa.Table | pa.RecordBatch:
    if isinstance(rows, pa.Table | pa.RecordBatch):
        return rows
    if not hasattr(rows, "items"):
        if hasattr(rows, "__arrow_c_stream__"):
            return pa.table(rows)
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
    arrays = {name: _as_array(name, values) for name, values in columns.items()}
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = ", ".join(f"{quoted(name)} {len(array)}" for name, array in arrays.items())
        raise InputError(f"{_SOURCE}: the columns differ in length ({lengths})")
    return pa.table(arrays)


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
