"""From a chunk of any format to a batch, as the schema says."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from embedloom.data import transforms
from embedloom.data.batch import Batch
from embedloom.data.cells import Chunk
from embedloom.data.names import match
from embedloom.data.schema import Schema
from embedloom.data.values import Values
from embedloom.errors import InputError


class Encoded(NamedTuple):
    batch: Batch
    faults: dict[int, str]
    """For each bad row, the rest of a message that begins with its place."""


class Encoder:
    """Holds no state, so that several threads may call it."""

    def __init__(self, schema: Schema, labels: bool, keep: Sequence[str] = ()) -> None:
        if labels and schema.label is None:
            raise InputError("the schema has no label; set data.label")
        self.schema = schema
        self.keep = tuple(keep)
        self.label = schema.label if labels else None
        self._weight = schema.weight if labels else None
        self._group = schema.group if labels else None
        self._time = schema.time if labels else None
        self._numbers = schema.of_kind("number")
        self._runs = transforms.runs(self._numbers)
        self._ids = [column.name for column in schema.of_kind("id")]
        self._lists = schema.of_kind("list")
        self._names = schema.batch_names
        self._width = len(self._names.ids)
        inputs = [column.name for column in schema.of_kind("number", "id", "list")]
        roles = filter(None, [self.label, self._group, self._time])
        self.needed = list(dict.fromkeys([*roles, *inputs]))
        """The columns that a file must have. Without weights, every row has weight 1."""

    def spellings(self, names: Sequence[str]) -> dict[str, str]:
        """The names that a file has for the schema's columns and the kept ones."""
        known = tuple(column.name for column in self.schema.columns)
        return _match(self.keep, tuple(names)) | _match(known, tuple(names))

    def encode(self, chunk: Chunk) -> Encoded:
        spellings = self.spellings(chunk.names)
        values = Values(chunk, spellings)
        labels = None if self.label is None else _labels(values, self.label)
        ids = np.empty((chunk.rows, self._width), np.int64)
        numbers = self._encode_numbers(values, ids)
        values.keys(self._ids, ids)
        batch = Batch(
            torch.from_numpy(numbers), torch.from_numpy(ids), labels=labels, names=self._names
        )
        for column in self._lists:
            keys, offsets = values.lists(column.name, column.separator)
            batch.lists[column.name] = torch.from_numpy(keys), torch.from_numpy(offsets)
        if self._weight:
            batch.weights = _weights(values, self._weight, self._weight in spellings)
        if self._group:
            batch.groups = torch.from_numpy(values.single_keys(self._group))
        if self._time:
            batch.times = torch.from_numpy(values.times(self._time))
        if self.keep:
            kept = {
                name: chunk.arrow(spellings[name]) if name in spellings else pa.nulls(chunk.rows)
                for name in self.keep
            }
            batch.kept = pa.table(kept)
        return Encoded(batch, values.faults)

    def _encode_numbers(self, values: Values, ids: np.ndarray) -> np.ndarray:
        """Give the dense values, and write the buckets after the id columns."""
        raw = values.numbers([column.name for column in self._numbers])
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
                        values.refuse(np.isinf(results), other.name, rule)
        return parts[0] if len(parts) == 1 else np.concatenate([raw[:, :0], *parts], axis=1)


@functools.lru_cache(maxsize=32)
def _match(wanted: tuple[str, ...], names: tuple[str, ...]) -> dict[str, str]:
    return match(wanted, names)


def _labels(values: Values, name: str) -> torch.Tensor:
    labels = values.numbers([name])[:, 0]
    values.refuse((labels != 0) & (labels != 1), name, "the label must be 0 or 1")
    return torch.from_numpy(labels)


def _weights(values: Values, name: str, present: bool) -> torch.Tensor:
    weights = values.numbers([name])[:, 0]
    if not present:
        weights[:] = 1
    values.refuse(~(weights >= 0), name, "a weight must be 0 or more")
    return torch.from_numpy(weights)
