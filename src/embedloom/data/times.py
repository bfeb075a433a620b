"""The one parser of times, for ranking and retrieval."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from embedloom.data.chunks import FIRST, Numbers, Texts
from embedloom.data.config import TimePart
from embedloom.data.parsing import UNREADABLE, possible_values, text_numbers
from embedloom.kernels.cpu.jit import kernel
from embedloom.keys import MISSING_KEY

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MAX_SECONDS = 1e11
"""The year 5138 in seconds, or 1973 in milliseconds."""
_PARTS = {"hour": (3600, 0, 24), "weekday": (86_400, 3, 7)}
"""The seconds in a unit, the value at the start of 1970, and the number of values."""
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_ISO_TYPES = pa.timestamp("ns"), pa.timestamp("ns", "UTC")
_YEAR_FIRST = re.compile(r"^(\d{4})/(\d\d)/")
_DIGITS_ONLY = re.compile(r"(%[YymdjHMS])+")


class Times(NamedTuple):
    """Parsed times. Sorting by `values` and then by `fine` orders them without any rounding."""

    values: np.ndarray
    """float64: a number as it is, or a date's seconds since 1970. NaN if missing; inf if bad."""
    fine: np.ndarray
    """int64: a date's nanoseconds, or a whole number that is too large for a float64."""
    is_date: np.ndarray

    def seconds(self) -> np.ndarray:
        """Returns whole seconds since 1970, as float64. A number's size tells its unit."""
        seconds = np.empty(len(self.values))
        _to_seconds(np.ascontiguousarray(self.values), self.is_date, seconds)
        return seconds


def write_parts(
    seconds: np.ndarray, parts: Sequence[TimePart], ids: np.ndarray, first: int
) -> None:
    """Writes each time's hour (in UTC) or weekday (0 is Monday) to `ids`, from column `first`."""
    for place, part in enumerate(parts, first):
        _write_part(seconds, *_PARTS[part], ids, place)


def parse_times(cells: Texts | Numbers, column: int, time_format: str | None) -> Times:
    """Parses a column of numbers, ISO 8601 dates, or dates in a strptime format."""
    out, source = np.empty((len(cells), 1)), np.array([column])
    if isinstance(cells, Numbers):
        cells.numbers(source, out, FIRST)
        # Only a format such as %Y%m%d can describe a stored number.
        time_format = time_format if _DIGITS_ONLY.fullmatch(time_format or "") else None
    else:
        mark = ord(cells.mark or ".")
        text_numbers(cells.data, cells.starts, cells.ends, source, mark, out, FIRST)
    times = Times(out[:, 0], np.zeros(len(cells), np.int64), np.zeros(len(cells), bool))

    if time_format:
        rows = np.flatnonzero(~np.isnan(times.values))
        texts = _texts(cells, column, rows)
        _put(times, rows, from_arrow(pc.strptime(texts, time_format, "s", error_is_null=True)))
        # A model that was trained on one format still takes ISO dates.
        if len(others := np.flatnonzero(np.isnan(times.values[rows]))):
            iso = _from_text(texts.take(others), None)
            iso.values[~iso.is_date] = UNREADABLE
            _put(times, rows[others], iso)
        return times
    if not (np.abs(times.values) >= 2**53).any():
        return times
    if len(rows := np.flatnonzero(np.isfinite(times.values) & (np.abs(times.values) >= 2**53))):
        whole = cells.arrow(column).take(rows)
        if isinstance(cells, Texts):
            whole = _cast(whole, pa.int64())
        if whole is not None and types.is_integer(whole.type):
            times.fine[rows] = whole.to_numpy()
            times.values[rows] = whole.to_numpy()  # The kernel drops digits beyond the 18th.
    if isinstance(cells, Texts) and len(rows := np.flatnonzero(np.isinf(times.values))):
        _put(times, rows, _from_text(_texts(cells, column, rows), cells.mark))
    return times


def from_arrow(array: pa.Array) -> Times:
    """Converts an array of timestamps, dates or times of day."""
    if types.is_date(array.type):
        array = array.cast(pa.timestamp("ms"))
    ticks = array.view(pa.int32() if array.type.bit_width == 32 else pa.int64())
    per_second = _PER_SECOND[array.type.unit]
    seconds, rest = np.divmod(ticks.fill_null(0).to_numpy().astype(np.int64), per_second)
    values = np.where(array.is_null().to_numpy(zero_copy_only=False), np.nan, seconds)
    return Times(values, rest * (10**9 // per_second), np.ones(len(array), bool))


@kernel
def _to_seconds(values: np.ndarray, is_date: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(values)):
        value = values[row]
        if not is_date[row]:
            for _ in range(3):  # from nanoseconds, microseconds or milliseconds
                value = value / 1000 if abs(value) >= _MAX_SECONDS else value
            value = UNREADABLE if abs(value) >= _MAX_SECONDS else value
        out[row] = np.floor(value)


@kernel
def _write_part(
    seconds: np.ndarray, unit: int, start: int, count: int, ids: np.ndarray, place: int
) -> None:
    for row in range(len(seconds)):
        known = np.isfinite(seconds[row])
        units = np.int64(np.floor(seconds[row] / unit)) if known else 0
        ids[row, place] = (units + start) % count if known else MISSING_KEY


def _texts(cells: Texts | Numbers, column: int, rows: np.ndarray) -> pa.Array:
    return pc.utf8_trim_whitespace(cells.arrow(column).take(rows).cast(pa.large_string()))


def _put(times: Times, rows: np.ndarray, parsed: Times) -> None:
    for field, values in zip(times, parsed, strict=True):
        field[rows] = values


def _cast(texts: pa.Array, kind: pa.DataType) -> pa.Array | None:
    try:
        texts[:1].cast(kind)  # A cast that fails is slow, since it goes on to the end.
        return texts.cast(kind)
    except pa.ArrowException:
        return None


def _from_text(texts: pa.Array, mark: str | None) -> Times:
    """Arrow parses ISO dates if all of them have a zone or none has. Python parses the rest."""
    for kind in _ISO_TYPES:
        if (dates := _cast(texts, kind)) is not None:
            return from_arrow(dates)
    encoded = texts.dictionary_encode()
    parsed = [_parse(text, mark) for text in encoded.dictionary.to_pylist()]
    rows = encoded.indices.to_numpy()
    return Times(*(np.array(field)[rows] for field in zip(*parsed, strict=True)))


def _parse(text: str, mark: str | None) -> tuple[float, int, bool]:
    if text.startswith("0000-00-00"):  # MySQL's missing date
        return np.nan, 0, True
    try:
        date = datetime.fromisoformat(_YEAR_FIRST.sub(r"\1-\2-", text))
    except ValueError:
        numbers = possible_values(text, mark)
        is_number = len(numbers) == 1 and not text.isalpha()
        return numbers.pop() if is_number else UNREADABLE, 0, False
    since = date.replace(tzinfo=date.tzinfo or UTC) - _EPOCH
    return float(since // timedelta(seconds=1)), 1000 * since.microseconds, True
