"""`embedloom compare`: find where two runs first disagree."""

from pathlib import Path
from typing import Annotated

import typer

from embedloom.cli.shared import AsJson, report
from embedloom.errors import InputError


def compare(
    test: Annotated[Path, typer.Argument(metavar="TEST", help="The run in doubt.")],
    golden: Annotated[Path, typer.Argument(metavar="GOLDEN", help="The run to compare it with.")],
    rtol: Annotated[
        float | None, typer.Option(metavar="X", help="Relative tolerance. Default: by dtype.")
    ] = None,
    atol: Annotated[
        float | None, typer.Option(metavar="X", help="Absolute tolerance. Default: by dtype.")
    ] = None,
    exact: Annotated[bool, typer.Option("--exact", help="Allow no difference at all.")] = False,
    any_dtype: Annotated[
        bool, typer.Option("--any-dtype", help="Let dtypes differ; use the coarser's tolerance.")
    ] = False,
    steps: Annotated[
        str | None, typer.Option(metavar="LIST", help="Only these steps, as in 1-10,50.")
    ] = None,
    ranks: Annotated[
        str | None, typer.Option(metavar="LIST", help="Only what these ranks saw, as in 0,2.")
    ] = None,
    tables: Annotated[
        list[str] | None,
        typer.Option("--table", metavar="NAME", help="Only this table. May be repeated."),
    ] = None,
    stages: Annotated[
        list[str] | None,
        typer.Option(
            "--stage",
            metavar="NAME",
            help="Only start, input, lookup, loss, gradient or update. May be repeated.",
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
    """Find where two runs first differ.

    It takes two recordings, checkpoints or Ascend dumps. A run's folder stands for its recording,
    or else its newest checkpoint. The exit status is 1 if there is a difference.
    """
    if html is not None and (html.is_dir() or not html.parent.is_dir()):
        raise InputError(f"--html {html} must name a file in a folder that exists")

    from embedloom import storage
    from embedloom.compare import api
    from embedloom.compare.report import as_html, as_text

    result = api.compare(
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
        storage.write_bytes(html, as_html(result).encode())
    report(result.to_json(), as_text(result), as_json)
    if not result.equal:
        raise typer.Exit(1)
