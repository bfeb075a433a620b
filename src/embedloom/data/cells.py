"""Decoded values, before any meaning is given to them. Every format is read into these.

A grid holds one or more columns side by side, so that one kernel call converts them all.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from embedloom.data.limits import MAX_LIST_IDS
from embedloom.data.parsing import (
    ANY_SEPARATOR,
    UNREADABLE,
    gather_texts,
    split_lists,
    text_numbers,
)
from embedloom.data.spelling import readings
from embedloom.keys.convert import float_keys
from embedloom.keys.text import MISSING_KEY, text_keys

FIRST = np.zeros(1, np.int64)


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

    def keys(self, sources: np.ndarray, out: np.ndarray, targets: np.ndarray) -> None:
        text_keys(self.data, self.starts, self.ends, sources, ord(self.mark or "."), out, targets)

    def numbers(self, sources: np.ndarray, out: np.ndarray, targets: np.ndarray) -> None:
        mark = ord(self.mark or ".")
        text_numbers(self.data, self.starts, self.ends, sources, mark, out, targets)
        if np.isinf(out).any():
            known: dict[str, float] = {}
            for row, i in np.argwhere(np.isinf(out[:, targets])).tolist():
                text = self.text(row, sources[i])
                if text not in known:
                    values = readings(text, self.mark)
                    known[text] = values.pop() if len(values) == 1 else UNREADABLE
                with np.errstate(over="ignore"):
                    out[row, targets[i]] = known[text]

    def text(self, row: int, column: int) -> str:
        cell = self.data[self.starts[row, column] : self.ends[row, column]]
        return cell.tobytes().decode(errors="replace")

    def split(self, column: int, separator: str | None) -> "Lists":
        """Texts with more items than a list may have give their length, but no items."""
        starts, ends = self.starts[:, column].copy(), self.ends[:, column].copy()
        lengths = np.empty(len(self), np.int64)
        mark = ord(separator) if separator else ANY_SEPARATOR
        split_lists(self.data, starts, ends, mark, lengths, np.empty((2, 0), np.int64))
        too_long = lengths > MAX_LIST_IDS
        ends[too_long] = starts[too_long]
        items = np.empty((2, lengths[~too_long].sum()), np.int64)
        split_lists(self.data, starts, ends, mark, lengths, items)
        texts = Texts(self.data, items[0].reshape(-1, 1), items[1].reshape(-1, 1))
        return Lists(texts, lengths, too_long)

    def arrow(self, column: int) -> pa.Array:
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
    """A grid of integers or floats."""

    values: np.ndarray
    missing: np.ndarray | None = None
    """Which rows have no value."""

    def __len__(self) -> int:
        return len(self.values)

    def keys(self, sources: np.ndarray, out: np.ndarray, targets: np.ndarray) -> None:
        values = self.values[:, as_slice(sources)]
        if values.dtype.kind == "f":
            values = float_keys(values.ravel()).reshape(values.shape)
        self._copy(values, out, targets, MISSING_KEY)

    def numbers(self, sources: np.ndarray, out: np.ndarray, targets: np.ndarray) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            self._copy(self.values[:, as_slice(sources)], out, targets, np.nan)

    def text(self, row: int, column: int) -> str:
        absent = self.missing is not None and self.missing[row]
        return "" if absent else str(self.values[row, column])

    def arrow(self, column: int) -> pa.Array:
        return pa.array(self.values[:, column], mask=self.missing)

    def _copy(self, values: np.ndarray, out: np.ndarray, targets: np.ndarray, gap: float) -> None:
        out[:, as_slice(targets)] = values
        if self.missing is not None:
            out[np.ix_(self.missing, targets)] = gap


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
    def offsets(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    def firsts(self) -> Texts | Numbers:
        """The first item of each list, or a missing value."""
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
    """Consecutive rows of one file."""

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

    def arrow(self, name: str) -> pa.Array:
        if name in self.arrays:
            return self.arrays[name]
        cells, index = self.grids[name]
        return cells.arrow(index)


def all_missing(rows: int) -> Numbers:
    return Numbers(np.zeros((rows, 1), np.int64), np.ones(rows, bool))


def as_slice(indices: np.ndarray) -> slice | np.ndarray:
    """NumPy copies a run of columns several times faster than a list of them."""
    listed = indices.tolist()
    if listed and listed == list(range(listed[0], listed[-1] + 1)):
        return slice(listed[0], listed[-1] + 1)
    return indices
