"""Compares two recordings, one step at a time."""

import dataclasses
from pathlib import Path

import torch
from torch import Tensor

from embedloom.compare.arrays import (
    Finding,
    Place,
    compare_arrays,
    compare_by_key,
    compare_parts,
    one_sided,
)
from embedloom.compare.options import STAGES, CompareOptions
from embedloom.compare.recording.format import Recording
from embedloom.compare.recording.merge import Merged, MergedStep
from embedloom.compare.result import Comparison
from embedloom.compare.settings import SettingDiff, differing, differing_options
from embedloom.compare.tolerances import Scales
from embedloom.errors import InputError, listed

_EPSILONS = {name: torch.finfo(getattr(torch, name)).eps for name in ("bfloat16", "float16")}


def compare_recordings(test: Path, golden: Path, options: CompareOptions) -> Comparison:
    """Compare two recordings. Raises `InputError` if one is damaged or a filter does not apply."""
    return _RecordingComparer(Recording(test), Recording(golden), options).run()


class _RecordingComparer:
    def __init__(self, test: Recording, golden: Recording, options: CompareOptions) -> None:
        self._runs, self._options = (test, golden), options
        self._result = Comparison("recordings", test.root, golden.root, options)
        self._scales = Scales()
        self._settings: dict[str, SettingDiff] = {}
        self._tables: dict[str, None] = {}
        self._left_out: dict[str, None] = {}
        self._reordered: dict[str, None] = {}

    def run(self) -> Comparison:
        result, chosen = self._result, [set(run.steps) for run in self._runs]
        for number in filter(self._options.wants_step, sorted(chosen[0] | chosen[1])):
            test, golden = (self._read(side, number) for side in (0, 1))
            if test and golden:
                self._compare_step(number, test, golden)
            else:
                stage = min(self._options.stages or ["input"], key=STAGES.index)
                result.findings.append(one_sided(Place(number, stage, None), in_test=bool(test)))
        if self._tables:
            self._options.check_tables(self._tables)
        result.settings = list(self._settings.values())
        if self._left_out:
            result.notes.append(
                "The runs split a batch differently, or call the model differently, so these "
                f"arguments were not compared: {listed(self._left_out)}. Ids are compared by table."
            )
        if self._reordered:
            result.notes.append(f"Same values in another order: {listed(self._reordered)}.")
        return result

    def _read(self, side: int, number: int) -> MergedStep | None:
        run = self._runs[side]
        if number not in run:
            return None
        step = MergedStep(run.read(number), self._options.wants_rank)
        self._tables |= dict.fromkeys(step.tables)
        if loss := step.items.get(("loss", "loss", "loss")):
            self._result.losses[side][number] = loss[None]["loss"].item()
        if autocast := step.settings.get("autocast"):
            self._result.epsilon = max(self._result.epsilon, _EPSILONS.get(autocast, 0.0))
        return step

    def _compare_step(self, number: int, test: MergedStep, golden: MergedStep) -> None:
        options = self._options
        if options.ranks is not None and test.ranks != golden.ranks:
            raise InputError(
                f"step {number} ran on {len(test.ranks)} and on {len(golden.ranks)} ranks, "
                "so a rank of one run is not a rank of the other: leave out the filter for ranks"
            )
        if test.has_start != golden.has_start:
            late, other, run = (test, golden, 1) if test.has_start else (golden, test, 0)
            other.start_from(self._read(run, number - 1), like=late)
        test.name_tables_like(golden)
        golden.name_tables_like(test)
        for setting in (
            *differing(test.settings, golden.settings, number),
            *differing_options(test.tables, golden.tables, number),
        ):
            self._settings.setdefault(setting.name, setting)

        self._scales.advance(golden)
        for stage, kind, name in {**golden.items, **test.items}:
            if options.wants(stage, name if kind == "table" else None):
                sides = [step.items.get((stage, kind, name)) for step in (test, golden)]
                self._result.findings += self._compare_item(
                    Place(number, stage, name), kind, *sides
                )

    def _compare_item(
        self, place: Place, kind: str, test: Merged | None, golden: Merged | None
    ) -> list[Finding]:
        if kind == "argument":
            found = test and golden and self._compare_argument(place, test, golden)
            if not found:
                self._left_out[str(place.name)] = None
            return [found] if found else []
        if test is None or golden is None:
            return [one_sided(place, in_test=golden is None)]
        if kind == "loss":
            return [compare_arrays(place, test[None]["loss"], golden[None]["loss"], self._options)]

        # Ranks should agree on what they share. Where they do not, the one furthest off counts.
        compare = compare_by_key if kind == "table" else compare_parts
        scales, outcomes = self._scales.of((place.stage, kind, str(place.name))), []
        for rank in test | golden:
            ours, theirs = (side.get(rank, side[None]) for side in (test, golden))
            where = dataclasses.replace(place, rank=rank)
            outcomes.append(compare(where, ours, theirs, self._options, scales))
        return max(outcomes, key=_badness)

    def _compare_argument(self, place: Place, test: Merged, golden: Merged) -> Finding | None:
        """The order of the rows does not count, since it depends on how ranks share them."""
        pieces = [list(side[None].values()) for side in (test, golden)]
        same_split = len(pieces[0]) == len(pieces[1])
        ours, theirs = (_stacked(side) for side in pieces)
        # Integers may be offsets, and an argument may be the same whole for every rank.
        if not same_split and not (theirs.is_floating_point() and ours.shape == theirs.shape):
            return None
        finding = compare_arrays(place, ours, theirs, self._options)
        if finding.errors.beyond and not finding.mismatch and not theirs.is_complex():
            ours, theirs = (side.sort(0).values for side in (ours, theirs))
            in_order = compare_arrays(place, ours, theirs, self._options)
            if not in_order.differs:
                self._reordered[str(place.name)] = None
            finding = min(finding, in_order, key=lambda found: found.errors.beyond)
        return finding


def _badness(findings: list[Finding]) -> tuple[int, int, float]:
    return (
        sum(bool(finding.mismatch) + finding.unmatched for finding in findings),
        sum(finding.errors.beyond for finding in findings),
        max(finding.errors.absolute for finding in findings),
    )


def _stacked(pieces: list[Tensor]) -> Tensor:
    """Integers of any width count as the same, since torch and we take ids of either."""
    pieces = [p if p.is_floating_point() or p.is_complex() else p.long() for p in pieces]
    if len({piece.shape[1:] for piece in pieces}) == 1:
        return torch.cat(list(map(torch.atleast_1d, pieces)))
    return torch.cat([piece.flatten() for piece in pieces])
