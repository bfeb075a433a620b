"""Writing and reading the shards of one stored table, whatever its columns are."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from embedloom.checkpoint.format import SLOT, Shard, StoredColumns
from embedloom.checkpoint.tensors import (
    StreamedTensor,
    TensorFile,
    TensorSpec,
    map_tensors,
    write_tensors,
)
from embedloom.errors import InputError
from embedloom.kernels.cpu.threads import work_alone
from embedloom.kernels.plans import lengths_to_offsets
from embedloom.storage import File, VerifyingReader
from embedloom.tables import NUM_BUCKETS, buckets_of

T = TypeVar("T")
Columns = dict[str, Tensor]
"""Some rows of a table, as a tensor for each column."""

SHARD_BYTES = 64 << 20
_BATCH_BYTES = 8 << 20
_ALL_BUCKETS = range(NUM_BUCKETS)
_KEY_ONLY = {"key": TensorSpec(torch.int64, ())}
_OFFSETS = "bucket_offsets"


def in_threads(work: Callable[[Any], T], items: Iterable[Any], threads: int = 0) -> list[T]:
    """Map in order. By default with more threads than cores, as each often waits for the disk."""
    if len(items := list(items)) < 2 or threads == 1:  # Most tables are one shard.
        return list(map(work, items))
    pool = ThreadPoolExecutor(
        threads or min(16, 2 * torch.get_num_threads()), initializer=work_alone
    )
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)


def split_buckets(buckets: range, offsets: np.ndarray, limit: int) -> Iterator[range]:
    """Split `buckets` into ranges of at most `limit` rows, or of one bucket if that has more.

    `offsets[b]` is the number of rows before bucket `b`.
    """
    start = buckets.start
    while start < buckets.stop:
        fits = int(np.searchsorted(offsets, offsets[start] + limit, side="right")) - 1
        stop = min(max(fits, start + 1), buckets.stop)
        yield range(start, stop)
        start = stop


def write_shard(
    root: Path, stem: str, buckets: range, sizes: np.ndarray, columns: Mapping[str, StreamedTensor]
) -> Shard:
    """Write one shard's files, and return its entry for the manifest. The commit syncs them.

    Args:
        root: The checkpoint's folder.
        stem: What the files' paths start with, relative to `root`.
        buckets: The buckets that the shard covers.
        sizes: The number of keys in each of those.
        columns: The rows, in order of bucket.
    """
    offsets = torch.from_numpy(lengths_to_offsets(sizes))
    rows = {name: column for name, column in columns.items() if not name.startswith(SLOT)}
    slots = {name: column for name, column in columns.items() if name.startswith(SLOT)}
    rows[_OFFSETS] = StreamedTensor.of(offsets)
    prefix = f"{stem}-{buckets[0]:04d}-{buckets[-1]:04d}"
    return Shard(
        buckets,
        int(offsets[-1]),
        write_tensors(root, f"{prefix}-rows.safetensors", rows, sync=False),
        write_tensors(root, f"{prefix}-slots.safetensors", slots, sync=False) if slots else None,
    )


@dataclass(frozen=True)
class TableReader:
    """Reads chosen columns of a stored table in a range of buckets. Verify `files` first.

    It applies deltas to their bases, except in `spans` and `open`, which are for one of `layers`.
    """

    root: Path
    table: StoredColumns
    columns: Collection[str]
    buckets: range = _ALL_BUCKETS

    @property
    def row_bytes(self) -> int:
        return sum(self.table.columns[name].nbytes for name in self.columns)

    def files(self) -> list[File]:
        """Return the files that reading will open."""
        readers = [reader for layer in self.layers() for reader in layer]
        return [file for r in readers for shard in r._shards() for file in r._files_of(shard)]

    def batches(self, nbytes: int | None = None) -> Iterator[Columns]:
        """Yield all the rows in order of bucket, `nbytes` or else a few megabytes at a time."""
        read = self._merged_batches if self.table.delta else self._own_batches
        return read(nbytes or _BATCH_BYTES)

    def layers(self) -> list["SaveLayer"]:
        """Return readers for the full save, and then for each delta."""
        layers = [*self.table.bases, self.table]
        assert layers[0].delta is None, "a delta is not linked to its base"
        return [
            SaveLayer(
                replace(self, table=StoredColumns(layer.columns, layer.shards)),
                replace(self, table=StoredColumns(_KEY_ONLY, layer.removed), columns=_KEY_ONLY),
            )
            for layer in layers
        ]

    def runs(self, nbytes: int) -> Iterator[range]:
        """Yield ranges of buckets that each hold up to `nbytes` in all layers, or one bucket."""
        sizes = np.zeros(NUM_BUCKETS, np.int64)
        for shard in (s for layer in self.layers() for reader in layer for s in reader._shards()):
            sizes[shard.buckets.start : shard.buckets.stop] += self._offsets(shard).diff().numpy()
        return split_buckets(self.buckets, lengths_to_offsets(sizes), nbytes // self.row_bytes)

    def spans(self) -> Iterator[tuple[Shard, range]]:
        """Yield each shard that overlaps the buckets, with the range of its rows that does."""
        for shard in self._shards():
            if _overlap(shard.buckets, self.buckets) == shard.buckets:
                yield shard, range(shard.num_keys)
            else:
                yield shard, _rows_in(shard, self._offsets(shard), self.buckets)

    @contextlib.contextmanager
    def open(self, shard: Shard) -> Iterator[dict[str, TensorFile]]:
        """Open a shard, and yield the file that holds each column."""
        with contextlib.ExitStack() as stack:
            paths = [self.root / file.path for file in self._files_of(shard)]
            files = [stack.enter_context(TensorFile(path)) for path in paths]
            yield {name: files[name.startswith(SLOT)] for name in self.columns}

    def read_verifying(self, shard: Shard, read: Callable[[TensorFile, str], None]) -> None:
        """Have `read(file, name)` go through each column, and verify the shard in the same pass."""
        for listed in self._files_of(shard):
            with TensorFile(source := VerifyingReader(self.root, listed)) as file:
                for name in filter(self.columns.__contains__, file.names()):
                    read(file, name)
                source.verify()

    def _own_batches(self, nbytes: int) -> Iterator[Columns]:
        step = max(1, nbytes // self.row_bytes)
        for shard, rows in self.spans():
            with self.open(shard) as files:
                for start in rows[::step]:
                    length = min(step, rows.stop - start)
                    batch = {name: self.table.columns[name].empty(length) for name in self.columns}
                    for name, values in batch.items():
                        files[name].read_into(name, start, values)
                    yield batch

    def _merged_batches(self, nbytes: int) -> Iterator[Columns]:
        """A batch holds whole buckets, since a key's later versions are in the same one."""
        keyed = replace(self, columns=dict.fromkeys(["key", *self.columns]))
        for run in keyed.runs(nbytes):
            if batch := _newest_rows(replace(keyed, buckets=run).layers(), self.columns):
                yield batch

    def _offsets(self, shard: Shard) -> Tensor:
        with TensorFile(self.root / shard.rows.path) as file:
            return file.read(_OFFSETS)

    def _shards(self) -> list[Shard]:
        return [shard for shard in self.table.shards if _overlap(shard.buckets, self.buckets)]

    def _files_of(self, shard: Shard) -> list[File]:
        if shard.slots and any(name.startswith(SLOT) for name in self.columns):
            return [shard.rows, shard.slots]
        return [shard.rows]


