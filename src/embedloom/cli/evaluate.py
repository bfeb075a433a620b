import typer

from embedloom.cli.shared import (
    AsJson,
    Best,
    DataPaths,
    NewerItems,
    NewerUsers,
    Overrides,
    Ranks,
    Result,
    TrainedModel,
    print_result,
    run_on_ranks,
)


def evaluate(
    context: typer.Context,
    run: TrainedModel,
    data: DataPaths,
    users: NewerUsers = None,
    items: NewerItems = None,
    best: Best = False,
    overrides: Overrides = None,
    ranks: Ranks = None,
    as_json: AsJson = False,
) -> None:
    """Measure a trained model on labelled data.

    If the model is your own class, name it with `--set model.name=...`. A class that only the
    folder names is never imported.
    """

    def work() -> Result:
        from embedloom import ranking

        return ranking.evaluate(
            run,
            data,
            overrides=overrides or (),
            best=best,
            users=users or None,
            items=items or None,
        )

    print_result(run_on_ranks(context, ranks, work), as_json)
