"""Encoding rows that are in memory, as a server gets them: few, and in a hurry."""

import functools
import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from embedloom.data.batch import Batch
from embedloom.data.chunks import Cells, Chunk, Lists, Numbers, Texts, arrow_chunk
from embedloom.data.columns import Columns, Layout, WrongTypeError
from embedloom.data.encoding import Encoder
from embedloom.data.names import quoted
from embedloom.data.schema import INPUTS, Column, Schema
from embedloom.data.sources.memory import NAME, as_array, as_table, check_lengths, is_single
from embedloom.errors import InputError
from embedloom.keys.convert import id_text
from embedloom.keys.loads import as_bytes

log = logging.getLogger("embedloom.data")

_FEW_ROWS = 16
_SINGLE = frozenset([str, int, float, bool, type(None)])
_EXACT_AS_TEXT = _SINGLE - {float}
_CACHED = 64
_MAX_REPEATED_IDS = 1 << 24

_encoders: dict[int, "_RequestEncoder"] = {}
"""By the `id` of the schema, which each keeps alive. Hashing a schema takes longer than a row."""


def to_batch(rows: Any, schema: Schema) -> Batch:
    """Encodes rows that are in memory, exactly as they would be read from a file.

    Args:
        rows: A dict of columns, a DataFrame or an Arrow table. In a dict, a single value stands for
            every row and is encoded once; so does a flat list for a list or vector feature, if
            there is a single value too. No label is needed, and columns that the schema lacks are
            ignored.
        schema: The schema of the training data.

    Raises:
        InputError: A column is absent or a value is bad. The message names the row and column.
    """
    if (encoder := _encoders.get(id(schema))) is None:
        if len(_encoders) >= _CACHED:
            _encoders.clear()
        encoder = _encoders[id(schema)] = _RequestEncoder(schema)
    return encoder.encode(rows)


