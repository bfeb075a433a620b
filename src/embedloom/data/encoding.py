"""Encoding rows as a batch, and checking their columns against the schema."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from embedloom.data import transforms
from embedloom.data.batch import Batch
from embedloom.data.chunks import Chunk, Texts
from embedloom.data.columns import Columns, WrongTypeError, value_type
from embedloom.data.labels import read_labels
from embedloom.data.names import listing, match, positional, quoted, suggestion
from embedloom.data.schema import Column, Schema
from embedloom.data.sources import memory
from embedloom.errors import InputError

_SPREADSHEET_NUMBER = re.compile(r"[0-9]([.,][0-9]+)?[Ee]\+[0-9]{2,3}")
_MAX_SUSPECTS = 100


def to_batch(rows: Any, schema: Schema) -> Batch:
    """Encodes rows that are in memory, exactly as they would be read from a file.

    Args:
        rows: A dict of columns, a DataFrame or an Arrow table. A dict of single values is one
            row. No label is needed, and columns that the schema lacks are ignored.
        schema: The schema of the training data.

    Raises:
        InputError: A column is absent or a value is bad. The message names the row and column.
    """
    encoder = Encoder(schema, labels=False)
    chunk = encoder.as_chunk(rows)
    encoder.check_names(memory.NAME, chunk.names or [""])
    columns = Columns(chunk, encoder.spellings(chunk.names))
    try:
        batch = encoder.encode(columns)
    except WrongTypeError as error:
        raise InputError(f"{memory.NAME}: {error}") from None
    if columns.faults:
        row = min(columns.faults)
        raise InputError(f"{memory.NAME}, {chunk.place(row)}{columns.faults[row]}")
    return batch


class Encoder:
    """Turns columns into a batch, as a schema says. Several threads may use it at once.

    Args:
        schema: The schema of the training data.
        labels: Whether to read labels, weights, groups and times.
        keep: Columns to pass on unchanged, in `Batch.kept`.
        time_format: The strptime format of the time column, if it has one.

    Raises:
        InputError: Labels are wanted, and the schema has none.
    """

    def __init__(
        self, schema: Schema, labels: bool, keep: Sequence[str] = (), time_format: str | None = None
    ) -> None:
        self._names = schema.batch_names
        if labels and not self._names.labels:
            raise InputError("the schema has no label; set data.label")
        self.schema = schema
        self.labels = self._names.labels if labels else ()
        self._label_columns = schema.label_columns
        self._keep = tuple(keep)
        self._weight = schema.weight if labels else None
        self._group = schema.group if labels else None
        self._time = schema.time if labels else None
        self._time_format = time_format
        inputs = schema.of_kind("number", "id", "list")
        self._numbers = [column for column in inputs if column.kind == "number"]
        self._runs = transforms.runs(self._numbers)
        self._ids = [column.name for column in inputs if column.kind == "id"]
        self._lists = [column for column in inputs if column.kind == "list"]
        roles = filter(None, [*self.labels, self._group, self._time])
        # The weight is optional: without it, every row has weight 1.
        self._needed = list(dict.fromkeys([*roles, *(column.name for column in inputs)]))

    def spellings(self, names: Sequence[str]) -> dict[str, str]:
        """Maps the schema's columns and the kept ones to their spellings among `names`."""
        known = tuple(column.name for column in self.schema.columns)
        return _match(self._keep, tuple(names)) | _match(known, tuple(names))

    def as_chunk(self, rows: Any) -> Chunk:
        """Converts rows in memory to a chunk, without the columns that are not needed."""
        if not hasattr(rows, "items"):
            return memory.as_chunk(rows)
        columns = {str(name): values for name, values in rows.items()}
        spellings = self.spellings(list(columns))
        if all(name in spellings for name in self._needed):
            columns = {spellings[name]: columns[spellings[name]] for name in self._needed}
        return memory.as_chunk(columns, [spellings.get(c.name, "") for c in self._lists])

    def encode(self, columns: Columns) -> Batch:
        """Encodes every row. Those that end up in `columns.faults` hold arbitrary values."""
        labels = _labels(columns, self._label_columns) if self.labels else None
        ids = np.empty((columns.chunk.rows, len(self._names.ids)), np.int64)
        numbers = torch.from_numpy(self._encode_numbers(columns, ids))
        columns.keys(self._ids, ids)
        batch = Batch(numbers, torch.from_numpy(ids), labels=labels, names=self._names)
        for column in self._lists:
            keys, offsets = columns.lists(column.name, column.separator)
            batch.lists[column.name] = torch.from_numpy(keys), torch.from_numpy(offsets)
        if self._weight:
            batch.weights = _weights(columns, self._weight)
        if self._group:
            batch.groups = torch.from_numpy(columns.single_keys(self._group))
        if self._time:
            batch.times = _seconds(columns, self._time, self._time_format)
        if self._keep:
            batch.kept = pa.table({name: columns.raw(name) for name in self._keep})
        return batch

    def _encode_numbers(self, columns: Columns, ids: np.ndarray) -> np.ndarray:
        """Returns the transformed numbers, and writes their bucket keys after the id columns."""
        raw = columns.numbers([column.name for column in self._numbers])
        parts, next_id = [], len(self._ids)
        for column, span in self._runs:
            if column.buckets:
                transforms.bucket(raw, span, column, ids, next_id)
                next_id += span.stop - span.start
            if column.transform != "bucket":
                parts.append(part := transforms.dense(raw[:, span], column))
                if column.offset is not None and not np.isfinite(part).all():
                    rule = f"the logarithm needs a number above {-column.offset:g}"
                    for other, results in zip(self._numbers[span], part.T, strict=True):
                        columns.refuse(np.isinf(results), other.name, rule)
        return parts[0] if len(parts) == 1 else np.concatenate([raw[:, :0], *parts], axis=1)

    def check_names(self, source: str, names: Sequence[str], sparse: bool = False) -> list[str]:
        """Checks that a file or table has the needed columns.

        Args:
            source: Its name, for messages.
            names: Its columns.
            sparse: Whether its rows may omit columns, so that a few may yet appear.

        Returns:
            Warnings about columns that are absent but not required.

        Raises:
            InputError: A required column is absent.
        """
        spellings = self.spellings(names)
        absent = [name for name in self._needed if name not in spellings]
        labels = [name for name in absent if name in self.labels]
        if absent and names[0] == positional(0) and not spellings.keys() - {positional(0)}:
            raise InputError(f"{source}: no header was found, and the columns are known by name")
        if len(absent) == len(labels) == 1:
            raise InputError(f"{source}: the label {quoted(absent[0])} is not among its columns")
        if absent and (not sparse or labels or 2 * len(absent) > len(self._needed)):
            raise InputError(f"{source}: it lacks {listing(absent)}; it has {listing(names)}")
        for name in self._keep:
            if name not in spellings:
                raise InputError(f"{source}: no column {quoted(name)}; {suggestion(name, names)}")
        warnings = []
        if absent:
            warnings.append(
                f"its first rows have no {listing(absent)}; where absent, a value reads as missing"
            )
        if self._weight and self._weight not in spellings:
            warnings.append(f"no column {quoted(self._weight)}, so every row has weight 1")
        return warnings

    def check_unknown(self, names: Sequence[str]) -> Iterator[str]:
        """Yields a warning if there are columns that the schema lacks."""
        known = set(self.spellings(names).values())
        if unknown := [name for name in names if name not in known]:
            yield f"left out {listing(unknown)}, which the schema does not have"

    def check_values(self, columns: Columns, typed: bool) -> Iterator[str]:
        """Yields warnings about types that differ from training, and about rounded ids."""
        changed: dict[tuple[str, str], list[str]] = {}
        rounded = {}
        for column in self.schema.of_kind("number", "id", "list"):
            if (name := columns.spellings.get(column.name)) is None:
                continue
            now = value_type(columns.chunk, name, typed, as_ids=column.kind != "number")
            if now and column.holds and now != column.holds:
                changed.setdefault((now, column.holds), []).append(name)
            if column.kind == "id" and (text := _rounded_id(columns.chunk, name)):
                rounded[name] = text
        for (now, before), names in changed.items():
            yield f"the type of {listing(names)} is {now} here, but was {before} in training"
        if rounded:
            yield (
                f"ids in {listing(list(rounded))} look as if a spreadsheet rounded them, such"
                f" as {next(iter(rounded.values()))}; they no longer match the original ids"
            )


