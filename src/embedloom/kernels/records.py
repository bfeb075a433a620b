"""Kernels that keep the tables' records on the host, whichever device has the rows.

Each does for all tables of a call what would otherwise be a loop in Python. `stores` and `stats`
hold the addresses of `STORE` and `STATS` records.
"""

import numpy as np

from embedloom.kernels.cpu.jit import kernel
from embedloom.kernels.cpu.pointers import address_of, gradient_at, stats_at, store_at


@kernel
def aim_at_columns(
    features: np.ndarray, columns: np.ndarray, address: int, row_stride: int, column_stride: int
) -> None:
    """Point each `FEATURE` at its column of a tensor of vectors. The strides count floats."""
    for number in range(len(features)):
        features[number].vectors = address + 4 * column_stride * columns[number]
        features[number].stride = 4 * row_stride


@kernel
def first_without_room(stores: np.ndarray, more: np.ndarray, start: int) -> int:
    """The first store from `start` on that has no room for so many more rows, or -1."""
    for number in range(start, len(stores)):
        store = store_at(stores[number])
        if stores[number] and store.size + more[number] > store.room:
            return number
    return -1


@kernel
def count_rows(stores: np.ndarray, bounds: np.ndarray) -> None:
    """Add the length of each segment to the size of its store, if it still has one."""
    for number in range(len(stores)):
        if stores[number]:
            store_at(stores[number]).size += bounds[number + 1] - bounds[number]


@kernel
def sizes_without(stores: np.ndarray, bounds: np.ndarray, sizes: np.ndarray) -> None:
    """Give each store's size, less the length of its segment."""
    for number in range(len(stores)):
        size = store_at(stores[number]).size if stores[number] else 0
        sizes[number] = size - (bounds[number + 1] - bounds[number])


@kernel
def shrink(stores: np.ndarray, sizes: np.ndarray) -> None:
    for number in range(len(stores)):
        if stores[number]:
            store = store_at(stores[number])
            store.clean_from, store.size = max(store.clean_from, store.size), sizes[number]


@kernel
def count_admitted(stats: np.ndarray, bounds: np.ndarray) -> None:
    for number in range(len(stats)):
        stats_at(stats[number]).admitted += bounds[number + 1] - bounds[number]


@kernel
def count_evicted(stats: np.ndarray, bounds: np.ndarray) -> None:
    for number in range(len(stats)):
        if stats[number]:
            stats_at(stats[number]).evicted += bounds[number + 1] - bounds[number]


@kernel
def count_ids(stats: np.ndarray, bounds: np.ndarray, unknown: np.ndarray, training: bool) -> None:
    for number in range(len(stats)):
        totals, ids = stats_at(stats[number]), bounds[number + 1] - bounds[number]
        if training:
            totals.train_ids += ids
            totals.train_unknown += unknown[number]
        else:
            totals.eval_ids += ids
            totals.eval_unknown += unknown[number]


@kernel
def count_step(stores: np.ndarray, timed_by_steps: np.ndarray) -> None:
    for number in range(len(stores)):
        store = store_at(stores[number])
        store.steps += 1
        if timed_by_steps[number]:
            store.now = store.steps


@kernel
def describe_gradients(
    parts: np.ndarray, bounds: np.ndarray, dims: np.ndarray, keys: int, rows: int, values: int
) -> int:
    """Fill in a `GRADIENT` for each segment of three tensors, and return the first's address."""
    for number in range(len(parts)):
        part, first = parts[number], bounds[number]
        part.keys, part.rows, part.values = keys + 8 * first, rows + 8 * first, values
        part.size = bounds[number + 1] - first
        values += 4 * dims[number] * part.size
    return address_of(parts)


@kernel
def fill_updates(
    updates: np.ndarray,
    bounds: np.ndarray,
    tables: np.ndarray,
    gradients: np.ndarray,
    settings: np.ndarray,
) -> int:
    """Complete the `UPDATE` of each of `tables` and their `bounds`, and return the number of keys.

    For every table, `gradients` has the address of a `GRADIENT` or 0, and `settings` has five.
    """
    bounds[0] = 0
    for number in range(len(updates)):
        update, table, size = updates[number], tables[number], 0
        update.keys = update.rows = update.gradients = 0
        if gradients[table]:
            part = gradient_at(gradients[table])
            update.keys, update.rows, update.gradients = part.keys, part.rows, part.values
            size = part.size
        update.step, own = store_at(update.store).steps, settings[5 * table :]
        update.a, update.b, update.c, update.d, update.e = own[0], own[1], own[2], own[3], own[4]
        bounds[number + 1] = bounds[number] + size
    return bounds[len(updates)]
