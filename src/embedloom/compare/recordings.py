"""Compares two recordings, one step at a time."""

from pathlib import Path

import torch

from embedloom.compare.arrays import (
    Finding,
    Place,
    compare_arrays,
    compare_by_key,
    compare_parts,
    one_sided,
)
from embedloom.compare.inputs import compare_inputs
from embedloom.compare.options import STAGES, CompareOptions
from embedloom.compare.recording.format import Recording
from embedloom.compare.recording.merge import Address, Merged, MergedStep, Parts
from embedloom.compare.result import Comparison
from embedloom.compare.settings import SettingDiff, differing, differing_options
from embedloom.compare.tolerances import Rounding, Scales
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
        is_default = not options.exact and options.rtol is None and options.atol is None
        self._rounding = Rounding(self._scales) if is_default else None
        self._settings: dict[str, SettingDiff] = {}
        self._tables: dict[str, None] = {}
        self._left_out: dict[str, None] = {}
        self._reordered: dict[str, None] = {}

    def run(self) -> Comparison:
        result, chosen = self._result, [set(run.steps) for run in self._runs]
        steps = sorted(chosen[0] | chosen[1])
        last = max(filter(self._options.wants_step, steps), default=0)
        for number in (step for step in steps if step <= last):
            if not self._options.wants_step(number):
                self._skip_step(number)
                continue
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
        result.notes += self._rounding.notes if self._rounding else []
        return result

    def _skip_step(self, number: int) -> None:
        """A step that is not compared still tells what rounding has done to later ones."""
        if self._rounding and all(number in run for run in self._runs):
            wanted = self._options.wants_rank
            self._advance(number, *(MergedStep(run.read(number), wanted) for run in self._runs))

    def _advance(self, number: int, test: MergedStep, golden: MergedStep) -> None:
        test.name_tables_like(golden)
        golden.name_tables_like(test)
        self._scales.advance(golden)
        if self._rounding:
            autocast = (step.settings.get("autocast") for step in (test, golden))
            epsilon = min(_EPSILONS.get(name or "", 0.0) for name in autocast)
            self._rounding.advance(number, test, golden, epsilon)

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
        self._advance(number, test, golden)
        for setting in (
            *differing(test.settings, golden.settings, number),
            *differing_options(test.tables, golden.tables, number),
        ):
            self._settings.setdefault(setting.name, setting)

        for address in {**golden.items, **test.items}:
            stage, kind, name = address
            if kind != "argument" and options.wants(stage, name if kind == "table" else None):
                sides = test.items.get(address), golden.items.get(address)
                self._result.findings += self._compare_item(number, address, *sides)
        if options.wants("input"):
            inputs = compare_inputs(number, test, golden, options)
            self._result.findings += inputs.findings
            self._left_out |= dict.fromkeys(inputs.left_out)
            self._reordered |= dict.fromkeys(inputs.reordered)

    def _compare_item(
        self, number: int, address: Address, test: Merged | None, golden: Merged | None
    ) -> list[Finding]:
        stage, _, name = address
        if test is None or golden is None:
            return [one_sided(Place(number, stage, name), in_test=golden is None)]
        # Ranks should agree on what they share. Where they do not, the one furthest off counts.
        outcomes = []
        for rank in test | golden:
            ours, theirs = (side.get(rank, side[None]) for side in (test, golden))
            place = Place(number, stage, name, rank=rank)
            findings = self._compare_parts(place, address, ours, theirs)
            self._allow_for_rounding(findings, place, address, ours, theirs)
            outcomes.append(findings)
        return max(outcomes, key=_badness)

    def _compare_parts(
        self, place: Place, address: Address, test: Parts, golden: Parts
    ) -> list[Finding]:
        if address[1] == "loss":
            return [compare_arrays(place, test["loss"], golden["loss"], self._options)]
        compare = compare_by_key if address[1] == "table" else compare_parts
        return compare(place, test, golden, self._options, self._scales.of(address))

    def _allow_for_rounding(
        self, findings: list[Finding], place: Place, address: Address, test: Parts, golden: Parts
    ) -> None:
        """Compare again without the errors that rounding explains, and let that decide."""
        off = [finding.place.part or "loss" for finding in findings if finding.differs]
        if not self._rounding or not off or any(finding.is_structural for finding in findings):
            return
        rest = dict(test)
        for part in off:
            explained = (test[part] - golden[part]).abs() <= self._rounding.slack(
                address, part, golden
            )
            rest[part] = torch.where(explained, golden[part].to(test[part].dtype), test[part])
        for finding, again in zip(
            findings, self._compare_parts(place, address, rest, golden), strict=True
        ):
            errors = finding.errors
            if again.errors.beyond < errors.beyond:
                errors.beyond, errors.worst = again.errors.beyond, again.errors.worst
                if place.stage != "gradient":  # Magnified noise must not make a fault seem drift.
                    errors.error_squares = again.errors.error_squares
                if not errors.beyond:
                    self._rounding.report(place.step, address)


def _badness(findings: list[Finding]) -> tuple[int, int, float]:
    return (
        sum(bool(finding.mismatch) + finding.unmatched for finding in findings),
        sum(finding.errors.beyond for finding in findings),
        max(finding.errors.absolute for finding in findings),
    )
