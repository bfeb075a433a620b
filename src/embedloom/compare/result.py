"""A whole comparison: its findings by step and stage, and what they amount to."""

import itertools
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from embedloom.compare.findings import Finding
from embedloom.compare.options import STAGES, Options
from embedloom.compare.settings import Setting
from embedloom.compare.values import MOST_WORST, Errors, Worst

CHECKPOINT = "checkpoint"
"""The only stage when two checkpoints are compared."""
JUMP = 30
"""An error is a jump if it is this many times any earlier one, and the precision's epsilon."""

Verdict = Literal["same", "close", "drift", "jump", "after jump"]


@dataclass
class Cell:
    """One stage of one step."""

    step: int | None
    stage: str
    findings: list[Finding]
    verdict: Verdict = "same"
    earlier_norm: float = 0.0
    """The largest `norm` of the cells before it."""

    @cached_property
    def errors(self) -> Errors:
        total = Errors()
        for finding in self.findings:
            total += finding.errors
        return total

    @cached_property
    def norm(self) -> float:
        """The relative error of whichever is furthest off: rows, dense weights or a slot."""
        pools: dict[Any, Errors] = defaultdict(Errors)
        for finding in self.findings:
            pools[finding.by_key, finding.place.part] += finding.errors
        return max(errors.norm for errors in pools.values())

    @cached_property
    def differences(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.differs]

    @property
    def strays(self) -> int:
        return sum(finding.strays for finding in self.findings)

    @cached_property
    def worst(self) -> list[tuple[Finding, Worst]]:
        pairs = [(finding, worst) for finding in self.findings for worst in finding.errors.worst]
        return sorted(pairs, key=lambda pair: pair[1].order)

    @cached_property
    def worst_keys(self) -> list[tuple[str | None, int]]:
        """Tables and keys: those on one side only, then those that are furthest off."""
        strays = [
            (finding.place.name, key)
            for finding in self.findings
            for key in finding.only_test.lowest + finding.only_golden.lowest
        ]
        off = [
            (finding.place.name, worst.key)
            for finding, worst in self.worst
            if worst.key is not None and (worst.beyond or not self.differences)
        ]
        return list(dict.fromkeys(strays + off))[:MOST_WORST]


@dataclass
class Comparison:
    kind: Literal["recordings", "checkpoints", "Ascend dumps"]
    test: Path
    golden: Path
    options: Options
    findings: list[Finding] = field(default_factory=list)
    settings: list[Setting] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What was left out, and anything else that the user must be told."""
    losses: tuple[dict[int, float], dict[int, float]] = field(default_factory=lambda: ({}, {}))
    epsilon: float = 0.0
    """Of the coarsest precision that a run computed in, if its arrays do not show it."""

    @property
    def equal(self) -> bool:
        return self.first is None

    @cached_property
    def cells(self) -> list[Cell]:
        """In causal order."""

        def position(finding: Finding) -> tuple[int, int]:
            return finding.place.step or 0, (*STAGES, CHECKPOINT).index(finding.place.stage)

        groups = itertools.groupby(sorted(self.findings, key=position), position)
        lists = (list(findings) for _, findings in groups)
        cells = [Cell(found[0].place.step, found[0].place.stage, found) for found in lists]
        _judge(cells, self.epsilon)
        return cells

    def by_name(self) -> list[Cell]:
        """A cell for each table and weight, since checkpoints have no stages to tell apart."""
        groups = itertools.groupby(self.findings, lambda finding: finding.place.name)
        cells = [Cell(None, CHECKPOINT, list(findings)) for _, findings in groups]
        for cell in cells:
            _judge([cell], self.epsilon)
        return cells

    @property
    def first(self) -> Cell | None:
        return next((cell for cell in self.cells if cell.differences), None)

    @property
    def first_jump(self) -> Cell | None:
        return next((cell for cell in self.cells if cell.verdict == "jump"), None)

    @property
    def first_difference(self) -> dict[str, Any] | None:
        """`step`, `stage`, `name`, `part`, `rank`, `keys`, `verdict` and `problem`."""
        if (cell := self.first) is None:
            return None
        finding = cell.differences[0]
        same_name = [other for other in cell.differences if other.place.name == finding.place.name]
        keys = [key for _, key in Cell(cell.step, cell.stage, same_name).worst_keys]
        found = {"keys": keys, "verdict": cell.verdict, "problem": problem(finding)}
        return asdict(finding.place) | found

    def to_json(self) -> dict[str, Any]:
        return {
            "equal": self.equal,
            "first_difference": self.first_difference,
            "kind": self.kind,
            "test": str(self.test),
            "golden": str(self.golden),
            "stages": [_cell_json(cell) for cell in self.cells],
            "settings": [asdict(setting) for setting in self.settings],
            "notes": self.notes,
        }


def _judge(cells: list[Cell], epsilon: float) -> None:
    earlier, jumped = 0.0, False
    for cell in cells:
        epsilon = max(epsilon, cell.errors.epsilon)
        unlike_rounding = any(finding.is_unlike_rounding for finding in cell.differences)
        if not cell.differences:
            cell.verdict = "close" if cell.errors.unequal else "same"
        elif jumped:
            cell.verdict = "after jump"
        elif unlike_rounding or cell.norm > JUMP * max(earlier, epsilon):
            cell.verdict, jumped = "jump", True
        else:
            cell.verdict = "drift"
        cell.earlier_norm, earlier = earlier, max(earlier, cell.norm)


def problem(finding: Finding) -> str:
    """What is wrong, in a few words."""
    errors = finding.errors
    words = [finding.fault] if finding.fault else []
    for side, strays in ("TEST", finding.only_test), ("GOLDEN", finding.only_golden):
        if strays.count:
            words.append(f"{counted(strays.count, 'key')} only in {side}")
    if errors.beyond:
        amount = f", by up to {errors.absolute:.2g}" if errors.beyond > errors.not_finite else ""
        words.append(f"{errors.beyond:,} of {counted(errors.values, 'value')} off{amount}")
    if errors.not_finite:
        words.append(f"{errors.not_finite:,} NaN or infinite on one side")
    return "; ".join(words)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _cell_json(cell: Cell) -> dict[str, Any]:
    return {
        "step": cell.step,
        "stage": cell.stage,
        "verdict": cell.verdict,
        **_errors_json(cell.errors),
        "norm": cell.norm,
        "worst_keys": [{"name": name, "key": key} for name, key in cell.worst_keys],
        "differences": [
            {
                "name": finding.place.name,
                "part": finding.place.part,
                "rank": finding.place.rank,
                "problem": problem(finding),
                **_errors_json(finding.errors),
                "keys_only_in_test": finding.only_test.count,
                "keys_only_in_golden": finding.only_golden.count,
            }
            for finding in cell.differences
        ],
    }


def _errors_json(errors: Errors) -> dict[str, Any]:
    return {
        "values": errors.values,
        "unequal": errors.unequal,
        "out_of_tolerance": errors.beyond,
        "max_abs": errors.absolute,
        "max_rel": errors.relative,
        "max_ulp": errors.ulp,
    }
