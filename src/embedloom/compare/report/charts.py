"""The geometry of a line chart. The page's template draws it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

WIDTH, HEIGHT = 520, 230
LEFT, RIGHT, TOP, BOTTOM = 58, 508, 10, 192


@dataclass(frozen=True)
class Chart:
    lines: dict[str, list[tuple[float, float]]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def line_chart(series: Mapping[str, Mapping[int, float]], *, logarithmic: bool) -> Chart | None:
    """Values by step. Those that have no place on the axis are left out, as is an empty chart."""
    points = {
        name: [
            (step, math.log10(value) if logarithmic else value)
            for step, value in sorted(values.items())
            if abs(value) < 1e300 and (value > 0 or not logarithmic)
        ]
        for name, values in series.items()
    }
    if not any(points.values()):
        return None
    steps = [step for values in series.values() for step in values]
    heights = [height for line in points.values() for _, height in line]
    first, last = min(steps), max(steps)
    levels = _ticks(min(heights), max(heights), least=1 if logarithmic else 0, count=4)

    def x(step: float) -> float:
        share = (step - first) / (last - first) if last > first else 0.5
        return round(LEFT + 10 + share * (RIGHT - LEFT - 20), 1)

    def y(height: float) -> float:
        return round(BOTTOM - (height - levels[0]) / (levels[-1] - levels[0]) * (BOTTOM - TOP), 1)

    marks = [step for step in _ticks(first, last, least=1, count=10) if first <= step <= last]
    return Chart(
        {name: [(x(s), y(h)) for s, h in line] for name, line in points.items() if line},
        [(x(step), f"{step:.0f}") for step in marks],
        [(y(level), f"1e{level:.0f}" if logarithmic else f"{level:.5g}") for level in levels],
    )


def _ticks(low: float, high: float, least: float, count: int) -> list[float]:
    """Round numbers that span the range: two at least, and about `count` intervals."""
    rough = max((high - low) / count, least, abs(high) * 1e-4 * (not least), 1e-30)
    unit = 10.0 ** math.floor(math.log10(rough))
    interval = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    start, stop = math.floor(low / interval), math.ceil(high / interval)
    return [number * interval for number in range(start, max(stop, start + 1) + 1)]
