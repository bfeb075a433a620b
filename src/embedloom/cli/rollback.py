from typing import Annotated

import typer

from embedloom.cli.shared import AsJson, report
from embedloom.errors import InputError


def rollback(
    store: Annotated[str, typer.Argument(metavar="STORE", help="A folder or an s3:// URL.")],
    to: Annotated[
        int | None,
        typer.Option(metavar="VERSION", help="Any kept version. By default, the one before."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Make an earlier version of a store the current one. Its servers follow."""
    from embedloom.checkpoint.export import Store, is_store

    opened = Store(store)
    if not is_store(store):
        raise InputError(f"{opened.name} is not a store: embedloom publish makes one")
    before, now = opened.roll_back(to)
    text = f"{opened.name} now serves version {now}, in place of {before}"
    report({"version": now, "previous": before}, text, as_json)
