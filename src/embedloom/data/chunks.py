"""Chunks: decoded rows, before a schema gives them any meaning. Every source yields these.

A chunk's column is an Arrow array or part of a grid. The CSV and TFRecord decoders make grids,
which point into the file's bytes and hold columns side by side, so that one kernel call converts
them all. Either form converts to the other on demand.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from embedloom.data.parsing import UNREADABLE, gather_texts, possible_values, text_numbers
from embedloom.keys.convert import float_keys
from embedloom.keys.loads import as_bytes
from embedloom.keys.text import MISSING_KEY, text_keys

FIRST = np.zeros(1, np.int64)
"""The column indices of a grid with one column."""
_NARROW_TEXTS = pa.string(), pa.binary()


@dataclass
class Texts:
    """A grid of texts: cell [row, column] is `data[starts[row, column]:ends[row, column]]`."""

    data: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    mark: str | None = None
    """The decimal mark, where it is known."""

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def nbytes(self) -> int:
        return int((self.ends - self.starts).sum())

    def keys(self, sources: np.ndarray, out: np.ndarray, targets: np.ndarray) -> None:
        """Writes the keys of the columns `sources` to `out[:, targets]`."""
        text_keys(self.data, self.starts, self.ends, sources, ord(self.mark or "."), out, targets)

    def numbers(self, sources: np.ndarray, out: np.ndarray, targets: np.ndarray) -> None:
        """Like `keys`, for numbers. A missing one is NaN, and a bad one is `UNREADABLE`."""
        mark = ord(self.mark or ".")
        text_numbers(self.data, self.starts, self.ends, sources, mark, out, targets)
        if np.isinf(out).any():
            known: dict[str, float] = {}
            for row, i in np.argwhere(np.isinf(out[:, targets])).tolist():
                text = self.text(row, sources[i])
                if text not in known:
                    values = possible_values(text, self.mark)
                    known[text] = values.pop() if len(values) == 1 else UNREADABLE
                with np.errstate(over="ignore"):
                    out[row, targets[i]] = known[text]

    def text(self, row: int, column: int) -> str:
        """Returns one cell for display. Binary columns may hold any bytes, which are escaped."""
        cell = self.data[self.starts[row, column] : self.ends[row, column]]
        return cell.tobytes().decode(errors="backslashreplace")

    def arrow(self, column: int) -> pa.Array:
        """Returns a column as strings, or as binary if it is not text. Empty cells are null."""
        starts, ends = self.starts[:, column].copy(), self.ends[:, column].copy()
        offsets = np.concatenate([FIRST, np.cumsum(ends - starts)])
        data = np.empty(offsets[-1], np.uint8)
        gather_texts(self.data, starts, ends, data)
        buffers = [np.packbits(ends > starts, bitorder="little"), offsets, data]
        array = pa.Array.from_buffers(pa.large_binary(), len(self), [*map(pa.py_buffer, buffers)])
        try:
            return array.cast(pa.large_string())
        except pa.ArrowInvalid:
            return array


@dataclass
class Numbers:
    """A grid of integers or floats, with the same methods as `Texts`."""

    values: np.ndarray
    missing: np.ndarray | None = None
    """Which rows have no value."""

    def __len__(self) -> int:
        return len(self.values)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def keys(self, sources: np.ndarray, out: np.ndarray, targets: np.ndarray) -> None:
        values = self.values[:, _as_slice(sources)]
        if values.dtype.kind == "f":
            values = float_keys(values.ravel()).reshape(values.shape)
        self._copy(values, out, targets, MISSING_KEY)

    def numbers(self, sources: np.ndarray, out: np.ndarray, targets: np.ndarray) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            self._copy(self.values[:, _as_slice(sources)], out, targets, np.nan)

    def text(self, row: int, column: int) -> str:
        absent = self.missing is not None and self.missing[row]
        return "" if absent else str(self.values[row, column])

    def arrow(self, column: int) -> pa.Array:
        return pa.array(self.values[:, column], mask=self.missing)

    def _copy(self, values: np.ndarray, out: np.ndarray, targets: np.ndarray, gap: float) -> None:
        out[:, _as_slice(targets)] = values
        if self.missing is not None:
            rows = np.flatnonzero(self.missing)
            for target in targets.tolist():
                out[rows, target] = gap


@dataclass
class Lists:
    """One column of lists."""

    items: Texts | Numbers
    lengths: np.ndarray
    too_long: np.ndarray | None = None
    """Rows whose items were left out for being too many."""

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def nbytes(self) -> int:
        return self.items.nbytes

    @property
    def offsets(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    def firsts(self) -> Texts | Numbers:
        """Returns the first item of each list, or a missing value."""
        items, empty = self.items, self.lengths == 0
        if len(items) == len(self) and not empty.any():
            return items
        if not len(items):
            return all_missing(len(self))
        rows = np.where(empty, 0, self.offsets)
        if isinstance(items, Numbers):
            missing = empty if items.missing is None else empty | items.missing[rows]
            return Numbers(items.values[rows], missing)
        starts = items.starts[rows]
        return Texts(items.data, starts, np.where(empty[:, None], starts, items.ends[rows]))

    def arrow(self, column: int) -> pa.Array:
        offsets = np.append(self.offsets, len(self.items))
        return pa.LargeListArray.from_arrays(offsets, self.items.arrow(0))


Cells = Texts | Numbers | Lists


@dataclass
class Chunk:
    """Consecutive rows of one file or table."""

    rows: int
    place: Callable[[int], str]
    """Where a row is in its file, for messages: `line 7`."""
    grids: dict[str, tuple[Cells, int]] = field(default_factory=dict)
    """For each column, its grid and its index in it."""
    arrays: dict[str, pa.Array] = field(default_factory=dict)
    """Columns that came as Arrow arrays. They become grids only if they are used."""
    faults: dict[int, str] = field(default_factory=dict)
    """Rows that could not be decoded, and why."""

    @property
    def names(self) -> list[str]:
        return list(self.grids | self.arrays)

    @property
    def nbytes(self) -> int:
        """The size of the values."""
        grids = {id(cells): cells for cells, _ in self.grids.values()}
        return sum(column.nbytes for column in [*grids.values(), *self.arrays.values()])

    def cells(self, name: str) -> tuple[Cells, int] | None:
        """Returns a column's grid and its index there. None if it holds neither ids nor numbers."""
        if name not in self.grids:
            if (cells := _to_cells(self.arrays[name])) is None:
                return None
            self.grids[name] = cells, 0
        return self.grids[name]

    def arrow(self, name: str) -> pa.Array:
        """Returns a column as an Arrow array."""
        if name in self.arrays:
            return _plain(self.arrays[name])
        cells, index = self.grids[name]
        return cells.arrow(index)


