"""`embedloom checkpoint`."""

import typer

from embedloom.cli.checkpoint import foreign, own

app = typer.Typer(
    help="Inspect, verify, merge, import and export checkpoints.", no_args_is_help=True
)
app.command()(own.inspect)
app.command()(own.verify)
app.command()(own.merge)
app.command("import")(foreign.import_)
app.command()(foreign.export)
