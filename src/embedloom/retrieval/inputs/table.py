"""An input of a tree: its layout, the roles of its columns, and its ids."""

import functools
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from embedloom.data import ColumnConfig, Data, ReadConfig, names, open_source
from embedloom.data.batch import join_tables
from embedloom.data.chunks import Chunk, arrow_chunk
from embedloom.data.columns import Columns
from embedloom.data.formats import Hints, LinesReader
from embedloom.data.list_heuristics import guess_separator
from embedloom.data.lists import SEPARATORS, ListSyntax
from embedloom.errors import InputError

log = logging.getLogger(__name__)

Role = Literal["user", "item", "time", "history", "times", "target"]
Convert = Callable[[Columns], Mapping[str, Any]]

_USUAL_NAMES: dict[Role, str] = {
    "user": "user_id user uid customer_id member_id visitor_id reviewer_id session_id",
    "item": "item_id item iid movie_id product_id article_id video_id song_id sku asin stock_code",
    "time": "timestamp time ts event_time datetime date created_at invoice_date",
    "history": "history hist sequence seq items item_ids click_seq item_seq",
    "times": "times timestamps history_times",
    "target": "target target_item target_id next_item",
}
_USUAL_LABELS = ("click", "clicked", "is_click", "is_clicked", "clk", "label")
_BY_POSITION: dict[Role, int] = {"user": 0, "item": 1, "time": -1}
_UNIX_TIME = re.compile(r"[0-9]{9,10}([0-9]{3})?(\.[0-9]+)?")
_SAMPLE_ROWS = 200
_NO_SEPARATOR = "\x1f"
"""A separator that no text contains, so that each line is one field."""


class InteractionsConfig(ReadConfig):
    """How logs, requests, item attributes and user features are read."""

    layout: Literal["log", "lines", "requests"] | None = None
    """An event per row, `user item item ...` lines, or a history per row. Unset: detected."""
    user: str | None = None
    """The column of user ids. Unset: the one with a usual name, as for the next five."""
    item: str | None = None
    """The column of item ids."""
    time: str | None = None
    """The column that orders a user's events, or `none` for the order of the rows."""
    label: str | None = None
    """The column that is above 0 in the rows that are events, or `none` if all rows are."""
    history: str | None = None
    """Requests: the column with a list of items."""
    times: str | None = None
    """Requests: the column with a list of those items' times. `time` is the request's own."""
    target: str | None = None
    """Requests: the column with the item that should be found."""
    history_separator: Annotated[str, Field(pattern=r"^[\x01-\x7f]$")] | None = None
    """The character between the items of a history that is stored as text."""
    newest_first: bool = False
    """Whether lists and lines begin with the newest item."""
    holdout: Annotated[int, Field(ge=0, le=1000)] = 1
    """How many of each user's last events to hold out. The first of them is evaluated on."""
    items: dict[str, ColumnConfig] = Field(default={})
    """Settings for the columns of --items, as `data.columns` for click models."""
    users: dict[str, ColumnConfig] = Field(default={})
    """The same for --users."""


