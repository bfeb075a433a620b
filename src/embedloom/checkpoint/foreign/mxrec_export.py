"""Writes tables as the TensorFlow side of mxRec lays them out."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from embedloom.checkpoint.foreign.exporting import append, open_tables, staged
from embedloom.checkpoint.foreign.mxrec import ATTRIBUTE, DATA, SLOT_PARTS
from embedloom.errors import InputError


def export_mxrec(path: Path, out: Path, *, tables: Collection[str] = ()) -> list[str]:
    """Write `out/<table>/<part>/slice.*`, and return what the user must be told."""
    notes: list[str] = []
    outgoing = open_tables(path, tables, SLOT_PARTS, notes)
    earlier = [out / table.file_name for table in outgoing if (out / table.file_name).exists()]
    for folder in earlier:
        if not (folder / "key" / DATA).exists():
            raise InputError(f"{folder} is in the way, and is not an earlier export of that table")
    with staged(out, earlier) as stage:
        for table in outgoing:
            parts = {"key": "key", "weight": "embedding"} | {s: SLOT_PARTS[s] for s in table.slots}
            folders = {column: stage / table.file_name / part for column, part in parts.items()}
            length, dim = table.reader.table.num_keys, table.dim
            for column, folder in folders.items():
                folder.mkdir(parents=True)
                (folder / DATA).touch()
                attribute = (length, 8) if column == "key" else (length, dim, 4)
                append(folder / ATTRIBUTE, np.array(attribute, "<i8"))
            for batch in table.batches():
                for column, folder in folders.items():
                    append(folder / DATA, batch[column])
    return notes
