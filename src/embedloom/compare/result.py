"""The result of a comparison: its findings by step and stage, and their verdicts."""

import itertools
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from embedloom.compare.arrays import MOST_WORST, ErrorStats, Finding, WorstValue
from embedloom.compare.options import STAGES, CompareOptions
from embedloom.compare.settings import SettingDiff

CHECKPOINT = "checkpoint"
"""The only stage when two checkpoints are compared."""
JUMP = 30
"""An error is a jump if it is this many times any earlier one, and the precision's epsilon."""
_LONGEST_ID = 200

Verdict = Literal["same", "close", "drift", "jump", "after jump"]


@dataclass
class StageResult:
    """One stage of one step."""

    step: int | None
    stage: str
    findings: list[Finding]
    verdict: Verdict = "same"
    earlier_norm: float = 0.0
    """The largest `norm` of the cells before it."""

    @cached_property
    def errors(self) -> ErrorStats:
        total = ErrorStats()
        for finding in self.findings:
            total += finding.errors
        return total

    @cached_property
    def norm(self) -> float:
        """The largest relative error among the rows, the dense weights and each slot."""
        pools: dict[Any, ErrorStats] = defaultdict(ErrorStats)
        for finding in self.findings:
            pools[finding.by_key, finding.place.part] += finding.errors
        return max(errors.norm for errors in pools.values())

    @cached_property
    def differences(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.differs]

    @property
    def unmatched(self) -> int:
        return sum(finding.unmatched for finding in self.findings)

    @cached_property
    def worst(self) -> list[tuple[Finding, WorstValue]]:
        pairs = [(finding, worst) for finding in self.findings for worst in finding.errors.worst]
        return sorted(pairs, key=lambda pair: pair[1].order)

    @cached_property
    def worst_keys(self) -> list[tuple[str | None, int]]:
        """Tables and keys: those on one side only, then those that are furthest off."""
        unmatched = [
            (finding.place.name, key)
            for finding in self.findings
            for key in finding.only_test.lowest + finding.only_golden.lowest
        ]
        off = [
            (finding.place.name, worst.key)
            for finding, worst in self.worst
            if worst.key is not None and (worst.beyond or not self.differences)
        ]
        return list(dict.fromkeys(unmatched + off))[:MOST_WORST]


