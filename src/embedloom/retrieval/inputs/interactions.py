"""An event log, as each user's items in order of time."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedloom.data import Data, names
from embedloom.data.batch import join_tables
from embedloom.data.columns import Columns
from embedloom.data.formats import lines
from embedloom.errors import InputError
from embedloom.keys import MISSING_KEY
from embedloom.retrieval import sequences
from embedloom.retrieval.catalogue import KeyIndex
from embedloom.retrieval.inputs.table import InputTable, InteractionsConfig, keys_of, original_ids
from embedloom.retrieval.sequences import Records, Sequences, block_slices

log = logging.getLogger(__name__)

EVENT = np.dtype([("key", "i8"), ("seconds", "f8")])
_UNSORTED = np.dtype([*EVENT.descr, ("user", "i8"), ("time", "f8"), ("fine", "i8")])
_Chunk = tuple[pa.Table, pa.Table]
"""The input's rows, and their events."""


@dataclass(frozen=True)
class Interactions:
    """A log, grouped by user."""

    events: Sequences
    """Each has its item's `key`, and its time in `seconds` or NaN."""
    timed: bool
    user_keys: np.ndarray
    """In order of first appearance."""
    columns: pa.Table
    """For each user: the id, then the columns that were asked for, as of the latest event."""
    item_keys: np.ndarray
    item_ids: pa.Array
    """The distinct items, in order of key."""

    @property
    def items(self) -> tuple[np.ndarray, pa.Array]:
        return self.item_keys, self.item_ids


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
    user = table.require("user")
    keep = list(dict.fromkeys([user, *keep]))
    unsorted, rows_read = Records(_UNSORTED), 0
    all_users, all_items = _Reduced(_one_row_per_user), _Reduced(_one_row_per_item)
    for rows, events in (_read_lines if table.are_lines else _read_events)(table, keep):
        all_users.add(rows.append_column("first", [np.arange(len(rows)) + rows_read]))
        all_items.add(events.select(["key", "id"]))
        unsorted.append(as_records(events, _UNSORTED))
        rows_read += len(rows)
    if not rows_read:
        raise InputError(f"{table.name}: there are no rows")

    users, items = all_users.result().sort_by("first"), all_items.result()
    user_keys, item_keys = users["user"].to_numpy(), items["key"].to_numpy()
    columns = {name: users[f"kept {name}"] for name in keep}
    columns[user] = original_ids(columns[user], user_keys, table.typed)
    item_ids = original_ids(items["id"], item_keys, table.typed)
    log.info("%s", f"{len(unsorted):,} events of {len(users):,} users on {len(items):,} items")
    grouped = _sorted(unsorted, user_keys, np.append(0, users["count"].to_numpy().cumsum()))
    timed = not table.are_lines and table.config.time != "none"
    return Interactions(grouped, timed, user_keys, pa.table(columns), item_keys, item_ids)


class _Reduced:
    """Collects tables, and reduces them to one whenever their rows have doubled."""

    def __init__(self, reduce: Callable[[pa.Table], pa.Table]) -> None:
        self._reduce, self._rows, self._kept = reduce, 0, 0
        self._tables: list[pa.Table] = []

    def add(self, table: pa.Table) -> None:
        self._tables.append(table)
        self._rows += len(table)
        if self._rows > 2 * self._kept + sequences.BLOCK:
            self._tables = [self.result()]
            self._rows = self._kept = len(self._tables[0])

    def result(self) -> pa.Table:
        return self._reduce(join_tables(self._tables))


def _one_row_per_item(items: pa.Table) -> pa.Table:
    return items.take(np.unique(items["key"].to_numpy(), return_index=True)[1])


def _one_row_per_user(rows: pa.Table) -> pa.Table:
    """Each user's latest row, with the number of their first row and their count of events."""
    keys = [rows[name].to_numpy() for name in ("fine", "time", "user") if name in rows.schema.names]
    order = np.lexsort(keys)
    users = keys[-1][order]
    starts = np.flatnonzero(np.append(True, users[1:] != users[:-1]))
    latest = rows.take(order[np.append(starts[1:], len(rows)) - 1])
    for name, reduce in ("first", np.minimum), ("count", np.add):
        values = reduce.reduceat(rows[name].to_numpy()[order], starts)
        latest = latest.set_column(latest.schema.get_field_index(name), name, [values])
    return latest


def as_records(columns: Any, dtype: np.dtype) -> np.ndarray:
    """Returns some of a table's columns as a structured array."""
    records = np.empty(len(columns), dtype)
    for name in dtype.names or ():
        records[name] = columns[name]
    return records


