"""A file with a row for each item, or for each user."""

import logging
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedloom.data import Column, ColumnConfig, Schema, infer_schema, names
from embedloom.data.arrow import is_list
from embedloom.data.files import Paths
from embedloom.errors import InputError
from embedloom.retrieval.inputs.config import InteractionsConfig
from embedloom.retrieval.inputs.files import Columns, Files, list_separator, own_ids

log = logging.getLogger(__name__)

NO_COLUMNS = Schema(columns=())
_LIST_SEPARATOR = "\x1d"
"""Joins lists that came as lists. It is TorchEasyRec's, too."""


@dataclass(frozen=True)
class Described:
    keys: np.ndarray
    ids: pa.Array
    schema: Schema
    values: dict[str, pa.Array]
    """The schema's columns: numbers as float32, categories and lists as text."""

    def rows_for(self, keys: np.ndarray) -> dict[str, pa.Array]:
        """Missing values for the keys that have no row."""
        rows = pc.index_in(keys, pa.array(self.keys))
        return {name: column.take(rows) for name, column in self.values.items()}


def read_described(
    paths: Paths,
    role: Literal["item", "user"],
    config: InteractionsConfig,
    schema: Schema | None = None,
) -> Described:
    """Without `schema`, the kinds of the columns are inferred."""
    files = Files(paths, config, may_be_lines=False)
    name = id_column(files, role)
    if schema is None:
        schema = _infer(paths, name, config, config.items if role == "item" else config.users)
    spellings = feature_columns(files, schema)

    def convert(columns: Columns) -> dict[str, Any]:
        found = {"key": columns.required_keys(name), "id": columns.raw(name)}
        return found | {f"of {k}": v for k, v in plain_values(columns, schema, spellings).items()}

    rows = files.whole([name, *spellings.values()], convert)
    keys = rows["key"].to_numpy()
    ids = own_ids(rows["id"], keys, files.first_reader.typed)
    refuse_duplicates(keys, ids, f"{files.name}: {role}")
    values = {name: rows[f"of {name}"].combine_chunks() for name in spellings}
    return Described(keys, ids, schema, values)


def id_column(files: Files, role: Literal["item", "user"]) -> str:
    plain = names.match(["id"], files.names).get("id")
    headless = files.names[0] if files.names[0] == names.positional(0) else None
    return headless or files.find(role) or plain or files.require(role)


def feature_columns(files: Files, schema: Schema) -> dict[str, str]:
    return {column.name: files.column(column.name) for column in schema.columns}


def plain_values(columns: Columns, schema: Schema, spellings: dict[str, str]) -> dict[str, Any]:
    return {
        column.name: _plain(columns, column, spellings[column.name]) for column in schema.columns
    }


def refuse_duplicates(keys: np.ndarray, ids: pa.Array, what: str) -> None:
    order = np.argsort(keys, kind="stable")
    if len(repeats := order[1:][keys[order[1:]] == keys[order[:-1]]]):
        raise InputError(f"{what} {ids[repeats.min()].as_py()!r} is a duplicate")


def _plain(columns: Columns, column: Column, name: str) -> pa.Array:
    if column.kind == "number":
        return pa.array(columns.numbers([name])[:, 0], from_pandas=True)
    raw, text = columns.raw(name), pa.large_string()
    try:
        if is_list(raw.type):
            separator = pa.scalar(column.separator or _LIST_SEPARATOR, text)
            return pc.binary_join(raw.cast(pa.large_list(text)), separator)
        return raw.cast(text)
    except pa.ArrowException:
        raise InputError(f"column {name!r} has the unusable type {raw.type}") from None


def _infer(
    paths: Paths, key: str, config: InteractionsConfig, given: dict[str, ColumnConfig]
) -> Schema:
    readers = config.for_readers(columns=given | {key: ColumnConfig(kind="id")})
    inferred = infer_schema(paths, readers, require_label=False)
    others = tuple(column for column in inferred.columns if column.name != names.canonical(key))
    if others:
        log.info("Columns beside %r:\n  %s", key, "\n  ".join(Schema(columns=others).describe()))
    used = Schema(columns=others).of_kind("id", "list") + Schema(columns=others).of_kind("number")
    joined = {"separator": _LIST_SEPARATOR}
    return Schema(
        columns=tuple(
            column.model_copy(
                update=joined if column.kind == "list" and not column.separator else {}
            )
            for column in used
        )
    )


def read_new_items(
    paths: Paths, config: InteractionsConfig, schema: Schema
) -> tuple[Described, list[list[int]]]:
    files = Files(paths, config, may_be_lines=False)
    name, similar = id_column(files, "item"), names.match(["similar"], files.names).get("similar")
    present = names.match([column.name for column in schema.columns], files.names)
    if not similar and not present:
        wanted = names.listing(["similar", *(column.name for column in schema.columns)])
        raise InputError(f"{files.name}: to place new items, it needs a column among {wanted}")
    spellings = {column.name: column.name for column in schema.columns} | present

    def convert(columns: Columns) -> dict[str, Any]:
        column = similar or "similar"
        return {
            "key": columns.required_keys(name),
            "id": columns.raw(name),
            "similar": columns.list_keys(column, list_separator(columns.raw(column))),
        } | {f"of {k}": v for k, v in plain_values(columns, schema, spellings).items()}

    rows = files.whole(list(filter(None, [name, similar, *present.values()])), convert)
    keys = rows["key"].to_numpy()
    ids = own_ids(rows["id"], keys, files.first_reader.typed)
    refuse_duplicates(keys, ids, f"{files.name}: item")
    values = {name: rows[f"of {name}"].combine_chunks() for name in spellings}
    return Described(keys, ids, schema, values), rows["similar"].to_pylist()