class _RequestEncoder:
    """Remembers what depends only on a schema and on the names of a request's columns."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._inputs = {column.name: column for column in schema.of_kind(*INPUTS)}
        self._lists = {column.name for column in schema.of_kind("list", "vector")}
        self._whole = _Part(schema, schema)
        self._spellings = functools.lru_cache(_CACHED)(self._match)
        self._parts = functools.lru_cache(_CACHED)(self._divide)

    def encode(self, rows: Any) -> Batch:
        if not hasattr(rows, "items"):
            chunk = arrow_chunk(as_table(rows), _place)
            return self._whole.encode_chunk(chunk, self._spellings(tuple(chunk.names)))
        given = rows if type(rows) is dict else dict(rows.items())
        if (spellings := self._spellings(tuple(given), True)) is None:
            given = {str(name): values for name, values in given.items()}
            given = _unnested(given, set(self._whole.encoder.spellings(list(given)).values()))
            spellings = self._spellings(tuple(given))
        once, each = {}, {}
        for name, spelling in spellings.items():
            if type(own := given[spelling]) in _SINGLE or is_single(own):
                once[name] = own
            else:
                each[name] = own
        lengths = [len(own) for name, own in each.items() if name not in self._lists]
        if not once and (lengths or not any(map(is_single, given.values()))):
            return self._whole.encode(each or given, spellings)
        for name in self._lists & each.keys():
            if _is_one_list(each[name], self._inputs[name], next(iter(lengths), None)):
                once[name] = each.pop(name)
            elif len(each[name]) == 1:
                once[name] = as_array(name, each.pop(name)).to_pylist()[0]
        if not each:
            return self._whole.encode_one(once, spellings)
        first, second = self._parts(frozenset(once))
        one, many = first.encode_one(once, spellings), second.encode(each, spellings)
        return self._join(first, one, second, many)

    def _match(self, names: tuple[Any, ...], as_given: bool = False) -> Any:
        """Maps the inputs to their spellings. None if names `as_given` need preparing first."""
        encoder = self._whole.encoder
        if not all(isinstance(name, str) for name in names):
            return None
        spellings = encoder.spellings(names)
        if as_given and any("." in name and name not in spellings for name in self._inputs):
            return None
        for warning in encoder.check_names(NAME, names or [""]):
            log.warning("%s: %s", NAME, warning)
        return {name: spellings[name] for name in self._inputs if name in spellings}

    def _divide(self, shared: frozenset[str]) -> list["_Part"]:
        columns = self._inputs.values()
        halves = ([c for c in columns if (c.name in shared) == side] for side in (True, False))
        return [_Part(Schema(columns=tuple(half)), self._schema) for half in halves]

    def _join(self, first: "_Part", one: Batch, second: "_Part", rows: Batch) -> Batch:
        """Gives each of `rows` the features of `one` too."""
        count, packed = len(rows), {}
        for field, places in self._whole.places.items():
            if len(places) or field != "vectors":
                out = np.empty((count, len(places)), np.int64 if field == "ids" else np.float32)
                for part, batch in (first, one), (second, rows):
                    if len(part.places[field]):
                        out[:, part.places[field]] = getattr(batch, field).numpy()
                packed[field] = torch.from_numpy(out)
        lists, weights = rows.lists, rows.list_weights
        for name, (keys, _) in one.lists.items():
            if count * len(keys) > _MAX_REPEATED_IDS:
                raise InputError(
                    f"{NAME}, column {quoted(name)}: {len(keys):,} ids for each of {count:,} rows "
                    f"are more than the limit of {_MAX_REPEATED_IDS:,} in all"
                )
            lists[name] = _repeated(keys, count), torch.from_numpy(np.arange(count) * len(keys))
        weights |= {name: _repeated(own, count) for name, own in one.list_weights.items()}
        return Batch(
            ids=packed["ids"],
            numbers=packed["numbers"],
            vectors=packed.get("vectors"),
            lists={name: lists[name] for name in self._inputs if name in lists},
            list_weights=weights,
            shared=frozenset(one.lists),
            names=self._whole.names,
        )


class _Part:
    """Encodes some of a schema's columns.

    Attributes:
        places: For each packed tensor, where its columns are in that of the whole schema.
    """

    def __init__(self, schema: Schema, whole: Schema) -> None:
        self.encoder, self.names = Encoder(schema, labels=False), schema.batch_names
        self._lists = {column.name: column for column in schema.of_kind("list", "vector")}
        # As text, a number would be read by these columns' rules for text.
        self._typed = {c.name for c in schema.columns if c.notation.decimal or c.notation.text_only}
        self._layouts = functools.lru_cache(_CACHED)(lambda plain: Layout())
        self.places = {}
        for field in "ids", "numbers", "vectors":
            places = {name: i for i, name in enumerate(whole.batch_names.columns(field))}
            self.places[field] = np.array([places[n] for n in self.names.columns(field)], np.intp)

    def encode_one(self, values: Mapping[str, Any], spellings: Mapping[str, str]) -> Batch:
        """Encodes one row, which is given by the schema's names."""
        plain, others = {}, {}
        for name, own in values.items():
            if (type(own) in _EXACT_AS_TEXT or _is_plain(own)) and name not in self._typed:
                plain[spellings[name]] = own
            else:
                others[name] = [own]
        return self._encode(1, tuple(plain), [*plain.values()], others, spellings)

    def encode(self, values: Mapping[str, Any], spellings: Mapping[str, str]) -> Batch:
        """Encodes columns of Python values or arrays, which are given by the schema's names."""
        check_lengths({spellings.get(name, name): own for name, own in values.items()})
        rows, plain, others = len(next(iter(values.values()), ())), {}, {}
        for name, own in values.items():
            few = rows <= _FEW_ROWS and type(own) is list and name not in self._typed
            if few and all(map(_is_plain, own)):
                plain[spellings.get(name, name)] = own
            else:
                others[name] = own
        cells = [value for row in zip(*plain.values(), strict=True) for value in row]
        return self._encode(rows, tuple(plain), cells, others, spellings)

    def _encode(
        self,
        rows: int,
        plain: tuple[str, ...],
        cells: list[Any],
        others: Mapping[str, Any],
        spellings: Mapping[str, str],
    ) -> Batch:
        """For a few rows, one grid of text with all `plain` columns is much quicker than arrays."""
        chunk, arrays = Chunk(rows, _place), {}
        if plain:
            grid = _texts(cells, len(plain))
            chunk.grids = {spelling: (grid, i) for i, spelling in enumerate(plain)}
        for name, own in others.items():
            spelling = spellings.get(name, name)
            if name in self._lists and self._lists[name].weight_separator:
                own = _with_weights_as_text(own, self._lists[name])
            found = _few_lists(own) if rows <= _FEW_ROWS and type(own) is list else None
            if found is None and type(own) is list and set(map(type, own)) == {str}:
                found = _texts(own)
            if found is None and (found := _numbers(own)) is None:
                arrays[spelling] = as_array(spelling, own)
            else:
                chunk.grids[spelling] = found, 0
        if arrays:
            chunk.arrays = arrow_chunk(pa.table(arrays), _place).arrays
            if absent := arrays.keys() - chunk.arrays.keys():
                raise InputError(f"{NAME}: column {quoted(min(absent))} holds records, not values")
        return self.encode_chunk(chunk, spellings, self._layouts(plain))

    def encode_chunk(
        self, chunk: Chunk, spellings: Mapping[str, str], layout: Layout | None = None
    ) -> Batch:
        """Encodes a chunk, and raises for its first bad row."""
        columns = Columns(chunk, spellings, layout)
        try:
            batch = self.encoder.encode(columns)
        except WrongTypeError as error:
            raise InputError(f"{NAME}: {error}") from None
        if columns.faults:
            row = min(columns.faults)
            raise InputError(f"{NAME}, {chunk.place(row)}{columns.faults[row]}")
        return batch


