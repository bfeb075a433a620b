"""What a checkpoint holds, as text."""

import json
import sys
from typing import Any

from embedloom.cli.shared import Result, report
from embedloom.errors import printable


def print_summary(summary: Result, as_json: bool) -> None:
    report(summary, "\n".join([*_facts(summary), "", *_tables(summary["tables"])]), as_json)
    if not as_json:
        print_notes(summary["problems"])


def print_notes(notes: list[str]) -> None:
    for note in notes:
        print(printable(f"note: {note}"), file=sys.stderr)


def _facts(summary: Result) -> list[str]:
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
    return _columns([[name, value] for name, value in facts.items() if value])


def _tables(tables: dict[str, Any]) -> list[str]:
    if not (lines := [_table_line(name, table) for name, table in tables.items()]):
        return []
    titles = [title for title in lines[0] if any(line[title] for line in lines)]
    return _columns([titles, *([line[title] for title in titles] for line in lines)])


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


def _columns(lines: list[list[Any]]) -> list[str]:
    """Aligned but never wrapped or cut, since names are copied from here into other commands."""
    cells = [[printable(str(cell)) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]


def _shortened(text: str) -> str:
    return text if len(text) <= 300 else f"{text[:300]}... (--json shows all)"
