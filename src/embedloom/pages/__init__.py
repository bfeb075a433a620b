"""What our HTML pages share. A page has no script, fetches nothing, and shows all text as text."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jinja2

from embedloom.errors import printable

_MARGIN = 10


@dataclass(frozen=True)
class Chart:
    """The coordinates of a line chart, which the macro in `charts.html` draws."""

    lines: dict[str, list[tuple[float, float]]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]

    # Its size, and the edges of its plot area.
    width, height = 520, 230
    left, right, top, bottom = 58, 508, 10, 192


def line_chart(
    series: Mapping[str, Mapping[Any, float]], *, logarithmic: bool = False, steps: bool = True
) -> Chart | None:
    """Chart some lines, without the values that the axis cannot show.

    Args:
        series: For each line, its heights by place.
        logarithmic: Whether the heights are shown by their logarithms.
        steps: Whether the places are whole numbers.

    Returns:
        The chart, or None if no value is left.
    """
    points = {
        name: [
            (place, math.log10(value) if logarithmic else value)
            for place, value in sorted(values.items())
            if abs(value) < 1e300 and (value > 0 or not logarithmic)
        ]
        for name, values in series.items()
    }
    if not any(points.values()):
        return None
    places = [place for values in series.values() for place in values]
    heights = [height for line in points.values() for _, height in line]
    first, last = min(places), max(places)
    levels = _ticks(min(heights), max(heights), least=1 if logarithmic else 0, count=4)

    def x(place: float) -> float:
        share = (place - first) / (last - first) if last > first else 0.5
        return round(Chart.left + _MARGIN + share * (Chart.right - Chart.left - 2 * _MARGIN), 1)

    def y(height: float) -> float:
        share = (height - levels[0]) / (levels[-1] - levels[0])
        return round(Chart.bottom - share * (Chart.bottom - Chart.top), 1)

    marks = [mark for mark in _ticks(first, last, least=steps, count=8) if first <= mark <= last]
    return Chart(
        {name: [(x(p), y(h)) for p, h in line] for name, line in points.items() if line},
        [(x(mark), f"{mark:.0f}" if steps else f"{mark:.5g}") for mark in marks],
        [(y(level), f"1e{level:.0f}" if logarithmic else f"{level:.5g}") for level in levels],
    )


def _ticks(low: float, high: float, least: float, count: int) -> list[float]:
    """Round numbers that span the range: two at least, and about `count` intervals."""
    rough = max((high - low) / count, least, abs(high) * 1e-4 * (not least), 1e-30)
    unit = 10.0 ** math.floor(math.log10(rough))
    interval = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    start, stop = math.floor(low / interval), math.ceil(high / interval)
    return [number * interval for number in range(start, max(stop, start + 1) + 1)]


def load_template(
    path: str, filters: Mapping[str, Callable[..., Any]], names: Mapping[str, Any]
) -> jinja2.Template:
    """Load the template at `path` within the package, with its own filters and global names."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("embedloom", ""),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"count": "{:,}".format, **filters}
    environment.globals |= names
    return environment.get_template(path)


def _as_text(value: Any) -> Any:
    """What a template prints. Autoescaping then keeps it from being markup."""
    return printable(value) if type(value) is str else value
