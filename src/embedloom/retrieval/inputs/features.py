"""Feature tables: a row for each item, or for each user."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedloom.data import (
    Column,
    ColumnConfig,
    Data,
    DataConfig,
    ReadConfig,
    Schema,
    names,
)
from embedloom.data.chunks import is_list
from embedloom.data.columns import Columns, WrongTypeError
from embedloom.data.inference import infer_columns
from embedloom.errors import InputError
from embedloom.retrieval.inputs.table import (
    InputTable,
    InteractionsConfig,
    list_keys,
    list_separator,
    original_ids,
    refuse_duplicates,
)

log = logging.getLogger(__name__)

NO_COLUMNS = Schema(columns=())

_SIMILAR = "similar"
_LIST_SEPARATOR = "\x1d"
"""Native lists are stored as text joined by this, as in TorchEasyRec."""


@dataclass(frozen=True)
class FeatureTable:
    """The features of distinct items or users."""

    keys: np.ndarray
    ids: pa.Array
    schema: Schema
    values: dict[str, pa.Array]
    """The schema's columns: numbers as float32, categories and lists as text."""
    source: pa.Schema
    """The id column and then the features, in the order, spelling and types of the data."""

    def rows_for(self, keys: np.ndarray) -> dict[str, pa.Array]:
        """Returns the features of some keys. They are null for a key that has no row."""
        rows = pc.index_in(keys, pa.array(self.keys))
        return {name: column.take(rows) for name, column in self.values.items()}


def read_feature_table(
    data: Data,
    role: Literal["item", "user"],
    config: InteractionsConfig,
    schema: Schema | None = None,
) -> FeatureTable:
    """Reads a row for each item or user.

    Args:
        data: Paths or a table.
        role: Whose ids the rows have.
        config: How to read them.
        schema: The features to read. By default they are inferred.

    Raises:
        InputError: A column is absent, a row is bad, or an id repeats.
    """
    table = InputTable(data, config, may_be_lines=False)
    if schema is None:
        settings = config.items if role == "item" else config.users
        schema = _infer(table, _id_column(table, role), settings)
    return _read(table, role, schema, feature_columns(table, schema))[0]


def read_item_list(data: Data, config: InteractionsConfig) -> tuple[np.ndarray, pa.Array]:
    """Reads the keys of a list of items, and their ids as text. It may be empty and may repeat.

    A file of one column needs no header, whether or not the log has one.

    Raises:
        InputError: There are several columns, and no header says which has the ids.
    """
    table = InputTable(data, config.model_copy(update={"header": None}), may_be_lines=False)
    column = None if table.names[0] == names.positional(0) else _named_id_column(table, "item")
    if column is None:
        table = InputTable(data, config.model_copy(update={"header": False}), may_be_lines=False)
        if len(table.names) > 1:
            raise InputError(
                f"{table.name}: a line has several fields, and no header names the item column. "
                f"Write an id on each line, under the header {config.item or 'item_id'}"
            )
        column = table.names[0]

    def convert(columns: Columns) -> dict[str, Any]:
        ids = columns.raw(column).cast(pa.large_string())
        return {"key": columns.single_keys(column), "id": ids}

    nothing = pa.table({"key": np.empty(0, np.int64), "id": pa.array([], pa.large_string())})
    rows = pa.concat_tables([nothing, *table.read([column], convert)])
    return rows["key"].to_numpy(), rows["id"].combine_chunks()


def read_new_items(
    data: Data, config: InteractionsConfig, schema: Schema
) -> tuple[FeatureTable, list[list[int]]]:
    """Reads items to add to a tree. They may have some of its features, and a column `similar`.

    Returns:
        The items, with nulls for absent features, and for each the keys of its similar items.

    Raises:
        InputError: A row is bad, or an id repeats.
    """
    table = InputTable(data, config, may_be_lines=False)
    present = names.match([_SIMILAR, *(column.name for column in schema.columns)], table.names)
    similar = present.get(_SIMILAR, _SIMILAR)

    def similar_keys(columns: Columns) -> dict[str, Any]:
        return {_SIMILAR: list_keys(columns, similar, list_separator(columns.raw(similar)))}

    items, rows = _read(table, "item", schema, present, similar_keys)
    return items, rows[_SIMILAR].to_pylist()


