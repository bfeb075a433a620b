"""`embedloom tree`."""

import typer

from embedloom.cli.tree import editing, retrieve, training

app = typer.Typer(help="Retrieve each user's top items from a tree.", no_args_is_help=True)
app.command()(training.fit)
app.command()(retrieve.retrieve)
app.command()(training.init)
app.command()(training.train)
app.command()(training.cluster)
app.command()(editing.add)
app.command()(editing.remove)
app.command()(editing.export)
