"""`tree fit`, and its stages one by one."""

from pathlib import Path
from typing import Annotated

import typer

from embedloom.cli.shared import AsJson, ConfigFile, NewRun, Overrides, Ranks, Result, run_on_ranks
from embedloom.cli.tree.shared import Users, print_tree

_DATA_HELP = "A log of user, item and time, or `user item item ...` lines. May be repeated."

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A tree's run.")]
Data = Annotated[list[str], typer.Option(metavar="PATH", help=_DATA_HELP)]
Items = Annotated[str | None, typer.Option(metavar="PATH", help="Items and their attributes.")]
GivenTree = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Start from TorchEasyRec's tree files.")
]
Resume = Annotated[bool, typer.Option("--resume", help="Finish what was interrupted.")]
NoHoldout = Annotated[
    bool, typer.Option("--no-holdout", help="Train on every event, and evaluate on none.")
]


def fit(
    context: typer.Context,
    data: Data,
    out: NewRun,
    items: Items = None,
    users: Users = None,
    tree: GivenTree = None,
    no_holdout: NoHoldout = False,
    config: ConfigFile = None,
    overrides: Overrides = None,
    ranks: Ranks = None,
    resume: Resume = False,
    as_json: AsJson = False,
) -> None:
    """Make a tree, train, recluster, train on, evaluate and export."""

    def work() -> Result:
        from embedloom.retrieval import training

        return training.fit(
            data,
            out,
            items=items,
            users=users,
            tree=tree,
            config_file=config,
            overrides=_settings(overrides, no_holdout),
            resume=resume,
        )

    print_tree(run_on_ranks(context, ranks, work), as_json)


def init(
    out: NewRun,
    data: Annotated[list[str] | None, typer.Option(metavar="PATH", help=_DATA_HELP)] = None,
    items: Items = None,
    tree: GivenTree = None,
    no_holdout: NoHoldout = False,
    config: ConfigFile = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Start a run with its first tree."""
    from embedloom.retrieval import training

    settings = _settings(overrides, no_holdout)
    result = training.init(
        out, data=data, items=items, tree=tree, config_file=config, overrides=settings
    )
    print_tree(result, as_json)


def train(
    context: typer.Context,
    run: Run,
    data: Data,
    users: Users = None,
    no_holdout: NoHoldout = False,
    overrides: Overrides = None,
    ranks: Ranks = None,
    resume: Resume = False,
    as_json: AsJson = False,
) -> None:
    """Train one round on the run's present tree, evaluate and export."""

    def work() -> Result:
        from embedloom.retrieval import training

        settings = _settings(overrides, no_holdout)
        return training.train(run, data, users=users, overrides=settings, resume=resume)

    print_tree(run_on_ranks(context, ranks, work), as_json)


def cluster(run: Run, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Give the run a new tree, from the learned item vectors."""
    from embedloom.retrieval import training

    print_tree(training.recluster(run, overrides=overrides or ()), as_json)


def _settings(overrides: list[str] | None, no_holdout: bool) -> list[str]:
    return [*(overrides or ()), *["data.holdout=0"] * no_holdout]
