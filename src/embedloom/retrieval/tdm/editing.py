"""Adding items to a fitted tree and removing them, without training."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedloom.data import Schema, names
from embedloom.data.files import Paths
from embedloom.errors import InputError
from embedloom.retrieval.catalogue import Catalogue, KeyIndex, concat_ids
from embedloom.retrieval.export import TreeExport, export_folder
from embedloom.retrieval.inputs.described import (
    NO_COLUMNS,
    id_column,
    plain_values,
    read_described,
    refuse_duplicates,
)
from embedloom.retrieval.inputs.files import Columns, Files, keys_of, own_ids
from embedloom.retrieval.inputs.requests import list_separator
from embedloom.retrieval.training import describe
from embedloom.training.run_folder import RunFolder

Edit = Callable[[Catalogue], Catalogue]
SIMILAR = "similar"
_MOST_ALIKE = 16


def add(path: Path, items: Paths) -> dict[str, int]:
    """A new item gets the mean vector of similar items, and a place beside the nearest of them."""

    def edited(export: TreeExport) -> tuple[TreeExport, Edit]:
        catalogue, tree = export.catalogue, export.catalogue.tree
        keys, ids, attributes, similar = _read_new_items(items, export)
        known = export.vectors[tree.first_leaf : tree.num_nodes]
        vectors, anchors = np.empty((len(keys), known.shape[1]), np.float32), np.empty_like(keys)
        for row, leaves in enumerate(_neighbours(catalogue, ids, attributes, similar)):
            vectors[row] = known[leaves].mean(axis=0)
            nearest = leaves[np.square(known[leaves] - vectors[row]).sum(axis=1).argmin()]
            anchors[row] = catalogue.keys[nearest]

        def insert(old: Catalogue) -> Catalogue:
            beside = old.index.find(anchors)
            rows = np.flatnonzero((beside >= 0) & (old.index.find(keys) < 0))
            places = np.append(np.arange(len(old.keys)), beside[rows])
            order = np.argsort(places, kind="stable")
            return replace(
                old,
                keys=np.append(old.keys, keys[rows]),
                ids=concat_ids([old.ids, ids.take(rows)]),
                attributes={
                    name: pa.concat_arrays([column, attributes[name].take(rows)])
                    for name, column in old.attributes.items()
                },
            ).arranged(replace(old.tree, slots=old.tree.slots[places[order]]), order)

        removed = export.removed[~np.isin(export.removed, keys)]
        return _rebuilt(export, insert(catalogue), removed, keys, vectors), insert

    return _edit(path, edited)


def remove(path: Path, ids: Sequence[str] = (), items: Paths | None = None) -> dict[str, int]:
    """Removed items are no longer results, but still count in histories."""

    def edited(export: TreeExport) -> tuple[TreeExport, Edit]:
        listed = [pa.array(ids, pa.large_string())]
        if items is not None:
            listed.append(read_described(items, "item", export.config.data, NO_COLUMNS).ids)
        named = concat_ids(listed)
        keys = keys_of(named)
        if not len(keys):
            raise InputError("name the items to remove, or give a file of them with --items")
        if len(absent := np.flatnonzero(export.catalogue.index.find(keys) < 0)):
            raise InputError(f"item {named[absent[0]].as_py()!r} is not in the tree")

        def prune(old: Catalogue) -> Catalogue:
            if not len(kept := np.flatnonzero(~np.isin(old.keys, keys))):
                raise InputError("that would remove every item, and a tree needs one")
            return old.arranged(replace(old.tree, slots=old.tree.slots[kept]), kept)

        removed = np.union1d(export.removed, keys)
        return _rebuilt(
            export, prune(export.catalogue), removed, keys[:0], export.vectors[:0]
        ), prune

    return _edit(path, edited)


def _edit(path: Path, edited: Callable[[TreeExport], tuple[TreeExport, Edit]]) -> dict[str, int]:
    """A run's own tree changes with its export, so that further training keeps the change."""
    root = export_folder(path)
    with contextlib.nullcontext() if root == path else RunFolder(path).claimed():
        export, edit = edited(TreeExport.open(root))
        own = None if root == path else edit(Catalogue.load(path))
        export.write(root)
        if own is not None:
            own.save(path)
    return describe(export.catalogue)


