"""Read a chunk's columns as keys, numbers or lists, and note the rows that are none."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from embedloom.data.arrow import cells_of
from embedloom.data.cells import FIRST, Cells, Chunk, Lists, Numbers, Texts, all_missing
from embedloom.data.limits import MAX_LIST_IDS
from embedloom.data.names import quoted
from embedloom.data.spelling import readings
from embedloom.data.times import seconds
from embedloom.keys.convert import inexact_message, is_inexact


class WrongTypeError(Exception):
    """No row of a column can be used, so skipping rows is no remedy."""


class Values:
    def __init__(self, chunk: Chunk, spellings: Mapping[str, str]) -> None:
        """`spellings` gives each name as the chunk has it. Any other column reads as missing."""
        self._chunk = chunk
        self._spellings = spellings
        self.faults = {row: f": {cause}" for row, cause in chunk.faults.items()}
        """For each bad row, the rest of a message that begins with its place."""

    def keys(self, names: Sequence[str], out: np.ndarray) -> None:
        """Fill the first columns of `out`."""
        for cells, sources, targets in self._grids(names):
            cells.keys(sources, out, targets)
            if isinstance(cells, Numbers) and cells.values.dtype.kind == "f":
                for row, i in np.argwhere(_inexact(cells)[:, sources]).tolist():
                    message = inexact_message(cells.values[row, sources[i]])
                    self._blame(row, names[targets[i]], message)

    def numbers(self, names: Sequence[str]) -> np.ndarray:
        """float32 [rows, names], with NaN for missing values."""
        out = np.empty((self._chunk.rows, len(names)), np.float32)
        for cells, sources, targets in self._grids(names):
            cells.numbers(sources, out, targets)
        if (unreadable := np.isinf(out)).any():
            for name, bad in zip(names, unreadable.T, strict=True):
                rows = np.flatnonzero(bad)
                for row, text in zip(rows.tolist(), self.texts(name, rows), strict=True):
                    self._blame(row, name, _why_no_number(text))
            out[unreadable] = np.nan
        return out

    def lists(self, name: str, separator: str | None) -> tuple[np.ndarray, np.ndarray]:
        """The keys of all rows, and the offset of each row's."""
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
            self._blame(row, name, f"the list has more than the limit of {MAX_LIST_IDS:,} ids")
        items, offsets = cells.items, cells.offsets
        keys = np.empty((len(items), 1), np.int64)
        items.keys(FIRST, keys, FIRST)
        if isinstance(items, Numbers) and items.values.dtype.kind == "f":
            for item in np.flatnonzero(_inexact(items)):
                row = int(np.searchsorted(offsets, item, side="right")) - 1
                self._blame(row, name, inexact_message(items.values[item, 0]))
        return keys[:, 0], offsets

    def single_keys(self, name: str) -> np.ndarray:
        out = np.empty((self._chunk.rows, 1), np.int64)
        self.keys([name], out)
        return out[:, 0]

    def times(self, name: str) -> np.ndarray:
        """Seconds since 1970, with 0 for a missing time."""
        cells, sources, _ = next(self._grids([name]))
        times = seconds(cells, sources[0])
        self.refuse(np.isinf(times), name, "a time must be ISO 8601 or seconds since 1970")
        return np.where(np.isfinite(times), times, 0).astype(np.int64)

    def refuse(self, bad: np.ndarray, name: str, rule: str) -> None:
        """Note that the value in each of these rows breaks a rule."""
        if bad.any():
            rows = np.flatnonzero(bad)
            for row, text in zip(rows.tolist(), self.texts(name, rows), strict=True):
                self._blame(row, name, f"{rule}, not {quoted(text) if text else 'empty'}")

    def texts(self, name: str, rows: np.ndarray) -> list[str]:
        cells, index = self._cells(name)
        grid = cells.firsts() if isinstance(cells, Lists) else cells
        return [grid.text(row, index) for row in rows.tolist()]

    def _blame(self, row: int, name: str, cause: str) -> None:
        self.faults.setdefault(row, f", column {quoted(self._spellings.get(name, name))}: {cause}")

    def _cells(self, name: str) -> tuple[Cells, int]:
        spelling = self._spellings.get(name)
        if spelling is None:
            return all_missing(self._chunk.rows), 0
        found = cells_of(self._chunk, spelling)
        if found is None:
            kind = self._chunk.arrays[spelling].type
            raise WrongTypeError(f"column {quoted(spelling)} has the unusable type {kind}")
        return found

    def _grids(
        self, names: Sequence[str]
    ) -> Iterator[tuple[Texts | Numbers, np.ndarray, np.ndarray]]:
        """The grids that hold these columns, each with their places in it and among `names`."""
        grids: dict[int, tuple[Texts | Numbers, list[int], list[int]]] = {}
        for target, name in enumerate(names):
            cells, index = self._cells(name)
            if isinstance(cells, Lists):
                for row in np.flatnonzero(cells.lengths > 1).tolist():
                    self._blame(row, name, f"{cells.lengths[row]} values where one belongs")
                cells = cells.firsts()
            _, sources, targets = grids.setdefault(id(cells), (cells, [], []))
            sources.append(index)
            targets.append(target)
        for grid, sources, targets in grids.values():
            yield grid, np.array(sources), np.array(targets)


def _inexact(cells: Numbers) -> np.ndarray:
    inexact = is_inexact(cells.values)
    return inexact if cells.missing is None else inexact & ~cells.missing[:, None]


def _why_no_number(text: str) -> str:
    meanings = sorted(readings(text))
    if len(meanings) == 2:
        low, high = meanings
        return f"{quoted(text)} may be {low:g} or {high:g}; set data.decimal to ',' or '.'"
    if text.lower().lstrip("+-") in ("inf", "infinity"):
        return f"{quoted(text)} is not a finite number"
    if meanings:
        return f"{quoted(text)} is too large for a float32"
    return f"{quoted(text)} is not a number"
