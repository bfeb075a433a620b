"""Compares two Ascend dumps: tables by key, and everything else by rank and position."""

import contextlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch

from embedloom import storage
from embedloom.checkpoint.loading import open_checkpoint
from embedloom.compare.arrays import Finding, Place, compare_arrays, measure, one_sided
from embedloom.compare.checkpoints import Stored, compare_tables
from embedloom.compare.options import STAGES, CompareOptions
from embedloom.compare.result import Comparison
from embedloom.compare.settings import differing, flat_settings
from embedloom.compare.steps import IntRanges
from embedloom.errors import InputError
from embedloom.interop.ascend import Dump, DumpedOps, read_array
from embedloom.interop.conversion import import_checkpoint
from embedloom.interop.mxrec import read_mxrec


def compare_dumps(
    test: Path, golden: Path, options: CompareOptions, converter: Path | None
) -> Comparison:
    """Compare two dumps. Raises `InputError` if one is damaged or they cannot be paired."""
    with storage.explained("read the dump"):
        return _DumpComparer(Dump(test), Dump(golden), options, converter).run()


class _DumpComparer:
    def __init__(
        self, test: Dump, golden: Dump, options: CompareOptions, converter: Path | None
    ) -> None:
        if test.ranks != golden.ranks:
            raise InputError(
                f"{test.root} ran on {test.ranks} ranks and {golden.root} on {golden.ranks}. "
                "Dumped arrays have no keys, so the numbers of ranks must match"
            )
        if test.layout != golden.layout:
            raise InputError(
                f"one of {test.root} and {golden.root} has the older layout (03dump_op), which "
                "dumps other ops: older dumps compare only with each other"
            )
        self._dumps, self._options, self._converter = (test, golden), options, converter
        self._ranks = list(filter(options.wants_rank, range(golden.ranks)))
        self._result = Comparison("Ascend dumps", test.root, golden.root, options)
        self._known_tables = [*golden.ops, *test.ops]

    def run(self) -> Comparison:
        (test, golden), result = self._dumps, self._result
        result.settings += differing(
            flat_settings(test.settings, ""), flat_settings(golden.settings, "")
        )
        result.notes.append("The TensorFlow checkpoint of the dense weights was not compared.")
        for dump in self._dumps:
            if steps := dump.unlisted_steps:
                result.notes.append(
                    f"{dump.root} has files of steps {IntRanges.of(steps)} that were not compared, "
                    "since its precision_dump_step does not list them."
                )
        for step in filter(self._options.wants_step, sorted(test.steps | golden.steps)):
            if step in test.steps and step in golden.steps:
                result.findings += [*self._tables(step), *self._batches(step), *self._ops(step)]
            else:
                place = Place(step, min(self._options.stages or ["input"], key=STAGES.index), None)
                result.findings.append(one_sided(place, in_test=step in test.steps))
        result.findings += self._losses()
        self._options.check_tables(self._known_tables)
        return result

    def _tables(self, step: int) -> list[Finding]:
        """Compare the tables, which were saved before the step."""
        if not self._options.wants_stage("start"):
            return []
        if not any(step in dump.models for dump in self._dumps):
            self._result.notes.append(f"Neither dump has the tables of step {step}.")
        with _scratch_folder() as scratch:
            ours, theirs = (
                self._sorted_by_bucket(dump.models.get(step), scratch / name)
                for dump, name in zip(self._dumps, ("test", "golden"), strict=True)
            )
            place = Place(step, "start", None)
            return list(compare_tables(place, ours, theirs, self._options, self._result.notes))

    def _sorted_by_bucket(self, save: Path | None, scratch: Path) -> Stored:
        if save is None:
            return scratch, {}
        foreign = read_mxrec(save, without_ssd=True)
        self._known_tables += foreign.tables
        for name in [name for name in foreign.tables if not self._options.wants_table(name)]:
            del foreign.tables[name]
        notes = import_checkpoint(foreign, scratch)
        self._result.notes += [note for note in notes if "left out" in note]
        return scratch, open_checkpoint(scratch)[1].tables

    def _batches(self, step: int) -> Iterator[Finding]:
        for rank in self._ranks if self._options.wants("input") else ():
            ours, theirs = (dump.batches.get((step, rank), {}) for dump in self._dumps)
            if not ours and not theirs:
                self._result.notes.append(f"Neither dump has every rank's batch of step {step}.")
            for feature in {**theirs, **ours}:
                place = Place(step, "input", feature, rank=rank)
                if feature in ours and feature in theirs:
                    arrays = read_array(ours[feature]), read_array(theirs[feature])
                    yield compare_arrays(place, *arrays, self._options)
                else:
                    yield one_sided(place, in_test=feature in ours)

    def _ops(self, step: int) -> Iterator[Finding]:
        wanted = [
            (table, stage)
            for table in {**self._dumps[1].ops, **self._dumps[0].ops}
            for stage in ("lookup", "update")
            if self._options.wants(stage, table)
        ]
        if wanted and not any(dump.has_ops for dump in self._dumps):
            self._result.notes.append("Neither dump has ops, so no lookup or update was compared.")
            return
        for rank in self._ranks if wanted else ():
            sides = [
                (dump, DumpedOps(dump.op_folder(step, rank), dump.ops, self._converter))
                for dump in self._dumps
            ]
            for table, stage in wanted:
                place = Place(step, stage, table, rank=rank)
                ours, theirs = (o.read(table, stage) if table in d.ops else None for d, o in sides)
                if ours is not None and theirs is not None:
                    yield compare_arrays(place, ours, theirs, self._options)
                elif ours is not None or theirs is not None:
                    yield one_sided(place, in_test=theirs is None)

    def _losses(self) -> Iterator[Finding]:
        ours, theirs = (
            {
                (step, rank): loss
                for (step, rank), loss in dump.losses.items()
                if self._options.wants_step(step) and self._options.wants_rank(rank)
            }
            for dump in self._dumps
        )
        self._result.losses = _mean_by_step(ours), _mean_by_step(theirs)
        if not self._options.wants("loss"):
            return
        if not ours and not theirs:
            self._result.notes.append("Neither dump has losses.")
        for at in sorted(ours.keys() | theirs.keys()):
            place = Place(at[0], "loss", "loss", rank=at[1])
            if at in ours and at in theirs:
                a, b = (torch.tensor(side[at], dtype=torch.float64) for side in (ours, theirs))
                yield Finding(place, measure(a, b, self._options, precision=torch.float32))
            else:
                yield one_sided(place, in_test=at in ours)


@contextlib.contextmanager
def _scratch_folder() -> Iterator[Path]:
    """A locked temporary folder. Those that killed comparisons left are removed first."""
    prefix = "embedloom-compare-"
    for other in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
        with contextlib.suppress(InputError, OSError):  # It is in use, or has just gone.
            if other.lstat().st_uid == os.getuid():
                with storage.locked(other):
                    storage.remove(other)
    with tempfile.TemporaryDirectory(prefix=prefix) as name, storage.locked(Path(name), wait=True):
        yield Path(name)


def _mean_by_step(losses: dict[tuple[int, int], float]) -> dict[int, float]:
    by_step = defaultdict(list)
    for (step, _), loss in losses.items():
        by_step[step].append(loss)
    return {step: sum(terms) / len(terms) for step, terms in by_step.items()}
