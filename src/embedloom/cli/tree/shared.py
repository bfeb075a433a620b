"""What the tree's commands have in common."""

from typing import Annotated

import typer

from embedloom.cli.shared import Result, report

Users = Annotated[str | None, typer.Option(metavar="PATH", help="Users and their features.")]


def print_tree(result: Result, as_json: bool) -> None:
    text = f"{result['items']:,} items on {result['levels']} levels"
    if rates := result.get("hit_rate"):
        at = ", ".join(f"{rate:.4f} at {cutoff}" for cutoff, rate in rates.items())
        text = f"hit rate {at} over {result['rows']:,} users; {text}"
    report(result, text, as_json)
