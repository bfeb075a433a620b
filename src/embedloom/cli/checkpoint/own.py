"""The commands that look at a checkpoint, check it and merge it."""

from pathlib import Path
from typing import Annotated

import typer

from embedloom.cli.checkpoint.summary import print_summary
from embedloom.cli.shared import AsJson, report
from embedloom.errors import InputError, printable

Checkpoint = Annotated[
    Path, typer.Argument(metavar="PATH", help="A checkpoint, or a run's folder for its newest.")
]


def inspect(path: Checkpoint, as_json: AsJson = False) -> None:
    """Show what a checkpoint holds, without reading its rows."""
    from embedloom.checkpoint import describe

    print_summary(describe(path), as_json)


def verify(
    path: Annotated[
        Path, typer.Argument(metavar="PATH", help="A checkpoint, a run's folder or an export.")
    ],
    as_json: AsJson = False,
) -> None:
    """Check each file of a checkpoint, a run or an export. Exit status 1 means damage."""
    from embedloom import checkpoint

    problems = checkpoint.verify(path) + _find_tree_damage(path)
    text = "\n".join(map(printable, problems or [f"{path} is whole"]))
    report({"path": str(path), "ok": not problems, "problems": problems}, text, as_json)
    if problems:
        raise typer.Exit(1)


def _find_tree_damage(run: Path) -> list[str]:
    """A tree's run keeps its tree in a file that no manifest lists, with a checksum of its own."""
    from embedloom.checkpoint.export import is_export
    from embedloom.retrieval.catalogue import TREE_FILE, Catalogue

    if not is_export(run) and any((path / TREE_FILE).exists() for path in (run, run / "export")):
        try:
            Catalogue.load(run)
        except InputError as error:
            return [str(error)]
    return []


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
