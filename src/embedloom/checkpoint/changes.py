"""What a delta holds: the rows that differ from an earlier checkpoint's, and the keys gone."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from embedloom.checkpoint.parts import TableReader
from embedloom.kernels.layout import NO_ROW
from embedloom.storage import CHUNK_BYTES, verify_checksums
from embedloom.tables import Column, Store, Table


@dataclass(frozen=True)
class Difference:
    changed: np.ndarray
    """For each row, whether it is new or differs."""
    removed: Tensor


def mark(table: Table, save_id: str) -> None:
    """The table is what that save holds. Track from here what changes."""
    for store in table.stores:
        store.track_changes(_label(save_id, table.buckets))


def _label(save_id: str, buckets: range) -> str:
    return f"{save_id} {buckets}"  # A table that is sharded later starts over.


def difference(
    store: Store, columns: Mapping[str, Column], base: TableReader, save_id: str
) -> Difference:
    """The store knows it if it has been tracking since that save. Otherwise the base is read."""
    if store.changes is None or store.changes.label != _label(save_id, base.buckets):
        return _compare(store, columns, base)
    changed = store.changes.mask(len(store))
    left = store.changes.left()
    return Difference(changed, left[store.find(left) == NO_ROW])


def _compare(store: Store, columns: Mapping[str, Column], base: TableReader) -> Difference:
    verify_checksums(base.root, base.files())
    changed = np.ones(len(store), bool)
    removed = bytearray()  # A small tensor for each batch would pin the memory freed around it.
    for batch in base.batches(CHUNK_BYTES if store.is_tiered else None):
        keys = batch.pop("key")
        rows = store.find(keys)
        stays = rows != NO_ROW
        removed += keys[~stays].numpy().tobytes()
        same = stays.nonzero()[:, 0]
        for name, values in batch.items():  # The counters come first, and settle most changes.
            now, before = columns[name].gather(rows[same]), values.index_select(0, same)
            same = same[torch.from_numpy(_same_bits(now, before))]
        changed[rows[same].numpy()] = False
    return Difference(changed, torch.from_numpy(np.frombuffer(removed, np.int64)))


def _same_bits(first: Tensor, second: Tensor) -> np.ndarray:
    """Row by row. As numbers, 0 would equal -0, and a NaN would never equal itself."""
    word = {2: torch.int16, 4: torch.int32, 8: torch.int64}[first.dtype.itemsize]
    equal = first.view(word).numpy() == second.view(word).numpy()
    return equal.all(axis=tuple(range(1, equal.ndim)))