def _rebuilt(
    old: TreeExport, catalogue: Catalogue, removed: np.ndarray, keys: np.ndarray, rows: np.ndarray
) -> TreeExport:
    """The export of an edited catalogue. Every node keeps its vector, and `keys` get `rows`."""
    before, after = old.catalogue.tree, catalogue.tree
    inner = before.codes[: before.first_leaf].searchsorted(after.codes[: after.first_leaf])
    held = np.append(old.catalogue.keys, old.removed)
    wanted = np.append(catalogue.keys, removed)
    items = KeyIndex(held).find(wanted).clip(min=0) + before.first_leaf
    vectors = np.asarray(old.vectors[np.append(inner, items)])
    vectors[catalogue.index.find(keys) + after.first_leaf] = rows
    return replace(old, catalogue=catalogue, vectors=vectors, removed=removed)


def _read_new_items(
    paths: Paths, export: TreeExport
) -> tuple[np.ndarray, pa.Array, dict[str, pa.Array], list[list[int]]]:
    """Keys, ids, attributes (missing where the file lacks them), and the similar items' keys."""
    files, schema = Files(paths, export.config.data, may_be_lines=False), export.catalogue.schema
    name, similar = id_column(files, "item"), names.match([SIMILAR], files.names).get(SIMILAR)
    present = names.match([column.name for column in schema.columns], files.names)
    if not similar and not present:
        wanted = names.listing([SIMILAR, *export.catalogue.attributes])
        raise InputError(f"{files.name}: to place new items, it needs a column among {wanted}")
    spellings = {column.name: column.name for column in schema.columns} | present

    def convert(columns: Columns) -> dict[str, Any]:
        column = similar or SIMILAR
        return {
            "key": columns.required_keys(name),
            "id": columns.raw(name),
            SIMILAR: columns.list_keys(column, list_separator(columns.raw(column))),
        } | {f"of {k}": v for k, v in plain_values(columns, schema, spellings).items()}

    wanted_columns = list(filter(None, [name, similar, *present.values()]))
    rows = files.whole(wanted_columns, convert)
    keys = rows["key"].to_numpy()
    ids = own_ids(rows["id"], keys, files.first_reader.typed)
    refuse_duplicates(keys, ids, f"{files.name}: item")
    if len(there := np.flatnonzero(export.catalogue.index.find(keys) >= 0)):
        raise InputError(
            f"{files.name}: item {ids[there[0]].as_py()!r} is a duplicate: the tree has it"
        )
    attributes = {name: rows[f"of {name}"].combine_chunks() for name in spellings}
    return keys, ids, attributes, rows[SIMILAR].to_pylist()


def _neighbours(
    catalogue: Catalogue, ids: pa.Array, attributes: dict[str, pa.Array], similar: list[list[int]]
) -> list[np.ndarray]:
    """For each new item, the leaves that it names as similar, or else those that are alike."""
    found = [catalogue.index.find(np.array(keys, np.int64)) for keys in similar]
    unplaced = [row for row, leaves in enumerate(found) if not len(leaves)]
    if unplaced and attributes:
        new = {name: column.take(unplaced) for name, column in attributes.items()}
        for row, leaves in zip(
            unplaced, alike(catalogue.schema, catalogue.attributes, new), strict=True
        ):
            found[row] = leaves
    for row, leaves in enumerate(found):
        if not len(leaves) or leaves.min() < 0:
            why = (
                f"its similar item number {leaves.argmin() + 1} is not in the tree"
                if len(leaves)
                else "it names no similar item, and shares no attribute with any"
            )
            raise InputError(f"item {ids[row].as_py()!r} cannot be placed: {why}")
    return found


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
