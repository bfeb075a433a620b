"""From a user's files to side tables: finding keys, inferring columns, and encoding rows."""

import dataclasses
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from embedloom.data import names
from embedloom.data.batch import Batch, BatchNames, concatenate
from embedloom.data.chunks import Chunk
from embedloom.data.columns import Columns
from embedloom.data.config import ColumnConfig, DataConfig, ReadConfig
from embedloom.data.encoding import Encoder
from embedloom.data.histories import link_histories
from embedloom.data.id_texts import IdTextWriter
from embedloom.data.inference import infer_columns, infer_schema
from embedloom.data.loader import Dataset
from embedloom.data.sampling import ColumnSample
from embedloom.data.schema import Column, Join, Schema
from embedloom.data.sides import SideTable, SideTables, named_fields, to_tensors
from embedloom.data.sources import Data, DataSource, open_source
from embedloom.errors import InputError
from embedloom.keys import MISSING_KEY

log = logging.getLogger("embedloom.data")

_USUAL_KEYS = {"users": names.USERS, "items": names.ITEMS}
_CHECKED_ROWS = 65_536
_READ_ROWS = 65_536


def given_tables(users: Data | None, items: Data | None) -> dict[str, Data]:
    """Returns those of the two tables that were given, by name."""
    return {name: data for name, data in (("users", users), ("items", items)) if data is not None}


def infer_joined_schema(data: Data, config: DataConfig, tables: Mapping[str, Data]) -> Schema:
    """Infers the schema of a log with its side tables.

    A table's column keeps its name, unless it has none or the name occurs elsewhere too. Then
    `user_` or `item_` goes before it.

    Args:
        data: The log.
        config: How to read them all. `columns` takes the names that the joined columns have.
        tables: What `given_tables` returned.

    Raises:
        InputError: As `infer_schema` does, or it is unclear by which columns to join.
    """
    for name in _USUAL_KEYS.keys() - tables.keys():
        if getattr(config, name).model_dump(exclude_defaults=True):
            raise InputError(f"data.{name} is set, but no --{name} table is given")
    if not tables:
        return infer_schema(data, config)
    source = open_source(data, config)
    logged = _column_names(source)
    sources = {name: open_source(rows, _reading(config, name)) for name, rows in tables.items()}
    own = {name: _column_names(table) for name, table in sources.items()}
    keys = {name: _find_keys(name, sources[name].name, own[name], logged, config) for name in own}
    joined = _joined_names(logged, own, keys)

    everywhere = [*logged, *(column for columns in joined.values() for column in columns)]
    settings = {
        key: value
        for key, value in config.columns.items()
        if _applies(key, logged) or not _applies(key, everywhere)
    }
    for name, (key, _) in keys.items():
        settings |= _as_key(key, name, config.columns)
    schema, samples = infer_columns(source, config.model_copy(update={"columns": settings}))

    columns = {column.name: column for column in schema.columns}
    joins: list[Join] = []
    for name, (key, _) in keys.items():
        if columns[key].kind != "id" and not any(join.key.name == key for join in joins):
            raise InputError(f"data.{name}.key: {names.quoted(key)} is the {columns[key].kind}")
        as_id = next((join.key for join in joins if join.key.name == key), columns[key])
        joins.append(join := Join(name=name, key=as_id, columns=joined[name]))
        columns[key] = as_id.model_copy(update={"reason": f"the key of --{name}"})
        if _own_settings(key, config.columns)[1].kind == "ignore":
            columns[key] = Column(name=key, kind="ignore", reason="set in the config")
        found, sampled = _infer_table(sources[name], join, config)
        columns |= {column.name: column for column in found}
        samples |= sampled
    schema = schema.model_copy(update={"columns": tuple(columns.values()), "joins": tuple(joins)})
    return link_histories(schema, samples)