def _place(row: int) -> str:
    return f"row {row}"


def _repeated(values: torch.Tensor, times: int) -> torch.Tensor:
    return torch.from_numpy(values.numpy()[None].repeat(times, axis=0).reshape(-1))


def _unnested(given: Mapping[str, Any], known: set[str]) -> dict[str, Any]:
    """Turns the fields of dicts and structs into columns named `struct.field`, as files do."""
    flat = {}
    for name, values in given.items():
        if name in known or (is_single(values) and not isinstance(values, Mapping)):
            flat[name] = values
        elif isinstance(values, Mapping):
            flat |= _unnested({f"{name}.{key}": own for key, own in values.items()}, known)
        else:
            flat |= arrow_chunk(pa.table({name: as_array(name, values)}), _place).arrays
    return flat


def _is_one_list(values: Any, column: Column, rows: int | None) -> bool:
    """Whether a list feature's values are the items of one list, and not a value for each row."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return False
    first = next((v for v in values if v is not None and (not is_single(v) or v == v)), None)
    if first is None:
        return len(values) != rows
    if isinstance(first, tuple) and column.weight_separator:  # an id and its weight
        return True
    if isinstance(first, Mapping) or not is_single(first):
        return False
    if len(values) != rows or not isinstance(first, str | bytes):
        return True
    # As many texts as rows. They are each row's own if lists came as text in training.
    marks = column.list_syntax.separators + "["
    whole_lists = any(mark in str(value) for value in values for mark in marks)
    if column.candidate or column.kind == "vector":
        return not whole_lists
    return column.separator is None and not whole_lists


def _with_weights_as_text(values: Any, column: Column) -> Any:
    """Turns dicts, and the pairs that pandas makes of a map, into items such as `a:0.5`."""

    def converted(row: Any) -> Any:
        pairs = list(row.items()) if isinstance(row, Mapping) else row
        if not isinstance(pairs, list) or not all(type(p) is tuple and len(p) == 2 for p in pairs):
            return row
        return [f"{key}{column.weight_separator}{weight}" for key, weight in pairs]

    return values if isinstance(values, pa.Array | pa.ChunkedArray) else [*map(converted, values)]


def _is_plain(value: Any) -> bool:
    kind = type(value)
    return kind in _SINGLE and (kind is not float or abs(value) < 2**53 or math.isnan(value))


def _texts(values: Sequence[Any], width: int = 1) -> Texts:
    texts: list[Any] = [
        own if type(own) is str else f"{own}" if type(own) is int else _as_text(own)
        for own in values
    ]
    if not (joined := "".join(texts)).isascii():
        texts = list(map(id_text, texts))
        data = b"".join(texts)
    else:  # One call encodes them all.
        data = joined.encode()
    ends = itertools.accumulate(map(len, texts), initial=0)
    bounds = np.fromiter(ends, np.int64, len(texts) + 1)
    return Texts(as_bytes(data), bounds[:-1].reshape(-1, width), bounds[1:].reshape(-1, width))


def _as_text(value: float | None) -> str:
    return "" if value is None else id_text(value).decode()


def _numbers(values: Any) -> Numbers | None:
    """A column that is all integers or all floats, without the detour through Arrow."""
    if type(values) is list and set(map(type, values)) in ({int}, {float}):
        try:
            values = np.array(values, type(values[0]))
        except OverflowError:
            return None
    if type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind in "iuf":
        return Numbers(values[:, None])
    return None


def _few_lists(rows: list[Any]) -> Cells | None:
    if not all(type(row) is list for row in rows):
        return None
    flat = [item for row in rows for item in row]
    items: Texts | Numbers | None = _numbers(flat)
    if items is None and set(map(type, flat)) <= {str}:
        items = _texts(flat)
    return None if items is None else Lists(items, np.array([*map(len, rows)], np.int64))
