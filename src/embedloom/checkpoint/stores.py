"""Streams a live hash table's columns to shards and back, through buffers of bounded size."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from embedloom.checkpoint import shards
from embedloom.checkpoint.format import Shard
from embedloom.checkpoint.shards import Columns, TableReader, in_threads, split_buckets, write_shard
from embedloom.checkpoint.tensors import StreamedTensor, TensorFile, TensorSpec
from embedloom.errors import InputError
from embedloom.kernels import CPU
from embedloom.kernels.cpu.stored import count_buckets, sort_by_bucket
from embedloom.kernels.layout import NO_ROW
from embedloom.kernels.plans import lengths_to_offsets
from embedloom.storage import CHUNK_BYTES, verify_checksums
from embedloom.tables import NUM_BUCKETS, HashTable, PagedColumn, Table, eviction
from embedloom.tables.snapshots import Column

# So many row numbers are held at once. A larger table has its keys read once for each such batch.
_SORT_ROWS = 16 << 20
_SCAN_ROWS = 1 << 16
# For more elements than this, torch would start a team of threads in each of ours.
_APPENDED_ROWS = 32_000
# Each copy to or from a GPU costs a wait, so there are fewer of them.
_GPU_CHUNK_BYTES = 8 << 20


class _ShardRows(NamedTuple):
    """The row numbers that go into one shard, and how many of them each of its buckets has."""

    buckets: range
    sizes: np.ndarray
    rows: np.ndarray


class RowsToSave(NamedTuple):
    """A hash table's rows, as they are or in a snapshot.

    Attributes:
        columns: Their values, optimizer slots included.
        size: The number of rows.
        chosen: A mask of the only rows to write.
        release: Called with the numbers of rows that have been written.
    """

    columns: Mapping[str, Column]
    size: int
    chosen: np.ndarray | None = None
    release: Callable[[np.ndarray], None] = lambda rows: None


def spec_of(column: Column) -> TensorSpec:
    return TensorSpec(column.dtype, tuple(column.shape))


def save_rows(
    root: Path, stem: str, rows: RowsToSave, buckets: range, threads: int = 0
) -> list[Shard]:
    """Write rows as shards, and return their entries for the manifest.

    Args:
        root: The checkpoint's folder.
        stem: What the files' paths start with, relative to `root`.
        rows: What to write.
        buckets: The buckets that this rank owns.
        threads: How many shards to write at once, as for `in_threads`.
    """
    columns = rows.columns

    def write(shard: _ShardRows) -> Shard:
        tensors = {
            name: StreamedTensor(
                column.dtype,
                (len(shard.rows), *column.shape),
                functools.partial(_gather, column, shard.rows),
            )
            for name, column in columns.items()
        }
        written = write_shard(root, stem, shard.buckets, shard.sizes, tensors)
        rows.release(shard.rows)
        return written

    def keys_of(numbers: np.ndarray) -> np.ndarray:
        return columns["key"].gather(torch.from_numpy(numbers)).numpy()

    row_bytes = sum(spec_of(column).nbytes for column in columns.values())
    batches = _plan_shards(keys_of, rows.size, buckets, row_bytes, rows.chosen)
    return [shard for batch in batches for shard in in_threads(write, batch, threads)]


def save_keys(root: Path, stem: str, keys: Tensor, buckets: range) -> list[Shard]:
    """As `save_rows`, for shards that hold only keys."""

    def write(shard: _ShardRows) -> Shard:
        ordered = StreamedTensor.of(torch.from_numpy(keys.numpy()[shard.rows]))
        return write_shard(root, stem, shard.buckets, shard.sizes, {"key": ordered})

    batches = _plan_shards(keys.numpy().take, len(keys), buckets, keys.itemsize)
    return [write(shard) for batch in batches for shard in batch]


def _plan_shards(
    keys_of: Callable[[np.ndarray], np.ndarray],
    num_keys: int,
    buckets: range,
    row_bytes: int,
    chosen: np.ndarray | None = None,
) -> Iterator[list[_ShardRows]]:
    """Sort all rows, or those under the mask `chosen`, into shards. Batches share their memory."""

    def scan() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, num_keys, _SCAN_ROWS):
            stop = min(start + _SCAN_ROWS, num_keys)
            numbers = np.arange(start, stop)
            if len(numbers := numbers if chosen is None else numbers[chosen[start:stop]]):
                yield keys_of(numbers), numbers

    sizes = np.zeros(NUM_BUCKETS, np.int64)
    for keys, _ in scan():
        count_buckets(keys, sizes)
    starts = lengths_to_offsets(sizes)
    if not starts[-1]:
        return
    assert starts[buckets.stop] - starts[buckets.start] == starts[-1], "a key is on the wrong rank"
    batches = list(split_buckets(buckets, starts, _SORT_ROWS))
    longest = max(starts[batch.stop] - starts[batch.start] for batch in batches)
    rows = np.empty(longest, np.uint32 if num_keys < 2**32 else np.int64)
    for batch in batches:
        places = starts - starts[batch.start]
        cursors = places[batch.start : batch.stop].copy()
        for keys, numbers in scan():
            sort_by_bucket(keys, numbers, batch.start, cursors, rows)
        yield [
            _ShardRows(run, sizes[run.start : run.stop], rows[places[run.start] : places[run.stop]])
            for run in split_buckets(batch, starts, shards.SHARD_BYTES // row_bytes)
        ]


def _gather(column: Column, rows: np.ndarray) -> Iterator[Tensor]:
    buffer = _buffer(spec_of(column), column.device, len(rows))
    for start in range(0, len(rows), len(buffer)):
        chunk = torch.from_numpy(rows[start : start + len(buffer)].astype(np.int64))
        yield column.gather(chunk, out=buffer[: len(chunk)])


def fill_store(store: HashTable, columns: Mapping[str, PagedColumn], reader: TableReader) -> None:
    """Fill an empty hash table from files, and verify them. Other columns start as for new keys.

    Raises:
        InputError: A file is damaged. The hash table must then be discarded.
    """
    layers = reader.layers()
    if not store.is_tiered:
        full = layers.pop(0).written
        try:
            _fill_in_place(store, columns, full)
        except Exception:  # A damaged header can cause any error, and this names the cause.
            verify_checksums(full.root, full.files())
            raise
    for layer in layers:
        verify_checksums(reader.root, [*layer.removed.files(), *layer.written.files()])
        for batch in layer.removed.batches(_batch_bytes(store)):
            rows = store.find(batch["key"])
            store.remove(rows[rows != NO_ROW])
        for batch in layer.written.batches(_batch_bytes(store)):
            _upsert(store, columns, batch)


def fill_within_limit(
    table: Table, columns: Mapping[str, PagedColumn], reader: TableReader
) -> None:
    """As `fill_store`, but evict on the way, to keep this rank's best `max_keys` or so.

    The best keys over all ranks are among those that the ranks keep.
    """
    limit, store = table.limits.max_keys, table.store
    assert limit is not None
    verify_checksums(reader.root, reader.files())
    for batch in reader.batches(_batch_bytes(store)):
        _upsert(store, columns, batch)
        if (surplus := len(store) - limit) > limit // 4:  # Each eviction scans the table.
            eviction.evict_surplus(table, surplus)


def _batch_bytes(store: HashTable) -> int | None:
    """Small for a tiered table, so that a batch's rows stay cached until all columns are set."""
    return CHUNK_BYTES if store.is_tiered else None