def all_missing(rows: int) -> Numbers:
    """Returns a column of missing values."""
    return Numbers(np.zeros((rows, 1), np.int64), np.ones(rows, bool))


def _as_slice(indices: np.ndarray) -> slice | np.ndarray:
    """NumPy copies a run of columns several times faster than a list of them."""
    listed = indices.tolist()
    if listed and listed == list(range(listed[0], listed[-1] + 1)):
        return slice(listed[0], listed[-1] + 1)
    return indices


def arrow_chunk(
    table: pa.Table | pa.RecordBatch, place: Callable[[int], str], coded: Collection[str] = ()
) -> Chunk:
    """Wraps Arrow rows. The fields of a struct become columns named `struct.field`.

    The columns in `coded` are dictionaries of texts, which stay so for `text_grid.join_texts`.
    """
    arrays: dict[str, pa.Array] = {}
    for name, column in zip(table.schema.names, table.columns, strict=True):
        if isinstance(column, pa.ChunkedArray):  # Combining copies even a single chunk.
            column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        arrays.update([(name, column)] if name in coded else _flatten(name, column))
    return Chunk(table.num_rows, place, arrays=arrays)


def is_list(kind: pa.DataType) -> bool:
    """Returns whether an Arrow type is any of the list types."""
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


def _to_cells(array: pa.Array) -> Cells | None:
    kind = array.type
    if array.null_count == len(array) and not types.is_nested(kind):
        return all_missing(len(array))
    if is_list(kind):
        items = _to_cells(_plain(array.flatten()))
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
    is_narrow = array.type in _NARROW_TEXTS
    array = array if is_narrow else array.cast(pa.large_binary())
    _, offsets, data = array.buffers()
    offsets = np.frombuffer(offsets, "i4" if is_narrow else "i8", array.offset + len(array) + 1)
    bounds = offsets[array.offset :].astype(np.int64)[:, None]
    starts, ends = bounds[:-1], bounds[1:]
    if (nulls := _nulls(array)) is not None:
        ends = np.where(nulls[:, None], starts, ends)
    return Texts(as_bytes(data or b""), starts, ends, mark)


def _nulls(array: pa.Array) -> np.ndarray | None:
    if not array.null_count:
        return None
    first, skipped = divmod(array.offset, 8)
    bits = np.frombuffer(array.buffers()[0], np.uint8, -(-(skipped + len(array)) // 8), first)
    return np.unpackbits(~bits, count=skipped + len(array), bitorder="little")[skipped:].view(bool)
