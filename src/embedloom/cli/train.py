from typing import Annotated

import typer

from embedloom.cli.shared import (
    PATH_HELP,
    AsJson,
    ConfigFile,
    Items,
    NewRun,
    Overrides,
    Ranks,
    Result,
    Users,
    print_result,
    run_on_ranks,
)
from embedloom.errors import InputError

ResumeFrom = Annotated[
    int | None, typer.Option(min=0, metavar="STEP", help="Go on from this kept step.")
]
AcceptWorse = Annotated[
    bool, typer.Option("--accept-worse", help="Use the result even if it is clearly worse.")
]


def train(
    context: typer.Context,
    train_path: Annotated[
        list[str],
        typer.Option("--train", metavar="PATH", help=PATH_HELP),
    ],
    out: NewRun,
    eval_path: Annotated[
        list[str] | None,
        typer.Option("--eval", metavar="PATH", help="Without it, the end of --train is held out."),
    ] = None,
    users: Users = None,
    items: Items = None,
    config: ConfigFile = None,
    overrides: Overrides = None,
    ranks: Ranks = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the run's last sound checkpoint.")
    ] = False,
    new_data: Annotated[
        bool, typer.Option("--new-data", help="With --resume: go on with other training files.")
    ] = False,
    resume_from: ResumeFrom = None,
    accept_worse: AcceptWorse = False,
    as_json: AsJson = False,
) -> None:
    """Train a click model."""
    if new_data and not resume and resume_from is None:
        raise InputError("--new-data goes with --resume")

    def work() -> Result:
        from embedloom import ranking

        return ranking.train(
            train_path,
            eval_path,
            out,
            users=users or None,
            items=items or None,
            config_file=config,
            overrides=overrides or (),
            resume=resume,
            new_data=new_data,
            resume_from=resume_from,
            accept_worse=accept_worse,
        )

    print_result(run_on_ranks(context, ranks, work), as_json)
