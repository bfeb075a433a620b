"""Side tables: the features of users and items, which are joined to rows by key.

A table is encoded once, so joining is a search for each key and a copy of its row.
`joining.py` makes the tables from a user's files.
"""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from embedloom.checkpoint import attachments
from embedloom.checkpoint.attachments import Attachment
from embedloom.data.batch import Batch, BatchNames
from embedloom.data.schema import Schema
from embedloom.errors import InputError

_PACKED = "ids", "numbers", "vectors"


class SideTable:
    """The encoded rows of one side table.

    Attributes:
        stored: The table as a run or an export holds it.
        keys: The distinct keys, rising.
        rows: The row of each key, and then one of missing values, which stands for any other key.
    """

    def __init__(self, stored: Attachment) -> None:
        self.stored = stored
        self.keys = stored.tensors["keys"].numpy()
        self.rows = _from_tensors(stored.tensors)

    @classmethod
    def of(cls, name: str, keys: np.ndarray, rows: Batch) -> Self:
        """Returns the table called `name` that has these `keys` and `rows`."""
        return cls(Attachment.of(name, {"keys": torch.from_numpy(keys), **to_tensors(rows)}))

    def __len__(self) -> int:
        return len(self.keys)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Returns the place of each key in `rows`, which is `len(self)` for an unknown key."""
        places = self.keys.searchsorted(keys)
        places[self.keys.take(places, mode="clip") != keys] = len(self)
        return places


class SideTables:
    """The side tables of a schema, of which there may be none. Threads may share them.

    Args:
        schema: All the model's columns.
        tables: A table for each of `schema.joins`, by its name.

    Attributes:
        logged: The schema of what a log or a request holds. `join` takes rows encoded under it.
    """

    def __init__(self, schema: Schema, tables: Mapping[str, SideTable] | None = None) -> None:
        self.schema, self.tables = schema, dict(tables or {})
        self.logged = logged_schema(schema)
        self._names = schema.batch_names
        parts = [self.logged.batch_names, *(self.tables[j.name].rows.names for j in schema.joins)]
        self._orders = {}
        for field in _PACKED:
            found = [name for names in parts for name in names.columns(field)]
            places = {name: place for place, name in reversed(list(enumerate(found)))}
            wanted = self._names.columns(field)
            if absent := [name for name in wanted if name not in places]:
                raise InputError(f"the side tables lack {absent[0]!r}: give them again")
            if wanted:
                self._orders[field] = np.array([places[name] for name in wanted], np.intp)

    @classmethod
    def open(cls, schema: Schema, root: Path, read_text: Callable[[str], str]) -> Self:
        """Opens the tables that a run or an export holds.

        Args:
            schema: Its schema.
            root: Its folder.
            read_text: Returns one of its texts, by file name.

        Raises:
            InputError: A file is missing or damaged.
        """
        if not schema.joins:
            return cls(schema)
        files = attachments.from_list(read_text(attachments.LIST_FILE), root)
        try:
            stored = {join.name: Attachment.open(root, files[join.name]) for join in schema.joins}
            return cls(schema, {name: SideTable(one) for name, one in stored.items()})
        except (KeyError, TypeError, json.JSONDecodeError):
            raise InputError(f"{root}: its side tables do not follow the format") from None

    def texts(self) -> dict[str, str]:
        """Returns the list of the tables' files, by its file name, if there are any tables."""
        stored = {name: table.stored for name, table in self.tables.items()}
        return {attachments.LIST_FILE: attachments.to_list(stored)} if stored else {}

    def files(self) -> dict[str, Iterator[Any]]:
        """Returns the contents of each table's file, by file name."""
        return {table.stored.file.path: table.stored.buffers() for table in self.tables.values()}

    def join(self, batch: Batch) -> Batch:
        """Adds the side tables' features to rows on the CPU that were encoded under `logged`."""
        if not self.schema.joins:
            return batch
        parts = [batch]
        for join in self.schema.joins:
            table = self.tables[join.name]
            parts.append(table.rows.take(table.find(batch.id(join.key.name).numpy())))
        fields: dict[str, Any] = {"names": self._names, "ids": batch.ids[:, :0]}
        for field, order in self._orders.items():
            tensors = (getattr(part, field) for part in parts)
            packed = np.concatenate([t.numpy() for t in tensors if t is not None], axis=1)
            fields[field] = torch.from_numpy(packed.take(order, axis=1))
        for field in named_fields(batch):
            fields[field] = {k: v for part in parts for k, v in getattr(part, field).items()}
        return dataclasses.replace(batch, **fields)


def logged_schema(schema: Schema) -> Schema:
    """Returns the schema without the side tables' columns. A key is an id in it, even if unused."""
    if not schema.joins:
        return schema
    keys = {join.key.name: join.key for join in schema.joins}
    joined = {name for join in schema.joins for name in join.columns} - keys.keys()
    columns = tuple(keys.get(c.name, c) for c in schema.columns if c.name not in joined)
    return schema.model_copy(update={"columns": columns, "joins": ()})


def named_fields(batch: Batch) -> list[str]:
    """Returns the fields of a batch that hold tensors by feature name, as `lists` does."""
    return [name for name, value in vars(batch).items() if isinstance(value, dict)]


def to_tensors(rows: Batch) -> dict[str, Tensor]:
    """Returns a batch's features as a side table's file holds them."""
    tensors = {field: own for field in _PACKED if (own := getattr(rows, field)) is not None}
    for field in named_fields(rows):
        for name, value in getattr(rows, field).items():
            parts = enumerate(value) if isinstance(value, tuple) else [("", value)]
            tensors |= {f"{field}/{part}/{name}": tensor for part, tensor in parts}
    names = json.dumps({field: getattr(rows.names, field) for field in _PACKED})
    return tensors | {"names": torch.frombuffer(bytearray(names.encode()), dtype=torch.uint8)}


def _from_tensors(tensors: Mapping[str, Tensor]) -> Batch:
    fields: dict[str, Any] = {field: tensors.get(field) for field in _PACKED}
    for path in sorted(path for path in tensors if "/" in path):
        field, part, name = path.split("/", 2)
        named = fields.setdefault(field, {})
        named[name] = (*named.get(name, ()), tensors[path]) if part else tensors[path]
    names = json.loads(tensors["names"].numpy().tobytes())
    ids, numbers, vectors = (tuple(names[field]) for field in _PACKED)
    return Batch(**fields, names=BatchNames(ids, numbers, vectors=tuple(map(tuple, vectors))))
