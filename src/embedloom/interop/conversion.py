"""What the converters of embedding tables share, in both directions.

A reader describes another system's files as a `ForeignCheckpoint`, and `import_checkpoint` sorts
their rows into a checkpoint of ours. A writer takes its rows from `open_export`, and its folder
from `replacing`.
"""

import contextlib
import math
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from embedloom import storage
from embedloom.checkpoint.format import MANIFEST, SLOT, Manifest, StoredTable, table_named
from embedloom.checkpoint.loading import open_checkpoint
from embedloom.checkpoint.shards import TableReader, write_shard
from embedloom.checkpoint.tensors import StreamedTensor, TensorSpec
from embedloom.checkpoint.writer import CheckpointWriter
from embedloom.errors import InputError, listed
from embedloom.tables import NUM_BUCKETS, buckets_of, owned_buckets

T = TypeVar("T")

GROUP_BYTES = 24 << 20
"""The target size of a spilled group. Sorting one takes a few times as much memory."""
_BATCH_BYTES = 8 << 20


@dataclass(frozen=True)
class ShardFiles:
    """One shard: keys (a file of int64, or row numbers) and a file of float32 for each column."""

    keys: Path | range
    length: int
    columns: dict[str, Path]


@dataclass(frozen=True)
class RowSource:
    """Shards that have the same columns, and among which no key may repeat."""

    title: str
    shapes: dict[str, tuple[int, ...]]
    shards: list[ShardFiles]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype([("key", "<i8"), *((n, "<f4", s) for n, s in self.shapes.items())])

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * sum(shard.length for shard in self.shards)

    def batches(self) -> Iterator[np.ndarray]:
        """All rows as structured arrays, a few megabytes at a time."""
        step = max(1, _BATCH_BYTES // self.dtype.itemsize)
        for shard in self.shards:
            for start in range(0, shard.length, step):
                rows = range(start, min(start + step, shard.length))
                records = np.empty(len(rows), self.dtype)
                if isinstance(shard.keys, range):
                    numbers = shard.keys[rows.start : rows.stop]
                    records["key"] = np.arange(numbers.start, numbers.stop, numbers.step)
                else:
                    records["key"] = _read_rows(shard.keys, "<i8", (), rows)
                for name, shape in self.shapes.items():
                    records[name] = _read_rows(shard.columns[name], "<f4", shape, rows)
                yield records


@dataclass(frozen=True)
class ForeignTable:
    """Another system's table, as raw arrays in files."""

    versions: list[RowSource]
    """A base, then deltas: each replaces or adds whole rows."""
    joined: list[RowSource] = field(default_factory=list)
    """Further columns that have key files of their own."""


@dataclass(frozen=True)
class ForeignCheckpoint:
    """The tables of one save of another system."""

    origin: dict[str, Any]
    """The `system` and the `step`. The manifest keeps it as `imported_from`."""
    tables: dict[str, ForeignTable]
    notes: list[str]
    """For the user: what was chosen for them, and what was left out."""


def _read_rows(path: Path, dtype: str, shape: tuple[int, ...], rows: range) -> np.ndarray:
    width = math.prod(shape)
    offset = rows.start * width * np.dtype(dtype).itemsize
    values = np.fromfile(path, dtype, len(rows) * width, offset=offset)
    if len(values) != len(rows) * width:
        raise InputError(f"{path} was cut off while it was being read")
    return values.reshape(len(rows), *shape)


def first_gap(numbers: set[int]) -> int | None:
    """The lowest number that is missing from what should be 0, 1, 2, ..."""
    return next((number for number in range(len(numbers)) if number not in numbers), None)


def select_tables(tables: Mapping[str, T], names: Collection[str], owner: object) -> dict[str, T]:
    """The named tables, or all if none is named. An unknown name raises `InputError`."""
    return {name: table_named(name, tables, owner) for name in names or tables}


def append(path: Path, values: np.ndarray) -> None:
    """Opening the file each time keeps any number of parts under the limit on open files."""
    with path.open("ab") as stream:
        stream.write(np.ascontiguousarray(values).reshape(-1).data)


def group_rows(groups: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each group that occurs, with the positions where it does."""
    order = np.argsort(groups, kind="stable")
    present, starts = np.unique(groups[order], return_index=True)
    return zip(present.tolist(), np.split(order, starts)[1:], strict=True)


class Spill:
    """Partitions records into groups on disk. They keep their order within a group.

    `scratch` must lie in a staged folder, so that the next run removes what a killed one left.
    """

    def __init__(self, scratch: Path, dtype: np.dtype) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        self._dtype = dtype

    def add(self, groups: np.ndarray, records: np.ndarray) -> None:
        """Append record `i` to group `groups[i]`."""
        for group, rows in group_rows(groups):
            append(self._folder / str(group), records.take(rows))

    def pop(self, group: int) -> np.ndarray:
        """Read a group's records, and delete them from the disk."""
        path = self._folder / str(group)
        if not path.exists():
            return np.empty(0, self._dtype)
        records = np.fromfile(path, self._dtype)
        path.unlink()
        return records


def import_checkpoint(foreign: ForeignCheckpoint, out: Path) -> list[str]:
    """Write another system's tables as a new checkpoint.

    Returns:
        Notes for the user.

    Raises:
        InputError: `out` holds a checkpoint, a key is repeated, or a file cannot be read.
    """
    notes = list(foreign.notes)
    with storage.explained(f"import into {out}"), CheckpointWriter(out) as writer:
        if (out / MANIFEST).exists():  # Checked under the lock: another import may have finished.
            raise InputError(f"{out} already holds a checkpoint: import into a new folder")
        tables = {
            name: _write_table(out, f"{writer.data}/table{number}", table, notes)
            for number, (name, table) in enumerate(foreign.tables.items())
        }
        writer.commit(Manifest(writer.id, datetime.now(UTC), tables, imported_from=foreign.origin))
    return notes


def _write_table(root: Path, stem: str, table: ForeignTable, notes: list[str]) -> StoredTable:
    sources = [*table.versions, *table.joined]
    total = sum(source.nbytes for source in sources)
    groups = min(NUM_BUCKETS, math.ceil(total / GROUP_BYTES))
    parts = []
    unmatched: Counter[tuple[str, str]] = Counter()
    with tempfile.TemporaryDirectory(dir=(root / stem).parent) as scratch:
        versions = [_SpilledSource(source, groups, Path(scratch)) for source in table.versions]
        joined = [_SpilledSource(source, groups, Path(scratch)) for source in table.joined]
        for group in range(groups):
            records = versions[0].pop(group)
            for delta in versions[1:]:
                records = _upsert(records, delta.pop(group))
            columns = {name: records[name] for name in records.dtype.names or ()}
            for extra in joined:
                columns |= _join(records["key"], extra.pop(group), extra.source, unmatched)
            if len(records):
                buckets, of_key = owned_buckets(group, groups), _buckets(records)
                order = np.argsort(of_key, kind="stable")
                sizes = np.bincount(of_key - buckets.start, minlength=len(buckets))
                pieces = {
                    n: StreamedTensor.of(torch.from_numpy(v[order])) for n, v in columns.items()
                }
                parts.append(write_shard(root, stem, buckets, sizes, pieces))
    notes += [f"{title}: {n:,} {what}" for (title, what), n in unmatched.items() if n]
    entries = {
        n: TensorSpec(torch.float32, s) for source in sources for n, s in source.shapes.items()
    }
    return StoredTable({"key": TensorSpec(torch.int64, ())} | entries, parts)


class _SpilledSource:
    """A source's records, spilled into groups of consecutive buckets."""

    def __init__(self, source: RowSource, groups: int, scratch: Path) -> None:
        self.source = source
        self._spill = Spill(scratch, source.dtype)
        for records in source.batches():
            self._spill.add((_buckets(records) * groups // NUM_BUCKETS).astype(np.int16), records)

    def pop(self, group: int) -> np.ndarray:
        """A group's records in order of key."""
        records = self._spill.pop(group)
        records = records.take(np.argsort(records["key"]))
        keys = records["key"]
        if len(repeated := keys[1:][keys[1:] == keys[:-1]]):
            raise InputError(f"{self.source.title} holds key {repeated[0]} more than once")
        return records


def _buckets(records: np.ndarray) -> np.ndarray:
    return buckets_of(torch.from_numpy(records["key"].copy())).numpy().astype(np.int64)


def _upsert(base: np.ndarray, delta: np.ndarray) -> np.ndarray:
    kept = base[~np.isin(base["key"], delta["key"], assume_unique=True)]
    return np.concatenate([kept, delta])


def _join(
    keys: np.ndarray, records: np.ndarray, source: RowSource, unmatched: Counter[tuple[str, str]]
) -> dict[str, np.ndarray]:
    _, here, there = np.intersect1d(keys, records["key"], assume_unique=True, return_indices=True)
    unmatched[source.title, "keys are missing from it, and get zeros"] += len(keys) - len(here)
    unmatched[source.title, "keys have no weights, and were left out"] += len(records) - len(there)
    columns = {n: np.zeros((len(keys), *shape), np.float32) for n, shape in source.shapes.items()}
    for name, values in columns.items():
        values[here] = records[name][there]
    return columns


@dataclass(frozen=True)
class OutgoingTable:
    """A table of a checkpoint, on its way to another system."""

    name: str
    file_name: str
    dim: int
    slots: list[str]
    reader: TableReader
    adamw: bool
    """Whether its Adam slots are AdamW's, which some systems name differently."""

    def batches(self) -> Iterator[dict[str, np.ndarray]]:
        """Keys, and float32 rows under `weight` and each slot's name."""
        for batch in self.reader.batches():
            keys = batch.pop("key").numpy()
            rows = {name.removeprefix(SLOT): rows.float().numpy() for name, rows in batch.items()}
            yield {"key": keys} | rows


def open_export(
    path: Path,
    names: Collection[str],
    renames: Iterable[str],
    known_slots: Collection[str],
    notes: list[str],
) -> list[OutgoingTable]:
    """Open and verify the tables to export.

    Args:
        path: A checkpoint, or a run.
        names: The tables to export, or none for all.
        renames: Texts of the form `TABLE=NAME`.
        known_slots: The slots that the other system can hold.
        notes: Gets a note on whatever is left out.

    Raises:
        InputError: The checkpoint is damaged, or a name is unknown or unusable.
    """
    root, manifest = open_checkpoint(path)
    if not manifest.tables:
        raise InputError(f"{root} holds no table")
    selected = select_tables(manifest.tables, names, root)
    new_names = {}
    for text in renames:
        name, _, new_name = text.rpartition("=")
        if name not in selected:
            raise InputError(f"--rename {text}: expected TABLE=NAME, for one of {listed(selected)}")
        new_names[name] = new_name.removesuffix(":0")
    tables, adamw = [], _adamw_tables(manifest)
    left_out: dict[str, None] = {}
    for name, table in selected.items():
        file_name = new_names.get(name, name).replace("/", "__")
        if file_name in ("", ".", "..") or "\0" in file_name:
            raise InputError(f"{file_name!r} cannot be a file's name: give another with --rename")
        slots = [s for s in table.slots if s in known_slots and table.columns[SLOT + s].shape]
        columns = ["key", "weight", *(SLOT + slot for slot in slots)]
        left_out |= {column: None for column in table.columns if column not in columns}
        reader = TableReader(root, table, columns)
        tables.append(OutgoingTable(name, file_name, table.dim, slots, reader, name in adamw))
    require_distinct(table.file_name for table in tables)
    storage.verify_checksums(root, [file for table in tables for file in table.reader.files()])
    if left_out:
        notes.append(f"the layout has no place for the columns {listed(left_out)}")
    if manifest.dense.file:
        notes.append(
            f"dense weights are not exported; they are in {root / manifest.dense.file.path}"
        )
    return tables


def _adamw_tables(manifest: Manifest) -> set[str]:
    names = set((manifest.imported_from or {}).get("adamw", ()))
    for optimizer in manifest.optimizers.value:
        if optimizer["sparse"] and optimizer["class"] == "AdamW":
            names.update(optimizer["state"]["steps"])
    return names


def require_distinct(names: Iterable[str]) -> None:
    """Raise `InputError` if two tables would be written under one name."""
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"two tables would be written as {name!r}: use --table or --rename")


@contextlib.contextmanager
def replacing(out: Path, is_stale: Callable[[str], bool] = lambda name: False) -> Iterator[Path]:
    """Lock `out`, and yield an empty folder that takes its place in one step.

    Entries of `out` are kept, unless the block writes their name or `is_stale` accepts it.
    """
    if out.exists() and out.samefile("."):  # The user's shell would be left in the old folder.
        raise InputError(f"{out} is the working folder, which cannot be replaced: name one in it")
    with (
        storage.explained(f"export to {out}"),
        storage.atomic_folder(out, replace=True, keep=lambda name: not is_stale(name)) as staged,
    ):
        yield staged
