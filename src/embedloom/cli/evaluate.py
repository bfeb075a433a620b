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

    If the model is a class of someone's own, a run imports it, which runs its code. An export does
    so only if you name it too, with `--set model.name=...`.
    """

    def work() -> Result:
        from embedloom import ranking

        return ranking.evaluate(run, data, overrides=overrides or (), best=best)

    print_result(run_on_ranks(context, ranks, work), as_json)
