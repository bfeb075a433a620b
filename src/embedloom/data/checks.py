"""Hold a file's columns against the schema, before and as its first rows are read."""

import logging
import re
from collections.abc import Iterator, Sequence

import numpy as np

from embedloom.data.arrow import cells_of
from embedloom.data.cells import Chunk, Lists, Texts
from embedloom.data.encode import Encoder
from embedloom.data.names import listing, positional, quoted, suggestion
from embedloom.errors import InputError
from embedloom.keys.text import MISSING_WORDS

logger = logging.getLogger("embedloom.data")

_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)([.,][0-9]+)?")
_SPREADSHEET_NUMBER = re.compile(r"[0-9]([.,][0-9]+)?[Ee]\+[0-9]{2,3}")
_SAMPLE_ROWS = 100


class Notices:
    """Logs each thing once, with the first file that it is true of."""

    def __init__(self) -> None:
        self._told: set[str] = set()

    def tell(self, source: str, notice: str) -> None:
        if notice not in self._told:
            self._told.add(notice)
            logger.warning("%s: %s", source, notice)


def check_names(
    source: str, names: Sequence[str], encoder: Encoder, sparse: bool = False
) -> Iterator[str]:
    """Refuse a lack of columns. A sparse format may merely have no values for a few, so far."""
    spellings = encoder.spellings(names)
    absent = [name for name in encoder.needed if name not in spellings]
    if absent and names[0] == positional(0) and not spellings.keys() - {positional(0)}:
        raise InputError(f"{source}: no header was found, and the columns are known by name")
    if absent == [encoder.label]:
        raise InputError(f"{source}: the label {quoted(absent[0])} is not among its columns")
    if absent and (not sparse or encoder.label in absent or 2 * len(absent) > len(encoder.needed)):
        raise InputError(f"{source}: it lacks {listing(absent)}; it has {listing(names)}")
    for name in encoder.keep:
        if name not in spellings:
            raise InputError(f"{source}: no column {quoted(name)}; {suggestion(name, names)}")
    if absent:
        yield f"its first rows have no {listing(absent)}; where absent, a value reads as missing"
    if encoder.label and encoder.schema.weight and encoder.schema.weight not in spellings:
        yield f"no column {quoted(encoder.schema.weight)}, so every row has weight 1"


def unknown_columns(names: Sequence[str], encoder: Encoder) -> Iterator[str]:
    known = set(encoder.spellings(names).values())
    if unknown := [name for name in names if name not in known]:
        yield f"left out {listing(unknown)}, which the schema does not have"


def check_values(chunk: Chunk, encoder: Encoder, typed: bool) -> Iterator[str]:
    spellings = encoder.spellings(chunk.names)
    changed: dict[tuple[str, str], list[str]] = {}
    suspects = []
    for column in encoder.schema.of_kind("number", "id", "list"):
        if (name := spellings.get(column.name)) is None:
            continue
        now = holds(chunk, name, typed, as_ids=column.kind != "number")
        if now and column.holds and now != column.holds:
            changed.setdefault((now, column.holds), []).append(name)
        if column.kind == "id":
            suspects.append(name)
    for (now, before), names in changed.items():
        yield f"the type of {listing(names)} is {now} here, but was {before} in training"
    if spoiled := {name: text for name in suspects if (text := _spoiled_id(chunk, name))}:
        yield (
            f"ids in {listing(list(spoiled))} look as if a spreadsheet rounded them, such"
            f" as {next(iter(spoiled.values()))}; they no longer match the ids that they were"
        )


def holds(chunk: Chunk, name: str, typed: bool, as_ids: bool) -> str | None:
    """A column's type: as stored if the format has types, or else as its first values look."""
    cells, index = cells_of(chunk, name) or (None, 0)
    if isinstance(cells, Lists):
        cells = cells.items
    if not isinstance(cells, Texts):
        filled = cells and (cells.missing is None or not cells.missing.all())
        return "numbers" if filled else None
    if typed and not cells.mark:
        return "text"
    if not as_ids:
        return "numbers"
    texts = {cells.text(row, index) for row in range(min(len(cells), _SAMPLE_ROWS))}
    texts -= {"", *MISSING_WORDS}
    others = sum(not _PLAIN_NUMBER.fullmatch(text) for text in texts)
    return "text" if 10 * others > len(texts) else "numbers" if len(texts) > 4 else None


def _spoiled_id(chunk: Chunk, name: str) -> str | None:
    cells, index = cells_of(chunk, name) or (None, 0)
    if isinstance(cells, Texts):
        ends = cells.ends[:, index]
        rows = np.flatnonzero(ends - cells.starts[:, index] >= 5)
        signed = (cells.data[ends[rows] - 3] == ord("+")) | (cells.data[ends[rows] - 4] == ord("+"))
        for row in rows[signed][:_SAMPLE_ROWS]:
            if _SPREADSHEET_NUMBER.fullmatch(text := cells.text(row, index)):
                return text
    return None