@dataclass
class Comparison:
    """The result of `compare`."""

    kind: Literal["recordings", "checkpoints", "Ascend dumps"]
    test: Path
    golden: Path
    options: CompareOptions
    findings: list[Finding] = field(default_factory=list)
    settings: list[SettingDiff] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What was left out, and anything else that the user must be told."""
    losses: tuple[dict[int, float], dict[int, float]] = field(default_factory=lambda: ({}, {}))
    epsilon: float = 0.0
    """The machine epsilon of the coarsest autocast type, which the arrays do not show."""
    texts: dict[int, str] = field(default_factory=dict)
    """The ids behind the keys that the findings name, where either run has kept their text."""

    def named_keys(self) -> set[int]:
        """The keys that the findings name."""
        keys = {worst.key for finding in self.findings for worst in finding.errors.worst}
        for finding in self.findings:
            keys.update(finding.only_test.lowest + finding.only_golden.lowest)
        return {key for key in keys if key is not None}

    def id_of(self, key: int) -> str:
        """A key for a person to read: its text in quotes if that is known, or else its digits."""
        return repr(self.texts[key][:_LONGEST_ID]) if key in self.texts else str(key)

    @property
    def equal(self) -> bool:
        """Whether no difference was found."""
        return self.first is None

    @cached_property
    def cells(self) -> list[StageResult]:
        """The findings grouped by step and stage, in the order in which they happened."""

        def position(finding: Finding) -> tuple[int, int]:
            return finding.place.step or 0, (*STAGES, CHECKPOINT).index(finding.place.stage)

        groups = itertools.groupby(sorted(self.findings, key=position), position)
        lists = (list(findings) for _, findings in groups)
        cells = [StageResult(found[0].place.step, found[0].place.stage, found) for found in lists]
        _judge(cells, self.epsilon)
        return cells

    def by_name(self) -> list[StageResult]:
        """A cell for each table and weight, since checkpoints have no stages to tell apart."""
        groups = itertools.groupby(self.findings, lambda finding: finding.place.name)
        cells = [StageResult(None, CHECKPOINT, list(findings)) for _, findings in groups]
        for cell in cells:
            _judge([cell], self.epsilon)
        return cells

    @property
    def first(self) -> StageResult | None:
        return next((cell for cell in self.cells if cell.differences), None)

    @property
    def first_jump(self) -> StageResult | None:
        return next((cell for cell in self.cells if cell.verdict == "jump"), None)

    @property
    def first_difference(self) -> dict[str, Any] | None:
        """`step`, `stage`, `name`, `part`, `rank`, `keys`, `verdict` and `problem`.

        If any of the keys is of a text id, `texts` has the text of each, or None.
        """
        if (cell := self.first) is None:
            return None
        finding = cell.differences[0]
        same_name = [other for other in cell.differences if other.place.name == finding.place.name]
        keys = [key for _, key in StageResult(cell.step, cell.stage, same_name).worst_keys]
        found = {"keys": keys, "verdict": cell.verdict, "problem": problem(finding)}
        texts = {"texts": [*map(self.texts.get, keys)]} if self.texts.keys() & keys else {}
        return asdict(finding.place) | found | texts

    def to_json(self) -> dict[str, Any]:
        """What `embedloom compare --json` prints."""
        return {
            "equal": self.equal,
            "first_difference": self.first_difference,
            "kind": self.kind,
            "test": str(self.test),
            "golden": str(self.golden),
            "stages": [_cell_json(cell, self.texts) for cell in self.cells],
            "settings": [asdict(setting) for setting in self.settings],
            "notes": self.notes,
        }


def _judge(cells: list[StageResult], epsilon: float) -> None:
    earlier, jumped = 0.0, False
    for cell in cells:
        epsilon = max(epsilon, cell.errors.epsilon)
        structural = any(finding.is_structural for finding in cell.differences)
        if not cell.differences:
            cell.verdict = "close" if cell.errors.unequal else "same"
        elif jumped:
            cell.verdict = "after jump"
        elif structural or cell.norm > JUMP * max(earlier, epsilon):
            cell.verdict, jumped = "jump", True
        else:
            cell.verdict = "drift"
        cell.earlier_norm, earlier = earlier, max(earlier, cell.norm)


def problem(finding: Finding) -> str:
    """What is wrong, in a few words."""
    errors = finding.errors
    words = [finding.mismatch] if finding.mismatch else []
    for side, unmatched in ("TEST", finding.only_test), ("GOLDEN", finding.only_golden):
        if unmatched.count:
            words.append(f"{counted(unmatched.count, 'key')} only in {side}")
    if errors.beyond:
        amount = f", by up to {errors.absolute:.2g}" if errors.beyond > errors.not_finite else ""
        words.append(f"{errors.beyond:,} of {counted(errors.values, 'value')} off{amount}")
    if errors.not_finite:
        words.append(f"{errors.not_finite:,} NaN or infinite on one side")
    return "; ".join(words)


def counted(number: int, noun: str) -> str:
    """A number with its noun, in the singular or plural."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _cell_json(cell: StageResult, texts: dict[int, str]) -> dict[str, Any]:
    return {
        "step": cell.step,
        "stage": cell.stage,
        "verdict": cell.verdict,
        **_errors_json(cell.errors),
        "norm": cell.norm,
        "worst_keys": [
            {"name": name, "key": key} | ({"text": texts[key]} if key in texts else {})
            for name, key in cell.worst_keys
        ],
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


def _errors_json(errors: ErrorStats) -> dict[str, Any]:
    return {
        "values": errors.values,
        "unequal": errors.unequal,
        "out_of_tolerance": errors.beyond,
        "max_abs": errors.absolute,
        "max_rel": errors.relative,
        "max_ulp": errors.ulp,
    }
