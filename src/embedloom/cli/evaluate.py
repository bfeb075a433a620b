import typer

from embedloom.cli.shared import (
    AsJson,
    Best,
    DataPaths,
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

        return ranking.evaluate(run, data, overrides=overrides or (), best=best)

    print_result(run_on_ranks(context, ranks, work), as_json)
