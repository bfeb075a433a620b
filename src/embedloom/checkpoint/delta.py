"""Deltas: which rows one must hold, and the chain from it back to a full save."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from embedloom.checkpoint.format import (
    MANIFEST,
    BaseReference,
    Manifest,
    Shard,
    StoredColumns,
    StoredTable,
    read_manifest,
)
from embedloom.checkpoint.shards import TableReader
from embedloom.checkpoint.writer import replaced_saves
from embedloom.errors import InputError
from embedloom.kernels.layout import NO_ROW
from embedloom.storage import CHUNK_BYTES, File, explained, fetch_again, verify_checksums
from embedloom.tables import HashTable, PagedColumn, Table

PURPOSE = "checkpoint"
"""The name of the change tracker that delta checkpoints use."""
Chain = list[tuple[Path, Manifest]]
"""Folders and their manifests, from a checkpoint back to a full save."""
Stored = TypeVar("Stored", bound=StoredColumns)


class BrokenChain(InputError):
    """A delta's base is missing, or is not the one that it was saved against."""


def base_reference(root: Path, folder: Path, manifest: Manifest) -> BaseReference:
    """Name the base in `folder` relative to the delta in `root`, so that both can move together."""
    path = Path(os.path.relpath(folder.resolve(), root.resolve()))
    return BaseReference(path.as_posix(), manifest.save_id)


def chain_of(root: Path) -> Chain:
    """Read the manifest in `root`, and those of its bases.

    Raises:
        BrokenChain: A base is missing or is another save.
        InputError: A manifest cannot be read.
    """
    chain = [(root, read_manifest(root))]
    seen = {chain[0][1].save_id}
    while base := chain[-1][1].base:
        delta = chain[-1][0]
        with explained("read the checkpoint"):
            folder = (delta / base.path).resolve()
            fetch_again(folder)
            if not (folder / MANIFEST).exists():
                lost = f"whose {MANIFEST}" if folder.exists() else "which"
                raise BrokenChain(f"{delta} is a delta on {folder}, {lost} is missing")
            manifest = read_manifest(folder)
            if manifest.save_id != base.id:
                earlier = (save for save in replaced_saves(folder) if save.save_id == base.id)
                manifest = next(earlier, manifest)
        if manifest.save_id != base.id or base.id in seen:
            raise BrokenChain(
                f"{delta} is a delta on save {base.id}, but {folder} holds another, "
                f"{manifest.save_id}: it was replaced, or one of them is from another run"
            )
        seen.add(base.id)
        chain.append((folder, manifest))
    return chain


def link(chain: Chain) -> Manifest:
    """Return the newest manifest with its tables' `bases` filled in, under absolute paths.

    Raises:
        BrokenChain: A delta changes a table that its base lacks.
    """
    (root, newest), *older = chain

    def linked(stored: Stored, name: str, waiting: bool) -> Stored:
        bases: list[StoredColumns] = []
        oldest: StoredColumns = stored
        for folder, manifest in older:
            if oldest.delta is None:
                break
            table = manifest.tables.get(name)
            base = table.waiting if table and waiting else table
            if base is None or base.columns != stored.columns:
                break
            oldest = _with_absolute_paths(base, folder)
            bases.append(oldest)
        if oldest.delta:
            raise BrokenChain(f"{root} holds changes to a table {name!r} that its base lacks")
        return replace(stored, bases=tuple(reversed(bases)))

    def linked_table(name: str, table: StoredTable) -> StoredTable:
        waiting = table.waiting and linked(table.waiting, name, waiting=True)
        return replace(linked(table, name, waiting=False), waiting=waiting)

    return replace(
        newest, tables={name: linked_table(name, t) for name, t in newest.tables.items()}
    )


def _with_absolute_paths(stored: StoredColumns, folder: Path) -> StoredColumns:
    def file(own: File) -> File:
        return File(str(folder / own.path), own.size, own.xxh3)

    def shards(own: list[Shard]) -> list[Shard]:
        return [replace(s, rows=file(s.rows), slots=s.slots and file(s.slots)) for s in own]

    delta = stored.delta and replace(stored.delta, removed=shards(stored.removed))
    return StoredColumns(stored.columns, shards(stored.shards), delta=delta)


@dataclass(frozen=True)
class RowChanges:
    """How a live table differs from a base: a mask of its new or changed rows, and removed keys."""

    changed: np.ndarray
    removed: Tensor


def track_changes(table: Table, save_id: str) -> None:
    """Start tracking changes to a table that now equals the save `save_id`."""
    for store in table.stores:
        store.track_changes(PURPOSE, _label(save_id, table.buckets))


def changes_since(
    store: HashTable, columns: Mapping[str, PagedColumn], base: TableReader, save_id: str
) -> RowChanges:
    """Return the changes that `store` has tracked since that save, or else compare with `base`."""
    tracker = store.changes.get(PURPOSE)
    if tracker is None or tracker.label != _label(save_id, base.buckets):
        return _compare(store, columns, base)
    changed = tracker.mask(len(store))
    left = tracker.left()
    return RowChanges(changed, left[store.find(left) == NO_ROW])


def _label(save_id: str, buckets: range) -> str:
    return f"{save_id} {buckets}"  # A table that is sharded later starts over.


def _compare(store: HashTable, columns: Mapping[str, PagedColumn], base: TableReader) -> RowChanges:
    verify_checksums(base.root, base.files())
    changed = np.ones(len(store), bool)
    removed = bytearray()  # A small tensor for each batch would pin the memory freed around it.
    for batch in base.batches(CHUNK_BYTES if store.is_tiered else None):
        keys = batch.pop("key")
        rows = store.find(keys)
        stays = rows != NO_ROW
        removed += keys[~stays].numpy().tobytes()
        same = stays.nonzero()[:, 0]
        for name, values in batch.items():  # The counters come first, and reveal most changes.
            now, before = columns[name].gather(rows[same]), values.index_select(0, same)
            same = same[torch.from_numpy(_same_bits(now, before))]
        changed[rows[same].numpy()] = False
    return RowChanges(changed, torch.from_numpy(np.frombuffer(removed, np.int64)))


def _same_bits(first: Tensor, second: Tensor) -> np.ndarray:
    """Compare row by row. As numbers, 0 would equal -0, and a NaN would never equal itself."""
    word = {2: torch.int16, 4: torch.int32, 8: torch.int64}[first.dtype.itemsize]
    equal = first.view(word).numpy() == second.view(word).numpy()
    return equal.all(axis=tuple(range(1, equal.ndim)))
