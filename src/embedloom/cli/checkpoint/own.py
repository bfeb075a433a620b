"""The commands that look at a checkpoint, check it and merge it."""

from pathlib import Path
from typing import Annotated

import typer

from embedloom.cli.checkpoint.summary import print_summary
from embedloom.cli.shared import AsJson, report
from embedloom.errors import printable

Checkpoint = Annotated[
    Path, typer.Argument(metavar="PATH", help="A checkpoint, or a run's folder for its newest.")
]


def inspect(path: Checkpoint, as_json: AsJson = False) -> None:
    """Show what a checkpoint holds, without reading its rows."""
    from embedloom.checkpoint import describe

    print_summary(describe(path), as_json)


def verify(path: Checkpoint, as_json: AsJson = False) -> None:
    """Check each file of a checkpoint or an export. The exit status is 1 if any is damaged."""
    from embedloom import checkpoint
    from embedloom.checkpoint.export import is_export

    root = path if is_export(path) else checkpoint.resolve(path)
    problems = checkpoint.verify(root)
    text = "\n".join(map(printable, problems or [f"{root} is whole"]))
    report({"path": str(root), "ok": not problems, "problems": problems}, text, as_json)
    if problems:
        raise typer.Exit(1)


def merge(
    path: Checkpoint,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="A new folder, or the delta's own to replace it.")
    ],
    as_json: AsJson = False,
) -> None:
    """Make one full checkpoint of a delta and all that it rests on."""
    from embedloom import checkpoint

    checkpoint.merge(path, out)
    inspect(out, as_json)
