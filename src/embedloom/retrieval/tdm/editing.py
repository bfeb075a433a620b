"""Adds items to a fitted tree and removes them, without training."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from embedloom.data import Paths, names
from embedloom.errors import InputError
from embedloom.retrieval.catalogue import Catalogue, Items, KeyIndex
from embedloom.retrieval.export import TreeExport, export_folder
from embedloom.retrieval.inputs import (
    FeatureTable,
    keys_of,
    read_item_list,
    read_new_items,
)
from embedloom.retrieval.run import TreeRun, run_of
from embedloom.retrieval.tdm.similarity import alike
from embedloom.storage import atomic_folder


def add(path: Path, items: Paths) -> dict[str, int]:
    """Add items to a run or an export.

    A new item gets the mean vector of similar items, and a place beside the nearest of them. A
    removed item gets its own vector back, and a place beside the nearest of all items.

    Returns:
        The size of the tree.

    Raises:
        InputError: If an item is in the tree already, or nothing says where it belongs.
    """

    def change(export: TreeExport) -> TreeExport:
        catalogue = export.catalogue
        new, similar = read_new_items(items, export.config.data, catalogue.schema)
        if len(there := np.flatnonzero(catalogue.index.find(new.keys) >= 0)):
            item = new.ids[there[0]].as_py()
            raise InputError(f"{items}: item {item!r} is a duplicate: the tree has it")
        vectors, beside = _place(export, new, similar)
        longer = catalogue.inserted(Items(new.keys, new.ids, new.values), beside)
        edited = _with_catalogue(export, longer, np.setdiff1d(export.removed, new.keys))
        edited.vectors[longer.index.find(new.keys) + longer.tree.first_leaf] = vectors
        return edited

    return _commit(path, change)


def remove(path: Path, ids: Sequence[str] = (), items: Paths | None = None) -> dict[str, int]:
    """Remove the items in `ids` and in the file `items`. They still count in histories.

    Returns:
        The size of the tree.

    Raises:
        InputError: If an item is not in the tree, or none would be left.
    """

    def change(export: TreeExport) -> TreeExport:
        named = pa.array(ids, pa.large_string())
        keys = keys_of(named)
        if items is not None:
            more_keys, more = read_item_list(items, export.config.data)
            keys, named = np.append(keys, more_keys), pa.concat_arrays([named, more])
        if not len(keys):
            raise InputError("name the items to remove, or give a file of them with --items")
        if len(absent := np.flatnonzero(export.catalogue.index.find(keys) < 0)):
            raise InputError(f"item {named[absent[0]].as_py()!r} is not in the tree")
        if not (keep := ~np.isin(export.catalogue.keys, keys)).any():
            raise InputError("that would remove every item, and a tree needs one")
        shorter = export.catalogue.without(~keep)
        return _with_catalogue(export, shorter, np.union1d(export.removed, keys))

    return _commit(path, change)


def _commit(path: Path, change: Callable[[TreeExport], TreeExport]) -> dict[str, int]:
    """Wait for other writers, and replace the export. That is the commit: a run follows it."""
    with contextlib.ExitStack() as stack:
        if run_path := run_of(path):
            run = stack.enter_context(TreeRun.open(run_path, wait=True))
            run.finish_export()
        root = export_folder(path)
        with atomic_folder(root, replace=True, wait=True) as staged:
            edited = change(TreeExport.open(root))
            edited.write(staged)
        if run_path:
            run.catch_up()
    return edited.catalogue.describe()


def _with_catalogue(old: TreeExport, catalogue: Catalogue, removed: np.ndarray) -> TreeExport:
    """Every node keeps its vector. The caller fills in those of new items."""
    before, after = old.catalogue.tree, catalogue.tree
    inner = before.codes[: before.first_leaf].searchsorted(after.codes[: after.first_leaf])
    items = KeyIndex(old.item_keys).find(np.append(catalogue.keys, removed)).clip(min=0)
    vectors = np.asarray(old.vectors[np.append(inner, items + before.first_leaf)])
    return replace(old, catalogue=catalogue, vectors=vectors, removed=removed)


def _place(
    export: TreeExport, new: FeatureTable, similar: list[list[int]]
) -> tuple[np.ndarray, np.ndarray]:
    """Each new item's vector, and the leaf that it goes beside."""
    catalogue, stored = export.catalogue, export.item_vectors
    known, rows = stored[: len(catalogue.keys)], KeyIndex(export.item_keys).find(new.keys)
    vectors, beside = np.asarray(stored[rows]), np.empty_like(rows)
    if len(returning := np.flatnonzero(rows >= 0)):
        half_norms = np.einsum("ij,ij->i", known, known) / 2
        beside[returning] = [(half_norms - known @ vectors[row]).argmin() for row in returning]
    unseen = np.flatnonzero(rows < 0).tolist()
    for row, leaves in _neighbours(catalogue, new, similar, unseen).items():
        vectors[row] = known[leaves].mean(axis=0)
        beside[row] = leaves[np.square(known[leaves] - vectors[row]).sum(axis=1).argmin()]
    return vectors, beside


def _neighbours(
    catalogue: Catalogue, new: FeatureTable, similar: list[list[int]], rows: list[int]
) -> dict[int, np.ndarray]:
    """For each of the rows, the leaves that it names as similar, or else those most like it."""
    found = {row: catalogue.index.find(np.array(similar[row], np.int64)) for row in rows}
    unplaced = [row for row in rows if not similar[row]]
    if unplaced and new.values:
        values = {name: column.take(unplaced) for name, column in new.values.items()}
        found |= zip(unplaced, alike(catalogue.schema, catalogue.attributes, values), strict=True)
    for row, leaves in found.items():
        if not len(leaves) or leaves.min() < 0:
            why = (
                f"its similar item number {leaves.argmin() + 1} is not in the tree"
                if len(leaves)
                else f"it needs a column among {names.listing(['similar', *new.values])} "
                "with a value that leads to an item in the tree"
            )
            raise InputError(f"item {new.ids[row].as_py()!r} cannot be placed: {why}")
    return found
