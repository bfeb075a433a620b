"""The `embedloom` command. Each command imports its work when it runs, to keep `--help` quick."""

import gc
import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from embedloom import __version__
from embedloom.cli import (
    checkpoint,
    compare,
    demo,
    evaluate,
    export,
    init,
    predict,
    publish,
    rollback,
    serve,
    train,
    tree,
)
from embedloom.errors import InputError
from embedloom.logs import logging_to_stderr
from embedloom.signals import Stopped

app = typer.Typer(
    help="Train recommenders on tables that take raw ids, never collide and need no size.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo.demo)
app.command()(init.init)
app.command()(train.train)
app.command("eval")(evaluate.evaluate)
app.command()(predict.predict)
app.command()(export.export)
app.command()(publish.publish)
app.command()(rollback.rollback)
app.command()(serve.serve)
app.command()(compare.compare)
app.add_typer(tree.app, name="tree")
app.add_typer(checkpoint.app, name="checkpoint")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"embedloom {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command and raise `SystemExit`. Bad input prints one line and gives status 2."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    # Without huge pages, faulting in a large batch's activations slows every step.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Imports would set off several full collections, each a walk over all of torch's objects.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    try:
        with logging_to_stderr():
            app(arguments, prog_name="embedloom", obj=arguments)
    except (InputError, OSError) as error:
        file = getattr(error, "filename", None)
        cause = f"{file}: {error.strerror}" if isinstance(error, OSError) and file else error
        print(f"error: {cause}", file=sys.stderr)
        sys.exit(2)
    except Stopped as stopped:
        sys.exit(stopped.status)
