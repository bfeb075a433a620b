import enum
import signal
from typing import Annotated

import typer

from embedloom.cli.shared import AsJson, Best, NewerItems, NewerUsers, TrainedModel, report
from embedloom.errors import InputError
from embedloom.signals import Stopped


class RowType(enum.StrEnum):
    fp32 = "fp32"
    fp16 = "fp16"
    int8 = "int8"


def export(
    run: TrainedModel,
    out: Annotated[
        str, typer.Option(metavar="DIR", help="A new folder; with --table, a .parquet file.")
    ],
    dtype: Annotated[RowType, typer.Option(help="How the tables' rows are stored.")] = RowType.fp32,
    table: Annotated[
        str | None, typer.Option(metavar="NAME", help="Write only this table, as (key, vector).")
    ] = None,
    users: NewerUsers = None,
    items: NewerItems = None,
    best: Best = False,
    as_json: AsJson = False,
) -> None:
    """Write a trained model as a folder for inference."""
    if table is not None and dtype != RowType.fp32:
        raise InputError("--table writes float32 vectors, so it does not go with --dtype")
    if table is not None and (users or items):
        raise InputError("--table writes only vectors, so it does not go with --users or --items")

    from rich.filesize import decimal

    from embedloom.serving import export as exporting

    previous = signal.signal(signal.SIGTERM, _stop)
    try:
        if table is None:
            result = exporting.export(
                run, out, dtype=dtype.value, best=best, users=users or None, items=items or None
            )
        else:
            result = exporting.export_table(run, table, out, best=best)
    finally:
        signal.signal(signal.SIGTERM, previous)
    report(result, f"{out}: {result['keys']:,} keys, {decimal(result['bytes'])}", as_json)


def _stop(number: int, _frame: object) -> None:
    """Raise, so that the unfinished export is removed on the way out."""
    raise Stopped(number)
