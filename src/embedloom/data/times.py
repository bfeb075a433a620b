"""Points in time, as whole seconds since 1970."""

import contextlib
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

from embedloom.data.cells import FIRST, Numbers, Texts
from embedloom.data.parsing import UNREADABLE, text_numbers

_MOST_SECONDS = 1e11
"""The year 5138 in seconds, or 1973 in milliseconds."""


def seconds(cells: Texts | Numbers, column: int) -> np.ndarray:
    """float64 [rows]: NaN where missing, and `UNREADABLE` where it is no time."""
    out, source = np.empty((len(cells), 1)), np.array([column])
    if isinstance(cells, Numbers):
        cells.numbers(source, out, FIRST)
    else:
        mark = ord(cells.mark or ".")
        text_numbers(cells.data, cells.starts, cells.ends, source, mark, out, FIRST)
    times = out[:, 0]
    for _ in ("milliseconds", "microseconds", "nanoseconds"):
        times[np.abs(times) >= _MOST_SECONDS] /= 1000
    times[np.abs(times) >= _MOST_SECONDS] = UNREADABLE
    if isinstance(cells, Texts) and len(rows := np.flatnonzero(np.isinf(times))):
        times[rows] = _from_iso(cells, column, rows)
    return np.floor(times)


def _from_iso(cells: Texts, column: int, rows: np.ndarray) -> np.ndarray:
    """Arrow reads a column that has a zone in all its values or in none; Python reads the rest."""
    texts = cells.arrow(column).take(rows)
    for zone in (None, "UTC"):
        with contextlib.suppress(pa.ArrowException):
            return texts.cast(pa.timestamp("ns", zone)).cast(pa.int64()).to_numpy() // 10**9
    return np.array([_parse(cells.text(row, column)) for row in rows.tolist()])


def _parse(text: str) -> float:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        return UNREADABLE
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
