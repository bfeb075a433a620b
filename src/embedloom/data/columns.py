"""Reading a chunk's columns as keys, numbers, lists or times, while noting its bad rows."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedloom.data import lists
from embedloom.data.chunks import FIRST, Cells, Chunk, Lists, Numbers, Texts, all_missing
from embedloom.data.id_texts import IdTextWriter
from embedloom.data.limits import MAX_LIST_IDS
from embedloom.data.lists import ListSyntax
from embedloom.data.names import quoted
from embedloom.data.notation import PLAIN, Notation, respell, without_spaces
from embedloom.data.parsing import possible_values
from embedloom.data.times import Times, from_arrow, parse_times
from embedloom.keys.convert import inexact_message, is_inexact
from embedloom.keys.text import MISSING_KEY, MISSING_WORDS

_PLAIN_NUMBER = re.compile(r"-?[0-9]+([.,][0-9]+)?")
_TYPE_SAMPLE_ROWS = 100
_NO_NOTATIONS: Mapping[str, Notation] = MappingProxyType({})

Layout = dict[tuple[str, ...], list[tuple[int, np.ndarray, np.ndarray]]]


class ListKeys(NamedTuple):
    """The lists of all rows."""

    keys: np.ndarray
    offsets: np.ndarray
    """The position of each row's first key."""
    weights: np.ndarray | None
    """float32, for each key of a weighted list. NaN where none is given."""


class WrongTypeError(Exception):
    """A column has a type that cannot be used, so skipping rows would not help."""


