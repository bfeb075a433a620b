"""The report as plain text."""

from collections.abc import Iterator

from embedloom.compare.report import wording
from embedloom.compare.result import CHECKPOINT, Cell, Comparison
from embedloom.errors import printable

_MOST_SETTINGS = 40
_HEADER = ["verdict", "values", "unequal", "off", "max abs", "max rel", "max ULP", "worst"]


def as_text(result: Comparison) -> str:
    return "\n".join(printable(line).rstrip() for line in _lines(result))


def _lines(result: Comparison) -> Iterator[str]:
    yield wording.headline(result)
    yield from (f"  {line}" for line in wording.explanation(result))
    yield from ("", f"TEST    {result.test}", f"GOLDEN  {result.golden}")
    yield from (f"Compared as {result.kind}: {result.options}", "")
    if result.cells[0].stage == CHECKPOINT:
        rows = [[str(cell.findings[0].place.name), *_figures(cell)] for cell in result.by_name()]
        yield from _aligned([["name", *_HEADER], *rows], numeric=range(2, 8))
    else:
        rows = [[str(cell.step), cell.stage, *_figures(cell)] for cell in result.cells]
        yield from _aligned([["step", "stage", *_HEADER], *rows], numeric=range(3, 9))

    yield from ("", "Settings that differ:" if result.settings else "No setting differs.")
    first_step = result.cells[0].step
    for setting in result.settings[:_MOST_SETTINGS]:
        test, golden = wording.setting_values(setting)
        since = "" if setting.step in (None, first_step) else f", from step {setting.step}"
        yield f"  {setting.name}: {test} in TEST, {golden} in GOLDEN{since}"
    if len(result.settings) > _MOST_SETTINGS:
        yield f"  and {len(result.settings) - _MOST_SETTINGS} more, which --json lists"
    yield from (f"Note: {note}" for note in result.notes)


def _figures(cell: Cell) -> list[str]:
    errors = cell.errors
    counts = [f"{number:,}" for number in (errors.values, errors.unequal, errors.beyond)]
    sizes = [f"{size:.1e}" if size else "0" for size in (errors.absolute, errors.relative)]
    return [cell.verdict, *counts, *sizes, f"{errors.ulp:,}", wording.worst_of(cell, 2)]


def _aligned(rows: list[list[str]], numeric: range) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(
            text.rjust(width) if column in numeric else text.ljust(width)
            for column, (text, width) in enumerate(zip(row, widths, strict=True))
        )
