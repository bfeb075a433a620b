"""From another system's arrays to a checkpoint, a group of buckets at a time."""

import contextlib
import math
import tempfile
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import torch

from embedloom.checkpoint.draft import Draft
from embedloom.checkpoint.foreign import spill
from embedloom.checkpoint.foreign.sources import ForeignCheckpoint, ForeignTable, Source
from embedloom.checkpoint.manifest import MANIFEST, Manifest, StoredTable
from embedloom.checkpoint.parts import write_part
from embedloom.checkpoint.tensors import Entry, Pieces
from embedloom.errors import InputError
from embedloom.storage import explained
from embedloom.tables import NUM_BUCKETS, buckets_of, owned_buckets


def write_checkpoint(foreign: ForeignCheckpoint, out: Path) -> list[str]:
    """Convert, and return all that the user must be told."""
    notes = list(foreign.notes)
    with explained(f"import into {out}"):
        if (out / MANIFEST).exists():
            raise InputError(f"{out} already holds a checkpoint: import into a new folder")
        with contextlib.closing(Draft(out)) as draft:
            tables = {
                name: _write_table(out, f"{draft.data}/table{number}", table, notes)
                for number, (name, table) in enumerate(foreign.tables.items())
            }
            origin = {"system": foreign.system, "step": foreign.step}
            draft.commit(Manifest(draft.id, datetime.now(UTC), tables, imported_from=origin))
    return notes


def _write_table(root: Path, stem: str, table: ForeignTable, notes: list[str]) -> StoredTable:
    sources = [*table.versions, *table.joined]
    total = sum(source.nbytes for source in sources)
    groups = min(NUM_BUCKETS, math.ceil(total / spill.GROUP_BYTES))
    parts = []
    unmatched: Counter[tuple[str, str]] = Counter()
    with tempfile.TemporaryDirectory(dir=(root / stem).parent) as scratch:
        versions = [_Grouped(source, groups, Path(scratch)) for source in table.versions]
        joined = [_Grouped(source, groups, Path(scratch)) for source in table.joined]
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
                pieces = {n: Pieces.of(torch.from_numpy(v[order])) for n, v in columns.items()}
                parts.append(write_part(root, stem, buckets, sizes, pieces))
    notes += [f"{title}: {n:,} {what}" for (title, what), n in unmatched.items() if n]
    entries = {n: Entry(torch.float32, s) for source in sources for n, s in source.shapes.items()}
    return StoredTable({"key": Entry(torch.int64, ())} | entries, parts)


class _Grouped:
    """A source's records, split by bucket into as many groups as ranks would split them."""

    def __init__(self, source: Source, groups: int, scratch: Path) -> None:
        self.source = source
        self._spill = spill.Spill(scratch, source.dtype)
        for records in source.batches():
            self._spill.add((_buckets(records) * groups // NUM_BUCKETS).astype(np.int16), records)

    def pop(self, group: int) -> np.ndarray:
        """A group's records in order of key."""
        records = self._spill.pop(group)
        records = records.take(np.argsort(records["key"]))
        keys = records["key"]
        if len(repeated := keys[1:][keys[1:] == keys[:-1]]):
            raise InputError(
                f"{self.source.title} holds key {repeated[0]} more than once, "
                "so there is no telling which row is right"
            )
        return records


def _buckets(records: np.ndarray) -> np.ndarray:
    return buckets_of(torch.from_numpy(records["key"].copy())).numpy().astype(np.int64)


def _upsert(base: np.ndarray, delta: np.ndarray) -> np.ndarray:
    kept = base[~np.isin(base["key"], delta["key"], assume_unique=True)]
    return np.concatenate([kept, delta])


def _join(
    keys: np.ndarray, records: np.ndarray, source: Source, unmatched: Counter[tuple[str, str]]
) -> dict[str, np.ndarray]:
    _, here, there = np.intersect1d(keys, records["key"], assume_unique=True, return_indices=True)
    unmatched[source.title, "keys are missing from it, and get zeros"] += len(keys) - len(here)
    unmatched[source.title, "keys have no weights, and were left out"] += len(records) - len(there)
    columns = {n: np.zeros((len(keys), *shape), np.float32) for n, shape in source.shapes.items()}
    for name, values in columns.items():
        values[here] = records[name][there]
    return columns
