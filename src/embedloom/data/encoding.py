"""Encoding rows as a batch, and checking their columns against the schema."""

import functools
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import torch

from embedloom.data import transforms
from embedloom.data.batch import Batch
from embedloom.data.chunks import Chunk, Lists, Texts
from embedloom.data.columns import Columns, value_type
from embedloom.data.id_texts import IdTextWriter
from embedloom.data.labels import read_labels
from embedloom.data.names import listing, match, positional, quoted, suggestion
from embedloom.data.notation import PLAIN
from embedloom.data.parsing import has_exponent
from embedloom.data.schema import EMPTY, INPUTS, STATED, Column, Schema
from embedloom.data.times import write_parts
from embedloom.errors import InputError

_SPREADSHEET_NUMBER = re.compile(r"[0-9]([.,][0-9]+)?[Ee]\+[0-9]{2,3}")
_MAX_SUSPECTS = 100
_DAY_NUMBERS = 1e4, 1e8
"""Between these lie 45322 and 20240131, which as seconds would be days in the early 1970s."""


class Encoder:
    """Turns columns into a batch, as a schema says. Several threads may use it at once.

    Args:
        schema: The schema of the training data.
        labels: Whether to read labels, weights, groups and times.
        keep: Columns to pass on unchanged, in `Batch.kept`.
        time_format: The strptime format of times, in place of the one that the schema has.
        id_texts: Is given the text of each hashed id.

    Raises:
        InputError: Labels are wanted, and the schema has none.
    """

    def __init__(
        self,
        schema: Schema,
        labels: bool,
        keep: Sequence[str] = (),
        time_format: str | None = None,
        id_texts: IdTextWriter | None = None,
    ) -> None:
        self._names = schema.batch_names
        if labels and not self._names.labels:
            raise InputError("the schema has no label; set data.label")
        self.schema = schema
        self.labels = self._names.labels if labels else ()
        self._label_columns = schema.label_columns
        self._keep, self._id_texts = tuple(keep), id_texts
        self._weight = schema.weight if labels else None
        self._group = schema.group if labels else None
        self._clock = schema.time if labels else None
        clocks = (column for column in schema.columns if column.name == schema.time)
        self._clock_column = next(clocks, Column(name=schema.time or "", kind="ignore"))
        is_new = all(column.time_format != time_format for column in schema.columns)
        self._time_format = time_format if is_new else None

        self._ids = [column.name for column in schema.id_columns]
        self._numbers = [column.name for column in schema.number_columns]
        self._notations = {c.name: c.notation for c in schema.columns if c.notation != PLAIN}
        self._transforms = transforms.NumberTransforms(schema.number_columns)
        self._shifted = any(c.offset is not None for c in self._transforms.dense_columns)
        both = [column for column in schema.id_columns if column.both]
        self._both = {column.name for column in both}
        self._may_be_text = {column.name for column in both if column.kind == "id"}
        self._both_places = tuple(
            np.array([i for i, name in enumerate(names) if name in self._both], np.int64)
            for names in (self._numbers, self._ids)
        )
        self._lists = [(column, column.list_syntax) for column in schema.of_kind("list")]
        self._vectors = [(column, column.list_syntax) for column in schema.of_kind("vector")]
        self._vector_scales = [
            np.array([x for column, _ in self._vectors for x in getattr(column, field)], np.float32)
            for field in ("means", "deviations")
        ]
        self._times = schema.of_kind("time")

        # Without a weight, every row has weight 1. Without a time, it has no hour or weekday.
        self._optional = [column.name for column in self._times]
        used = [*self.labels, self._group, self._clock, *(c.name for c in schema.of_kind(*INPUTS))]
        self._needed = [name for name in dict.fromkeys(used) if name and name not in self._optional]
        self._unwarned = {
            "rounded": {column.name for column in schema.of_kind("id", "list")},
            "filled": {column.name for column in schema.columns if column.reason == EMPTY},
        }

    def spellings(self, names: Sequence[str]) -> dict[str, str]:
        """Maps the schema's columns and the kept ones to their spellings among `names`."""
        known = tuple(column.name for column in self.schema.columns)
        return _match(self._keep, tuple(names)) | _match(known, tuple(names))

    def encode(self, columns: Columns) -> Batch:
        """Encodes every row. Those that end up in `columns.faults` hold arbitrary values."""
        columns.id_texts = self._id_texts
        labels = _labels(columns, self._label_columns) if self.labels else None
        ids = np.empty((columns.chunk.rows, len(self._names.ids)), np.int64)
        raw = columns.numbers(self._numbers, self._notations, self._may_be_text)
        numbers = self._transforms.dense(raw)
        if self._shifted and not np.isfinite(numbers).all():
            for column, results in zip(self._transforms.dense_columns, numbers.T, strict=True):
                rule = f"the logarithm needs a number above {-(column.offset or 0):g}"
                columns.refuse(np.isinf(results), column.name, rule)
        columns.keys(self._ids, ids, self._notations, self._both)
        if self._both:
            sources, targets = self._both_places
            transforms.keys_by_value(raw, sources, targets, ids)
        self._transforms.buckets(raw, ids, len(self._ids))

        batch = Batch(
            torch.from_numpy(numbers), torch.from_numpy(ids), labels=labels, names=self._names
        )
        self._add_times(columns, batch, ids)
        self._add_lists(columns, batch)
        if self._weight:
            batch.weights = _weights(columns, self._weight)
        if self._group:
            groups = np.empty((len(ids), 1), np.int64)
            columns.keys([self._group], groups, self._notations)
            batch.groups = torch.from_numpy(groups[:, 0])
        if self._keep:
            batch.kept = pa.table({name: columns.raw(name) for name in self._keep})
        return batch

    def _add_times(self, columns: Columns, batch: Batch, ids: np.ndarray) -> None:
        """Writes the parts of times after the buckets in `ids`, and reads the clock."""
        place, read = len(self._ids) + self._transforms.num_buckets, {}
        for column in self._times:
            read[column.name] = self._seconds(columns, column)
            write_parts(read[column.name], column.parts, ids, place)
            place += len(column.parts)
        if clock := self._clock:
            if (seconds := read.get(clock)) is None:
                seconds = self._seconds(columns, self._clock_column)
            known = np.where(np.isfinite(seconds), seconds, 0)
            batch.times = torch.from_numpy(known.astype(np.int64))

    def _seconds(self, columns: Columns, column: Column) -> np.ndarray:
        times = columns.times(column.name, self._time_format or column.time_format)
        seconds = times.seconds()
        rule = "a time must be at most nanoseconds since 1970"
        columns.refuse(np.isinf(seconds), column.name, rule)
        if column.kind == "time" and column.reason != STATED:
            days = (seconds > _DAY_NUMBERS[0]) & (seconds < _DAY_NUMBERS[1]) & ~times.is_date
            advice = "; save a spreadsheet's day numbers as dates, or set data.time_format"
            columns.refuse(days, column.name, "a time must count seconds since 1970", advice)
        return seconds

    def _add_lists(self, columns: Columns, batch: Batch) -> None:
        for column, syntax in self._lists:
            keys, offsets, weights = columns.lists(
                column.name,
                syntax,
                column.notation,
                column.max_length,
                column.newest == "first",
                column.padding,
            )
            batch.lists[column.name] = torch.from_numpy(keys), torch.from_numpy(offsets)
            if weights is not None:
                weights = transforms.bounded_weights(weights)
                batch.list_weights[column.name] = torch.from_numpy(weights)
        if self._vectors:
            parts = [columns.vectors(c.name, syntax, c.dim) for c, syntax in self._vectors]
            vectors = transforms.standardized(np.concatenate(parts, axis=1), *self._vector_scales)
            batch.vectors = torch.from_numpy(vectors)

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
        if timeless := [name for name in self._optional if name not in spellings]:
            warnings.append(f"no column {listing(timeless)}, so the rows' time reads as missing")
        return warnings

    def check_unknown(self, names: Sequence[str]) -> Iterator[str]:
        """Yields a warning if there are columns that the schema lacks."""
        known = set(self.spellings(names).values())
        if unknown := [name for name in names if name not in known]:
            yield f"left out {listing(unknown)}, which the schema does not have"

    def check_values(self, columns: Columns, typed: bool, first: bool = True) -> Iterator[str]:
        """Yields warnings about a chunk. It is quick enough for every chunk of a stream.

        Args:
            columns: The chunk.
            typed: Whether its format stores types.
            first: Whether it is the first one read of its file, whose types are then checked too.
        """
        if first:
            yield from self._check_types(columns, typed)
        if rounded := _rounded_ids(columns, self._unwarned["rounded"]):
            self._unwarned["rounded"] = self._unwarned["rounded"] - rounded.keys()
            yield (
                f"ids in {listing([columns.spellings[name] for name in rounded])} look as if a "
                f"spreadsheet rounded them, such as {next(iter(rounded.values()))}; they no longer "
                "match the original ids"
            )
        for name in sorted(self._unwarned["filled"]):
            if columns.has_values(name):
                self._unwarned["filled"] = self._unwarned["filled"] - {name}
                yield (
                    f"{quoted(name)} has values here, but is left out because the sampled rows had "
                    f"none; a new run uses it if data.columns.{name}.kind is set"
                )

    def _check_types(self, columns: Columns, typed: bool) -> Iterator[str]:
        changed: dict[tuple[str, str], list[str]] = {}
        for column in self.schema.of_kind("number", "id", "list"):
            if column.holds and (name := columns.spellings.get(column.name)) is not None:
                now = value_type(columns.chunk, name, typed, as_ids=not column.is_number)
                if now and now != column.holds:
                    changed.setdefault((now, column.holds), []).append(name)
        for (now, before), names in changed.items():
            yield f"the type of {listing(names)} is {now} here, but was {before} in training"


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