@functools.lru_cache(maxsize=32)
def _match(wanted: tuple[str, ...], names: tuple[str, ...]) -> dict[str, str]:
    return match(wanted, names)


def _labels(columns: Columns, labels: Sequence[Column]) -> torch.Tensor:
    values = read_labels(columns, labels)
    return torch.from_numpy(values[:, 0] if len(labels) == 1 else values)


def _weights(columns: Columns, name: str) -> torch.Tensor:
    weights = columns.numbers([name])[:, 0]
    if name not in columns.spellings:
        weights[:] = 1
    columns.refuse(~(weights >= 0), name, "a weight must be 0 or more")
    return torch.from_numpy(weights)


def _seconds(columns: Columns, name: str, time_format: str | None) -> torch.Tensor:
    seconds = columns.times(name, time_format).seconds()
    columns.refuse(np.isinf(seconds), name, "a time must be at most nanoseconds since 1970")
    return torch.from_numpy(np.where(np.isfinite(seconds), seconds, 0).astype(np.int64))


def _rounded_id(chunk: Chunk, name: str) -> str | None:
    cells, index = chunk.cells(name) or (None, 0)
    if isinstance(cells, Texts):
        ends = cells.ends[:, index]
        rows = np.flatnonzero(ends - cells.starts[:, index] >= 5)
        signed = (cells.data[ends[rows] - 3] == ord("+")) | (cells.data[ends[rows] - 4] == ord("+"))
        for row in rows[signed][:_MAX_SUSPECTS]:
            if _SPREADSHEET_NUMBER.fullmatch(text := cells.text(row, index)):
                return text
    return None
