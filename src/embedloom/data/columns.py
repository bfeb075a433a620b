"""Reading a chunk's columns as keys, numbers, lists or times, while noting its bad rows."""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from embedloom.data.chunks import FIRST, Cells, Chunk, Lists, Numbers, Texts, all_missing
from embedloom.data.limits import MAX_LIST_IDS
from embedloom.data.names import quoted
from embedloom.data.parsing import possible_values
from embedloom.data.times import Times, from_arrow, parse_times
from embedloom.keys.convert import inexact_message, is_inexact
from embedloom.keys.text import MISSING_KEY, MISSING_WORDS

_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)([.,][0-9]+)?")
_TYPE_SAMPLE_ROWS = 100


class WrongTypeError(Exception):
    """A column has a type that cannot be used, so skipping rows would not help."""


class Columns:
    """The columns of one chunk. A bad value does not raise, but is noted in `faults`.

    Args:
        chunk: The decoded rows.
        spellings: The chunk's own spelling of each name. Any other name reads as missing.
    """

    def __init__(self, chunk: Chunk, spellings: Mapping[str, str]) -> None:
        self.chunk = chunk
        self.spellings = spellings
        self.faults = {row: f": {cause}" for row, cause in chunk.faults.items()}
        """For each bad row, what its message says after the row's place."""

    def raw(self, name: str) -> pa.Array:
        """Returns a column as it is stored."""
        spelling = self.spellings.get(name)
        return pa.nulls(self.chunk.rows) if spelling is None else self.chunk.arrow(spelling)

    def keys(self, names: Sequence[str], out: np.ndarray) -> None:
        """Writes the keys of the named columns to the first columns of `out`."""
        for cells, sources, targets in self._grids(names):
            cells.keys(sources, out, targets)
            if isinstance(cells, Numbers) and cells.values.dtype.kind == "f":
                for row, i in np.argwhere(_inexact(cells)[:, sources]).tolist():
                    message = inexact_message(cells.values[row, sources[i]])
                    self._note(row, names[targets[i]], message)

    def numbers(self, names: Sequence[str]) -> np.ndarray:
        """Returns float32 [rows, names], with NaN for missing values."""
        out = np.empty((self.chunk.rows, len(names)), np.float32)
        for cells, sources, targets in self._grids(names):
            cells.numbers(sources, out, targets)
        if (unreadable := np.isinf(out)).any():
            for name, bad in zip(names, unreadable.T, strict=True):
                rows = np.flatnonzero(bad)
                for row, text in zip(rows.tolist(), self.texts(name, rows), strict=True):
                    self._note(row, name, _why_no_number(text))
            out[unreadable] = np.nan
        return out

    def lists(self, name: str, separator: str | None) -> tuple[np.ndarray, np.ndarray]:
        """Returns the keys of all rows, and the offset of each row's first key."""
        cells, index = self._cells(name)
        if isinstance(cells, Texts):
            cells = cells.split(index, separator)
        elif isinstance(cells, Numbers):
            present = np.ones(len(cells), bool) if cells.missing is None else ~cells.missing
            values = cells.values[:, index : index + 1]
            present &= ~np.isnan(values[:, 0])
            cells = Lists(Numbers(values[present]), present.astype(np.int64))
        too_long = cells.lengths > MAX_LIST_IDS if cells.too_long is None else cells.too_long
        for row in np.flatnonzero(too_long).tolist():
            self._note(row, name, f"the list has more than the limit of {MAX_LIST_IDS:,} ids")
        items, offsets = cells.items, cells.offsets
        keys = np.empty((len(items), 1), np.int64)
        items.keys(FIRST, keys, FIRST)
        if isinstance(items, Numbers) and items.values.dtype.kind == "f":
            for item in np.flatnonzero(_inexact(items)):
                row = int(np.searchsorted(offsets, item, side="right")) - 1
                self._note(row, name, inexact_message(items.values[item, 0]))
        return keys[:, 0], offsets

    def single_keys(self, name: str, *, required: bool = False) -> np.ndarray:
        """Returns one column's keys. If it is `required`, a missing id makes a bad row."""
        out = np.empty((self.chunk.rows, 1), np.int64)
        self.keys([name], out)
        if required:
            self.refuse(out[:, 0] == MISSING_KEY, name, "it must be an id")
        return out[:, 0]

    def times(self, name: str, time_format: str | None) -> Times:
        """Returns one column's times. Text is parsed by `time_format`, if one is given."""
        array = self.chunk.arrays.get(self.spellings.get(name, ""), pa.nulls(0))
        kind = array.type
        if pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_time(kind):
            return from_arrow(array)
        cells, sources, _ = next(self._grids([name]))
        try:
            times = parse_times(cells, sources[0], time_format)
        except pa.ArrowInvalid:
            raise WrongTypeError(f"column {quoted(name)} holds binary data, not times") from None
        if time_format:
            rule, advice = f"a time must match data.time_format, {time_format!r}", ""
        else:
            rule = "a time must be ISO 8601 or a number"
            advice = "; for another format set data.time_format, such as '%d/%m/%Y %H:%M'"
        self.refuse(np.isinf(times.values), name, rule, advice)
        return times

    def refuse(self, bad: np.ndarray, name: str, rule: str, advice: str = "") -> None:
        """Notes a fault for each row in the mask `bad`, with the rule that its value breaks."""
        if bad.any():
            rows = np.flatnonzero(bad)
            for row, text in zip(rows.tolist(), self.texts(name, rows), strict=True):
                self._note(row, name, f"{rule}, not {quoted(text) if text else 'empty'}{advice}")

    def texts(self, name: str, rows: np.ndarray) -> list[str]:
        """Returns the values in some rows for display. A list gives its first item."""
        cells, index = self._cells(name)
        grid = cells.firsts() if isinstance(cells, Lists) else cells
        return [grid.text(row, index) for row in rows.tolist()]

    def _note(self, row: int, name: str, cause: str) -> None:
        self.faults.setdefault(row, f", column {quoted(self.spellings.get(name, name))}: {cause}")

    def _cells(self, name: str) -> tuple[Cells, int]:
        spelling = self.spellings.get(name)
        if spelling is None:
            return all_missing(self.chunk.rows), 0
        found = self.chunk.cells(spelling)
        if found is None:
            kind = self.chunk.arrays[spelling].type
            raise WrongTypeError(f"column {quoted(spelling)} has the unusable type {kind}")
        return found

    def _grids(
        self, names: Sequence[str]
    ) -> Iterator[tuple[Texts | Numbers, np.ndarray, np.ndarray]]:
        """Groups columns by grid. Yields each grid, their indices in it, and those in `names`."""
        grids: dict[int, tuple[Texts | Numbers, list[int], list[int]]] = {}
        for target, name in enumerate(names):
            cells, index = self._cells(name)
            if isinstance(cells, Lists):
                for row in np.flatnonzero(cells.lengths > 1).tolist():
                    self._note(row, name, f"{cells.lengths[row]} values where one belongs")
                cells = cells.firsts()
            _, sources, targets = grids.setdefault(id(cells), (cells, [], []))
            sources.append(index)
            targets.append(target)
        for grid, sources, targets in grids.values():
            yield grid, np.array(sources), np.array(targets)