def _rounded_ids(columns: Columns, names: set[str]) -> dict[str, str]:
    """Returns an id such as 2.42E+05 for each of the named columns that has one."""
    suspect: dict[int, bool] = {}
    found = {}
    for name, spelling in columns.spellings.items():
        if name in names and (texts := _texts(columns.chunk, spelling)):
            cells, index = texts
            if id(cells) not in suspect:
                suspect[id(cells)] = has_exponent(cells.data)
            if suspect[id(cells)] and (text := _rounded_id(cells, index)):
                found[name] = text
    return found


def _texts(chunk: Chunk, name: str) -> tuple[Texts, int] | None:
    cells, index = chunk.grids.get(name) or (None, 0)
    cells = cells.items if isinstance(cells, Lists) else cells
    return (cells, index) if isinstance(cells, Texts) and len(cells) else None


def _rounded_id(cells: Texts, index: int) -> str | None:
    ends = cells.ends[:, index]
    rows = np.flatnonzero(ends - cells.starts[:, index] >= 5)
    signed = (cells.data[ends[rows] - 3] == ord("+")) | (cells.data[ends[rows] - 4] == ord("+"))
    texts = (cells.text(row, index) for row in rows[signed][:_MAX_SUSPECTS])
    return next(filter(_SPREADSHEET_NUMBER.fullmatch, texts), None)
