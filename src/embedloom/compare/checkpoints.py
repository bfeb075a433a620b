"""Compares two checkpoints: tables by key, and dense weights and optimizer state by name."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from embedloom.checkpoint.bundles import TensorName, leaves
from embedloom.checkpoint.manifest import SLOT, Bundle
from embedloom.checkpoint.reading import open_checkpoint
from embedloom.checkpoint.tensors import Entry, TensorFile
from embedloom.compare.findings import Finding, Place, form_fault, one_sided
from embedloom.compare.options import Options
from embedloom.compare.result import CHECKPOINT, Comparison
from embedloom.compare.settings import differing, differing_options, flat_settings
from embedloom.compare.tables import PIECE_BYTES, compare_tables
from embedloom.compare.values import largest, measure
from embedloom.errors import InputError
from embedloom.storage import explained, verify_checksums

_PIECE = PIECE_BYTES // 4


def compare_checkpoints(test: Path, golden: Path, options: Options) -> Comparison:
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
    entry: Entry

    def pieces(self) -> Iterator[Tensor]:
        size = math.prod(self.entry.shape)
        for start in range(0, size, _PIECE):
            values = Entry(self.entry.dtype, ()).empty(min(_PIECE, size - start))
            self.file.read_into(self.name, start, values)
            yield values


_Arrays = dict[tuple[str, str], _Array]
"""By name and part."""


def _compare_dense(test: _Arrays, golden: _Arrays, options: Options) -> Iterator[Finding]:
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
        finding = Finding(place, fault=form_fault(ours.entry, theirs.entry, options))
        if ours.entry.shape == theirs.entry.shape:
            for number, (a, b) in enumerate(zip(ours.pieces(), theirs.pieces(), strict=True)):
                scale, start = scales[part.partition("[")[0]], number * _PIECE
                finding.errors += measure(a, b, options, scale=scale, first_index=start)
        yield finding


class _Checkpoint:
    """Tensors are left in their files, and all other values count as settings."""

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
                self.arrays[".".join([name, *path_in]), "value"] = array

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
        return {name: _Array(file, name, entry) for name, entry in file.entries().items()}


def _by_role(optimizers: list[dict[str, Any]]) -> dict[str, Any]:
    """A load pairs the dense ones up in order, and the sparse ones, so their mix does not count."""
    roles: dict[str, Any] = {}
    for sparse, role in (False, "dense"), (True, "sparse"):
        for number, saved in enumerate(item for item in optimizers if item["sparse"] == sparse):
            name = f"{role} {number + 1}" if number else role
            roles[name] = {"class": saved["class"], "state": saved["state"]}
    return roles