class SaveLayer(NamedTuple):
    """The rows that one save of a chain wrote, and the keys that it removed."""

    written: TableReader
    removed: TableReader


class MappedReader:
    """Reads rising ranges of buckets without copying them, which suits a comparison.

    One shard at a time is mapped and verified. A delta is copied, and must be verified beforehand.
    """

    def __init__(self, reader: TableReader) -> None:
        self._reader = reader
        self._shard: Shard | None = None
        self._tensors: Columns = {}

    def read(self, buckets: range) -> Columns:
        """Return all rows in these buckets."""
        table, names = self._reader.table, self._reader.columns
        if table.delta:
            batches = list(replace(self._reader, buckets=buckets).batches())
        else:
            batches = [self._rows(s, buckets) for s in table.shards if _overlap(s.buckets, buckets)]
        if len(batches) == 1:
            return batches[0]
        empty = {name: table.columns[name].empty(0) for name in names}
        return {name: torch.cat([batch[name] for batch in (empty, *batches)]) for name in names}

    def _rows(self, shard: Shard, buckets: range) -> Columns:
        if shard is not self._shard:
            self._shard, self._tensors = shard, {}
            for file in filter(None, (shard.rows, shard.slots)):
                self._tensors |= map_tensors(self._reader.root, file)
        rows = _rows_in(shard, self._tensors[_OFFSETS], buckets)
        return {name: self._tensors[name][rows.start : rows.stop] for name in self._reader.columns}


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _rows_in(shard: Shard, offsets: Tensor, buckets: range) -> range:
    wanted, first = _overlap(shard.buckets, buckets), shard.buckets.start
    rows = range(offsets[wanted.start - first], offsets[wanted.stop - first])
    if not 0 <= rows.start <= rows.stop <= shard.num_keys:
        raise InputError(f"{shard.rows.path} does not follow the format: its offsets are wrong")
    return rows


def _newest_rows(layers: list[SaveLayer], columns: Collection[str]) -> Columns | None:
    """Each key's row from the last layer that names it, unless that layer removes it."""
    written, keys, is_written = [], [], []
    for layer in reversed(layers):
        for reader in layer:
            for batch in reader.batches():
                keys.append(batch["key"].numpy())
                is_written.append(np.full(len(keys[-1]), reader is layer.written))
                written += [batch] if reader is layer.written else []
    if not written:
        return None
    has_row = np.concatenate(is_written)
    distinct, newest = np.unique(np.concatenate(keys), return_index=True)
    alive = has_row[newest]
    if not alive.any():
        return None
    buckets = buckets_of(torch.from_numpy(distinct[alive])).numpy().astype(np.int16)
    places = (np.cumsum(has_row) - 1)[newest[alive]]
    order = torch.from_numpy(places[np.argsort(buckets, kind="stable")])
    return {n: torch.cat([batch[n] for batch in written]).index_select(0, order) for n in columns}