def feature_columns(table: InputTable, schema: Schema) -> dict[str, str]:
    """Maps each feature to the table's spelling of it. Raises `InputError` if one is absent."""
    return {column.name: table.column(column.name) for column in schema.columns}


def feature_values(
    columns: Columns, schema: Schema, spellings: Mapping[str, str]
) -> dict[str, pa.Array]:
    """Returns a chunk's features in the form of `FeatureTable.values`."""
    return {c.name: _values(columns, c, spellings.get(c.name, c.name)) for c in schema.columns}


def _read(
    table: InputTable,
    role: Literal["item", "user"],
    schema: Schema,
    spellings: Mapping[str, str],
    more: Callable[[Columns], dict[str, Any]] = lambda columns: {},
) -> tuple[FeatureTable, pa.Table]:
    """Returns the features, and a table that has the columns which `more` made."""
    id_column, used = _id_column(table, role), set(spellings.values())
    wanted = [id_column, *(name for name in table.names if name in used and name != id_column)]

    def convert(columns: Columns) -> dict[str, Any]:
        found = {"key": columns.single_keys(id_column, required=True), **more(columns)}
        found |= {f"raw {name}": columns.raw(name) for name in wanted}
        return found | {f"of {k}": v for k, v in feature_values(columns, schema, spellings).items()}

    rows = table.read_all(wanted, convert)
    keys = rows["key"].to_numpy()
    ids = original_ids(rows[f"raw {id_column}"], keys, table.typed)
    refuse_duplicates(keys, ids, f"{table.name}: {role}")
    values = {c.name: rows[f"of {c.name}"].combine_chunks() for c in schema.columns}
    source = pa.schema([(name, rows[f"raw {name}"].type) for name in wanted])
    return FeatureTable(keys, ids, schema, values, source), rows


def _id_column(table: InputTable, role: Literal["item", "user"]) -> str:
    if table.names[0] == names.positional(0):
        return table.names[0]
    return _named_id_column(table, role) or table.require(role)


def _named_id_column(table: InputTable, role: Literal["item", "user"]) -> str | None:
    return table.find(role) or names.match(["id"], table.names).get("id")


def _values(columns: Columns, column: Column, name: str) -> pa.Array:
    if column.kind == "number":
        return pa.array(columns.numbers([name])[:, 0], from_pandas=True)
    raw, text = columns.raw(name), pa.large_string()
    try:
        if is_list(raw.type):
            separator = pa.scalar(column.separator or _LIST_SEPARATOR, text)
            return pc.binary_join(raw.cast(pa.large_list(text)), separator)
        return raw.cast(text)
    except pa.ArrowException:
        raise WrongTypeError(f"column {name!r} has the unusable type {raw.type}") from None


def _infer(table: InputTable, id_column: str, settings: dict[str, ColumnConfig]) -> Schema:
    reading = table.config.model_dump(include=set(ReadConfig.model_fields))
    config = DataConfig(**reading, columns=settings | {id_column: ColumnConfig(kind="id")})
    inferred = infer_columns(table.source, config, require_label=False, plain=True)[0].columns
    others = Schema(columns=tuple(c for c in inferred if c.name != names.canonical(id_column)))
    if others.columns:
        log.info("Columns beside %r:\n  %s", id_column, "\n  ".join(others.describe()))
    return Schema(
        columns=tuple(
            column.model_copy(update={"separator": _LIST_SEPARATOR})
            if column.kind == "list" and not column.separator
            else column
            for column in others.of_kind("id", "list") + others.of_kind("number")
        )
    )