def _sorted(unsorted: Records, user_keys: np.ndarray, bounds: np.ndarray) -> Sequences:
    """An external sort: deal the events to blocks of users, and then sort each block."""
    numbers, firsts = KeyIndex(user_keys), [users.start for users in block_slices(bounds)]
    dealt, cursors = Records(_UNSORTED, len(unsorted)), bounds[firsts]
    for start in range(0, len(unsorted), sequences.BLOCK):
        events = unsorted.read(start, min(start + sequences.BLOCK, len(unsorted)))
        events["user"] = numbers.find(events["user"])
        blocks = np.searchsorted(firsts, events["user"], "right") - 1
        events, counts = events[np.argsort(blocks, kind="stable")], np.bincount(blocks)
        for block, part in enumerate(np.split(events, counts.cumsum()[:-1])):
            dealt.write(cursors[block], part)
            cursors[block] += len(part)
    grouped = Records(EVENT)
    for _, events, _ in Sequences(dealt, bounds).blocks():
        order = np.lexsort([events[name] for name in ("fine", "time", "user")])
        grouped.append(as_records(events, EVENT)[order])
    return Sequences(grouped, bounds)


def _read_events(table: InputTable, keep: list[str]) -> Iterator[_Chunk]:
    user, item = keep[0], table.require("item")
    time = None if table.config.time == "none" else table.require("time")
    wanted, label = list(dict.fromkeys([*keep, item, time or item])), table.find_label()
    log.info("Reading a log: user %r, item %r, time %r", user, item, time)
    if unused := [name for name in table.names if name not in (*wanted, label)]:
        log.info("Left out: %s", names.listing(unused))

    def convert(columns: Columns) -> dict[str, Any]:
        users = columns.single_keys(user, required=True)
        found = {"user": users, "key": columns.single_keys(item, required=True)}
        found |= {"id": columns.raw(item), "count": np.ones_like(users), **_no_times(len(users))}
        if time:
            times = columns.times(time, table.config.time_format)
            columns.refuse(np.isnan(times.values), time, "it must be a time")
            found |= {"time": times.values, "fine": times.fine, "is_date": times.is_date}
            found["seconds"] = np.nan_to_num(times.seconds(), nan=np.nan, posinf=np.nan)
        return found | {f"kept {name}": columns.raw(name) for name in keep}

    kinds: set[bool] = set()
    of_users = ["user", "count", *(f"kept {name}" for name in keep)]
    for rows in table.read_events(wanted, convert, label):
        kinds.update(rows["is_date"].unique().to_pylist() if time else ())
        if len(kinds) > 1:
            raise InputError(
                f"{table.name}, column {time!r}: some times are numbers and others are dates, so"
                " they cannot be ordered"
            )
        # Which row is a user's latest matters only if it has more to keep than the id.
        yield rows.select([*of_users, "time", "fine"] if len(keep) > 1 else of_users), rows


def _read_lines(table: InputTable, keep: list[str]) -> Iterator[_Chunk]:
    log.info("Reading lines of a user and items")

    def convert(columns: Columns) -> dict[str, Any]:
        found = {
            "user": columns.single_keys(lines.USER, required=True),
            "id": columns.raw(lines.HISTORY),
        }
        return found | {f"kept {name}": columns.raw(name) for name in keep}

    done = 0
    for rows in table.read(table.names, convert):
        histories = rows["id"].combine_chunks()
        ids, owners = histories.flatten(), pc.list_parent_indices(histories).to_numpy()
        keys = keys_of(ids)
        if len(missing := np.flatnonzero(keys == MISSING_KEY)):
            user = rows[f"kept {lines.USER}"][owners[missing[0]]].as_py()
            raise InputError(f"{table.name}: user {user!r} has {ids[missing[0]]}, which is no id")
        times = np.arange(done, done := done + len(ids)) * (-1 if table.config.newest_first else 1)
        events = {"user": rows["user"].take(owners), "key": keys, "id": ids}
        counts = np.bincount(owners, minlength=len(rows))
        yield (
            rows.drop_columns("id").append_column("count", [counts]),
            pa.table(events | _no_times(len(ids)) | {"time": times}),
        )


def _no_times(count: int) -> dict[str, np.ndarray]:
    zeros = np.zeros(count, np.int64)
    return {"time": zeros, "fine": zeros, "seconds": np.full(count, np.nan)}
