"""Streams a live store's columns to part files, and back."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from embedloom.checkpoint.changes import Difference
from embedloom.checkpoint.manifest import Delta, Part, StoredColumns
from embedloom.checkpoint.ordering import Cut, cut_by_bucket
from embedloom.checkpoint.parts import Batch, Span, TableReader, write_part
from embedloom.checkpoint.tensors import Entry, Pieces, TensorFile
from embedloom.checkpoint.threads import in_threads
from embedloom.kernels import CPU
from embedloom.kernels.layout import NO_ROW
from embedloom.storage import CHUNK_BYTES
from embedloom.tables import Column, Store

# Each copy to or from a GPU costs a wait, so there are fewer of them.
_GPU_CHUNK_BYTES = 8 << 20


def entry_of(column: Column) -> Entry:
    return Entry(column.dtype, tuple(column.shape))


def save_store(
    root: Path,
    stem: str,
    store: Store,
    columns: Mapping[str, Column],
    buckets: range,
    changes: Difference | None = None,
) -> StoredColumns:
    """Write every row, or only the `changes`."""
    entries = {name: entry_of(column) for name, column in columns.items()}

    def write(cut: Cut) -> Part:
        pieces = {
            name: Pieces(
                column.dtype,
                (len(cut.rows), *column.shape),
                functools.partial(_gather, column, cut.rows),
            )
            for name, column in columns.items()
        }
        return write_part(root, stem, cut.buckets, cut.sizes, pieces)

    row_bytes = sum(entry.nbytes for entry in entries.values())
    chosen = changes.changed if changes else None
    batches = cut_by_bucket(columns["key"].read, len(store), buckets, row_bytes, chosen)
    parts = [part for cuts in batches for part in in_threads(write, cuts)]
    if changes is None:
        return StoredColumns(entries, parts)
    removed = _save_keys(root, f"{stem}-removed", changes.removed, buckets)
    return StoredColumns(entries, parts, delta=Delta(removed, len(store)))


def _save_keys(root: Path, stem: str, keys: Tensor, buckets: range) -> list[Part]:
    def write(cut: Cut) -> Part:
        ordered = Pieces.of(torch.from_numpy(keys.numpy()[cut.rows]))
        return write_part(root, stem, cut.buckets, cut.sizes, {"key": ordered})

    batches = cut_by_bucket(lambda start, stop: keys[start:stop], len(keys), buckets, keys.itemsize)
    return [write(cut) for cuts in batches for cut in cuts]


def _gather(column: Column, rows: np.ndarray) -> Iterator[Tensor]:
    buffer = _buffer(entry_of(column), column.device, len(rows))
    for start in range(0, len(rows), len(buffer)):
        chunk = torch.from_numpy(rows[start : start + len(buffer)].astype(np.int64))
        yield column.gather(chunk, out=buffer[: len(chunk)])


def fill_store(store: Store, columns: Mapping[str, Column], reader: TableReader) -> None:
    """Fill an empty store from verified files. Columns that `reader` lacks stay as for new keys."""
    layers = reader.layers()
    if not store.is_tiered:
        _fill_in_place(store, columns, layers.pop(0).written)
    for layer in layers:
        for batch in layer.removed.batches(batch_bytes(store)):
            rows = store.find(batch["key"])
            store.remove(rows[rows != NO_ROW])
        for batch in layer.written.batches(batch_bytes(store)):
            put(store, columns, batch)


def batch_bytes(store: Store) -> int | None:
    """A store with tiers takes all of a batch's columns while the rows are still in its memory."""
    return CHUNK_BYTES if store.is_tiered else None


def put(store: Store, columns: Mapping[str, Column], batch: Batch) -> None:
    """Replace or add whole rows."""
    keys = batch["key"]
    rows = store.find(keys)
    absent = rows == NO_ROW
    rows[absent] = store.append(keys[absent])
    for name in batch.keys() - {"key"}:
        columns[name].scatter(rows, batch[name])


def _fill_in_place(store: Store, columns: Mapping[str, Column], reader: TableReader) -> None:
    entries = reader.table.columns
    spans = list(reader.spans())
    store.reserve(sum(len(span.rows) for span in spans))
    first_rows = []
    for span in spans:
        first_rows.append(len(store))
        with reader.open(span.part) as files:
            for keys in _chunks(files["key"], "key", entries["key"], span.rows, store.device):
                store.append(keys)

    def fill(placed: tuple[Span, int]) -> None:
        span, first_row = placed
        with reader.open(span.part) as files:
            for name in files.keys() - {"key"}:
                _fill_column(columns[name], first_row, files[name], name, entries[name], span.rows)

    if store.device == CPU:
        in_threads(fill, zip(spans, first_rows, strict=True))
    else:  # Other threads would not write on this one's stream.
        for placed in zip(spans, first_rows, strict=True):
            fill(placed)


def _fill_column(
    column: Column, row: int, file: TensorFile, name: str, entry: Entry, rows: range
) -> None:
    if (
        column.device == CPU
        and entry == entry_of(column)
        and column.pages.row_bytes == entry.nbytes
    ):
        start = rows.start  # Laid out as in the file, so it is read in place.
        for view in column.pages.views(row, row + len(rows)):
            values = view.view(-1, entry.nbytes)
            file.read_into(name, start, values)
            start += len(values)
        return
    for values in _chunks(file, name, entry, rows, column.device):
        column.scatter(torch.from_numpy(np.arange(row, row + len(values))), values)
        row += len(values)


def _chunks(
    file: TensorFile, name: str, entry: Entry, rows: range, device: torch.device
) -> Iterator[Tensor]:
    buffer = _buffer(entry, device, len(rows))
    for start in rows[:: len(buffer)]:
        chunk = buffer[: rows.stop - start]
        file.read_into(name, start, chunk)
        yield chunk


def _buffer(entry: Entry, device: torch.device, most_rows: int) -> Tensor:
    """On the host, for a column on `device`."""
    nbytes = CHUNK_BYTES if device == CPU else _GPU_CHUNK_BYTES
    return entry.empty(max(1, min(most_rows, nbytes // entry.nbytes)))
