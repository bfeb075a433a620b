"""An event log, as each user's items in order of time."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedloom.data import Data, names
from embedloom.data.columns import Columns
from embedloom.data.formats import lines
from embedloom.errors import InputError
from embedloom.keys import MISSING_KEY
from embedloom.retrieval.inputs.table import InputTable, InteractionsConfig, keys_of, original_ids

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Interactions:
    """User u has the events `keys[bounds[u]:bounds[u + 1]]`, oldest first."""

    keys: np.ndarray
    bounds: np.ndarray
    user_keys: np.ndarray
    """In order of first appearance."""
    columns: pa.Table
    """For each user: the id, then the columns that were asked for, as of the latest event."""
    item_keys: np.ndarray
    item_ids: pa.Array
    """The distinct items, in order of key."""


def read_interactions(
    data: Data, config: InteractionsConfig, keep: Sequence[str] = ()
) -> Interactions:
    """Reads a log of events, or `user item item ...` lines. Tied times keep the rows' order.

    Args:
        data: Paths or a table.
        config: How to read them.
        keep: Columns to return for each user, as the data spells them.

    Raises:
        InputError: A column is absent, a row is bad, or there are no rows.
    """
    return group_by_user(InputTable(data, config), keep)


def group_by_user(table: InputTable, keep: Sequence[str]) -> Interactions:
    """Like `read_interactions`, for an input that is already open."""
    user, typed = table.require("user"), table.typed
    keep = list(dict.fromkeys([user, *keep]))
    rows, events = (_read_lines if table.are_lines else _read_events)(table, keep)
    user_keys = rows["user"].to_numpy()
    numbers = pa.array(user_keys).dictionary_encode().indices.to_numpy()
    owners = numbers[events["row"].to_numpy()]
    times = [events[name].to_numpy() for name in ("fine", "time") if name in events.column_names]
    order = np.lexsort((*times, owners))
    bounds = np.append(0, np.bincount(owners, minlength=numbers.max() + 1).cumsum())

    latest = np.empty(len(bounds) - 1, np.int64)
    latest[numbers] = np.arange(len(rows))
    if not table.are_lines:
        latest = order[bounds[1:] - 1]
    columns = {name: rows[f"kept {name}"].take(latest) for name in keep}
    columns[user] = original_ids(columns[user], user_keys[latest], typed)
    keys = events["key"].to_numpy()
    item_keys, firsts = np.unique(keys, return_index=True)
    item_ids = original_ids(events["id"].take(firsts), item_keys, typed)
    log.info("%s", f"{len(keys):,} events of {len(latest):,} users on {len(firsts):,} items")
    return Interactions(
        keys[order], bounds, user_keys[latest], pa.table(columns), item_keys, item_ids
    )


def _read_events(table: InputTable, keep: list[str]) -> tuple[pa.Table, pa.Table]:
    user, item = keep[0], table.require("item")
    time = None if table.config.time == "none" else table.require("time")
    wanted = list(dict.fromkeys([*keep, item, time or item]))
    log.info("Reading a log: user %r, item %r, time %r", user, item, time)
    if unused := [name for name in table.names if name not in wanted]:
        log.info("Left out: %s", names.listing(unused))

    def convert(columns: Columns) -> dict[str, Any]:
        found = {
            "user": columns.single_keys(user, required=True),
            "key": columns.single_keys(item, required=True),
            "id": columns.raw(item),
        }
        if time:
            times = columns.times(time, table.config.time_format)
            columns.refuse(np.isnan(times.values), time, "it must be a time")
            found |= {"time": times.values, "fine": times.fine, "is_date": times.is_date}
        return found | {f"kept {name}": columns.raw(name) for name in keep}

    rows = table.read_all(wanted, convert)
    events = {"row": np.arange(len(rows)), "key": rows["key"], "id": rows["id"]}
    if time:
        if len(rows["is_date"].unique()) > 1:
            raise InputError(
                f"{table.name}, column {time!r}: some times are numbers and others are dates, so"
                " they cannot be ordered"
            )
        events["time"] = rows["time"]
        if rows["fine"].to_numpy().any():  # Sorting by it takes time.
            events["fine"] = rows["fine"]
    return rows, pa.table(events)


def _read_lines(table: InputTable, keep: list[str]) -> tuple[pa.Table, pa.Table]:
    log.info("Reading lines of a user and items")

    def convert(columns: Columns) -> dict[str, Any]:
        found = {
            "user": columns.single_keys(lines.USER, required=True),
            "id": columns.raw(lines.HISTORY),
        }
        return found | {f"kept {name}": columns.raw(name) for name in keep}

    rows = table.read_all(table.names, convert)
    histories = rows["id"].combine_chunks()
    ids, owners = histories.flatten(), pc.list_parent_indices(histories).to_numpy()
    keys = keys_of(ids)
    if len(missing := np.flatnonzero(keys == MISSING_KEY)):
        user = rows[f"kept {lines.USER}"][owners[missing[0]]].as_py()
        raise InputError(f"{table.name}: user {user!r} has {ids[missing[0]]}, which is no id")
    times = np.arange(len(ids)) * (-1 if table.config.newest_first else 1)
    return rows, pa.table({"row": owners, "time": times, "key": keys, "id": ids})
