from typing import Annotated

import typer

from embedloom import __version__


def _show(asked: bool) -> None:
    if asked:
        print(f"embedloom {__version__}")
        raise typer.Exit


def version_option(
    version: Annotated[
        bool, typer.Option("--version", callback=_show, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass
