"""JSON Lines: one object per line."""

import io
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from embedloom.data.chunks import Chunk, arrow_chunk, is_list
from embedloom.data.formats.streams import NOT_UTF8, LineReader
from embedloom.data.limits import MAX_COLUMNS
from embedloom.errors import InputError

_MAX_BRACKETS = 1000
"""Arrow's parser recurses, so it gets no line that might nest deeper than this."""


class JsonLinesReader(LineReader):
    """Reads with Arrow's parser, or with Python's where lines are bad or types are mixed."""

    sparse = True

    def _inspect(self) -> list[str]:
        chunk = self._decode(*self._rows(self._split(self._head())[:256], 1), fast=False)
        if chunk.rows and not chunk.names:
            cause = chunk.faults.get(0, "the object is empty")
            raise InputError(f"{self.name}, {chunk.place(0)}: {cause}")
        return chunk.names

    def _split(self, text: bytes) -> list[bytes]:
        return io.BytesIO(text).readlines()  # Within a line, JSON takes a CR for a blank.

    def _decode(self, lines: list[bytes], numbers: np.ndarray, fast: bool = True) -> Chunk:
        def place(row: int) -> str:
            return f"line {numbers[row]}"

        return decode_json_lines(self.name, lines, place, fast)


def decode_json_lines(
    source: str, lines: list[bytes], place: Callable[[int], str], fast: bool = True
) -> Chunk:
    """Returns a row for each line, which ends with its line break. A bad one is among the faults.

    Raises:
        InputError: There are too many columns. The message begins with `source`.
    """
    if fast and (table := _parse_with_arrow(lines)) is not None:
        chunk = arrow_chunk(table, place)
        if not any(map(_was_altered, chunk.arrays.values())):
            return chunk
    chunk = Chunk(len(lines), place)
    columns: dict[str, dict[int, Any]] = {}
    for row, line in enumerate(lines):
        try:
            fields = list(_flatten(_parse_line(line)))
        except (ValueError, RecursionError) as error:
            chunk.faults[row] = _explain(error)
            continue
        for name, value in fields:
            columns.setdefault(name, {})[row] = value
        if len(columns) > MAX_COLUMNS:
            raise InputError(f"{source}: more than {MAX_COLUMNS:,} columns")
    chunk.arrays = {name: _as_text(values, len(lines)) for name, values in columns.items()}
    return chunk


def _parse_with_arrow(lines: list[bytes]) -> pa.Table | None:
    """Returns None unless all lines are valid and each column has one type."""
    long = (line for line in lines if len(line) > _MAX_BRACKETS)
    if not lines or any(line.count(b"[") + line.count(b"{") > _MAX_BRACKETS for line in long):
        return None
    block = b"".join(lines)
    if not all(line.startswith(b"{") for line in lines) or block.count(b"\r{"):
        return None
    options = pa.json.ReadOptions(use_threads=False, block_size=len(block) + 1)
    try:
        table = pa.json.read_json(pa.BufferReader(block), options)
        if dates := [(f.name, pa.string()) for f in table.schema if pa.types.is_timestamp(f.type)]:
            as_text = pa.json.ParseOptions(explicit_schema=pa.schema(dates))
            table = pa.json.read_json(pa.BufferReader(block), options, as_text)
        table.validate(full=True)
    except (pa.ArrowException, UnicodeError):
        return None
    return table if table.num_rows == len(lines) else None


def _was_altered(array: pa.Array) -> bool:
    """Arrow reads large integers beside floats as floats, and some texts as times."""
    if is_list(array.type):
        return _was_altered(array.flatten())
    if pa.types.is_floating(array.type):
        return (pc.max(pc.abs(array)).as_py() or 0) >= 2**53
    return bool(pa.types.is_timestamp(array.type))


def _parse_line(line: bytes) -> dict[str, Any]:
    value = json.loads(
        line.decode().rstrip(), parse_int=str, parse_float=_float, parse_constant=str
    )
    if not isinstance(value, dict):
        raise ValueError("not a JSON object")
    return value


def _float(text: str) -> str:
    """Spell it as `to_keys` would, unless a float cannot hold it."""
    value = float(text)
    return text if abs(value) >= 2**53 else str(int(value) if value.is_integer() else value)


def _explain(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg}, character {error.colno})"
    if isinstance(error, UnicodeError):
        return NOT_UTF8
    return "nested too deeply" if isinstance(error, RecursionError) else str(error)


def _flatten(value: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, item in value.items():
        if isinstance(item, dict):
            yield from _flatten(item, f"{prefix}{key}.")
        else:
            yield prefix + key, [*map(_scalar, item)] if isinstance(item, list) else _scalar(item)


def _scalar(value: Any) -> str | None:
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if isinstance(value, bool):
        return str(int(value))
    return None if value is None else json.dumps(value)


def _as_text(by_row: dict[int, Any], rows: int) -> pa.Array:
    values = [by_row.get(row) for row in range(rows)]
    if not any(isinstance(value, list) for value in by_row.values()):
        return pa.array(values, pa.string())
    return pa.array([[v] if isinstance(v, str) else v for v in values], pa.list_(pa.string()))
