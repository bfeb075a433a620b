"""The sentences that the text and the page share."""

import json
from collections.abc import Iterable

from embedloom.compare.findings import Finding, Place
from embedloom.compare.result import JUMP, Cell, Comparison, counted, problem
from embedloom.compare.settings import UNSET, Setting

_KINK = 0.02


def headline(result: Comparison) -> str:
    if result.first is None:
        close = any(cell.errors.unequal for cell in result.cells)
        return f"The {result.kind} agree {'within tolerance' if close else 'exactly'}"
    return f"First difference: {where(result.first.differences[0].place)}"


def explanation(result: Comparison) -> list[str]:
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
        lines.append(f"Keys: {', '.join(map(str, keys))}.")
    if others:
        lines.append(f"Also different there: {_some(what(other.place) for other in others)}.")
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
    return lines + _kink(result)


def _why_a_jump(cell: Cell) -> str:
    if unlike := next((f for f in cell.differences if f.is_unlike_rounding), None):
        cause = "a NaN or an infinity" if unlike.errors.not_finite else "keys, integers or forms"
        return f"the difference is one of {cause}"
    if cell.step is None:
        return f"the relative error is {cell.norm:.1e}"
    before = f"at most {cell.earlier_norm:.1e}" if cell.earlier_norm else "none"
    return f"the relative error is {cell.norm:.1e}, after {before} before"


def _kink(result: Comparison) -> list[str]:
    """The first leap of the error, if that is small, in a gradient, and follows rounding."""
    for cell in result.cells:
        if any(finding.is_unlike_rounding for finding in cell.differences):
            break
        if cell.norm > JUMP * max(cell.earlier_norm, cell.errors.epsilon, result.epsilon):
            if cell.stage != "gradient" or not cell.earlier_norm or cell.norm > _KINK:
                break
            return [
                f"The gradient's error leaps to {cell.norm:.1e} in step {cell.step}. Earlier "
                "rounding can do that, by putting the input of a ReLU on the other side of zero."
            ]
    return []


def _why_drift(cell: Cell) -> str:
    return f"the precision, or earlier errors, can explain a relative error of {cell.norm:.1e}"


def when(step: int | None, stage: str) -> str:
    return stage if step is None else f"step {step}, {stage}"


def where(place: Place) -> str:
    name = "" if place.name in (None, place.stage) else f", {place.name!r}"
    rank = "" if place.rank is None else f", rank {place.rank}"
    return when(place.step, place.stage) + name + rank


def what(place: Place) -> str:
    """Within a step and stage."""
    part = "" if place.part in (None, "weight") else f" {place.part}"
    rank = "" if place.rank is None else f" (rank {place.rank})"
    return f"{'the step' if place.name is None else place.name}{part}{rank}"


def worst_of(cell: Cell, most: int) -> str:
    """The worst keys, or else the worst arrays."""
    faulty: list[Finding] = [finding for finding in cell.differences if finding.fault]
    words = [f"{what(finding.place)}: {finding.fault}" for finding in faulty[:1]]
    words += [f"{name}[{key}]" for name, key in cell.worst_keys]
    words += [what(f.place) for f, worst in cell.worst if worst.key is None]
    return ", ".join(list(dict.fromkeys(words))[:most])


def setting_values(setting: Setting) -> list[str]:
    values = setting.test, setting.golden
    return [v if v == UNSET else json.dumps(v, ensure_ascii=False) for v in values]


def _some(names: Iterable[str], most: int = 4) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" * (len(listed) > most))
