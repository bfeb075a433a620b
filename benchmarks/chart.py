"""Draws docs/speed.svg from benchmarks/measured/zen3.json, which the benchmarks' `--json` fills."""

import json
import math
import statistics
from collections.abc import Iterator
from pathlib import Path

MEASURED = Path(__file__).with_name("measured") / "zen3.json"
CHART = Path(__file__).parents[1] / "docs" / "speed.svg"
PANELS = {"filled": "Tables that hold every key", "growing": "Tables that grow from empty"}


def _by_dim(case: str, *dims: int) -> dict[str, str]:
    return {f"dim {dim}": f"{case}, dim {dim}" for dim in dims or (16, 64, 128)}


# Under each heading, a row's label and its benchmark.
GROUPS = {
    "DLRM step, against TorchRec": {"fp32": "DLRM step, 8192 rows, fp32"},
    "Lookup and update, against FBGEMM": _by_dim("fbgemm"),
    "The same at 256 rows a batch": _by_dim("small"),
    "The same with 20 ids in each bag": _by_dim("pooled"),
    "Raw ids, against TorchRec's managed collisions": _by_dim("torchrec"),
    "Read-only, against F.embedding on row numbers": _by_dim("read-only", 64),
}
COLORS = {"tuned": "#1f5fa8", "as installed": "#9ec3e8"}
PANEL, LEFT, RIGHT, TOP, BAR = 440, 76, 44, 84, 12

Rounds = dict[str, list[float]]


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{words}</text>'


def _bar(x: int, y: int, rounds: list[float], unit: float, color: str) -> Iterator[str]:
    median, low, high = statistics.median(rounds), min(rounds), max(rounds)
    yield f'<rect x="{x}" y="{y}" width="{median * unit:.0f}" height="{BAR}" fill="{color}"/>'
    yield f'<path d="M{x + low * unit:.0f} {y + BAR // 2}H{x + high * unit:.0f}" stroke="#222"/>'
    yield _text(x + max(high, 1) * unit + 6, y + BAR - 2, f"{median:.1f}x", 'font-size="11"')


def _panel(x: int, rounds: Rounds, unit: float) -> tuple[list[str], int]:
    """One panel's bars, and where they end."""
    parts, y, start = [], TOP, x + LEFT
    for heading, rows in GROUPS.items():
        parts.append(_text(x + 12, y + 12, heading, 'font-weight="bold"'))
        top = y = y + 20
        for label, benchmark in rows.items():
            parts.append(_text(start - 8, y + BAR + 4, label, 'text-anchor="end"'))
            if f"{benchmark}, tuned" not in rounds:
                parts.append(_text(start + unit + 6, y + BAR + 4, "does not apply", 'fill="#777"'))
            for kind, color in COLORS.items():
                if ratios := rounds.get(f"{benchmark}, {kind}"):
                    parts += _bar(start, y, ratios, unit, color)
                y += BAR
            y += 6
        parts.append(f'<path d="M{start + unit:.0f} {top - 2}V{y - 4}" stroke="#d9480f"/>')
        y += 6
    parts.append(_text(start + unit, y + 4, "as fast as the peer", 'text-anchor="middle"'))
    return parts, y + 16


def draw(panels: dict[str, Rounds]) -> str:
    largest = max(max(ratios) for rounds in panels.values() for ratios in rounds.values())
    unit = (PANEL - LEFT - RIGHT) / math.ceil(largest)
    title = "Embedloom's speed over its peers', on 2 cores of an AMD Zen 3"
    parts = [_text(12, 22, title, 'font-size="15" font-weight="bold"')]
    for x, (kind, color) in zip((12, 212), COLORS.items(), strict=True):
        parts.append(f'<rect x="{x}" y="34" width="{BAR}" height="{BAR}" fill="{color}"/>')
        parts.append(_text(x + BAR + 6, 45, f"peer's allocator {kind}"))
    for place, (name, rounds) in enumerate(panels.items()):
        bars, height = _panel(place * PANEL, rounds, unit)
        parts += [_text(place * PANEL + 12, TOP - 8, name, 'font-size="15"'), *bars]
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{PANEL * len(panels)}" '
        f'height="{height}" font-family="sans-serif" font-size="13" fill="#222">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"])


def _ratios(kind: str) -> Rounds:
    results = json.loads(MEASURED.read_text())
    return {title: figures[kind] for title, figures in results.items() if kind in figures}


if __name__ == "__main__":
    CHART.write_text(draw({title: _ratios(kind) for kind, title in PANELS.items()}))
