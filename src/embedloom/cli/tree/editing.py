"""The commands that change or write out a fitted tree."""

from pathlib import Path
from typing import Annotated

import typer

from embedloom.cli.shared import AsJson
from embedloom.cli.tree.shared import print_tree

RunOrExport = Annotated[Path, typer.Argument(metavar="RUN", help="A tree's run, or its export.")]


def add(
    run: RunOrExport,
    items: Annotated[
        str, typer.Option(metavar="PATH", help="New items, with a column `similar` or attributes.")
    ],
    as_json: AsJson = False,
) -> None:
    """Put new items into a fitted tree, without training."""
    from embedloom.retrieval.tdm import editing

    print_tree(editing.add(run, items), as_json)


def remove(
    run: RunOrExport,
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ITEM]...", help="The items' ids.")
    ] = None,
    items: Annotated[str | None, typer.Option(metavar="PATH", help="A file of items.")] = None,
    as_json: AsJson = False,
) -> None:
    """Take items out of a fitted tree, without training."""
    from embedloom.retrieval.tdm import editing

    print_tree(editing.remove(run, ids or (), items), as_json)


def export(
    run: RunOrExport,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the files.")],
    attr_delimiter: Annotated[
        str, typer.Option(metavar="SIGN", help="Between the attributes in node_table.txt.")
    ] = ",",
    as_json: AsJson = False,
) -> None:
    """Write the tree as TorchEasyRec's files."""
    from embedloom.retrieval import catalogue, folder, training
    from embedloom.retrieval.tdm import torcheasyrec

    folder.check_is_tree(run)
    tree = catalogue.Catalogue.load(run)
    torcheasyrec.write_tree(tree, out, attr_delimiter)
    print_tree(training.describe(tree), as_json)
