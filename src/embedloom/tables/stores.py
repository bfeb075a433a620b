"""Finds, adds and removes keys in the stores of several tables at once.

The stores are on one device. None stands for a store that has no keys and is given none.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from embedloom import kernels
from embedloom.kernels.layout import NO_ROW
from embedloom.kernels.plans import KeySet, Screening, Selection, sizes_of
from embedloom.tables.backlog import Stores, when_known

if TYPE_CHECKING:
    from embedloom.tables.store import Store


def addresses_of(stores: Stores) -> np.ndarray:
    return np.array([0 if store is None else store.address for store in stores], np.int64)


def find(stores: Stores, wanted: KeySet) -> Tensor:
    """Each key's row in its store, or -1. Keys that are found are counted."""
    settle(stores)
    rows = kernels.on(wanted.keys.device).find(addresses_of(stores), wanted)
    if len(wanted.counts) and _are_tracked(stores):
        _note_changed(stores, rows.masked_fill(wanted.counts == 0, NO_ROW), wanted.bounds)
    return rows


def screen(stores: Stores, thresholds: np.ndarray, wanted: KeySet, rows: Tensor) -> Screening:
    """Find and count, in waiting stores, the keys whose `rows` are -1."""
    settle(stores)
    found = kernels.on(rows.device).screen(addresses_of(stores), thresholds, wanted, rows)
    if _are_tracked(stores):
        counted = (rows == NO_ROW) & (wanted.counts > 0)
        _note_changed(stores, found.places.masked_fill(~counted, NO_ROW), wanted.bounds)
    return found


def append(
    stores: Stores, source: KeySet, new: Selection, rows: Tensor, *, draw_weights: bool = True
) -> None:
    """Give each `new` key, which its store must not have, the next row. Note it in `rows`."""
    sizes = _sizes(stores)
    for store, room in zip(stores, (sizes + new.most).tolist(), strict=True):
        if store is not None:
            store.reserve(room)
    kernels.on(rows.device).append(addresses_of(stores), sizes, source, new, rows, draw_weights)
    when_known(new.known_bounds, stores, _note_appended)


def remove(stores: Stores, rows: Tensor, bounds: np.ndarray) -> None:
    """Remove distinct rows from each store. The last rows move into the holes."""
    if not len(rows):
        return
    sizes = _sizes(stores) - sizes_of(bounds)
    for store, start, stop in _segments(stores, bounds):
        if store.changes or store.is_tiered:
            store.let_go(rows[start:stop])
    kernels.on(rows.device).remove(addresses_of(stores), sizes, rows, bounds)
    for store, start, stop in _segments(stores, bounds):
        store.note_removed(stop - start)


def settle(stores: Stores) -> None:
    for store in stores:
        if store is not None and store.backlog:
            store.settle()


def _sizes(stores: Stores) -> np.ndarray:
    return np.array([0 if store is None else len(store) for store in stores], np.int64)


def _segments(stores: Stores, bounds: np.ndarray) -> Iterator[tuple["Store", int, int]]:
    cuts = bounds.tolist()
    for store, start, stop in zip(stores, cuts, cuts[1:], strict=False):
        if start < stop and store is not None:
            yield store, start, stop


def _note_appended(stores: Stores, bounds: np.ndarray) -> None:
    for store, start, stop in _segments(stores, bounds):
        store.note_appended(stop - start)


def _are_tracked(stores: Stores) -> bool:
    return any(store is not None and store.changes for store in stores)


def _note_changed(stores: Stores, rows: Tensor, bounds: np.ndarray) -> None:
    for store, start, stop in _segments(stores, bounds):
        if store.changes:
            store.changes.note_changed(rows[start:stop])
