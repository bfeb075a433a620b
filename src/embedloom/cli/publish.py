from typing import Annotated

import typer

from embedloom.cli.export import RowType
from embedloom.cli.shared import AsJson, NewerItems, NewerUsers, report


def publish(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A run, for its good model, or an export.")
    ],
    to: Annotated[str, typer.Option(metavar="STORE", help="A folder or an s3:// URL.")],
    dtype: Annotated[
        RowType | None,
        typer.Option(help="How rows are stored. By default as in the current version, or fp32."),
    ] = None,
    keep: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Keep N versions from now on. At first, 10."),
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Write every row, not a delta.")] = False,
    users: NewerUsers = None,
    items: NewerItems = None,
    as_json: AsJson = False,
) -> None:
    """Make a model the next version of a store. Only the rows that differ are written."""
    from rich.filesize import decimal

    from embedloom.serving.publish import publish

    result = publish(
        run,
        to,
        dtype=dtype.value if dtype else None,
        keep=keep,
        full=full,
        users=users,
        items=items,
    )
    delta = f"a delta of {result['changed']:,} changed and {result['removed']:,} removed keys"
    what = delta if result["delta"] else f"a base of {result['keys']:,} keys"
    report(result, f"version {result['version']}: {what}, {decimal(result['bytes'])}", as_json)
