"""Writes tables as EasyRec's key-value or fixed-size files."""

import dataclasses
import math
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from embedloom.checkpoint.foreign import spill
from embedloom.checkpoint.foreign.easyrec import PART_FILE, SLOT_SUFFIXES
from embedloom.checkpoint.foreign.exporting import (
    Outgoing,
    append,
    open_tables,
    require_distinct,
    staged,
)
from embedloom.checkpoint.foreign.options import PerTable
from embedloom.errors import InputError


def export_easyrec(
    path: Path,
    out: Path,
    *,
    tables: Collection[str] = (),
    parts: int = 1,
    fixed_size: bool = False,
    rows: Sequence[str] = (),
) -> list[str]:
    """Write `out/embed-<table>:0-part-<number>.*`, and return what the user must be told."""
    if parts < 1:
        raise InputError(f"--parts must be at least 1, not {parts}")
    if rows and not fixed_size:
        raise InputError("--rows is the size of a fixed-size table: give --fixed-size too")
    notes: list[str] = []
    outgoing = open_tables(path, tables, SLOT_SUFFIXES, notes)
    rows_of = PerTable("--rows", rows, [table.name for table in outgoing])
    require_distinct(name for table in outgoing for name in _variables(table).values())
    replaced = {t.file_name + suffix for t in outgoing for suffix in ("", *SLOT_SUFFIXES.values())}
    stale = (
        file
        for file in out.glob("embed-*")
        if (match := PART_FILE.fullmatch(file.name)) and match[1] in replaced
    )
    with staged(out, stale) as stage:
        for table in outgoing:
            if fixed_size:
                length = _fixed_length(table, rows_of.get(table.name), notes)
                _write_fixed(table, stage, parts, length)
            else:
                _write_key_value(table, stage, parts)
    return notes


def _variables(table: Outgoing) -> dict[str, str]:
    suffixes = {"weight": ""} | {slot: SLOT_SUFFIXES[slot] for slot in table.slots}
    return {column: table.file_name + suffix for column, suffix in suffixes.items()}


def _create(table: Outgoing, stage: Path, parts: int, extension: str) -> dict[str, list[Path]]:
    """Each column's part files, empty: a part that gets no rows must still be there."""
    paths = {
        column: [stage / f"embed-{variable}:0-part-{part}.{extension}" for part in range(parts)]
        for column, variable in _variables(table).items()
    }
    for files in paths.values():
        for file in files:
            file.touch()
    return paths


def _write_key_value(table: Outgoing, stage: Path, parts: int) -> None:
    key_files, value_files = (_create(table, stage, parts, kind) for kind in ("key", "val"))
    for batch in table.batches():
        owners = batch["key"] % parts  # Floor modulo, as in EasyRec.
        for part, rows in spill.group_rows(owners):
            for column in key_files:
                append(key_files[column][part], batch["key"][rows])
                append(value_files[column][part], batch[column][rows])


def _fixed_length(table: Outgoing, given: int | None, notes: list[str]) -> int:
    num_keys = table.reader.table.num_keys
    length = num_keys if given is None else given
    for batch in dataclasses.replace(table.reader, columns=["key"]).batches():
        keys = batch["key"].numpy()
        if len(outside := keys[(keys < 0) | (keys >= length)]):
            raise InputError(
                f"table {table.name!r} has key {outside[0]}, which is not a row number from 0 to "
                f"{length - 1}: give its size with --rows, or export it without --fixed-size"
            )
    if length > num_keys:
        notes.append(f"{table.name}: {length - num_keys:,} rows have no key, and are zeros")
    return length


def _write_fixed(table: Outgoing, stage: Path, parts: int, length: int) -> None:
    files = _create(table, stage, parts, "bin")
    dim = table.dim
    dtype = np.dtype([("key", "<i8"), *((column, "<f4", (dim,)) for column in files)])
    block_rows = parts * max(1, spill.GROUP_BYTES // (dtype.itemsize * parts))
    padded = parts * math.ceil(length / parts)
    with tempfile.TemporaryDirectory(dir=stage) as scratch:
        blocks = spill.Spill(Path(scratch), dtype)
        for batch in table.batches():
            records = np.empty(len(batch["key"]), dtype)
            for column, values in batch.items():
                records[column] = values
            blocks.add(batch["key"] // block_rows, records)
        for start in range(0, padded, block_rows):
            records = blocks.pop(start // block_rows)
            for column, paths in files.items():
                block = np.zeros((min(block_rows, padded - start), dim), "<f4")
                block[records["key"] - start] = records[column]
                for part, path in enumerate(paths):
                    append(path, block[part::parts])
