"""Writing and reading the files of one table, whatever its columns are."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from embedloom.checkpoint.manifest import SLOT, Part, StoredColumns
from embedloom.checkpoint.ordering import runs_of, starts_of
from embedloom.checkpoint.tensors import Entry, Pieces, TensorFile, write_tensors
from embedloom.storage import File
from embedloom.tables import NUM_BUCKETS, buckets_of

Batch = dict[str, Tensor]

ALL_BUCKETS = range(NUM_BUCKETS)
KEY_ONLY = {"key": Entry(torch.int64, ())}
OFFSETS = "bucket_offsets"
_BATCH_BYTES = 8 << 20


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def rows_in(part: Part, offsets: Tensor, buckets: range) -> range:
    """The rows of a part that lie in these buckets."""
    wanted, first = overlap(part.buckets, buckets), part.buckets.start
    return range(offsets[wanted.start - first], offsets[wanted.stop - first])


def file_name(stem: str, buckets: range, kind: str) -> str:
    return f"{stem}-{buckets[0]:04d}-{buckets[-1]:04d}-{kind}.safetensors"


def write_part(
    root: Path, stem: str, buckets: range, sizes: np.ndarray, columns: Mapping[str, Pieces]
) -> Part:
    """Write columns that are ordered by bucket. `sizes` counts the keys in each of `buckets`."""
    offsets = torch.from_numpy(starts_of(sizes))
    rows = {name: column for name, column in columns.items() if not name.startswith(SLOT)}
    slots = {name: column for name, column in columns.items() if name.startswith(SLOT)}
    rows[OFFSETS] = Pieces.of(offsets)
    return Part(
        buckets,
        int(offsets[-1]),
        write_tensors(root, file_name(stem, buckets, "rows"), rows),
        write_tensors(root, file_name(stem, buckets, "slots"), slots) if slots else None,
    )


@dataclass(frozen=True)
class Span:
    """The consecutive rows of a part that lie in the buckets asked for."""

    part: Part
    rows: range


@dataclass(frozen=True)
class TableReader:
    """Chosen columns of a stored table, in a range of buckets. Verify `files` before reading.

    It sees through deltas, but for `spans` and `open`, which are for one of its `layers`.
    """

    root: Path
    table: StoredColumns
    columns: Collection[str]
    buckets: range = ALL_BUCKETS

    @property
    def row_bytes(self) -> int:
        return sum(self.table.columns[name].nbytes for name in self.columns)

    def files(self) -> list[File]:
        readers = [reader for layer in self.layers() for reader in layer]
        return [file for r in readers for part in r._parts() for file in r._files_of(part)]

    def batches(self, nbytes: int | None = None) -> Iterator[Batch]:
        """All the rows in order of bucket, `nbytes` or else a few megabytes at a time."""
        read = self._merged_batches if self.table.delta else self._own_batches
        return read(nbytes or _BATCH_BYTES)

    def layers(self) -> list["Layer"]:
        """The full save, and then each delta."""
        layers = [*self.table.bases, self.table]
        assert layers[0].delta is None, "a delta is not linked to its base"
        return [
            Layer(
                replace(self, table=StoredColumns(layer.columns, layer.parts)),
                replace(self, table=StoredColumns(KEY_ONLY, layer.removed), columns=KEY_ONLY),
            )
            for layer in layers
        ]

    def runs(self, nbytes: int) -> Iterator[range]:
        """Ranges of buckets that each hold up to `nbytes` in all layers, or else one bucket."""
        sizes = np.zeros(NUM_BUCKETS, np.int64)
        for part in (p for layer in self.layers() for reader in layer for p in reader._parts()):
            sizes[part.buckets.start : part.buckets.stop] += self._offsets(part).diff().numpy()
        return runs_of(self.buckets, starts_of(sizes), nbytes // self.row_bytes)

    def spans(self) -> Iterator[Span]:
        for part in self._parts():
            yield Span(part, rows_in(part, self._offsets(part), self.buckets))

    @contextlib.contextmanager
    def open(self, part: Part) -> Iterator[dict[str, TensorFile]]:
        """The file that holds each column."""
        with contextlib.ExitStack() as stack:
            paths = [self.root / file.path for file in self._files_of(part)]
            files = [stack.enter_context(TensorFile(path)) for path in paths]
            yield {name: files[name.startswith(SLOT)] for name in self.columns}

    def _own_batches(self, nbytes: int) -> Iterator[Batch]:
        step = max(1, nbytes // self.row_bytes)
        for span in self.spans():
            with self.open(span.part) as files:
                for start in span.rows[::step]:
                    length = min(step, span.rows.stop - start)
                    batch = {name: self.table.columns[name].empty(length) for name in self.columns}
                    for name, values in batch.items():
                        files[name].read_into(name, start, values)
                    yield batch

    def _merged_batches(self, nbytes: int) -> Iterator[Batch]:
        """A batch holds whole buckets, since a key's later versions are in the same one."""
        keyed = replace(self, columns=dict.fromkeys(["key", *self.columns]))
        for run in keyed.runs(nbytes):
            if batch := _newest_rows(replace(keyed, buckets=run).layers(), self.columns):
                yield batch

    def _offsets(self, part: Part) -> Tensor:
        with TensorFile(self.root / part.rows.path) as file:
            return file.read(OFFSETS)

    def _parts(self) -> list[Part]:
        return [part for part in self.table.parts if overlap(part.buckets, self.buckets)]

    def _files_of(self, part: Part) -> list[File]:
        if part.slots and any(name.startswith(SLOT) for name in self.columns):
            return [part.rows, part.slots]
        return [part.rows]


class Layer(NamedTuple):
    """What one save did to a table."""

    written: TableReader
    removed: TableReader


def _newest_rows(layers: list[Layer], columns: Collection[str]) -> Batch | None:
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
