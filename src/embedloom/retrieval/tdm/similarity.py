"""Finds the items whose attributes are most like a new item's."""

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedloom.data import Schema

_MAX_ALIKE = 16


def alike(
    schema: Schema, known: Mapping[str, pa.Array], new: Mapping[str, pa.Array]
) -> Iterator[np.ndarray]:
    """For each new row, the few known rows that are most like it.

    A shared category counts for more the rarer it is. Numbers, by their distance in deviations,
    mostly break ties.
    """
    postings = {
        column.name: _postings(known[column.name], column.separator)
        for column in schema.of_kind("id", "list")
    }
    numbers = {c.name: known[c.name].to_numpy(False) for c in schema.of_kind("number")}
    spreads = {name: pc.stddev(known[name]).as_py() or 1.0 for name in numbers}
    count = len(next(iter(known.values())))
    for row in pa.table(dict(new)).to_pylist():
        scores = np.zeros(count, np.float32)
        for column in schema.of_kind("id", "list"):
            for value in _split(row[column.name], column.separator):
                if (rows := postings[column.name].get(value)) is not None:
                    scores[rows] += 1 + np.log(count / len(rows))
        for name, values in numbers.items():
            if row[name] is not None:
                scores += np.nan_to_num(1 / (1 + np.abs(values - row[name]) / spreads[name]))
        best = np.flatnonzero(scores == scores.max()) if scores.any() else np.empty(0, np.int64)
        yield best[:: max(1, len(best) // _MAX_ALIKE)]


def _split(text: str | None, separator: str | None) -> list[str]:
    if text is None:
        return []
    return [part.strip(" []'\"") for part in text.split(separator)] if separator else [text]


def _postings(column: pa.Array, separator: str | None) -> dict[str, np.ndarray]:
    rows: dict[str, list[int]] = {}
    for row, text in enumerate(column.to_pylist()):
        for value in _split(text, separator):
            rows.setdefault(value, []).append(row)
    return {value: np.array(found) for value, found in rows.items()}
