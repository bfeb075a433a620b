"""Writing and reading the files of one table, whatever its columns are."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from embedloom.checkpoint.files import File
from embedloom.checkpoint.manifest import SLOT, Part, StoredColumns
from embedloom.checkpoint.tensors import Pieces, TensorFile, write_tensors
from embedloom.tables import NUM_BUCKETS

ALL_BUCKETS = range(NUM_BUCKETS)
_OFFSETS = "bucket_offsets"
_BATCH_BYTES = 8 << 20


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def file_name(stem: str, buckets: range, kind: str) -> str:
    return f"{stem}-{buckets[0]:04d}-{buckets[-1]:04d}-{kind}.safetensors"


def write_part(
    root: Path, stem: str, buckets: range, sizes: np.ndarray, columns: Mapping[str, Pieces]
) -> Part:
    """Write columns that are ordered by bucket. `sizes` counts the keys in each of `buckets`."""
    offsets = torch.from_numpy(np.concatenate([[0], np.cumsum(sizes)]))
    rows = {name: column for name, column in columns.items() if not name.startswith(SLOT)}
    slots = {name: column for name, column in columns.items() if name.startswith(SLOT)}
    rows[_OFFSETS] = Pieces.of(offsets)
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
    """Chosen columns of a stored table, in a range of buckets. Verify `files` before reading."""

    root: Path
    table: StoredColumns
    columns: Collection[str]
    buckets: range = ALL_BUCKETS

    def files(self) -> list[File]:
        return [file for part in self._parts() for file in self._files_of(part)]

    def spans(self) -> Iterator[Span]:
        for part in self._parts():
            with TensorFile(self.root / part.rows.path) as file:
                offsets = file.read(_OFFSETS)
            wanted, first = overlap(part.buckets, self.buckets), part.buckets.start
            yield Span(part, range(offsets[wanted.start - first], offsets[wanted.stop - first]))

    @contextlib.contextmanager
    def open(self, part: Part) -> Iterator[dict[str, TensorFile]]:
        """The file that holds each column."""
        with contextlib.ExitStack() as stack:
            paths = [self.root / file.path for file in self._files_of(part)]
            files = [stack.enter_context(TensorFile(path)) for path in paths]
            yield {name: files[name.startswith(SLOT)] for name in self.columns}

    def batches(self) -> Iterator[dict[str, Tensor]]:
        """All the rows, a few megabytes at a time, in order of bucket."""
        entries = {name: self.table.columns[name] for name in self.columns}
        step = max(1, _BATCH_BYTES // sum(entry.nbytes for entry in entries.values()))
        for span in self.spans():
            with self.open(span.part) as files:
                for start in span.rows[::step]:
                    length = min(step, span.rows.stop - start)
                    batch = {name: entry.empty(length) for name, entry in entries.items()}
                    for name, values in batch.items():
                        files[name].read_into(name, start, values)
                    yield batch

    def _parts(self) -> list[Part]:
        return [part for part in self.table.parts if overlap(part.buckets, self.buckets)]

    def _files_of(self, part: Part) -> list[File]:
        if part.slots and any(name.startswith(SLOT) for name in self.columns):
            return [part.rows, part.slots]
        return [part.rows]
