"""Input files: their layout, the roles of their columns, and their rows as Arrow tables."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedloom.data import names
from embedloom.data.arrow import arrow_chunk
from embedloom.data.batch import join_tables
from embedloom.data.cells import Chunk
from embedloom.data.files import File, Paths, find_files
from embedloom.data.formats import Hints, Reader, open_reader
from embedloom.data.formats.delimited import DelimitedReader
from embedloom.data.guess import guess_separator
from embedloom.data.values import Values, WrongTypeError
from embedloom.errors import InputError
from embedloom.keys import MISSING_KEY
from embedloom.retrieval.inputs.config import InteractionsConfig
from embedloom.retrieval.inputs.lines import LinesReader, look_like_sequences

log = logging.getLogger(__name__)

Role = Literal["user", "item", "time", "history", "target"]

_USUAL_NAMES: dict[Role, str] = {
    "user": "user_id user uid customer_id member_id visitor_id reviewer_id session_id",
    "item": "item_id item iid movie_id product_id article_id video_id song_id sku asin stock_code",
    "time": "timestamp time ts event_time datetime date created_at invoice_date",
    "history": "history hist sequence seq items item_ids click_seq item_seq",
    "target": "target target_item target_id next_item",
}
_BY_POSITION: dict[Role, int] = {"user": 0, "item": 1, "time": 2}
_NO_SEPARATOR = "\x1f"
"""One that no text has, so that each line is one field."""


class Columns(Values):
    """A chunk's columns, by the names that the first file has for them."""

    def __init__(self, chunk: Chunk, wanted: Sequence[str]) -> None:
        self.chunk, self.spellings = chunk, names.match(wanted, chunk.names)
        super().__init__(chunk, self.spellings)

    def raw(self, name: str) -> pa.Array:
        spelling = self.spellings.get(name)
        return pa.nulls(self.chunk.rows) if spelling is None else self.chunk.arrow(spelling)

    def required_keys(self, name: str) -> np.ndarray:
        keys = self.single_keys(name)
        self.refuse(keys == MISSING_KEY, name, "it must be an id")
        return keys

    def list_keys(self, name: str, separator: str | None) -> pa.Array:
        keys, offsets = self.lists(name, separator)
        return pa.LargeListArray.from_arrays(np.append(offsets, len(keys)), keys)


