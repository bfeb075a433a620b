"""Item attributes: for inner nodes, for the first tree, and for finding items that are alike."""

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedloom.data import Schema
from embedloom.retrieval.catalogue import Catalogue
from embedloom.retrieval.tree import Tree

_MOST_ALIKE = 16


def node_attributes(catalogue: Catalogue) -> dict[str, pa.Array]:
    """For every node, the mode of its leaves' categories and the mean of their numbers."""
    tree = catalogue.tree
    return {
        name: _means(tree, column) if pa.types.is_floating(column.type) else _modes(tree, column)
        for name, column in catalogue.attributes.items()
    }


def order_by_category(ids: pa.Array, values: Mapping[str, pa.Array]) -> np.ndarray:
    """By each category in turn, then by id."""
    columns = [*(c for c in values.values() if not pa.types.is_floating(c.type)), ids]
    table = pa.table({str(number): column for number, column in enumerate(columns)})
    order = pc.sort_indices(table, [(name, "ascending") for name in table.column_names])
    return order.to_numpy().astype(np.int64)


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
        yield best[:: max(1, len(best) // _MOST_ALIKE)]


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


def _means(tree: Tree, column: pa.Array) -> pa.Array:
    values = column.to_numpy(zero_copy_only=False).astype(np.float64)
    counts = tree.sums((~np.isnan(values)).astype(np.int64))
    means = tree.sums(np.nan_to_num(values)) / counts.clip(min=1)
    return pa.array(means.astype(np.float32), mask=counts == 0)


def _modes(tree: Tree, column: pa.Array) -> pa.Array:
    """Of equally common values, the least."""
    distinct = column.drop_null().unique().sort()
    leaves = column.is_valid().to_numpy(zero_copy_only=False).nonzero()[0]
    values = pc.index_in(column.drop_null(), distinct).to_numpy()
    modes = np.full(tree.num_nodes, -1)
    for level in range(tree.depth + 1):
        pairs = tree.ancestors(leaves, level) * len(distinct) + values
        pairs, counts = np.unique(pairs, return_counts=True)
        nodes, candidates = np.divmod(pairs[np.argsort(-counts, kind="stable")], len(distinct))
        nodes, firsts = np.unique(nodes, return_index=True)
        modes[nodes] = candidates[firsts]
    return distinct.take(pa.array(modes, mask=modes < 0))
