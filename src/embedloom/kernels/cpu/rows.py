"""Creates, moves, reads and writes the rows of a store."""

from typing import Any

import numpy as np

from embedloom.kernels.cpu.encodings import store_row
from embedloom.kernels.cpu.hashing import mix64, random_24_bits, row_state
from embedloom.kernels.cpu.index import prefetch_slot, repoint
from embedloom.kernels.cpu.jit import helper
from embedloom.kernels.cpu.lanes import WIDTH, magnitude, splat, sqrt, with_sign_of
from embedloom.kernels.cpu.pointers import (
    copy_bytes,
    entry_at,
    float32s,
    int64s,
    open_pages,
    pages_at,
    prefetch,
    prefetch_bytes,
    row_address,
    rows_ahead,
    store_at,
)
from embedloom.kernels.cpu.threads import parallel
from embedloom.kernels.layout import NO_ROW, NORMAL, QUANTILE


@helper
def _draw(store: Any, state: Any, start: int) -> Any:
    value = (random_24_bits(state, start) - (2.0**23 - 0.5)) * 2.0**-23  # Uniform in (-1, 1).
    if store.distribution == NORMAL:
        t = 1.0 - sqrt(sqrt(sqrt(1.0 - magnitude(value) * store.coverage)))
        quantile = splat(0.0)
        for coefficient in QUANTILE:
            quantile = (quantile + coefficient) * t
        value = with_sign_of(quantile, value)
    return value * store.scale + store.center


@helper
def _draw_row(store: Any, key: int, row: int) -> None:
    dim, encoding, state = store.dim, store.encoding, row_state(store.seed, key)
    for j in range(0, dim, WIDTH):
        store_row(row, j, dim, encoding, _draw(store, state, j), mix64(state))


@parallel(grain=512)
def create(
    table: int,
    start: int,
    stop: int,
    stores: np.ndarray,
    row_offsets: np.ndarray,
    places: np.ndarray,
    keys: np.ndarray,
    counts: np.ndarray,
    rows: np.ndarray,
    draw_weights: bool,
) -> None:
    """Write every column of new rows. The key at `places[i]` gets row `i + row_offsets[table]`."""
    store, offset = store_at(stores[table]), row_offsets[table]
    entries = open_pages(store.entries)
    for i in range(start, stop):
        entry, place = entry_at(row_address(entries, i + offset)), np.uint64(places[i])
        entry.key, entry.count, entry.last_seen = keys[place], counts[place], store.now
        rows[place] = i + offset
    for extra in range(store.num_extras):
        header = int64s(store.extras)[extra]
        pages, fill = open_pages(header), pages_at(header).fill
        for i in range(start, stop):  # Zeros too: see `memory.touch`.
            values = float32s(row_address(pages, i + offset))
            for j in range(pages[2] // 4):
                values[j] = fill
    if draw_weights and store.weights and not store.tiered:
        weights = open_pages(store.weights)
        for i in range(start, stop):
            _draw_row(store, keys[places[i]], row_address(weights, i + offset))


@parallel(grain=512)
def draw_rows(
    _: int, start: int, stop: int, store: int, keys: np.ndarray, target: int, stride: int
) -> None:
    for i in range(start, stop):
        _draw_row(store_at(store), keys[i], target + i * stride)


@parallel(grain=1024)
def move(
    table: int, start: int, stop: int, stores: np.ndarray, sources: np.ndarray, targets: np.ndarray
) -> None:
    """Move rows, with every column, to places that are free. A table's sources end at a -1."""
    store = store_at(stores[table])
    while stop > start and sources[stop - 1] == NO_ROW:
        stop -= 1
    entries = open_pages(store.entries)
    for i in range(start, stop):
        prefetch_slot(store, entry_at(row_address(entries, sources[min(i + 16, stop - 1)])).key)
        repoint(store, entry_at(row_address(entries, sources[i])).key, sources[i], targets[i])
    for column in range(-2, store.num_extras):
        header = store.entries if column == -2 else store.weights * (not store.tiered)
        if column >= 0:
            header = int64s(store.extras)[column]
        if header:
            pages = open_pages(header)
            size, ahead = pages[2], rows_ahead(pages[2])
            for i in range(start, stop):
                prefetch_bytes(row_address(pages, targets[min(i + ahead, stop - 1)]), size)
                copy_bytes(row_address(pages, targets[i]), row_address(pages, sources[i]), size)


@parallel(grain=4096)
def locate(
    table: int, start: int, stop: int, stores: np.ndarray, rows: np.ndarray, addresses: np.ndarray
) -> None:
    """Where each row's weights are. A key without a row gets the default row."""
    store = store_at(stores[table])
    weights, default = open_pages(store.weights), store.default_row
    for i in range(start, stop):
        address = row_address(weights, max(rows[i], 0))
        addresses[i] = default if rows[i] == NO_ROW else address


@parallel(grain=2048)
def transfer(
    _: int,
    start: int,
    stop: int,
    header: int,
    offset: int,
    size: int,
    rows: np.ndarray,
    packed: int,
    stride: int,
    into_pages: bool,
) -> None:
    """Copy `size` bytes at `offset` of each row to or from the rows of an array."""
    pages, ahead = open_pages(header), rows_ahead(size)
    for i in range(start, stop):
        coming = row_address(pages, rows[min(i + ahead, stop - 1)]) + offset
        prefetch_bytes(coming, size)
        prefetch(coming + size - 1)
        stored, outside = row_address(pages, rows[i]) + offset, packed + i * stride
        if into_pages:
            copy_bytes(stored, outside, size)
        else:
            copy_bytes(outside, stored, size)


@parallel(grain=4096)
def raise_to_one(_: int, start: int, stop: int, header: int, rows: np.ndarray) -> None:
    pages = open_pages(header)
    for i in range(start, stop):
        prefetch(row_address(pages, max(rows[min(i + 16, stop - 1)], 0)))
        if rows[i] != NO_ROW:
            value = float32s(row_address(pages, rows[i]))
            value[0] = max(value[0], np.float32(1))
