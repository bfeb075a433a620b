"""Finding histories: lists whose ids are those of an id column, with which they share a table."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from embedloom.data import names
from embedloom.data.sampling import ColumnSample
from embedloom.data.schema import Column, Schema
from embedloom.errors import InputError
from embedloom.keys import MISSING_KEY

MAX_LENGTH = 100
"""How many of its newest ids a history keeps, unless the config says otherwise."""

_COMPARED_KEYS = 200_000


def link_histories(schema: Schema, samples: Mapping[str, ColumnSample]) -> Schema:
    """Gives each history its candidate, that one's table, its order and a maximum length.

    Args:
        schema: In it, a list's `candidate` is what the config says: empty for none.
        samples: The sample of each column, including those of side tables.

    Raises:
        InputError: The config names a candidate that is no id column, or has another table.
    """
    columns = {column.name: column for column in schema.columns}
    ids = {column.name: column for column in schema.id_columns}
    for column in schema.of_kind("list"):
        sample, changes = samples[column.name], dict[str, Any](candidate=None)
        padded = column.model_copy(update={"padding": _padding(column, sample)})
        if candidate := _candidate(padded, ids, schema.group, samples):
            changes = {
                "candidate": candidate.name,
                "table": candidate.feature.table,
                "max_length": column.max_length or MAX_LENGTH,
                "notation": candidate.notation,
                "padding": padded.padding,
            }
            if column.candidate is None and column.table is None:
                changes["reason"] = f"its ids are those of {names.quoted(candidate.name)}"
            users = samples.get(schema.group or "")
            in_log = users is not None and users.positions is sample.positions
            if users and in_log and "newest" not in column.model_fields_set:
                changes["newest"] = _newest(padded, sample, users)
        columns[column.name] = column.model_copy(update=changes)
    return schema.model_copy(update={"columns": tuple(columns.values())})


def _candidate(
    column: Column, ids: Mapping[str, Column], user: str | None, samples: Mapping[str, ColumnSample]
) -> Column | None:
    where = f"data.columns.{column.name}.candidate"
    if column.candidate:
        if not (found := names.match([column.candidate], list(ids))):
            hint = names.suggestion(column.candidate, list(ids))
            raise InputError(f"{where}: {names.quoted(column.candidate)} is no id column; {hint}")
        stated = ids[found[column.candidate]]
        if column.table not in (None, stated.feature.table):
            raise InputError(
                f"{where}: a history shares its candidate's table, "
                f"{names.quoted(stated.feature.table)}, so `table` cannot name another"
            )
        return stated
    if column.candidate == "" or column.weight_separator:
        return None
    own = _keys(column, samples[column.name])[0]
    own = own[:: len(own) // _COMPARED_KEYS + 1]
    counted = np.unique(own[own != MISSING_KEY], return_counts=True)
    scores = {
        name: _likeness(*counted, _plain_keys(other, samples[name])) + (column.table is not None)
        for name, other in ids.items()
        if name != user and column.table in (None, other.feature.table)
    }
    best = max(scores, key=scores.__getitem__, default=None)
    return ids[best] if best and scores[best] > 0 else None


def _keys(column: Column, sample: ColumnSample) -> tuple[np.ndarray, np.ndarray]:
    """Returns the keys of all sampled lists, and the length of each list."""
    name, syntax = sample.spelling, column.list_syntax
    parts = [own.lists(name, syntax, padding=column.padding) for own in sample.columns()]
    lengths = [np.diff(part.offsets, append=len(part.keys)) for part in parts]
    return np.concatenate([part.keys for part in parts]), np.concatenate(lengths)


def _padding(column: Column, sample: ColumnSample) -> int | None:
    """Returns 0 or -1 if it fills up the ends of lists that all have one length."""
    keys, lengths = _keys(column, sample)
    if len(set(lengths[lengths > 0].tolist())) != 1 or lengths.max() < 3:
        return None
    for padding in (0, -1):
        filled = (keys == padding).reshape(-1, lengths.max())
        steps = np.diff(filled.astype(np.int8))
        if filled.mean() >= 0.05 and ((steps >= 0).all() or (steps <= 0).all()):
            return padding
    return None


def _plain_keys(column: Column, sample: ColumnSample) -> np.ndarray:
    """A quantity that also serves as an id is nobody's candidate."""
    return sample.keys[: 0 if column.kind == "number" else None]


def _likeness(listed: np.ndarray, counts: np.ndarray, keys: np.ndarray) -> float:
    """The overlap of two distributions of keys, from 0 to 1. It is 0 if chance explains it."""
    single, single_counts = np.unique(keys, return_counts=True)
    common, these, those = np.intersect1d(listed, single, True, return_indices=True)
    if len(common) < max(10, min(len(listed), len(single)) / 50):
        return 0.0
    # Small whole numbers meet by chance, but then seldom cover the same range. Hashes always do.
    both = np.concatenate([listed, single])
    below = (np.searchsorted(own, both, side="right") / len(own) for own in (listed, single))
    if np.abs(np.subtract(*below)).max() > (0.35 if len(common) >= 64 else 0.15):
        return 0.0
    return float(np.sqrt(counts[these] / counts.sum() * single_counts[those] / len(keys)).sum())


def _newest(column: Column, sample: ColumnSample, users: ColumnSample) -> str:
    """A user's history grows at its newest end, so the other end stays the same."""
    keys, lengths = _keys(column, sample)
    starts = np.cumsum(lengths) - lengths
    rows = np.lexsort((lengths, users.row_keys))
    rows = rows[lengths[rows] > 0]
    shorter, longer = rows[:-1], rows[1:]
    grown = users.row_keys[shorter] == users.row_keys[longer]
    grown &= lengths[shorter] < lengths[longer]
    same_first, same_last = (
        int((grown & (keys[end[shorter]] == keys[end[longer]])).sum())
        for end in (starts, starts + lengths - 1)
    )
    return "first" if same_last >= max(10, 3 * same_first) else "last"
