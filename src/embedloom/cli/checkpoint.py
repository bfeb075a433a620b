"""`embedloom checkpoint`: look at a checkpoint, check it, and convert it."""

import enum
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from embedloom.cli.shared import AsJson
from embedloom.errors import InputError, printable

app = typer.Typer(
    help="Inspect, verify, merge, import and export checkpoints.", no_args_is_help=True
)


class System(enum.StrEnum):
    easyrec = "easyrec"
    mxrec = "mxrec"


Checkpoint = Annotated[
    Path, typer.Argument(metavar="PATH", help="A checkpoint, or a run's folder for its newest.")
]
Tables = Annotated[
    list[str] | None, typer.Option("--table", metavar="NAME", help="Only this table. Repeatable.")
]
Rows = Annotated[
    list[str] | None,
    typer.Option(metavar="N|TABLE=N", help="EasyRec: the rows of a fixed-size table. Repeatable."),
]


@app.command()
def inspect(path: Checkpoint, as_json: AsJson = False) -> None:
    """Show what a checkpoint holds, without reading its rows."""
    from embedloom.checkpoint import describe

    summary = describe(path)
    if as_json:
        typer.echo(json.dumps(summary))
    else:
        _show(summary)


@app.command()
def verify(path: Checkpoint, as_json: AsJson = False) -> None:
    """Check every file against its checksum. The exit status is 1 if any is damaged."""
    from embedloom import checkpoint

    root = checkpoint.resolve(path)
    problems = checkpoint.verify(root)
    if as_json:
        typer.echo(json.dumps({"path": str(root), "ok": not problems, "problems": problems}))
    else:
        for line in problems or [f"{root} is whole"]:
            typer.echo(printable(line))
    if problems:
        raise typer.Exit(1)


@app.command()
def merge(
    path: Checkpoint,
    out: Annotated[Path, typer.Option(help="A new folder, or the delta's own to replace it.")],
    as_json: AsJson = False,
) -> None:
    """Make one full checkpoint of a delta and all that it rests on."""
    from embedloom import checkpoint

    checkpoint.merge(path, out)
    inspect(out, as_json)


