"""Measured figures as JSON: by benchmark, each figure's value in every round."""

import argparse
import json
from pathlib import Path


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="put the figures in this file")


def record(path: Path | None, title: str, figures: dict[str, list[float]], digits: int = 3) -> None:
    """Replace one benchmark's figures, and keep the others'."""
    if path is None:
        return
    results = json.loads(path.read_text()) if path.exists() else {}
    results[title] = {name: [round(v, digits) for v in values] for name, values in figures.items()}
    lines = (f"  {json.dumps(name)}: {json.dumps(results[name])}" for name in sorted(results))
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
