"""`embedloom compare`: find where two runs first disagree."""

import json
from pathlib import Path
from typing import Annotated

import typer

from embedloom.cli.shared import AsJson
from embedloom.errors import InputError


def compare(
    test: Annotated[Path, typer.Argument(metavar="TEST", help="The run in doubt.")],
    golden: Annotated[Path, typer.Argument(metavar="GOLDEN", help="The run to hold it against.")],
    rtol: Annotated[
        float | None, typer.Option(metavar="X", help="Relative tolerance. Default: by dtype.")
    ] = None,
    atol: Annotated[
        float | None, typer.Option(metavar="X", help="Absolute tolerance. Default: by dtype.")
    ] = None,
    exact: Annotated[bool, typer.Option("--exact", help="Allow no difference at all.")] = False,
    any_dtype: Annotated[
        bool, typer.Option("--any-dtype", help="Let dtypes differ, and go by the coarser.")
    ] = False,
    steps: Annotated[
        str | None, typer.Option(metavar="LIST", help="Only these steps, as in 1-10,50.")
    ] = None,
    ranks: Annotated[
        str | None, typer.Option(metavar="LIST", help="Only what these ranks saw, as in 0,2.")
    ] = None,
    tables: Annotated[
        list[str] | None,
        typer.Option("--table", metavar="NAME", help="Only this table. Repeatable."),
    ] = None,
    stages: Annotated[
        list[str] | None,
        typer.Option(
            "--stage",
            metavar="NAME",
            help="Only start, input, lookup, loss, gradient or update. Repeatable.",
        ),
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the report as a page too.")
    ] = None,
    converter: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The toolkit's msaccucmp.py, for raw Ascend dumps."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Find where two recordings, checkpoints or Ascend dumps first differ.

    A run's folder stands for its recording, or else its newest checkpoint. The exit status is 1 if
    there is a difference.
    """
    if html is not None and (html.is_dir() or not html.parent.is_dir()):
        raise InputError(f"--html {html} must name a file in a folder that exists")

    from embedloom.compare import comparing, report

    result = comparing.compare(
        test,
        golden,
        rtol=rtol,
        atol=atol,
        exact=exact,
        any_dtype=any_dtype,
        steps=steps,
        ranks=ranks,
        tables=tables or None,
        stages=stages or None,
        converter=converter,
    )
    if html is not None:
        html.write_text(report.as_html(result), encoding="utf-8")
    typer.echo(json.dumps(result.to_json(), allow_nan=False) if as_json else report.as_text(result))
    if not result.equal:
        raise typer.Exit(1)
