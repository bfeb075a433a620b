"""The report as one page, with no script and nothing to fetch."""

import functools
import math
from collections import defaultdict
from importlib import resources
from typing import Any

import jinja2

from embedloom.compare.options import STAGES
from embedloom.compare.report import charts, wording
from embedloom.compare.result import CHECKPOINT, Cell, Comparison, problem
from embedloom.errors import printable

_DECADES = 8
"""The heat map's colours run from a relative error of 1e-8 to one of 1."""
_MOST_DETAILED = 300
_MOST_ROWS = 12


def as_html(result: Comparison) -> str:
    is_checkpoint = result.cells[0].stage == CHECKPOINT
    cells = result.by_name() if is_checkpoint else result.cells
    grid: dict[str, dict[Any, Cell]] = {stage: {} for stage in STAGES}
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
        growth=charts.line_chart({s: growth[s] for s in STAGES}, logarithmic=True),
        losses=charts.line_chart(
            {"GOLDEN": result.losses[1], "TEST": result.losses[0]}, logarithmic=False
        ),
        keyed=next((cell for cell in (focus, *unequal) if cell.worst_keys), None),
        anchors={id(cell): f"cell{n}" for n, cell in enumerate(unequal[:_MOST_DETAILED])},
        most_rows=_MOST_ROWS,
    )


def _heat(cell: Cell) -> int:
    """From 0 for equal values to `_DECADES`."""
    if any(finding.is_unlike_rounding for finding in cell.differences):
        return _DECADES
    if not cell.errors.unequal:
        return 0
    return max(1, _DECADES + 1 + math.floor(math.log10(min(max(cell.norm, 1e-30), 0.5))))


def _brief(number: float, digits: int = 1) -> str:
    return f"{number:.{digits}e}".replace("e-0", "e-").replace("e+00", "") if number else "0"


def _as_text(value: Any) -> Any:
    """What the template prints. Autoescaping then keeps it from being markup."""
    return printable(value) if type(value) is str else value


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"brief": _brief, "count": "{:,}".format, "heat": _heat, "id": id}
    environment.globals |= {"charts": charts, "problem": problem, "wording": wording}
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(source)