def read_side_tables(
    schema: Schema,
    config: DataConfig,
    tables: Mapping[str, Data],
    kept: SideTables | None = None,
    id_texts: IdTextWriter | None = None,
) -> SideTables:
    """Reads and encodes side tables.

    Args:
        schema: What `infer_joined_schema` gave for these tables or for earlier ones.
        config: How to read them.
        tables: What `given_tables` returned.
        kept: The earlier tables. Each stays unless `tables` has a newer one, which replaces it.
        id_texts: Is given the text of each hashed id in the tables.

    Raises:
        InputError: The schema has no such table, a column is absent, a row is bad, or two
            different rows have the same key.
    """
    joins = {join.name: join for join in schema.joins}
    found = {name: table for name, table in (kept.tables if kept else {}).items() if name in joins}
    for name, data in tables.items():
        if name not in joins:
            raise InputError(f"the model was trained without --{name}, so it has no use for them")
        table = _read(data, joins[name], schema, _reading(config, name), id_texts)
        if name in found and (gone := int((table.find(found[name].keys) == len(table)).sum())):
            log.warning(
                "--%s: the new table lacks %s of the %s keys of the one that it replaces. "
                "Their features now read as missing",
                *(name, f"{gone:,}", f"{len(found[name]):,}"),
            )
        found[name] = table
    return SideTables(schema, found)


def check_keys(data: Data, sides: SideTables, config: DataConfig) -> None:
    """Reports how many of a log's first rows have no row in each side table.

    Raises:
        InputError: None of them has one, so the keys must be other ones or spelled otherwise.
    """
    if not sides.tables:
        return
    with Dataset(data, sides.logged, config).batches(_CHECKED_ROWS) as batches:
        batch = next(batches, None)
    for join in sides.schema.joins if batch else ():
        assert batch is not None
        table, key = sides.tables[join.name], names.quoted(join.key.name)
        unknown = table.find(batch.id(join.key.name).numpy()) == len(table)
        if unknown.all():
            raise InputError(
                f"--{join.name}: none of its values of {names.quoted(join.own_key)} occurs as "
                f"{key} in the log's first {len(batch):,} rows. Are they spelled alike? Other "
                f"columns to join by are set with data.{join.name}.key and data.{join.name}.own_key"
            )
        summary = f"--{join.name}: {len(table):,} rows, joined by {key}"
        if unknown.any():
            log.warning(
                "%s. It has no row for %s of the log's first %s, whose features read as missing",
                *(summary, f"{unknown.sum():,}", f"{len(batch):,}"),
            )
        else:
            log.info("%s", summary)


def _reading(config: DataConfig, name: str) -> DataConfig:
    """A table is read as the log is, except where its own section says otherwise."""
    keys = set(ReadConfig.model_fields)
    own = getattr(config, name).model_dump(include=keys, exclude_defaults=True)
    return DataConfig(**config.model_dump(include=keys) | own)


def _column_names(source: DataSource) -> list[str]:
    readers = map(source.open, source.splits)
    if (first := next((reader for reader in readers if reader.names), None)) is None:
        raise InputError(f"{source.name}: there are no rows")
    return [names.canonical(name) for name in first.names]


def _find_keys(
    name: str, source: str, own: Sequence[str], logged: Sequence[str], config: DataConfig
) -> tuple[str, str]:
    """Returns the log's column and the table's that are to be joined."""

    def first(wanted: Sequence[str], among: Sequence[str]) -> str | None:
        found = names.match(wanted, among)
        return next((found[column] for column in wanted if column in found), None)

    def chosen(setting: str, where: str, among: Sequence[str]) -> str | None:
        if (value := getattr(getattr(config, name), setting)) and not first([value], among):
            raise InputError(
                f"data.{name}.{setting}: {where} has no column {names.quoted(value)}; "
                + names.suggestion(value, among)
            )
        return value and first([value], among)

    key, own_key = chosen("key", "the log", logged), chosen("own_key", source, own)
    usual, others = _USUAL_KEYS[name], names.USERS if name == "items" else names.ITEMS
    if not key and own_key:
        key = first([own_key], logged)
    if not key:
        # An `id` in both is each one's own row number.
        shared = [c for c in names.match(logged, own) if not first([c], ["id", *others])]
        shared = [c for c in shared if not _is_positional(c)]
        leading = first(own[:1], shared)
        key = first(usual, shared) or (leading if leading and leading.endswith("id") else None)
        key = key or first(usual, logged) or leading or (shared[0] if len(shared) == 1 else None)
    if not key:
        raise InputError(
            f"{source}: cannot tell which column of the log holds its keys; "
            f"set data.{name}.key to one of {names.listing(logged)}"
        )
    if not own_key and _is_positional(own[0]):
        own_key = own[0]
    if not (own_key := own_key or first([key, *usual, "id"], own)):
        raise InputError(
            f"{source}: cannot tell which of its columns matches the log's {names.quoted(key)}; "
            f"set data.{name}.own_key to one of {names.listing(own)}"
        )
    return key, own_key


