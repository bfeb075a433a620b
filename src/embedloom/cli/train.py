import os
from typing import Annotated, Any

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
    follow: Annotated[
        bool,
        typer.Option(
            "--follow", help="Keep learning from a growing folder, or kafka://HOST:PORT/TOPIC."
        ),
    ] = False,
    publish: Annotated[
        str | None,
        typer.Option(metavar="STORE", help="Publish the model at the end, or as it follows."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Train a click model."""
    if new_data and not resume and resume_from is None:
        raise InputError("--new-data goes with --resume")
    if follow and eval_path:
        raise InputError("--follow takes no --eval: it scores each event before it learns from it")

    def work() -> Result:
        from embedloom import ranking

        options: dict[str, Any] = {
            "users": users or None,
            "items": items or None,
            "config_file": config,
            "overrides": overrides or (),
            "resume": resume,
            "new_data": new_data,
            "resume_from": resume_from,
            "accept_worse": accept_worse,
        }
        if follow:
            return ranking.follow(train_path, out, publish=publish, **options)
        result = ranking.train(train_path, eval_path, out, **options)
        if publish is not None and os.environ.get("RANK", "0") == "0":
            from embedloom.serving.publish import publish as publish_run

            result["version"] = publish_run(out, publish)["version"]
        return result

    result = run_on_ranks(context, ranks, work)
    print_result(result, as_json)
    if result.get("version") is not None and not as_json:
        print(f"published version {result['version']}")
