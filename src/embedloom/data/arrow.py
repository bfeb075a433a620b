"""Arrow data as cells."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from embedloom.data.cells import Cells, Chunk, Lists, Numbers, Texts, all_missing
from embedloom.keys.loads import as_bytes


def arrow_chunk(table: pa.Table | pa.RecordBatch, place: Callable[[int], str]) -> Chunk:
    """The fields of a struct become columns named `struct.field`."""
    arrays: dict[str, pa.Array] = {}
    for name, column in zip(table.schema.names, table.columns, strict=True):
        array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        arrays.update(_flatten(name, array))
    return Chunk(table.num_rows, place, arrays=arrays)


def cells_of(chunk: Chunk, name: str) -> tuple[Cells, int] | None:
    """A column's grid and its index in it, or None if its type cannot hold ids or numbers."""
    if name not in chunk.grids:
        cells = _convert(chunk.arrays[name])
        if cells is None:
            return None
        chunk.grids[name] = cells, 0
    return chunk.grids[name]


def is_list(kind: pa.DataType) -> bool:
    return isinstance(
        kind,
        pa.ListType
        | pa.LargeListType
        | pa.FixedSizeListType
        | pa.ListViewType
        | pa.LargeListViewType,
    ) and not types.is_map(kind)


def _flatten(name: str, array: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    if types.is_struct(array.type):
        for member, values in zip(array.type, array.flatten(), strict=True):
            yield from _flatten(f"{name}.{member.name}", values)
    else:
        yield name, _plain(array)


def _plain(array: pa.Array) -> pa.Array:
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    return array.dictionary_decode() if types.is_dictionary(array.type) else array


def _convert(array: pa.Array) -> Cells | None:
    kind = array.type
    if array.null_count == len(array) and not types.is_nested(kind):
        return all_missing(len(array))
    if is_list(kind):
        items = _convert(_plain(array.flatten()))
        if not isinstance(items, Texts | Numbers):
            return None
        return Lists(items, pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64))
    if types.is_nested(kind):
        return None
    if types.is_boolean(kind):
        return _numbers(array.cast(pa.int8()))
    if types.is_duration(kind):
        return _numbers(array.cast(pa.int64()))
    if types.is_integer(kind) or types.is_floating(kind):
        return _numbers(array)
    if types.is_decimal(kind) or types.is_temporal(kind):
        return _texts(array.cast(pa.string()), mark=".")
    return _texts(array)


def _numbers(array: pa.Array) -> Numbers:
    """Read the buffer itself: `to_numpy` would turn integers with gaps into floats."""
    values = np.frombuffer(
        array.buffers()[1], array.type.to_pandas_dtype(), array.offset + len(array)
    )
    return Numbers(values[array.offset :, None], _nulls(array))


def _texts(array: pa.Array, mark: str | None = None) -> Texts:
    array = array.cast(pa.large_binary())
    _, offsets, data = array.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset).copy()[:, None]
    starts, ends = bounds[:-1], bounds[1:]
    if (nulls := _nulls(array)) is not None:
        ends = np.where(nulls[:, None], starts, ends)
    return Texts(as_bytes(data or b""), starts, ends, mark)


def _nulls(array: pa.Array) -> np.ndarray | None:
    return array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None