class InputTable:
    """A data source whose columns are found by their roles.

    Args:
        data: Paths or a table, as `open_source` takes them.
        config: The layout and the columns, where they are not to be detected.
        may_be_lines: Whether text may hold `user item item ...` lines, and not columns.

    Raises:
        InputError: There are no rows, or they do not have the configured layout.
    """

    def __init__(
        self, data: Data, config: InteractionsConfig, *, may_be_lines: bool = True
    ) -> None:
        self.config = config
        source = open_source(data, config)
        self.name = source.name
        hints = Hints(config)
        if may_be_lines and config.layout == "lines":
            if config.separator and not config.separator.isspace():
                raise InputError("data.separator is set, but data.layout=lines splits at blanks")
            hints = Hints(config, lines=True)
        elif may_be_lines and not config.layout and not config.separator:
            as_lines = Hints(config.model_copy(update={"header": None}), lines=True)
            reader = source.with_hints(as_lines).open(source.splits[0])
            if isinstance(reader, LinesReader):
                hints = _detect_layout(reader.name, reader.first_lines(), config)
        self.source = source.with_hints(hints)
        readers = map(self.source.open, source.splits)
        if (first := next((reader for reader in readers if reader.names), None)) is None:
            raise InputError(f"{self.name}: there are no rows")
        if hints.lines and not isinstance(first, LinesReader):
            raise InputError(f"{first.name}: this is not text with a user and items on each line")
        self._first_reader = first
        self.names, self.typed, self.are_lines = first.names, first.typed, hints.lines
        if self.are_lines and config.named_columns:
            log.warning(
                "%s has a user and items on each line, so it has no column %s. If it does have "
                "columns, set data.layout=log and data.separator=' '",
                *(self.name, names.listing(config.named_columns)),
            )

    @property
    def skipped_rows(self) -> int:
        """The bad rows that the latest pass has skipped so far."""
        return self.source.skipped_rows

    def find(self, role: Role) -> str | None:
        """Returns the column that the config names for a role, or else one with a usual name."""
        chosen = None if self.are_lines else getattr(self.config, role)
        if chosen is not None and (found := names.match([chosen], self.names)):
            return found[chosen]
        if chosen is None and role in _BY_POSITION and self._has_roles_by_position:
            return self.names[_BY_POSITION[role]]
        usual = [] if chosen else _USUAL_NAMES[role].split()
        found = names.match(usual, self.names)
        return next((found[name] for name in usual if name in found), None)

    @functools.cached_property
    def _has_roles_by_position(self) -> bool:
        """Without a header: a user, an item and a time, or as in MovieLens a rating before that."""
        if self.names == [*map(names.positional, range(4))] and (chunk := self.first_chunk()):
            rows = zip(
                *(chunk.arrow(n)[:_SAMPLE_ROWS].to_pylist() for n in self.names), strict=True
            )
            return all(_ends_in_its_only_time([str(cell) for cell in row[2:]]) for row in rows)
        return self.names == [*map(names.positional, range(3))]

    def find_label(self) -> str | None:
        """Returns the column that tells events from other rows, as a click does for impressions."""
        if self.config.label:
            return None if self.config.label == "none" else self.column(self.config.label)
        found, chunk = names.match(_USUAL_LABELS, self.names), self.first_chunk()
        for name in (found[usual] for usual in _USUAL_LABELS if usual in found):
            if chunk and name in chunk.names and chunk.cells(name):
                values = Columns(chunk, {name: name}).numbers([name])
                if np.isin(values, (-1, 0, 1)).sum() > 0.9 * max((~np.isnan(values)).sum(), 1):
                    return name
        return None

    def require(self, role: Role) -> str:
        """Like `find`, but raises `InputError` if there is no such column."""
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
        """Returns the data's spelling of a name. Raises `InputError` if it has no such column."""
        if found := names.match([name], self.names):
            return found[name]
        if self.are_lines and names.canonical(name) == "user":
            return self.names[0]
        hint = names.suggestion(name, self.names)
        raise InputError(f"{self.name}: no column {names.quoted(name)}; {hint}")

    def first_chunk(self) -> Chunk | None:
        """Returns the first rows, good or bad, if there are any."""
        return next((decode() for decode in self._first_reader.decoders()), None)

    def read(self, wanted: Sequence[str], convert: Convert) -> Iterator[pa.Table]:
        """Reads all rows from the start, chunk by chunk. See `DataSource.tables`."""
        self.source = open_source(self.source)
        yield from self.source.tables(wanted, convert)
        if self.skipped_rows:
            log.warning("%s: skipped %s bad rows", self.name, f"{self.skipped_rows:,}")

    def read_events(
        self, wanted: Sequence[str], convert: Convert, label: str | None
    ) -> Iterator[pa.Table]:
        """Like `read`, with only the rows whose `label` is above 0, if there is such a column."""
        if label is None:
            yield from self.read(wanted, convert)
            return

        def with_label(columns: Columns) -> dict[str, Any]:
            return {**convert(columns), "is_event": columns.numbers([label])[:, 0] > 0}

        total = kept = 0
        for rows in self.read([*dict.fromkeys([*wanted, label])], with_label):
            events = rows.filter(rows["is_event"]).drop_columns("is_event")
            total, kept = total + len(rows), kept + len(events)
            if len(events):
                yield events
        advice = "(data.label=none makes every row one)"
        if total and not kept:
            raise InputError(
                f"{self.name}: {label!r} is above 0 in no row, so none is an event {advice}"
            )
        log.info("%s", f"The events are the {kept:,} of {total:,} rows with {label!r} {advice}")

    def read_all(self, wanted: Sequence[str], convert: Convert) -> pa.Table:
        """Like `read`, as one table. Raises `InputError` if there are no rows."""
        if not (tables := list(self.read(wanted, convert))):
            raise InputError(f"{self.name}: there are no rows")
        return join_tables(tables)


def _ends_in_its_only_time(words: list[str]) -> bool:
    return [bool(_UNIX_TIME.fullmatch(word)) for word in words[-2:]] == [False, True]