class Columns:
    """The columns of one chunk. A bad value does not raise, but is noted in `faults`.

    Args:
        chunk: The decoded rows.
        spellings: The chunk's own spelling of each name. Any other name reads as missing.
        layout: Remembers which columns share a grid. It saves time for small chunks, and only
            chunks whose columns have the same places in their grids may share one.
    """

    def __init__(
        self, chunk: Chunk, spellings: Mapping[str, str], layout: Layout | None = None
    ) -> None:
        self.chunk, self._layout = chunk, layout
        self.spellings = spellings
        self.faults = {row: f": {cause}" for row, cause in chunk.faults.items()}
        """For each bad row, what its message says after the row's place."""
        self.id_texts: IdTextWriter | None = None
        """Is given the text of each id that becomes a key."""

    def raw(self, name: str) -> pa.Array:
        """Returns a column as it is stored."""
        spelling = self.spellings.get(name)
        return pa.nulls(self.chunk.rows) if spelling is None else self.chunk.arrow(spelling)

    def keys(
        self,
        names: Sequence[str],
        out: np.ndarray,
        notations: Mapping[str, Notation] = _NO_NOTATIONS,
        also_numbers: Collection[str] = (),
    ) -> None:
        """Writes the keys of the named columns to the first columns of `out`.

        Args:
            names: The columns.
            out: int64 [rows, at least as many columns].
            notations: How some of the columns were written in training.
            also_numbers: Those in which a float that is too large for an id is no fault.
        """
        for cells, sources, targets in self._grids(names, notations):
            own = [notations.get(names[t], PLAIN) for t in targets.tolist()] if notations else []
            for row, target, cause in self._write_keys(cells, sources, out, targets, own):
                if names[target] not in also_numbers:
                    self._note(row, names[target], cause)

    def numbers(
        self,
        names: Sequence[str],
        notations: Mapping[str, Notation] = _NO_NOTATIONS,
        may_be_text: Collection[str] = (),
    ) -> np.ndarray:
        """Returns float32 [rows, names], with NaN for missing values.

        Args:
            names: The columns.
            notations: How some of them were written in training.
            may_be_text: Those in which text that is no number reads as missing.
        """
        out = np.empty((self.chunk.rows, len(names)), np.float32)
        for cells, sources, targets in self._grids(names, notations):
            name = names[targets[0]]
            notation = notations.get(name, PLAIN)  # One that matters here has its own pass.
            _with_mark(cells, notation).numbers(sources, out, targets)
            if notation.text_only and isinstance(cells, Numbers):
                values = cells.values[:, sources[0]]
                for row in np.flatnonzero((values % 1 > 0) & (abs(values) < 1000)).tolist():
                    self._note(row, name, _why_text_only(values[row], notation))
        if (unreadable := np.isinf(out)).any():
            for name, bad in zip(names, unreadable.T, strict=True):
                rows = np.flatnonzero(bad)
                for row, text in zip(rows.tolist(), self.texts(name, rows), strict=True):
                    if name not in may_be_text or len(possible_values(text)) > 1:
                        self._note(row, name, _why_no_number(text))
            out[unreadable] = np.nan
        return out

    def items(self, name: str, syntax: ListSyntax) -> Lists:
        """Returns a column as lists. Text is split, and a single number is a list of one."""
        array = self.chunk.arrays.get(self.spellings.get(name, ""))
        if array is not None and pa.types.is_map(array.type):
            return self._entries(array, "key")
        cells, index = self._cells(name)
        if isinstance(cells, Texts):
            cells = lists.split(cells, index, syntax)
        elif isinstance(cells, Numbers):
            present = np.ones(len(cells), bool) if cells.missing is None else ~cells.missing
            values = cells.values[:, index : index + 1]
            present &= ~np.isnan(values[:, 0])
            cells = Lists(Numbers(values[present]), present.astype(np.int64))
        too_long = cells.lengths > MAX_LIST_IDS if cells.too_long is None else cells.too_long
        for row in too_long.nonzero()[0].tolist():
            self._note(row, name, f"the list has more than the limit of {MAX_LIST_IDS:,} ids")
        return cells

    def lists(
        self,
        name: str,
        syntax: ListSyntax,
        notation: Notation = PLAIN,
        max_length: int | None = None,
        newest_first: bool = False,
        padding: int | None = None,
    ) -> ListKeys:
        """Returns a column's lists of ids.

        Args:
            name: The column.
            syntax: How its text is split.
            notation: How its ids were written in training.
            max_length: The most ids to keep of each list: the newest.
            newest_first: Whether lists start with their newest id. The result ends with it.
            padding: An id to drop.
        """
        cells = self.items(name, syntax)
        items, lengths, weights = cells.items, cells.lengths, None
        if syntax.weight_separator:
            items, weights = self._weighted(name, cells, syntax.weight_separator)
        if padding is not None:
            plain = np.empty((len(items), 1), np.int64)
            items.keys(FIRST, plain, FIRST)
            kept = np.flatnonzero(plain[:, 0] != padding)
            lengths = np.diff(kept.searchsorted(lengths.cumsum()), prepend=0)
            items, weights = lists.take(items, kept), None if weights is None else weights[kept]
        if newest_first or (max_length and len(items) > max_length and lengths.max() > max_length):
            chosen, lengths = lists.newest(lengths, max_length or MAX_LIST_IDS, newest_first)
            items = lists.take(items, chosen)
            weights = None if weights is None else weights[chosen]
        keys, offsets = np.empty((len(items), 1), np.int64), lengths.cumsum() - lengths
        for item, _, cause in self._write_keys(items, FIRST, keys, FIRST, [notation]):
            self._note(_row_of(item, offsets), name, cause)
        return ListKeys(keys[:, 0], offsets, weights)

    def vectors(self, name: str, syntax: ListSyntax, dim: int) -> np.ndarray:
        """Returns float32 [rows, dim], with NaN for missing numbers and for an empty vector."""
        cells = self.items(name, syntax)
        numbers = self._item_numbers(name, cells.items, cells)
        whole = cells.lengths == dim
        if whole.all():
            return numbers.reshape(-1, dim)
        for row in np.flatnonzero(~whole & (cells.lengths > 0)).tolist():
            self._note(row, name, f"a vector of {cells.lengths[row]} numbers, not {dim}")
        out = np.full((len(cells), dim), np.nan, np.float32)
        out[whole] = numbers[np.repeat(whole, cells.lengths)].reshape(-1, dim)
        return out

    def single_keys(self, name: str, *, required: bool = False) -> np.ndarray:
        """Returns one column's keys. If it is `required`, a missing id makes a bad row."""
        out = np.empty((self.chunk.rows, 1), np.int64)
        self.keys([name], out)
        if required:
            self.refuse(out[:, 0] == MISSING_KEY, name, "it must be an id")
        return out[:, 0]

    def times(self, name: str, time_format: str | None) -> Times:
        """Returns one column's times. Text is parsed by `time_format`, if one is given."""
        array = self.chunk.arrays.get(self.spellings.get(name, ""))
        if array is not None and holds_times(array.type):
            return from_arrow(array)
        cells, sources, _ = self._grids([name])[0]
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

    def has_values(self, name: str) -> bool:
        """Returns whether any row of a column has a value."""
        if name not in self.spellings or self.chunk.cells(self.spellings[name]) is None:
            return False
        return bool((Columns(self.chunk, self.spellings).single_keys(name) != MISSING_KEY).any())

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
        column = quoted(self.spellings.get(name, name))
        self.faults.setdefault(int(row), f", column {column}: {cause}")

    def _write_keys(
        self,
        cells: Texts | Numbers,
        sources: np.ndarray,
        out: np.ndarray,
        targets: np.ndarray,
        notations: Sequence[Notation],
    ) -> Sequence[tuple[int, int, str]]:
        """Takes all notations or none. Returns the row, target and cause of each fault."""
        notation = notations[0] if notations else PLAIN
        if notation.spaced and isinstance(cells, Texts):
            cells, sources = without_spaces(cells, sources[0]), FIRST
        _with_mark(cells, notation).keys(sources, out, targets)
        for i, own in enumerate(notations):
            if own is not PLAIN:
                respell(out[:, targets[i]], cells, sources[i], own)
        if isinstance(cells, Texts):
            if self.id_texts is not None:
                self.id_texts.add(cells, sources, out, targets)
            return []
        if notation.text_only:
            rows = np.flatnonzero(out[:, targets[0]] != MISSING_KEY).tolist()
            values = cells.values[:, sources[0]]
            return [(row, targets[0], _why_text_only(values[row], notation)) for row in rows]
        if cells.values.dtype.kind != "f":
            return []
        inexact = np.argwhere(_inexact(cells)[:, sources])
        return [(r, targets[i], inexact_message(cells.values[r, sources[i]])) for r, i in inexact]

    def _weighted(
        self, name: str, cells: Lists, separator: str
    ) -> tuple[Texts | Numbers, np.ndarray]:
        """Returns the ids of a weighted list's items, and their weights."""
        array, ids = self.chunk.arrays.get(self.spellings.get(name, "")), cells.items
        if array is not None and pa.types.is_map(array.type):
            weights = self._entries(array, "value").items
        elif isinstance(ids, Texts):
            ids, weights = lists.split_weights(ids, separator)
        else:
            weights = all_missing(len(ids))
        return ids, self._item_numbers(name, weights, cells)

    def _entries(self, array: pa.Array, part: str) -> Lists:
        """The keys or the values of an array of maps, as lists."""
        fields = [("key", array.type.key_type), ("value", array.type.item_type)]
        entries = array.cast(pa.list_(pa.struct(fields)))
        lengths = pc.list_value_length(entries).fill_null(0).to_numpy().astype(np.int64)
        found = Chunk(0, str, arrays={part: entries.flatten().field(part)}).cells(part)
        if found is None or isinstance(found[0], Lists):
            raise WrongTypeError(f"a column has the unusable type {array.type}")
        return Lists(found[0], lengths)

    def _item_numbers(self, name: str, items: Texts | Numbers, cells: Lists) -> np.ndarray:
        """Returns a number for each item of `cells`."""
        out = np.empty((len(items), 1), np.float32)
        items.numbers(FIRST, out, FIRST)
        if len(bad := np.flatnonzero(np.isinf(out))):
            rows = np.searchsorted(cells.offsets, bad, side="right") - 1
            for row, first in zip(*np.unique(rows, return_index=True), strict=True):
                self._note(int(row), name, _why_no_number(items.text(bad[first], 0)))
            out[bad] = np.nan
        return out[:, 0]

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
        self, names: Sequence[str], notations: Mapping[str, Notation] = _NO_NOTATIONS
    ) -> list[tuple[Texts | Numbers, np.ndarray, np.ndarray]]:
        """Groups columns by grid. Returns each grid, their indices in it, and those in `names`."""
        known = None if self._layout is None else self._layout.get(tuple(names))
        if known is not None:
            grids = [(self._cells(names[first])[0], *places) for first, *places in known]
            if not any(isinstance(cells, Lists) for cells, _, _ in grids):
                return grids  # type: ignore[return-value]
        groups: dict[int | str, tuple[Texts | Numbers, list[int], list[int]]] = {}
        for target, name in enumerate(names):
            cells, index = self._cells(name)
            if isinstance(cells, Lists):
                for row in np.flatnonzero(cells.lengths > 1).tolist():
                    self._note(row, name, f"{cells.lengths[row]} values where one belongs")
                cells = cells.firsts()
            apart = name in notations and notations[name].needs_own_pass
            _, sources, targets = groups.setdefault(name if apart else id(cells), (cells, [], []))
            sources.append(index)
            targets.append(target)
        found = [(grid, np.array(own), np.array(places)) for grid, own, places in groups.values()]
        if self._layout is not None:
            self._layout[tuple(names)] = [(int(places[0]), own, places) for _, own, places in found]
        return found