def value_type(chunk: Chunk, name: str, typed: bool, as_ids: bool) -> str | None:
    """Returns whether a column holds "numbers" or "text", or None if that cannot be told.

    Args:
        chunk: The decoded rows.
        name: The column, as the chunk spells it.
        typed: Whether the format stores types. Otherwise the first values decide.
        as_ids: Whether the column is read as ids, and not as numbers.
    """
    cells, index = chunk.cells(name) or (None, 0)
    if isinstance(cells, Lists):
        cells = cells.items
    if not isinstance(cells, Texts):
        filled = cells and (cells.missing is None or not cells.missing.all())
        return "numbers" if filled else None
    if typed and not cells.mark:
        return "text"
    if not as_ids:
        return "numbers"
    texts = {cells.text(row, index) for row in range(min(len(cells), _TYPE_SAMPLE_ROWS))}
    texts -= {"", *MISSING_WORDS}
    others = sum(not _PLAIN_NUMBER.fullmatch(text) for text in texts)
    return "text" if 10 * others > len(texts) else "numbers" if len(texts) > 4 else None


def _inexact(cells: Numbers) -> np.ndarray:
    inexact = is_inexact(cells.values)
    return inexact if cells.missing is None else inexact & ~cells.missing[:, None]


def _why_no_number(text: str) -> str:
    meanings = sorted(possible_values(text))
    if len(meanings) == 2:
        low, high = meanings
        return f"{quoted(text)} may be {low:g} or {high:g}; set data.decimal to ',' or '.'"
    if text.lower().lstrip("+-") in ("inf", "infinity"):
        return f"{quoted(text)} is not a finite number"
    if meanings:
        return f"{quoted(text)} is too large for a float32"
    return f"{quoted(text)} is not a number"
