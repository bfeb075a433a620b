"""Another system's table, described as raw arrays in files. Each layout comes down to this."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from embedloom.errors import InputError

_BATCH_BYTES = 8 << 20


@dataclass(frozen=True)
class Shard:
    """Keys (a file of int64, or row numbers) and a file of float32 rows for each column."""

    keys: Path | range
    length: int
    columns: dict[str, Path]


@dataclass(frozen=True)
class Source:
    """Shards that have the same columns, and among which no key may repeat."""

    title: str
    shapes: dict[str, tuple[int, ...]]
    shards: list[Shard]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype([("key", "<i8"), *((n, "<f4", s) for n, s in self.shapes.items())])

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * sum(shard.length for shard in self.shards)

    def batches(self) -> Iterator[np.ndarray]:
        step = max(1, _BATCH_BYTES // self.dtype.itemsize)
        for shard in self.shards:
            for start in range(0, shard.length, step):
                rows = range(start, min(start + step, shard.length))
                records = np.empty(len(rows), self.dtype)
                if isinstance(shard.keys, range):
                    numbers = shard.keys[rows.start : rows.stop]
                    records["key"] = np.arange(numbers.start, numbers.stop, numbers.step)
                else:
                    records["key"] = _read(shard.keys, "<i8", (), rows)
                for name, shape in self.shapes.items():
                    records[name] = _read(shard.columns[name], "<f4", shape, rows)
                yield records


@dataclass(frozen=True)
class ForeignTable:
    versions: list[Source]
    """A base, then deltas: each replaces or adds whole rows."""
    joined: list[Source] = field(default_factory=list)
    """Further columns that have key files of their own."""


@dataclass(frozen=True)
class ForeignCheckpoint:
    system: str
    step: int | None
    tables: dict[str, ForeignTable]
    notes: list[str]
    """What the user must be told: what was chosen for them, and what was left out."""


def _read(path: Path, dtype: str, shape: tuple[int, ...], rows: range) -> np.ndarray:
    width = math.prod(shape)
    offset = rows.start * width * np.dtype(dtype).itemsize
    values = np.fromfile(path, dtype, len(rows) * width, offset=offset)
    if len(values) != len(rows) * width:
        raise InputError(f"{path} was cut off while it was being read")
    return values.reshape(len(rows), *shape)


def first_gap(numbers: set[int]) -> int | None:
    """The lowest number that is missing from what should be 0, 1, 2, ..."""
    return next((number for number in range(len(numbers)) if number not in numbers), None)
