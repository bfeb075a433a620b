"""An event log, as each user's items in order of time."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedloom.data import names
from embedloom.data.spelling import readings
from embedloom.errors import InputError
from embedloom.keys import MISSING_KEY
from embedloom.retrieval.inputs import lines
from embedloom.retrieval.inputs.files import Columns, Files, keys_of, own_ids

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Log:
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


def read_log(files: Files, keep: Sequence[str] = ()) -> Log:
    user, typed = files.require("user"), files.first_reader.typed
    keep = list(dict.fromkeys([user, *keep]))
    rows, events = (_read_lines if files.are_lines else _read_events)(files, keep)
    user_keys = rows["user"].to_numpy()
    numbers = pa.array(user_keys).dictionary_encode().indices.to_numpy()
    owners = numbers[events["row"].to_numpy()]
    order = np.lexsort((events["time"].to_numpy(), owners))
    bounds = np.append(0, np.bincount(owners, minlength=numbers.max() + 1).cumsum())

    latest = np.empty(len(bounds) - 1, np.int64)
    latest[numbers] = np.arange(len(rows))
    if not files.are_lines:
        latest = order[bounds[1:] - 1]
    columns = {name: rows[f"kept {name}"].take(latest) for name in keep}
    columns[user] = own_ids(columns[user], user_keys[latest], typed)
    keys = events["key"].to_numpy()
    item_keys, firsts = np.unique(keys, return_index=True)
    item_ids = own_ids(events["id"].take(firsts), item_keys, typed)
    log.info("%s", f"{len(keys):,} events of {len(latest):,} users on {len(firsts):,} items")
    return Log(keys[order], bounds, user_keys[latest], pa.table(columns), item_keys, item_ids)


def _read_events(files: Files, keep: list[str]) -> tuple[pa.Table, pa.Table]:
    user, item = keep[0], files.require("item")
    time = None if files.config.time == "none" else files.require("time")
    wanted = list(dict.fromkeys([*keep, item, time or item]))
    log.info("Reading a log: user %r, item %r, time %r", user, item, time)
    if unused := [name for name in files.names if name not in wanted]:
        log.info("Left out: %s", names.listing(unused))

    def convert(columns: Columns) -> dict[str, Any]:
        found = {"user": columns.required_keys(user), "key": columns.required_keys(item)}
        if time:
            missing = keys_of(columns.raw(time).cast(pa.large_string())) == MISSING_KEY
            columns.refuse(missing, time, "it must be a time")
        raw = {"id": item, "time": time or item} | {f"kept {name}": name for name in keep}
        return found | {key: columns.raw(name) for key, name in raw.items()}

    rows = files.whole(wanted, convert)
    places = np.arange(len(rows))
    times = _times(files, time, rows["time"]) if time else places
    return rows, pa.table({"row": places, "time": times, "key": rows["key"], "id": rows["id"]})


def _read_lines(files: Files, keep: list[str]) -> tuple[pa.Table, pa.Table]:
    log.info("Reading lines of a user and items")

    def convert(columns: Columns) -> dict[str, Any]:
        found = {"user": columns.required_keys(lines.USER), "id": columns.raw(lines.HISTORY)}
        return found | {f"kept {name}": columns.raw(name) for name in keep}

    rows = files.whole(files.names, convert)
    histories = rows["id"].combine_chunks()
    ids, owners = histories.flatten(), pc.list_parent_indices(histories).to_numpy()
    keys = keys_of(ids)
    if len(missing := np.flatnonzero(keys == MISSING_KEY)):
        user = rows[f"kept {lines.USER}"][owners[missing[0]]].as_py()
        raise InputError(f"{files.name}: user {user!r} has {ids[missing[0]]}, which is no id")
    times = np.arange(len(ids)) * (-1 if files.config.newest_first else 1)
    return rows, pa.table({"row": owners, "time": times, "key": keys, "id": ids})


def _times(files: Files, name: str, times: pa.ChunkedArray) -> np.ndarray:
    """Numbers in the order of the times. Nothing is rounded: nanoseconds still differ."""
    if pa.types.is_temporal(times.type) or pa.types.is_decimal(times.type):
        return pc.rank(times, tiebreaker="dense").to_numpy()
    if pa.types.is_integer(times.type) or pa.types.is_floating(times.type):
        return times.to_numpy()
    texts, form = pc.utf8_trim_whitespace(times.cast(pa.large_string())), files.config.time_format
    if form:
        parsed = pc.strptime(texts, form, "s", error_is_null=True)
        if not parsed.null_count:
            return parsed.to_numpy()
        bad = texts.filter(parsed.is_null())[0].as_py()
        raise InputError(f"{files.name}, column {name!r}: {names.quoted(bad)} is not as {form!r}")
    for kind in (pa.int64(), pa.float64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        with contextlib.suppress(pa.ArrowInvalid):
            return texts.cast(kind).to_numpy()
    encoded = texts.combine_chunks().dictionary_encode()
    distinct = encoded.dictionary.to_pylist()
    values = [readings(text, files.config.decimal) for text in distinct]
    for text, meanings in zip(distinct, values, strict=True):
        if len(meanings) != 1:
            raise InputError(
                f"{files.name}, column {name!r}: the times are neither all numbers nor all "
                f"ISO 8601 (there is {names.quoted(text)}). Set data.time_format, such as "
                "'%d/%m/%Y %H:%M'"
            )
    return np.array([meanings.pop() for meanings in values])[encoded.indices.to_numpy()]
