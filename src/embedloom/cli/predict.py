import json
from typing import Annotated

import typer

from embedloom.cli.shared import (
    AsJson,
    Best,
    DataPaths,
    Overrides,
    Ranks,
    Result,
    TrainedModel,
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
    best: Best = False,
    overrides: Overrides = None,
    ranks: Ranks = None,
    as_json: AsJson = False,
) -> None:
    """Score rows with a trained model, in their order. No label is needed."""
    columns = [name.strip() for names in keep or () for name in names.split(",") if name.strip()]

    def work() -> Result:
        from embedloom.ranking import serving

        return serving.predict(run, data, out, keep=columns, overrides=overrides or (), best=best)

    result = run_on_ranks(context, ranks, work)
    skipped = f", {result['skipped_rows']:,} bad rows skipped" if result["skipped_rows"] else ""
    print(json.dumps(result) if as_json else f"{out}: {result['rows']:,} rows scored{skipped}")