def value_type(chunk: Chunk, name: str, typed: bool, as_ids: bool) -> str | None:
    """Returns whether a column holds "numbers" or "text", or None if that cannot be told.

    Args:
        chunk: The decoded rows.
        name: The column, as the chunk spells it.
        typed: Whether the format stores types.
        as_ids: Whether the column is read as ids. Then the values decide, as they do the keys.
    """
    cells, index = chunk.cells(name) or (None, 0)
    if isinstance(cells, Lists):
        cells = cells.items
    if not isinstance(cells, Texts):
        filled = cells and (cells.missing is None or not cells.missing.all())
        return "numbers" if filled else None
    if not as_ids:
        return "text" if typed and not cells.mark else "numbers"
    texts = [cells.text(row, index) for row in range(min(len(cells), _TYPE_SAMPLE_ROWS))]
    texts = [text for text in texts if text and text not in MISSING_WORDS]
    numbers = {bool(_PLAIN_NUMBER.fullmatch(text)) for text in texts}
    if len(texts) < 20 or len(numbers) > 1:  # Ids such as 85123A and 71053 come in any mix.
        return None
    return "numbers" if numbers.pop() else "text"


def holds_times(kind: pa.DataType) -> bool:
    """Returns whether an Arrow type is a timestamp, a date or a time of day."""
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_time(kind))


def _with_mark(cells: Texts | Numbers, notation: Notation) -> Texts | Numbers:
    if notation.decimal and isinstance(cells, Texts) and not cells.mark:
        return dataclasses.replace(cells, mark=notation.decimal)
    return cells


def _row_of(item: int, offsets: np.ndarray) -> int:
    return int(np.searchsorted(offsets, item, side="right")) - 1


def _why_text_only(value: float, notation: Notation) -> str:
    return (
        f"the number {value} may have lost its spelling, since training had text such as "
        f"{quoted(notation.text_only or '')}; give the column as text (in pandas, dtype=str)"
    )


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