def _detect_layout(name: str, lines: list[str], config: InteractionsConfig) -> Hints:
    """Text holds sequences if it has words between blanks, no header, and no columns of tabs."""
    known = " ".join(_USUAL_NAMES.values()).split()
    known += filter(None, [config.user, config.item, config.history])
    header = [word.strip('"') for word in lines[0].split()] if lines else []
    has_header = config.header is not False and bool(names.match(known, header))
    if has_header and len(header) == 1:
        # The only column may hold lists, whose separator must not be taken for the file's.
        return Hints(config.model_copy(update={"separator": _NO_SEPARATOR}))
    tabs = {line.count("\t") for line in lines}
    has_columns = len(tabs) == 1 and tabs.pop() >= 2
    has_separators = any(re.search("[,;|\x01]|::", line) for line in lines)
    if has_header or has_columns or has_separators:
        return Hints(config)
    rows = [line.split() for line in lines[bool(config.header) :]]
    widths = set(map(len, rows))
    if len(widths) == 1 and (width := widths.pop()) > 1:
        spaced = Hints(config.model_copy(update={"separator": "\t" if "\t" in lines[0] else " "}))
        if config.named_columns or (width > 2 and all(map(_ends_in_its_only_time, rows))):
            return spaced
        if width > 2 and 2 * len({row[0] for row in rows}) <= len(rows):
            raise InputError(
                f"{name}: every line has {width} words and users repeat, so these may be columns, "
                "or a user and items. Set data.user, data.item and data.time to some of column_1 "
                f"to column_{width}, or set data.layout=lines"
            )
    return Hints(config, lines=True)


def keys_of(ids: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Returns the keys of a column of ids."""
    return Columns(arrow_chunk(pa.table({"id": ids}), str), {"id": "id"}).single_keys("id")


def seconds_of(times: pa.Array, time_format: str | None) -> np.ndarray:
    """Returns times as seconds since 1970, or NaN. Raises `InputError` for what is no time."""
    columns = Columns(arrow_chunk(pa.table({"time": times}), str), {"time": "time"})
    parsed = columns.times("time", time_format)
    if len(bad := np.flatnonzero(np.isinf(parsed.values))):
        value = names.quoted(str(times[bad[0]]))
        raise InputError(f"{value} is no time: give a number, a datetime or ISO 8601 text")
    return np.nan_to_num(parsed.seconds(), nan=np.nan, posinf=np.nan)


def list_keys(columns: Columns, name: str, separator: str | None) -> pa.LargeListArray:
    """Returns a column of lists of ids as lists of keys."""
    keys, offsets, _ = columns.lists(name, ListSyntax(separator or "|,;"))
    return pa.LargeListArray.from_arrays(np.append(offsets, len(keys)), keys)


def list_separator(histories: pa.Array) -> str | None:
    """Returns the character between the items of lists in text. None if no list has two."""
    if histories.type not in (pa.string(), pa.large_string()):
        return None
    texts = [text.strip() for text in histories.drop_null().to_pylist()]
    if any(text.startswith("[") for text in texts):
        return guess_separator([text for text in texts if text.startswith("[")])
    return next((mark for mark in SEPARATORS if any(mark in text for text in texts)), None)


def text_ids(ids: pa.Array, keys: np.ndarray) -> pa.Array:
    """Returns for each id whether it is no whole number: 007 and A7 are none, but 7.0 is."""
    digits = pc.replace_substring_regex(ids.cast(pa.large_string()), r"[.,]0+$", "")
    return pc.not_equal(digits, pa.array(keys).cast(pa.large_string())).fill_null(False)


def original_ids(ids: pa.ChunkedArray, keys: np.ndarray, typed: bool) -> pa.Array:
    """Returns ids in the type that results give them in.

    Args:
        ids: The ids as they were read.
        keys: Their keys.
        typed: Whether their format stores types. If not, they become int64 if all of them are
            whole numbers such as 7 or 7.0, but not 007.
    """
    array, numbers = ids.combine_chunks(), pa.array(keys)
    if pa.types.is_floating(array.type):
        return numbers if np.array_equal(array.to_numpy(zero_copy_only=False), keys) else array
    if typed:
        return array
    texts = array.filter(text_ids(array, keys))
    if 0 < len(texts) <= max(1, len(array) // 100) < len(array) - 1:
        log.warning(
            "Nearly all ids are numbers, but not %s, so all come back as text. "
            "If that is a title or a total, remove its line",
            names.quoted(str(texts[0])),
        )
    return array if len(texts) else numbers


def refuse_duplicates(keys: np.ndarray, ids: pa.Array, what: str) -> None:
    """Raises `InputError` for the first id that repeats. Its message starts with `what`."""
    order = np.argsort(keys, kind="stable")
    if len(repeats := order[1:][keys[order[1:]] == keys[order[:-1]]]):
        raise InputError(f"{what} {ids[repeats.min()].as_py()!r} is a duplicate")
