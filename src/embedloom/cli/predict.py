from typing import Annotated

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
    column_names,
    report,
    run_on_ranks,
)


def predict(
    context: typer.Context,
    run: TrainedModel,
    data: DataPaths,
    out: Annotated[
        str, typer.Option(metavar="FILE", help="Ends in .parquet, .csv, .tsv or .jsonl.")
    ],
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMNS", help="Input columns to write too, separated by commas."),
    ] = None,
    users: NewerUsers = None,
    items: NewerItems = None,
    best: Best = False,
    overrides: Overrides = None,
    ranks: Ranks = None,
    as_json: AsJson = False,
) -> None:
    """Score rows with a trained model, in their order. No label is needed.

    If the model is your own class, name it with `--set model.name=...`. A class that only the
    folder names is never imported.
    """
    columns = column_names(keep)

    def work() -> Result:
        from embedloom.serving import batch

        return batch.predict(
            run,
            data,
            out,
            keep=columns,
            overrides=overrides or (),
            best=best,
            users=users or None,
            items=items or None,
        )

    result = run_on_ranks(context, ranks, work)
    skipped = f", {result['skipped_rows']:,} bad rows skipped" if result["skipped_rows"] else ""
    report(result, f"{out}: {result['rows']:,} rows scored{skipped}", as_json)