def _upsert(store: HashTable, columns: Mapping[str, PagedColumn], batch: Columns) -> None:
    keys = batch["key"]
    rows = store.find(keys)
    absent = rows == NO_ROW
    rows[absent] = store.append(keys[absent])
    for name in batch.keys() - {"key"}:
        columns[name].scatter(rows, batch[name])


def _fill_in_place(
    store: HashTable, columns: Mapping[str, PagedColumn], reader: TableReader
) -> None:
    specs, spans = reader.table.columns, list(reader.spans())
    first_rows = [0, *itertools.accumulate(len(rows) for _, rows in spans)]
    store.reserve(first_rows[-1])
    # Keys enter the index shard by shard, while other threads read the rows of earlier ones.
    turns = [threading.Event() for _ in first_rows]
    turns[0].set()

    def fill(number: int) -> None:
        shard, rows = spans[number]

        def read(file: TensorFile, name: str) -> None:
            if name != "key":
                _fill_column(columns[name], first_rows[number], file, name, specs[name], rows)

        try:
            with TensorFile(reader.root / shard.rows.path) as file:
                keys = specs["key"].empty(len(rows))
                file.read_into("key", rows.start, keys)
            # They are not verified yet, and a zeroed stretch would take quadratic time to index.
            if (keys.numpy()[1:] == keys.numpy()[:-1]).any():
                raise InputError(f"{shard.rows.path} does not follow the format: it repeats a key")
            turns[number].wait()
            for some in keys.split(_APPENDED_ROWS if store.device == CPU else _SORT_ROWS):
                store.append(some)
        finally:
            turns[number].wait()
            turns[number + 1].set()
        reader.read_verifying(shard, read)

    # On a GPU, other threads would not write on this one's stream.
    in_threads(fill, range(len(spans)), 0 if store.device == CPU else 1)


def _fill_column(
    column: PagedColumn, row: int, file: TensorFile, name: str, spec: TensorSpec, rows: range
) -> None:
    if column.device == CPU and spec == spec_of(column) and column.pages.row_bytes == spec.nbytes:
        start = rows.start  # Laid out as in the file, so it is read in place.
        for view in column.pages.views(row, row + len(rows)):
            values = view.view(-1, spec.nbytes)
            file.read_into(name, start, values)
            start += len(values)
        return
    for values in _chunks(file, name, spec, rows, column.device):
        column.scatter(torch.from_numpy(np.arange(row, row + len(values))), values)
        row += len(values)


def _chunks(
    file: TensorFile, name: str, spec: TensorSpec, rows: range, device: torch.device
) -> Iterator[Tensor]:
    buffer = _buffer(spec, device, len(rows))
    for start in rows[:: len(buffer)]:
        chunk = buffer[: rows.stop - start]
        file.read_into(name, start, chunk)
        yield chunk


def _buffer(spec: TensorSpec, device: torch.device, most_rows: int) -> Tensor:
    """A buffer on the host, for a column on `device`."""
    nbytes = CHUNK_BYTES if device == CPU else _GPU_CHUNK_BYTES
    return spec.empty(max(1, min(most_rows, nbytes // spec.nbytes)))
