"""A comparison for people to read: as text, and as one self-contained HTML page."""

import functools
import json
import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import jinja2

from embedloom.compare.arrays import Finding, Place
from embedloom.compare.options import STAGES
from embedloom.compare.result import CHECKPOINT, Comparison, StageResult, counted, problem
from embedloom.compare.settings import UNSET, SettingDiff
from embedloom.errors import printable
from embedloom.pages import line_chart, load_template

_MOST_SETTINGS = 40
_HEADER = ["verdict", "values", "unequal", "off", "max abs", "max rel", "max ULP", "worst"]
_DECADES = 8
"""The heat map's colours run from a relative error of 1e-8 to one of 1."""
_MOST_DETAILED = 300
_MOST_ROWS = 12


def headline(result: Comparison) -> str:
    """The verdict in one line."""
    if result.first is None:
        close = any(cell.errors.unequal for cell in result.cells)
        return f"The {result.kind} agree {'within tolerance' if close else 'exactly'}"
    return f"First difference: {where(result.first.differences[0].place)}"


def explanation(result: Comparison) -> list[str]:
    """The sentences that follow the headline."""
    first, jump = result.first, result.first_jump
    if first is None:
        values = sum(cell.errors.values for cell in result.cells)
        norm = max(cell.norm for cell in result.cells)
        size = f" The largest relative error of a stage is {norm:.1e}." if norm else ""
        return [f"Compared {counted(values, 'value')}.{size}"]

    finding, *others = first.differences
    part, trouble = finding.place.part, problem(finding)
    plain = part in (None, "weight", "key")
    lines = [f"{trouble[0].upper()}{trouble[1:]}." if plain else f"In {part}: {trouble}."]
    if keys := (result.first_difference or {})["keys"]:
        shown = (
            f"{key} ({result.id_of(key)})" if key in result.texts else str(key) for key in keys
        )
        lines.append(f"Keys: {', '.join(shown)}.")
    if others:
        lines.append(
            f"Also different in that stage: {_some(what(other.place) for other in others)}."
        )
    if first is jump:
        lines.append(f"This is a jump: {_why_a_jump(first)}.")
    else:
        lines.append(f"This is rounding drift: {_why_drift(first)}.")
        if jump:
            place = where(jump.differences[0].place)
            lines.append(f"A jump follows at {place}: {_why_a_jump(jump)}.")
        elif len(result.cells) > 1:
            largest = max(cell.norm for cell in result.cells)
            lines.append(f"No jump follows. The relative error reaches {largest:.1e}.")
    return lines


def _why_a_jump(cell: StageResult) -> str:
    if unlike := next((f for f in cell.differences if f.is_structural), None):
        cause = (
            "a NaN or an infinity"
            if unlike.errors.not_finite
            else "other keys, integers, shapes or dtypes"
        )
        return f"rounding cannot explain {cause}"
    if cell.step is None:
        return f"the relative error is {cell.norm:.1e}"
    before = f"was at most {cell.earlier_norm:.1e}" if cell.earlier_norm else "there was none"
    return f"the relative error is {cell.norm:.1e}, and until then {before}"


def _why_drift(cell: StageResult) -> str:
    return f"the precision, or earlier errors, can explain a relative error of {cell.norm:.1e}"


def when(step: int | None, stage: str) -> str:
    """Name a step and stage."""
    return stage if step is None else f"step {step}, {stage}"


def where(place: Place) -> str:
    """Name a step, stage, array and rank."""
    name = "" if place.name in (None, place.stage) else f", {place.name!r}"
    rank = "" if place.rank is None else f", rank {place.rank}"
    return when(place.step, place.stage) + name + rank


def what(place: Place) -> str:
    """Name an array within its step and stage."""
    part = "" if place.part in (None, "weight") else f" {place.part}"
    rank = "" if place.rank is None else f" (rank {place.rank})"
    return f"{'the step' if place.name is None else place.name}{part}{rank}"


def worst_of(result: Comparison, cell: StageResult, most: int) -> str:
    """The worst keys, or else the worst arrays."""
    faulty: list[Finding] = [finding for finding in cell.differences if finding.mismatch]
    words = [f"{what(finding.place)}: {finding.mismatch}" for finding in faulty[:1]]
    words += [f"{name}[{result.id_of(key)}]" for name, key in cell.worst_keys]
    words += [what(f.place) for f, worst in cell.worst if worst.key is None]
    return ", ".join(list(dict.fromkeys(words))[:most])


