"""Compares two checkpoints: tables by key, and dense weights and optimizer state by name."""

import contextlib
import dataclasses
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from embedloom.checkpoint.bundles import TensorName, leaves
from embedloom.checkpoint.format import SLOT, Bundle, StoredColumns, StoredTable
from embedloom.checkpoint.loading import open_checkpoint
from embedloom.checkpoint.shards import MappedReader, TableReader, in_threads
from embedloom.checkpoint.tensors import TensorFile, TensorSpec
from embedloom.compare.arrays import (
    Finding,
    Place,
    compare_by_key,
    form_mismatch,
    largest,
    measure,
    one_sided,
)
from embedloom.compare.options import CompareOptions
from embedloom.compare.result import CHECKPOINT, Comparison
from embedloom.compare.settings import differing, differing_options, flat_settings
from embedloom.errors import InputError
from embedloom.storage import explained, verify_checksums
from embedloom.tables import NUM_BUCKETS

PIECE_BYTES = 16 << 20
"""How much of each checkpoint is read at a time, where buckets are small enough."""
_PIECE = PIECE_BYTES // 4
_MOST_THREADS = 4
"""Each thread maps a file of both checkpoints, so this bounds the memory."""
_RUN_TEXT = re.compile(r"state\.files\..+\.(json|toml)")
"""A run stores its config and schema as bytes. They are settings, which never decide."""
_BOOKKEEPING = {"count", "last_seen"}
"""Columns that a table from another system lacks."""

Stored = tuple[Path, Mapping[str, StoredTable]]
"""A checkpoint's folder and its tables."""


def compare_checkpoints(test: Path, golden: Path, options: CompareOptions) -> Comparison:
    """Compare two checkpoints. Raises `InputError` if one is damaged or a filter does not apply."""
    if any(chosen is not None for chosen in (options.steps, options.ranks, options.stages)):
        raise InputError(
            "checkpoints have no steps, ranks or stages: they can be filtered by table"
        )
    with explained("read the checkpoint"), contextlib.ExitStack() as files:
        ours, theirs = _Checkpoint(test, files), _Checkpoint(golden, files)
        options.check_tables([*theirs.tables, *ours.tables])
        result = Comparison("checkpoints", ours.root, theirs.root, options)
        result.settings += differing(ours.settings, theirs.settings)
        result.settings += differing_options(ours.table_options(), theirs.table_options())
        result.findings += compare_tables(
            Place(None, CHECKPOINT, None),
            (ours.root, ours.tables),
            (theirs.root, theirs.tables),
            options,
            result.notes,
        )
        if options.tables is None:
            result.findings += _compare_dense(ours.arrays, theirs.arrays, options)
    return result


@dataclass(frozen=True)
class _Array:
    file: TensorFile
    name: str
    entry: TensorSpec

    def pieces(self) -> Iterator[Tensor]:
        size = math.prod(self.entry.shape)
        for start in range(0, size, _PIECE):
            values = TensorSpec(self.entry.dtype, ()).empty(min(_PIECE, size - start))
            self.file.read_into(self.name, start, values)
            yield values


_Arrays = dict[tuple[str, str], _Array]
"""By name and part."""


def _compare_dense(test: _Arrays, golden: _Arrays, options: CompareOptions) -> Iterator[Finding]:
    """All weights share a scale for `atol`, as do a slot's arrays for all parameters."""
    scales: dict[str, float] = defaultdict(float)
    for (_, part), array in golden.items():
        if array.entry.dtype.is_floating_point:
            sort = part.partition("[")[0]
            scales[sort] = max([scales[sort], *map(largest, array.pieces())])
    for name, part in {**golden, **test}:
        place = Place(None, CHECKPOINT, name, part)
        ours, theirs = test.get((name, part)), golden.get((name, part))
        if ours is None or theirs is None:
            yield one_sided(place, in_test=theirs is None)
            continue
        finding = Finding(place, mismatch=form_mismatch(ours.entry, theirs.entry, options))
        if ours.entry.shape == theirs.entry.shape:
            for number, (a, b) in enumerate(zip(ours.pieces(), theirs.pieces(), strict=True)):
                scale, start = scales[part.partition("[")[0]], number * _PIECE
                finding.errors += measure(a, b, options, scale=scale, first_index=start)
        yield finding


