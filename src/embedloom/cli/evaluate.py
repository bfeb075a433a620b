from pathlib import Path
from typing import Annotated

import typer

from embedloom.cli.shared import AsJson, Overrides, Ranks, Result, print_result, run_on_ranks


def evaluate(
    context: typer.Context,
    run: Annotated[Path, typer.Argument(help="A run, one of its checkpoints, or an export.")],
    data: Annotated[
        list[str], typer.Option(metavar="PATH", help="A file, folder or glob. May be repeated.")
    ],
    best: Annotated[
        bool, typer.Option("--best", help="Take the best checkpoint, not the newest.")
    ] = False,
    overrides: Overrides = None,
    ranks: Ranks = None,
    as_json: AsJson = False,
) -> None:
    """Measure a trained model on labelled data."""

    def work() -> Result:
        from embedloom import ranking

        return ranking.evaluate(run, data, overrides=overrides or (), best=best)

    print_result(run_on_ranks(context, ranks, work), as_json)
