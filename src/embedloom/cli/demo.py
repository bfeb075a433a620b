import importlib.util
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from embedloom.cli.shared import AsJson, print_result, report
from embedloom.errors import InputError


def demo(
    live: Annotated[
        bool,
        typer.Option("--live", help="Show the loop: log, train, publish a delta, serve over HTTP."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Train on a synthetic click log, and watch AUC rise."""
    if live and importlib.util.find_spec("uvicorn") is None:
        raise InputError("--live starts a server: pip install 'embedloom[serve]'")
    print("This click log is synthetic: its users, items and clicks are made up.", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="embedloom-demo-") as name:
        (_live if live else _train)(Path(name), as_json)


def _train(folder: Path, as_json: bool) -> None:
    from embedloom import ranking
    from embedloom.ranking.synthetic import write_click_log

    train, test, out = (folder / part for part in ("train.csv", "test.csv", "run"))
    write_click_log(train, rows=204_800, seed=0)
    write_click_log(test, rows=20_000, seed=1)
    settings = ["eval.every=100", "report.page=false"]
    print_result(ranking.train(str(train), str(test), out, overrides=settings), as_json)
    print("Next, your own log: embedloom train --train PATH --out runs/first", file=sys.stderr)
    print("Or a server that learns while it serves: embedloom demo --live", file=sys.stderr)


def _live(folder: Path, as_json: bool) -> None:
    from embedloom.cli import live_demo

    result = live_demo.run(folder)
    summary = "Version {version}, with no restart: AUC {auc:.3f}, hit {hit:.2f}, flop {flop:.2f}"
    report(result, summary.format(**result), as_json)