def setting_values(setting: SettingDiff) -> list[str]:
    """A setting's value in each run, as text."""
    values = setting.test, setting.golden
    return [v if v == UNSET else json.dumps(v, ensure_ascii=False) for v in values]


def _some(names: Iterable[str], most: int = 4) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" * (len(listed) > most))


def as_text(result: Comparison) -> str:
    """The report as plain text."""
    return "\n".join(printable(line).rstrip() for line in _lines(result))


def _lines(result: Comparison) -> Iterator[str]:
    yield headline(result)
    yield from (f"  {line}" for line in explanation(result))
    yield from ("", f"TEST    {result.test}", f"GOLDEN  {result.golden}")
    yield from (f"Compared as {result.kind}: {result.options}", "")
    if result.cells[0].stage == CHECKPOINT:
        rows = [
            [str(cell.findings[0].place.name), *_figures(result, cell)] for cell in result.by_name()
        ]
        yield from _aligned([["name", *_HEADER], *rows], numeric=range(2, 8))
    else:
        rows = [[str(cell.step), cell.stage, *_figures(result, cell)] for cell in result.cells]
        yield from _aligned([["step", "stage", *_HEADER], *rows], numeric=range(3, 9))

    yield from ("", "Settings that differ:" if result.settings else "No setting differs.")
    first_step = result.cells[0].step
    for setting in result.settings[:_MOST_SETTINGS]:
        test, golden = setting_values(setting)
        since = "" if setting.step in (None, first_step) else f", from step {setting.step}"
        yield f"  {setting.name}: {test} in TEST, {golden} in GOLDEN{since}"
    if len(result.settings) > _MOST_SETTINGS:
        yield f"  and {len(result.settings) - _MOST_SETTINGS} more, which --json lists"
    yield from (f"Note: {note}" for note in result.notes)


def _figures(result: Comparison, cell: StageResult) -> list[str]:
    errors = cell.errors
    counts = [f"{number:,}" for number in (errors.values, errors.unequal, errors.beyond)]
    sizes = [f"{size:.1e}" if size else "0" for size in (errors.absolute, errors.relative)]
    return [cell.verdict, *counts, *sizes, f"{errors.ulp:,}", worst_of(result, cell, 2)]


def _aligned(rows: list[list[str]], numeric: range) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(
            text.rjust(width) if column in numeric else text.ljust(width)
            for column, (text, width) in enumerate(zip(row, widths, strict=True))
        )


def as_html(result: Comparison) -> str:
    """The report as one page, with no script and nothing to fetch."""
    is_checkpoint = result.cells[0].stage == CHECKPOINT
    cells = result.by_name() if is_checkpoint else result.cells
    grid: dict[str, dict[Any, StageResult]] = {stage: {} for stage in STAGES}
    growth: dict[str, dict[int, float]] = defaultdict(dict)
    for cell in cells:
        if cell.step is not None:
            grid[cell.stage][cell.step] = cell
            growth[cell.stage][cell.step] = cell.norm
    unequal = [cell for cell in cells if cell.verdict != "same"]
    unequal.sort(key=lambda cell: not cell.differences)
    focus = result.first or max(result.cells, key=lambda cell: cell.norm)
    return _template().render(
        result=result,
        is_checkpoint=is_checkpoint,
        cells=cells,
        steps=list(dict.fromkeys(cell.step for cell in cells)),
        grid={stage: row for stage, row in grid.items() if row},
        growth=line_chart({s: growth[s] for s in STAGES}, logarithmic=True),
        losses=line_chart(
            {"GOLDEN": result.losses[1], "TEST": result.losses[0]}, logarithmic=False
        ),
        keyed=next((cell for cell in (focus, *unequal) if cell.worst_keys), None),
        anchors={id(cell): f"cell{n}" for n, cell in enumerate(unequal[:_MOST_DETAILED])},
        most_rows=_MOST_ROWS,
    )


def _heat(cell: StageResult) -> int:
    """From 0 for equal values to `_DECADES`."""
    if any(finding.is_structural for finding in cell.differences):
        return _DECADES
    if not cell.errors.unequal:
        return 0
    return max(1, _DECADES + 1 + math.floor(math.log10(min(max(cell.norm, 1e-30), 0.5))))


def _brief(number: float, digits: int = 1) -> str:
    return f"{number:.{digits}e}".replace("e-0", "e-").replace("e+00", "") if number else "0"


@functools.cache
def _template() -> jinja2.Template:
    filters: dict[str, Any] = {"brief": _brief, "heat": _heat, "id": id}
    names = {"problem": problem, "report": sys.modules[__name__]}
    return load_template("compare/report.html", filters, names)
