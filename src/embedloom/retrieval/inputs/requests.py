"""The requests of `tree retrieve`: one per user of a log, or one per row with a history."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedloom.data import Schema, names
from embedloom.data.chunks import is_list
from embedloom.data.columns import Columns
from embedloom.errors import InputError
from embedloom.retrieval.inputs.features import FeatureTable, feature_columns, feature_values
from embedloom.retrieval.inputs.interactions import group_by_user
from embedloom.retrieval.inputs.table import InputTable, Role, list_keys, list_separator, seconds_of

log = logging.getLogger(__name__)


class Requests(NamedTuple):
    """Some requests, column by column."""

    histories: pa.LargeListArray
    """Keys, oldest first."""
    features: dict[str, pa.Array]
    targets: np.ndarray | None
    kept: dict[str, pa.Array]
    times: np.ndarray | None = None
    """The seconds of each event of `histories`."""
    now: np.ndarray | None = None
    """The seconds of each request."""

    def cut(self, start: int, stop: int) -> "Requests":
        """Returns the requests from `start` to before `stop`."""
        rows, bounds = slice(start, stop), self.histories.offsets.to_numpy()
        first, last = bounds.take([start, stop], mode="clip") - bounds[0]
        return Requests(
            self.histories[rows],
            {name: column[rows] for name, column in self.features.items()},
            None if self.targets is None else self.targets[rows],
            {name: column[rows] for name, column in self.kept.items()},
            None if self.times is None else self.times[first:last],
            None if self.now is None else self.now[rows],
        )


class RequestReader:
    """Iterates over the requests in an input, some at a time.

    Args:
        files: A log, lines, or rows with histories.
        schema: The user features that the model needs.
        users: Where to find them. By default, in the input's own columns.
        keep: Columns to pass on unchanged.
        timed: Whether the model reads times.

    Raises:
        InputError: A column is absent.
    """

    def __init__(
        self,
        files: InputTable,
        schema: Schema,
        users: FeatureTable | None,
        keep: Sequence[str],
        timed: bool,
    ) -> None:
        self._timed = timed
        self.files, self._schema, self._users = files, schema, users
        self._keep = {name: files.column(name) for name in keep}
        try:
            self._features = {} if users else feature_columns(files, schema)
        except InputError as error:
            raise InputError(f"{error}. The model has user features: add --users") from None
        self.total: int | None = None
        """The number of requests, once it is known."""

    def __iter__(self) -> Iterator[Requests]:
        history = self._history_column()
        return self._from_log() if history is None else self._from_rows(history)

    def _from_log(self) -> Iterator[Requests]:
        events = group_by_user(self.files, [*self._keep.values(), *self._features.values()])
        user, self.total = events.columns.column_names[0], len(events.columns)
        kept = self._keep if user in self._keep.values() else {user: user} | self._keep
        for users, block, bounds in events.events.blocks():
            columns = events.columns[users]
            yield Requests(
                pa.LargeListArray.from_arrays(bounds, block["key"].copy()),
                self._users.rows_for(events.user_keys[users])
                if self._users
                else {name: columns[own].combine_chunks() for name, own in self._features.items()},
                None,
                {name: columns[own].combine_chunks() for name, own in kept.items()},
                block["seconds"],
            )

    def _from_rows(self, history: str) -> Iterator[Requests]:
        files, config = self.files, self.files.config
        target = files.require("target") if config.target else files.find("target")
        target = target or files.find("item")
        user = files.require("user") if self._users else None
        order = "newest" if config.newest_first else "oldest"
        log.info("Reading requests: history %r (%s first), target %r", history, order, target)
        times, now = self._time_column("times"), self._time_column("time")
        if times:
            log.info("The events' times are in %r, and the request's in %r", times, now)
        separator, now = config.history_separator, times and now

        def convert(columns: Columns) -> dict[str, Any]:
            nonlocal separator
            separator = separator or list_separator(columns.raw(history))
            found = {"history": list_keys(columns, history, separator)}
            if times:
                found["times"] = _time_lists(columns, times, found["history"], config.time_format)
            if now:
                found["now"] = columns.times(now, config.time_format).seconds()
            if target:
                found["target"] = columns.single_keys(target)
            if self._users and user:
                features = self._users.rows_for(columns.single_keys(user))
            else:
                features = feature_values(columns, self._schema, self._features)
            found |= {f"of {name}": values for name, values in features.items()}
            return found | {f"kept {name}": columns.raw(own) for name, own in self._keep.items()}

        wanted = [history, times, now, target, user, *self._features.values(), *self._keep.values()]
        for table in files.read(list(filter(None, wanted)), convert):
            rows = {name: table[name].combine_chunks() for name in table.column_names}
            if config.newest_first:
                rows |= {
                    name: _reversed(rows[name]) for name in ("history", "times") if name in rows
                }
            yield Requests(
                rows["history"],
                {column.name: rows[f"of {column.name}"] for column in self._schema.columns},
                rows["target"].to_numpy() if target else None,
                {name: rows[f"kept {name}"] for name in self._keep},
                rows["times"].flatten().to_numpy() if times else None,
                rows["now"].to_numpy() if now else None,
            )

    def _time_column(self, role: Role) -> str | None:
        chosen = getattr(self.files.config, role)
        if not self._timed or chosen == "none":
            return None
        # The name of the log's time column is stored with the model, and requests may lack it.
        return self.files.require(role) if chosen and role == "times" else self.files.find(role)

    def _history_column(self) -> str | None:
        """Returns None for a log, even if it has a list of tags or a number called `seq`."""
        files, config = self.files, self.files.config
        if files.are_lines or config.layout == "log":
            return None
        if config.history:
            return files.require("history")
        # TorchEasyRec names them like `click_50_seq__item_id`.
        named = [name for name in files.names if "seq" in names.canonical(name).split("_")]
        named = [usual] if (usual := files.find("history")) else named
        first = files.first_chunk()
        columns = {} if first is None else {name: first.arrow(name) for name in first.names}
        lists = [name for name, column in columns.items() if is_list(column.type)]
        lists = [name for name in lists if name != files.find("times")]
        has_time = config.time == "none" or files.find("time")
        if has_time and files.find("user") and files.find("item") and not config.layout:
            found = [n for n in named if n in lists or list_separator(columns.get(n, pa.nulls(0)))]
        else:
            found = named or [name for name in lists if name not in self._features.values()]
        if len(found) > 1 or (config.layout and not found):
            return files.require("history")
        return found[0] if found else None


def _time_lists(
    columns: Columns, name: str, histories: pa.LargeListArray, time_format: str | None
) -> pa.LargeListArray:
    """Returns a time for each event. A row without any has unknown ones."""
    lists = columns.raw(name)
    if not is_list(lists.type):
        texts = pc.utf8_trim(lists.cast(pa.large_string()), "[] \"'")
        texts = pc.if_else(pc.equal(texts, ""), None, texts)
        if not time_format:  # Blanks separate numbers, but may be part of a date.
            are_numbers = pc.match_substring_regex(texts, r"^[\d.\s]+$")
            texts = pc.if_else(are_numbers, pc.replace_substring_regex(texts, r"\s+", "|"), texts)
        lists = pc.split_pattern_regex(texts, r"""['"\s]*[|;,]['"\s]*""")
    given, wanted = (
        pc.list_value_length(own).fill_null(0).to_numpy() for own in (lists, histories)
    )
    columns.refuse((given > 0) & (given != wanted), name, "it needs a time for each item")
    seconds = np.full(wanted.sum(), np.nan)
    found = seconds_of(lists.flatten(), time_format)
    seconds[np.repeat(given == wanted, wanted)] = found[np.repeat(given == wanted, given)]
    return pa.LargeListArray.from_arrays(np.append(0, wanted.cumsum()), seconds)


def _reversed(lists: pa.LargeListArray) -> pa.LargeListArray:
    bounds = lists.offsets.to_numpy() - lists.offsets[0].as_py()
    mirrors = np.repeat(bounds[:-1] + bounds[1:] - 1, np.diff(bounds))
    return pa.LargeListArray.from_arrays(
        bounds, lists.flatten().take(mirrors - np.arange(bounds[-1]))
    )
