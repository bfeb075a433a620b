"""Draws docs/speed.svg from benchmarks/results.json, which the benchmarks' `--json` writes."""

import json
import math
import statistics
from collections.abc import Iterator
from pathlib import Path

RESULTS = Path(__file__).with_name("measured") / "zen3.json"
CHART = Path(__file__).parents[1] / "docs" / "speed.svg"

# A heading, the benchmark's name, its figure to draw, and the dims.
GROUPS = [
    ("Lookup and update, against FBGEMM", "fbgemm", "filled", (16, 64, 128)),
    ("The same at 256 rows a batch", "small", "filled", (16, 64, 128)),
    ("The same with 20 ids in each bag", "pooled", "filled", (16, 64, 128)),
    ("Raw ids, against TorchRec's managed collisions", "torchrec", "filled", (16, 64, 128)),
    ("Read-only, against F.embedding on row numbers", "read-only", "filled", (64,)),
]
COLORS = {"tuned": "#1f5fa8", "as installed": "#9ec3e8"}
WIDTH, LEFT, RIGHT, TOP, BAR = 720, 84, 56, 62, 12

Results = dict[str, dict[str, list[float]]]


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{words}</text>'


def _bar(y: int, rounds: list[float], unit: float, color: str) -> Iterator[str]:
    median, low, high = statistics.median(rounds), min(rounds), max(rounds)
    yield f'<rect x="{LEFT}" y="{y}" width="{median * unit:.0f}" height="{BAR}" fill="{color}"/>'
    whisker = f"M{LEFT + low * unit:.0f} {y + BAR // 2}H{LEFT + high * unit:.0f}"
    yield f'<path d="{whisker}" stroke="#222"/>'
    yield _text(LEFT + high * unit + 6, y + BAR - 2, f"{median:.1f}x", 'font-size="11"')


def draw(results: Results) -> str:
    groups = {
        heading: {
            dim: {kind: results[f"{name}, dim {dim}, {kind}"][figure] for kind in COLORS}
            for dim in dims
        }
        for heading, name, figure, dims in GROUPS
    }
    rows = [row for group in groups.values() for row in group.values()]
    unit = (WIDTH - LEFT - RIGHT) / math.ceil(max(max(v) for row in rows for v in row.values()))
    title = "Speed of filled Embedloom tables over their peers', on 2 CPU cores"
    parts, y = [_text(12, 22, title, 'font-size="15" font-weight="bold"')], TOP
    for x, (kind, color) in zip((12, 212), COLORS.items(), strict=True):
        parts.append(f'<rect x="{x}" y="34" width="{BAR}" height="{BAR}" fill="{color}"/>')
        parts.append(_text(x + BAR + 6, 45, f"peer's allocator {kind}"))
    for heading, group in groups.items():
        parts.append(_text(12, y + 12, heading, 'font-weight="bold"'))
        top = y = y + 20
        for dim, row in group.items():
            parts.append(_text(LEFT - 8, y + BAR + 4, f"dim {dim}", 'text-anchor="end"'))
            for kind, rounds in row.items():
                parts += _bar(y, rounds, unit, COLORS[kind])
                y += BAR
            y += 6
        parts.append(f'<path d="M{LEFT + unit:.0f} {top - 2}V{y - 4}" stroke="#d9480f"/>')
        y += 6
    parts.append(_text(LEFT + unit, y + 4, "as fast as the peer", 'text-anchor="middle"'))
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 16}" '
        'font-family="sans-serif" font-size="13" fill="#222">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(draw(json.loads(RESULTS.read_text())))