def _is_positional(name: str) -> bool:
    return re.fullmatch(r"column_\d+", name) is not None


def _joined_names(
    logged: Sequence[str], own: Mapping[str, Sequence[str]], keys: Mapping[str, tuple[str, str]]
) -> dict[str, dict[str, str]]:
    """Returns `Join.columns` for each table."""
    features = {name: [c for c in own[name] if c != keys[name][1]] for name in own}
    every = [names.loose(c) for columns in (logged, *features.values()) for c in columns]
    taken, joined = set(every), {}
    for name, (key, own_key) in keys.items():
        columns = {}
        for column in own[name]:
            new = key if column == own_key else column
            if column != own_key and (_is_positional(new) or every.count(names.loose(new)) > 1):
                new = f"{name.removesuffix('s')}_{column}"
                if names.loose(new) in taken:
                    raise InputError(
                        f"--{name}: its column {names.quoted(column)} has a name that is taken, "
                        f"and so is {names.quoted(new)}. Rename it"
                    )
                taken.add(names.loose(new))
            columns[new] = column
        joined[name] = columns
    return joined


def _applies(key: str, columns: Collection[str]) -> list[str]:
    """Returns the columns that a key of `data.columns` names, exactly or as a pattern."""
    if found := names.match([key], list(columns)):
        return [found[key]]
    pattern = ".*".join(map(re.escape, names.canonical(key).split("*")))
    return [column for column in columns if re.fullmatch(pattern, column)]


def _own_settings(column: str, settings: Mapping[str, ColumnConfig]) -> tuple[str, ColumnConfig]:
    exact = (key for key in settings if "*" not in key and _applies(key, [column]))
    key = next(exact, column)
    return key, settings.get(key, ColumnConfig())


def _as_key(
    column: str, table: str, settings: Mapping[str, ColumnConfig]
) -> dict[str, ColumnConfig]:
    key, own = _own_settings(column, settings)
    if own.kind not in (None, "id", "ignore"):
        raise InputError(
            f"data.columns: {names.quoted(key)} is the key of --{table}, so its kind is id, or "
            "ignore if the model should see only the table's features"
        )
    return {key: own.model_copy(update={"kind": "id"})}


def _infer_table(
    source: DataSource, join: Join, config: DataConfig
) -> tuple[list[Column], dict[str, ColumnSample]]:
    """Returns a table's columns but for its key, and their samples, under their joined names."""
    features = {new: own for new, own in join.columns.items() if new != join.key.name}
    given: dict[str, dict[str, Any]] = {}
    for key in sorted(config.columns, key=lambda key: "*" not in key):
        settings = config.columns[key].model_dump(exclude_none=True)
        for name in _applies(key, features):
            earlier = given.get(features[name], {})
            keeps_kind = "kind" not in settings or settings["kind"] == earlier.get("kind")
            given[features[name]] = (earlier if keeps_kind else {}) | settings
    columns = {name: ColumnConfig(**own) for name, own in given.items()}
    columns[join.own_key] = ColumnConfig(kind="id")
    reading = _reading(config, join.name).model_copy(update={"columns": columns})
    schema, samples = infer_columns(source, reading, roles=False)
    inferred = {column.name: column for column in schema.columns}
    found = [
        inferred[own].model_copy(
            update={"name": new, "reason": f"in --{join.name}, {inferred[own].reason}"}
        )
        for new, own in features.items()
        if own in inferred
    ]
    if all(column.kind == "ignore" for column in found):
        left_out = "; ".join(Schema(columns=tuple(found)).describe()) or "it has only the key"
        raise InputError(f"{source.name}: no column is left to learn from ({left_out})")
    return found, {new: samples[own] for new, own in features.items() if own in samples}