@app.command("import")
def import_(
    path: Annotated[Path, typer.Argument(help="One save, or the folder that holds the saves.")],
    system: Annotated[System, typer.Option("--from", help="The system that wrote it.")],
    out: Annotated[Path, typer.Option(help="The new checkpoint's folder.")],
    tables: Tables = None,
    step: Annotated[int | None, typer.Option(help="This step, and not the newest.")] = None,
    dim: Annotated[
        list[str] | None,
        typer.Option(metavar="N|TABLE=N", help="EasyRec: a fixed-size table's dim. Repeatable."),
    ] = None,
    rows: Rows = None,
    slot: Annotated[
        list[str] | None,
        typer.Option(
            metavar="VARIABLE=TABLE:SLOT",
            help="EasyRec: this variable is an optimizer slot, such as exp_avg. Repeatable.",
        ),
    ] = None,
    without_ssd: Annotated[
        bool, typer.Option("--without-ssd", help="mxRec: go on without the rows that were on SSD.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Make a checkpoint from EasyRec's or mxRec's tables, to warm-start a run from."""
    from embedloom.checkpoint import describe, foreign
    from embedloom.checkpoint.files import explained

    with explained(f"read {path}"):
        if system is System.easyrec:
            _refuse(system, without_ssd=without_ssd)
            found = foreign.read_easyrec(
                path,
                tables=tables or (),
                step=step,
                dims=dim or (),
                rows=rows or (),
                slots=slot or (),
            )
        else:
            _refuse(system, dim=dim, rows=rows, slot=slot)
            found = foreign.read_mxrec(
                path, tables=tables or (), step=step, without_ssd=without_ssd
            )
    notes = foreign.write_checkpoint(found, out)
    _tell(notes)
    if as_json:
        typer.echo(json.dumps(describe(out) | {"notes": notes}))
    else:
        _show(describe(out))


@app.command()
def export(
    path: Checkpoint,
    system: Annotated[System, typer.Option("--to", help="The system that will read it.")],
    out: Annotated[Path, typer.Option(help="The folder. Earlier files of these tables go.")],
    tables: Tables = None,
    parts: Annotated[
        int | None, typer.Option(min=1, help="EasyRec: parts for each table. The default is 1.")
    ] = None,
    fixed_size: Annotated[
        bool, typer.Option("--fixed-size", help="EasyRec: the keys are row numbers; write .bin.")
    ] = False,
    rows: Rows = None,
    as_json: AsJson = False,
) -> None:
    """Write a checkpoint's tables and their slots in EasyRec's or mxRec's layout."""
    from embedloom.checkpoint import foreign

    if system is System.easyrec:
        notes = foreign.export_easyrec(
            path, out, tables=tables or (), parts=parts or 1, fixed_size=fixed_size, rows=rows or ()
        )
    else:
        _refuse(system, parts=parts not in (None, 1), fixed_size=fixed_size, rows=rows)
        notes = foreign.export_mxrec(path, out, tables=tables or ())
    _tell(notes)
    result = {"path": str(out), "notes": notes}
    typer.echo(json.dumps(result) if as_json else printable(f"wrote {out}"))


def _refuse(system: System, **options: object) -> None:
    for name, given in options.items():
        if given:
            raise InputError(f"--{name.replace('_', '-')} does not apply to {system}'s layout")


def _tell(notes: list[str]) -> None:
    for note in notes:
        typer.echo(printable(f"note: {note}"), err=True)


def _show(summary: dict[str, Any]) -> None:
    from rich.filesize import decimal

    origin = summary["imported_from"]
    facts = {
        "checkpoint": summary["path"],
        "saved": f"{summary['created']} by {summary['ranks']} rank(s), format {summary['version']}",
        "imported from": origin and ", ".join(f"{k} {v}" for k, v in origin.items() if v),
        "delta on": summary["bases"] and _bases(summary["bases"]),
        "size": f"{decimal(summary['bytes'])} in {summary['files']} file(s)",
        "dense": summary["dense_bytes"] and decimal(summary["dense_bytes"]),
        "optimizers": ", ".join(summary["optimizers"]),
        "schedulers": ", ".join(summary["schedulers"]),
        "state": summary["state"] and _shortened(json.dumps(summary["state"], ensure_ascii=False)),
    }
    _columns([[name, value] for name, value in facts.items() if value])
    typer.echo()
    if lines := [_table_line(name, table) for name, table in summary["tables"].items()]:
        titles = [title for title in lines[0] if any(line[title] for line in lines)]
        _columns([titles, *([line[title] for title in titles] for line in lines)])
    _tell(summary["problems"])


def _bases(folders: list[str]) -> str:
    return folders[0] + (f", and {len(folders) - 1} more before it" if len(folders) > 1 else "")


def _table_line(name: str, table: dict[str, Any]) -> dict[str, str]:
    from rich.filesize import decimal

    delta, evicted = table["delta"], table["stats"].get("evicted")
    return {
        "table": name,
        "keys": f"{table['keys']:,}",
        "dim": str(table["dim"]),
        "dtype": table["dtype"],
        "size": decimal(table["bytes"]),
        "changed": f"{delta['changed']:,}" if delta else "",
        "removed": f"{delta['removed']:,}" if delta else "",
        "waiting": f"{table['waiting']:,}" if table["waiting"] else "",
        "evicted": f"{evicted:,}" if evicted else "",
        "slots": " ".join(table["slots"]),
    }


def _columns(lines: list[list[Any]]) -> None:
    """Aligned but never wrapped or cut, since names are copied from here into other commands."""
    cells = [[printable(str(cell)) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        typer.echo("  ".join(map(str.ljust, line, widths)).rstrip())


def _shortened(text: str) -> str:
    return text if len(text) <= 300 else f"{text[:300]}... (--json shows all)"