class _Checkpoint:
    """An open checkpoint. Tensors stay in their files, and all other values are settings."""

    def __init__(self, path: Path, files: contextlib.ExitStack) -> None:
        self.root, manifest = open_checkpoint(path)
        self.tables, self._files = manifest.tables, files
        self.settings: dict[str, Any] = {"ranks": manifest.ranks}
        self.arrays: _Arrays = {}
        for path_in, array in self._walk(manifest.dense, manifest.dense.value, "dense"):
            self.arrays[".".join(path_in), "weight"] = array
        states = _by_role(manifest.optimizers.value)
        for (role, *rest), array in self._walk(manifest.optimizers, states, "optimizers"):
            *owner, slot = (word for word in rest if word != "state")
            self.arrays[f"{role} optimizer", f"{SLOT}{slot}[{'.'.join(owner)}]"] = array
        for name, bundle in ("schedulers", manifest.schedulers), ("state", manifest.state):
            for path_in, array in self._walk(bundle, bundle.value, name):
                title = ".".join([name, *path_in])
                if _RUN_TEXT.fullmatch(title):
                    text = b"".join(piece.numpy().tobytes() for piece in array.pieces())
                    self.settings[title] = f"xxh3 {xxhash.xxh3_64_hexdigest(text)}"
                else:
                    self.arrays[title, "value"] = array

    def table_options(self) -> dict[str, dict[str, Any]]:
        return {
            name: {"seed": table.seed, "clock": table.clock, "now": table.now, **table.limits}
            for name, table in self.tables.items()
        }

    def _walk(
        self, bundle: Bundle, value: Any, title: str
    ) -> Iterator[tuple[tuple[str, ...], _Array]]:
        arrays = self._open(bundle)
        for path, leaf in leaves(value):
            if isinstance(leaf, TensorName):
                yield path, arrays[leaf]
            else:
                self.settings |= flat_settings(leaf, ".".join([title, *path]))

    def _open(self, bundle: Bundle) -> dict[str, _Array]:
        if bundle.file is None:
            return {}
        verify_checksums(self.root, [bundle.file])
        file = self._files.enter_context(TensorFile(self.root / bundle.file.path))
        return {name: _Array(file, name, entry) for name, entry in file.specs().items()}


def _by_role(optimizers: list[dict[str, Any]]) -> dict[str, Any]:
    """Name optimizers as a load pairs them: dense and sparse ones are each numbered in order."""
    roles: dict[str, Any] = {}
    for sparse, role in (False, "dense"), (True, "sparse"):
        for number, saved in enumerate(item for item in optimizers if item["sparse"] == sparse):
            name = f"{role} {number + 1}" if number else role
            roles[name] = {"class": saved["class"], "state": saved["state"]}
    return roles


def compare_tables(
    place: Place, test: Stored, golden: Stored, options: CompareOptions, notes: list[str]
) -> Iterator[Finding]:
    """Compare stored tables by key, a few buckets at a time. Adds to `notes` what is left out."""
    (test_root, ours), (golden_root, theirs) = test, golden
    for name in filter(options.wants_table, {**theirs, **ours}):
        where = dataclasses.replace(place, name=name)
        if name not in ours or name not in theirs:
            yield one_sided(where, in_test=name in ours)
            continue
        left_out = _BOOKKEEPING & (ours[name].columns.keys() ^ theirs[name].columns.keys())
        if left_out:
            notes.append("Counts and times were not compared: one side has none.")
        readers = (
            _reader(test_root, ours[name], left_out),
            _reader(golden_root, theirs[name], left_out),
        )
        yield from _compare_table(where, *readers, options)

        if like := ours[name].waiting or theirs[name].waiting:
            nothing = StoredColumns(like.columns, [])
            readers = (
                _reader(test_root, ours[name].waiting or nothing, set()),
                _reader(golden_root, theirs[name].waiting or nothing, set()),
            )
            for finding in _compare_table(where, *readers, options):
                finding.place = where.at(f"waiting.{finding.place.part}")
                yield finding


def _reader(root: Path, table: StoredColumns, left_out: set[str]) -> TableReader:
    names = [name for name in table.columns if name not in left_out]
    reader = TableReader(root, table, sorted(names, key=_BOOKKEEPING.__contains__))
    verify_checksums(root, reader.files(), contents=table.delta is not None)
    return reader


def _compare_table(
    place: Place, test: TableReader, golden: TableReader, options: CompareOptions
) -> list[Finding]:
    """A key is in the same bucket in any checkpoint, however many ranks wrote it."""
    nbytes = max(1, *(reader.table.num_keys * reader.row_bytes for reader in (test, golden)))
    pieces = _pieces([test.table, golden.table], max(1, PIECE_BYTES * NUM_BUCKETS // nbytes))
    threads = min(torch.get_num_threads(), _MOST_THREADS, math.ceil(nbytes / PIECE_BYTES))

    def compare_share(number: int) -> list[list[Finding]]:
        ours, theirs = MappedReader(test), MappedReader(golden)
        share = pieces[len(pieces) * number // threads : len(pieces) * (number + 1) // threads]
        return [compare_by_key(place, ours.read(b), theirs.read(b), options, {}) for b in share]

    with explained("read the checkpoint"):
        totals, *others = itertools.chain(*in_threads(compare_share, range(threads)))
    for findings in others:
        for total, finding in zip(totals, findings, strict=True):
            total.merge(finding)
    return totals


def _pieces(tables: list[StoredColumns], most_buckets: int) -> list[range]:
    """Ranges of buckets. None crosses from one file to the next, unless the tables are small."""
    cuts = {*range(0, NUM_BUCKETS, most_buckets), NUM_BUCKETS}
    if most_buckets < NUM_BUCKETS:
        cuts |= {shard.buckets.start for table in tables for shard in table.shards}
    return [range(start, stop) for start, stop in itertools.pairwise(sorted(cuts))]
