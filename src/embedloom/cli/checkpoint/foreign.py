"""The commands that convert from and to other systems' files."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from embedloom.cli.checkpoint.own import Checkpoint
from embedloom.cli.checkpoint.summary import print_notes, print_summary
from embedloom.cli.shared import AsJson, report
from embedloom.errors import InputError, printable


class System(enum.StrEnum):
    easyrec = "easyrec"
    mxrec = "mxrec"


Tables = Annotated[
    list[str] | None,
    typer.Option("--table", metavar="NAME", help="Only this table. May be repeated."),
]
Rows = Annotated[
    list[str] | None,
    typer.Option(
        metavar="N|TABLE=N", help="EasyRec: the rows of a fixed-size table. May be repeated."
    ),
]


def import_(
    path: Annotated[
        Path, typer.Argument(metavar="PATH", help="One save, or the folder that holds the saves.")
    ],
    system: Annotated[System, typer.Option("--from", help="The system that wrote it.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The new checkpoint's folder.")],
    tables: Tables = None,
    step: Annotated[
        int | None, typer.Option(metavar="N", help="This step, and not the newest.")
    ] = None,
    dim: Annotated[
        list[str] | None,
        typer.Option(
            metavar="N|TABLE=N", help="EasyRec: a fixed-size table's dim. May be repeated."
        ),
    ] = None,
    rows: Rows = None,
    slot: Annotated[
        list[str] | None,
        typer.Option(
            metavar="VARIABLE=TABLE:SLOT",
            help="EasyRec: this variable is an optimizer slot, such as exp_avg. May be repeated.",
        ),
    ] = None,
    without_ssd: Annotated[
        bool, typer.Option("--without-ssd", help="mxRec: go on without the rows that were on SSD.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Make a checkpoint from EasyRec's or mxRec's tables, to warm-start a run from."""
    from embedloom.checkpoint import describe
    from embedloom.interop import conversion, easyrec, mxrec
    from embedloom.storage import explained

    with explained(f"read {path}"):
        if system is System.easyrec:
            _refuse(system, without_ssd=without_ssd)
            found = easyrec.read_easyrec(
                path,
                tables=tables or (),
                step=step,
                dims=dim or (),
                rows=rows or (),
                slots=slot or (),
            )
        else:
            _refuse(system, dim=dim, rows=rows, slot=slot)
            found = mxrec.read_mxrec(path, tables=tables or (), step=step, without_ssd=without_ssd)
    notes = conversion.import_checkpoint(found, out)
    print_notes(notes)
    print_summary(describe(out) | {"notes": notes}, as_json)


def export(
    path: Checkpoint,
    system: Annotated[System, typer.Option("--to", help="The system that will read it.")],
    out: Annotated[
        Path,
        typer.Option(metavar="DIR", help="The folder. It replaces these tables' earlier files."),
    ],
    tables: Tables = None,
    rename: Annotated[
        list[str] | None,
        typer.Option(metavar="TABLE=NAME", help="Write a table under this name. May be repeated."),
    ] = None,
    parts: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="EasyRec: parts for each table. The default is 1."),
    ] = None,
    fixed_size: Annotated[
        bool, typer.Option("--fixed-size", help="EasyRec: the keys are row numbers; write .bin.")
    ] = False,
    rows: Rows = None,
    as_json: AsJson = False,
) -> None:
    """Write a checkpoint's tables and their slots in EasyRec's or mxRec's layout."""
    from embedloom.interop import easyrec, mxrec

    if system is System.easyrec:
        notes = easyrec.export_easyrec(
            path,
            out,
            tables=tables or (),
            renames=rename or (),
            parts=parts or 1,
            fixed_size=fixed_size,
            rows=rows or (),
        )
    else:
        _refuse(system, parts=parts not in (None, 1), fixed_size=fixed_size, rows=rows)
        notes = mxrec.export_mxrec(path, out, tables=tables or (), renames=rename or ())
    print_notes(notes)
    report({"path": str(out), "notes": notes}, printable(f"wrote {out}"), as_json)


def _refuse(system: System, **options: object) -> None:
    for name, given in options.items():
        if given:
            raise InputError(f"--{name.replace('_', '-')} does not apply to {system}'s layout")