class Files:
    def __init__(
        self, paths: Paths, config: InteractionsConfig, *, may_be_lines: bool = True
    ) -> None:
        self.files, self.config = find_files(paths), config
        self.name = self.files[0].name
        self.skipped_rows = 0
        self.are_lines = may_be_lines and self._are_lines()
        readers = map(self._open, self.files)
        first = next((reader for reader in readers if reader.names), None)
        if first is None:
            raise InputError(f"{self.name}: there are no rows")
        self.first_reader, self.names = first, first.names

    def find(self, role: Role) -> str | None:
        """The column that the config names, or else the one with a usual name."""
        chosen = None if self.are_lines else getattr(self.config, role)
        if chosen is not None and (found := names.match([chosen], self.names)):
            return found[chosen]
        if chosen is None and role in _BY_POSITION and self.names == _numbered(3):
            return self.names[_BY_POSITION[role]]
        usual = [] if chosen else _USUAL_NAMES[role].split()
        found = names.match(usual, self.names)
        return next((found[name] for name in usual if name in found), None)

    def require(self, role: Role) -> str:
        if (found := self.find(role)) is not None:
            return found
        if chosen := getattr(self.config, role):
            return self.column(chosen)
        usual = _USUAL_NAMES[role].split()
        advice = " (or to none, for the order of the rows)" if role == "time" else ""
        raise InputError(
            f"{self.name}: no {role} column, such as {usual[0]} or {usual[1]}. Set data.{role} to "
            f"one of {names.listing(self.names)}{advice}"
        )

    def column(self, name: str) -> str:
        """The files' own spelling of a name."""
        if found := names.match([name], self.names):
            return found[name]
        if self.are_lines and names.canonical(name) == "user":
            return self.names[0]
        hint = names.suggestion(name, self.names)
        raise InputError(f"{self.name}: no column {names.quoted(name)}; {hint}")

    def tables(
        self, wanted: Sequence[str], convert: Callable[[Columns], Mapping[str, Any]]
    ) -> Iterator[pa.Table]:
        """What `convert` makes of each chunk, without its bad rows if those may be skipped."""
        self.skipped_rows = 0
        for file in self.files:
            reader = self._open(file)
            spellings = names.match(wanted, reader.names)
            absent = [name for name in wanted if name not in spellings]
            if absent and reader.names and not reader.sparse:
                raise InputError(f"{file.name}: it lacks {names.listing(absent)}")
            for decode in reader.decoders(set(spellings.values())):
                yield self._converted(file.name, Columns(decode(), wanted), convert)
        if self.skipped_rows:
            log.warning("%s: skipped %s bad rows", self.name, f"{self.skipped_rows:,}")

    def whole(
        self, wanted: Sequence[str], convert: Callable[[Columns], Mapping[str, Any]]
    ) -> pa.Table:
        if not (tables := [table for table in self.tables(wanted, convert) if len(table)]):
            raise InputError(f"{self.name}: there are no rows")
        return join_tables(tables)

    def _converted(
        self, name: str, columns: Columns, convert: Callable[[Columns], Mapping[str, Any]]
    ) -> pa.Table:
        try:
            table = pa.table(dict(convert(columns)))
        except WrongTypeError as error:
            raise InputError(f"{name}: {error}") from None
        if not (faults := columns.faults):
            return table
        if not self.config.skip_bad_rows:
            fault = columns.chunk.place(min(faults)) + faults[min(faults)]
            raise InputError(f"{name}, {fault} (data.skip_bad_rows=true skips such rows)")
        self.skipped_rows += len(faults)
        return table.take(np.setdiff1d(np.arange(len(table)), list(faults)))

    def _open(self, file: File) -> Reader:
        if not self.are_lines:
            return open_reader(file, Hints(self.config.for_readers()))
        if (reader := self._as_lines(file)) is None:
            raise InputError(f"{file.name}: this is not text with a user and items on each line")
        return reader

    def _as_lines(self, file: File) -> LinesReader | None:
        hints = Hints(self.config.for_readers(separator=_NO_SEPARATOR))
        reader = open_reader(file, hints)
        if not isinstance(reader, DelimitedReader):
            return None
        return LinesReader(file, hints, reader.compression, reader.start)

    def _are_lines(self) -> bool:
        if self.config.layout:
            return self.config.layout == "lines"
        if self.config.separator or (reader := self._as_lines(self.files[0])) is None:
            return False
        with self.files[0].blamed():
            lines = reader.first_lines()
        known = " ".join(_USUAL_NAMES.values()).split()
        known += filter(None, [self.config.user, self.config.item, self.config.history])
        header = [word.strip('"') for word in lines[0].split()] if lines else []
        if len(header) == 1 and names.match(known, header):
            # The only column may hold lists, whose separator is not the file's.
            self.config = self.config.model_copy(update={"separator": _NO_SEPARATOR})
        return look_like_sequences(lines) and not names.match(known, header)


def keys_of(ids: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return Values(arrow_chunk(pa.table({"id": ids}), str), {"id": "id"}).single_keys("id")


def own_ids(ids: pa.ChunkedArray, keys: np.ndarray, typed: bool) -> pa.Array:
    """Ids as they are given back. In a text file, 7 and 7.0 are numbers, and 007 is text."""
    array, numbers = ids.combine_chunks(), pa.array(keys)
    if pa.types.is_floating(array.type):
        return numbers if np.array_equal(array.to_numpy(zero_copy_only=False), keys) else array
    if typed:
        return array
    digits = pc.replace_substring_regex(array.cast(pa.large_string()), r"[.,]0+$", "")
    texts = array.filter(pc.not_equal(digits, numbers.cast(pa.large_string())))
    if 0 < len(texts) <= max(1, len(array) // 100) < len(array) - 1:
        log.warning(
            "Nearly all ids are numbers, but not %s, so all come back as text. "
            "If that is a title or a total, remove its line",
            names.quoted(str(texts[0])),
        )
    return array if len(texts) else numbers


def list_separator(histories: pa.Array) -> str | None:
    """None while no history has two items."""
    if histories.type not in (pa.string(), pa.large_string()):
        return None
    texts = [text.strip() for text in histories.drop_null().to_pylist()]
    if any(text.startswith("[") for text in texts):
        return guess_separator([text for text in texts if text.startswith("[")])
    return next((mark for mark in "|;, " if any(mark in text for text in texts)), None)


def _numbered(count: int) -> list[str]:
    return [names.positional(index) for index in range(count)]
