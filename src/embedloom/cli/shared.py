"""Options and steps that several commands have in common."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from embedloom.distributed.launch import is_rank, launch
from embedloom.errors import InputError

PATH_HELP = "A file, folder or glob. May be repeated."

TrainedModel = Annotated[
    Path, typer.Argument(metavar="RUN", help="A run, one of its checkpoints, an export or a store.")
]
DataPaths = Annotated[list[str], typer.Option(metavar="PATH", help=PATH_HELP)]
Best = Annotated[
    bool, typer.Option("--best", help="Take the best checkpoint, even if another is in use.")
]
NewRun = Annotated[Path, typer.Option(metavar="RUN", help="The folder for the run.")]
ConfigFile = Annotated[Path | None, typer.Option(metavar="FILE", help="A TOML config.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Set a config key. May be repeated."),
]
Ranks = Annotated[
    int | None,
    typer.Option(min=1, max=1024, metavar="N", help="Start N ranks on this machine."),
]
Users = Annotated[
    list[str] | None, typer.Option(metavar="PATH", help="A table with a row for each user.")
]
Items = Annotated[
    list[str] | None, typer.Option(metavar="PATH", help="A table with a row for each item.")
]
NewerUsers = Annotated[
    list[str] | None, typer.Option(metavar="PATH", help="Replaces the model's table of users.")
]
NewerItems = Annotated[
    list[str] | None, typer.Option(metavar="PATH", help="Replaces the model's table of items.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]

Result = dict[str, Any]


def run_on_ranks(context: typer.Context, ranks: int | None, work: Callable[[], Result]) -> Result:
    """Do the work, or have `ranks` copies of this command do it. Only rank 0 returns."""
    if not is_rank() and ranks and ranks > 1:
        raise typer.Exit(launch(ranks, ["-m", "embedloom", *context.obj]))
    if is_rank() and ranks and ranks != (started := int(os.environ["WORLD_SIZE"])):
        raise InputError(
            f"--ranks is {ranks}, but the job has {started}. Leave it out under torchrun"
        )

    from embedloom.distributed.job import joined_job

    with joined_job():
        result = work()
    if os.environ.get("RANK", "0") != "0":
        raise typer.Exit
    return result


def column_names(values: list[str] | None) -> list[str]:
    """Split a repeatable option's values at commas.

    >>> column_names(["user, item", "price,"])
    ['user', 'item', 'price']
    """
    return [name.strip() for value in values or () for name in value.split(",") if name.strip()]


def report(result: Result, text: str, as_json: bool) -> None:
    """Print a command's result to stdout, as JSON or as `text`. Nothing else goes there."""
    print(json.dumps(result) if as_json else text)


def print_result(result: Result, as_json: bool) -> None:
    """Report the result of an evaluation."""
    from embedloom.training.reports import describe_evaluation

    report(result, describe_evaluation(result), as_json)
