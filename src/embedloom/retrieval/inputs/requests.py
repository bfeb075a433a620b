"""The requests of `tree retrieve`: one per user of a log, or one per row with a history."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from embedloom.data import Schema, names
from embedloom.data.chunks import is_list
from embedloom.data.columns import Columns
from embedloom.errors import InputError
from embedloom.retrieval.inputs.features import FeatureTable, feature_columns, feature_values
from embedloom.retrieval.inputs.interactions import group_by_user
from embedloom.retrieval.inputs.table import InputTable, list_keys, list_separator

log = logging.getLogger(__name__)


class Requests(NamedTuple):
    """Some requests, column by column."""

    histories: pa.LargeListArray
    """Keys, oldest first."""
    features: dict[str, pa.Array]
    targets: np.ndarray | None
    kept: dict[str, pa.Array]

    def cut(self, start: int, stop: int) -> "Requests":
        """Returns the requests from `start` to before `stop`."""
        rows = slice(start, stop)
        return Requests(
            self.histories[rows],
            {name: column[rows] for name, column in self.features.items()},
            None if self.targets is None else self.targets[rows],
            {name: column[rows] for name, column in self.kept.items()},
        )


class RequestReader:
    """Iterates over the requests in an input, some at a time.

    Args:
        files: A log, lines, or rows with histories.
        schema: The user features that the model needs.
        users: Where to find them. By default, in the input's own columns.
        keep: Columns to pass on unchanged.

    Raises:
        InputError: A column is absent.
    """

    def __init__(
        self, files: InputTable, schema: Schema, users: FeatureTable | None, keep: Sequence[str]
    ) -> None:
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
        columns, user = events.columns, events.columns.column_names[0]
        self.total = len(columns)
        first = {} if user in self._keep.values() else {user: user}
        yield Requests(
            pa.LargeListArray.from_arrays(events.bounds, events.keys),
            self._users.rows_for(events.user_keys)
            if self._users
            else {name: columns[own].combine_chunks() for name, own in self._features.items()},
            None,
            {name: columns[own].combine_chunks() for name, own in (first | self._keep).items()},
        )

    def _from_rows(self, history: str) -> Iterator[Requests]:
        files, config = self.files, self.files.config
        target = files.require("target") if config.target else files.find("target")
        target = target or files.find("item")
        user = files.require("user") if self._users else None
        order = "newest" if config.newest_first else "oldest"
        log.info("Reading requests: history %r (%s first), target %r", history, order, target)
        separator = config.history_separator

        def convert(columns: Columns) -> dict[str, Any]:
            nonlocal separator
            separator = separator or list_separator(columns.raw(history))
            found = {"history": list_keys(columns, history, separator)}
            if target:
                found["target"] = columns.single_keys(target)
            if self._users and user:
                features = self._users.rows_for(columns.single_keys(user))
            else:
                features = feature_values(columns, self._schema, self._features)
            found |= {f"of {name}": values for name, values in features.items()}
            return found | {f"kept {name}": columns.raw(own) for name, own in self._keep.items()}

        wanted = [history, target, user, *self._features.values(), *self._keep.values()]
        for table in files.read(list(filter(None, wanted)), convert):
            rows = {name: table[name].combine_chunks() for name in table.column_names}
            yield Requests(
                _reversed(rows["history"]) if config.newest_first else rows["history"],
                {column.name: rows[f"of {column.name}"] for column in self._schema.columns},
                rows["target"].to_numpy() if target else None,
                {name: rows[f"kept {name}"] for name in self._keep},
            )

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
        has_time = config.time == "none" or files.find("time")
        if has_time and files.find("user") and files.find("item") and not config.layout:
            found = [n for n in named if n in lists or list_separator(columns.get(n, pa.nulls(0)))]
        else:
            found = named or [name for name in lists if name not in self._features.values()]
        if len(found) > 1 or (config.layout and not found):
            return files.require("history")
        return found[0] if found else None


def _reversed(lists: pa.LargeListArray) -> pa.LargeListArray:
    bounds = lists.offsets.to_numpy() - lists.offsets[0].as_py()
    mirrors = np.repeat(bounds[:-1] + bounds[1:] - 1, np.diff(bounds))
    return pa.LargeListArray.from_arrays(
        bounds, lists.flatten().take(mirrors - np.arange(bounds[-1]))
    )
