"""Revising a schema for later data, which may have gained or lost columns."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from embedloom.data import names
from embedloom.data.config import ColumnConfig, DataConfig
from embedloom.data.formats import ChunkReader, Hints
from embedloom.data.inference import infer_schema
from embedloom.data.schema import EMPTY, INPUTS, Column, Schema
from embedloom.data.sources import Data, DataSource, Split, open_source

_ABSENT = "the newer data lacks it"


def revise_schema(schema: Schema, data: Data, config: DataConfig) -> Schema:
    """Returns the schema with the columns that the data has gained, and without those it has lost.

    A column that stays keeps its meaning, and so do the labels and the side tables' columns. One
    that the config ignores is lost too. Where rows may omit columns, as in JSON, no other is.

    Args:
        schema: That of the earlier data.
        data: The later data. Its first and last files count.
        config: How to read it, and the settings of new columns.

    Raises:
        InputError: As `infer_schema` does, for the new columns.
    """
    joined = {name for join in schema.joins for name in join.columns if name != join.key.name}
    logged = {column.name: column for column in schema.columns if column.name not in joined}
    source = open_source(data).with_hints(Hints(config, tuple(logged), schema.label))
    readers = [
        *_first_with_rows(source, source.splits),
        *_first_with_rows(source, source.splits[::-1]),
    ]
    found = [names.match(logged, reader.names) for reader in readers]
    kinds = {
        name: config.columns[key].kind
        for name, key in names.match(logged, [*config.columns]).items()
    }

    inputs = {name for name, column in logged.items() if column.kind in INPUTS}
    absent = {
        n
        for own, reader in zip(found, readers, strict=True)
        if not reader.sparse
        for n in inputs - own.keys()
    }
    # With so little in common, it is not the same log. Reading it says what is missing.
    if (
        not readers
        or 2 * len(absent) > len(inputs)
        or not all(schema.label in own for own in found)
    ):
        return schema
    lost = dict.fromkeys(absent - {schema.time if config.time else None}, _ABSENT)
    lost |= {name: "set in the config" for name in inputs if kinds.get(name) == "ignore"}

    known = [column.name for column in schema.columns]
    unknown = set.intersection(*(_unknown(known, reader) for reader in readers))
    waiting = {
        name
        for name, column in logged.items()
        if column.kind == "ignore" and all(name in own for own in found)
        if (kinds.get(name) or column.reason) in (*INPUTS, EMPTY, _ABSENT)
    }
    columns = {column.name: column for column in schema.columns}
    columns |= {name: Column(name=name, kind="ignore", reason=why) for name, why in lost.items()}
    group, time = (
        None if name in absent and name in lost else name for name in (schema.group, schema.time)
    )
    if new := unknown | waiting:
        kept = [columns[name] for name in found[0] if name not in new]
        inferred = infer_schema(source, _settings(config, schema, kept, new))
        columns |= {column.name: column for column in inferred.columns if column.name in new}
        time = time or (inferred.time if inferred.time in new else None)
    for name, column in columns.items():
        if column.candidate in lost:
            columns[name] = column.model_copy(update={"candidate": None})
    return schema.model_copy(update={"columns": (*columns.values(),), "group": group, "time": time})


def _first_with_rows(source: DataSource, splits: Sequence[Split]) -> list[ChunkReader]:
    return next(([reader] for reader in map(source.open, splits) if reader.names), [])


def _unknown(known: Sequence[str], reader: ChunkReader) -> set[str]:
    spellings = set(names.match(known, reader.names).values())
    return {names.canonical(name) for name in reader.names if name not in spellings}


def _settings(
    config: DataConfig, schema: Schema, kept: Iterable[Column], new: set[str]
) -> DataConfig:
    """Returns a config that leaves only the new columns to be guessed."""
    columns = {
        key: own
        for key, own in config.columns.items()
        if names.match([key], [*new]) or any(fnmatchcase(n, names.canonical(key)) for n in new)
    }
    for column in kept:
        if column.kind not in ("label", "weight"):
            table = column.table if column.kind == "id" else None
            columns[column.name] = ColumnConfig(kind=column.kind, table=table)
    return config.model_copy(update={"columns": columns, "label": [*schema.labels], "group": None})