def _read(
    data: Data, join: Join, schema: Schema, config: DataConfig, id_texts: IdTextWriter | None
) -> SideTable:
    columns = {column.name: column for column in schema.columns} | {join.key.name: join.key}
    pairs = [
        (columns[new].model_copy(update={"name": own}), columns[new])
        for new, own in join.columns.items()
        if new in columns
    ]
    own_schema = Schema(columns=tuple(own for own, _ in pairs))
    source = open_source(data, config)
    dataset = Dataset(
        source, own_schema, config, labels=False, keep=[join.own_key], id_texts=id_texts
    )
    with dataset.batches(_READ_ROWS) as batches:
        parts = list(batches)
    if not parts:
        raise InputError(f"{source.name}: there are no rows")
    rows = concatenate(parts)
    del parts
    keys = rows.id(join.own_key).numpy()
    if len(empty := np.flatnonzero(keys == MISSING_KEY)) and not config.skip_bad_rows:
        raise InputError(
            f"{source.name}: row {empty[0] + 1:,} of its data has no {names.quoted(join.own_key)} "
            f"(data.{join.name}.skip_bad_rows=true skips such rows)"
        )
    if skipped := dataset.skipped_rows + len(empty):
        log.warning("%s: skipped %s bad rows", source.name, f"{skipped:,}")
    order = _distinct(rows, keys, source.name, join)
    if not len(order):
        raise InputError(f"{source.name}: no row has a {names.quoted(join.own_key)}")
    missing = Encoder(own_schema, labels=False).encode(Columns(Chunk(1, str), {}))
    rows = concatenate([dataclasses.replace(rows, kept=None).take(order), missing])
    return SideTable.of(join.name, keys[order], _renamed(rows, pairs))


def _distinct(rows: Batch, keys: np.ndarray, source: str, join: Join) -> np.ndarray:
    """Returns one row for each key, by rising key. A row may be repeated, but not contradicted."""
    order = np.argsort(keys, kind="stable")
    order = order[keys[order] != MISSING_KEY]
    repeats = np.flatnonzero(keys[order[1:]] == keys[order[:-1]])
    if _differ(rows, order[repeats], order[repeats + 1]):
        while len(repeats) > 1:
            half, rest = np.array_split(repeats, 2)
            repeats = half if _differ(rows, order[half], order[half + 1]) else rest
        first, second = order[repeats[0]], order[repeats[0] + 1]
        assert rows.kept is not None
        raise InputError(
            f"{source}: rows {first + 1:,} and {second + 1:,} of its data differ, but both have "
            f"the {names.quoted(join.own_key)} {names.quoted(str(rows.kept[0][second]))}. "
            "Keep one row for each"
        )
    return np.delete(order, repeats + 1)


def _differ(rows: Batch, these: np.ndarray, those: np.ndarray) -> bool:
    one, other = (to_tensors(rows.take(chosen)).values() for chosen in (these, those))
    return not all(map(torch.equal, one, other))


def _renamed(rows: Batch, pairs: Sequence[tuple[Column, Column]]) -> Batch:
    """Gives the features of each pair's first column the names that they have in its second."""
    new: dict[str, str] = {}
    for pair in pairs:
        before, after = (Schema(columns=(column,)).batch_names for column in pair)
        new |= zip(before.ids + before.numbers, after.ids + after.numbers, strict=True)
        new[pair[0].name] = pair[1].name
    ids, numbers = (tuple(new[name] for name in own) for own in rows.names[:2])
    vectors = tuple((new[name], dim) for name, dim in rows.names.vectors)
    named: dict[str, Any] = {
        f: {new[k]: v for k, v in getattr(rows, f).items()} for f in named_fields(rows)
    }
    return dataclasses.replace(rows, names=BatchNames(ids, numbers, vectors=vectors), **named)
