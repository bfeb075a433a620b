"""Filters on a catalogue: which items a search may return."""

import functools
import json
import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from embedloom.data import Column, Schema, names, to_batch
from embedloom.errors import InputError
from embedloom.keys import MISSING_KEY
from embedloom.retrieval.catalogue import Catalogue
from embedloom.retrieval.tdm.tree import LeafSubset

Where = Mapping[str, Any]
"""For each attribute: a value, a list of values, or a dict from operators to values."""

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_OPERATORS = "=", "!=", *_ORDERINGS
_CONDITION = re.compile(r"(.+?)\s*(!=|<=|>=|==?|<|>)\s*(.*)", re.DOTALL)
_CACHED_FILTERS = 16


class Filters:
    """Turns `allow` and `where` into a catalogue's leaves. It remembers the latest conditions."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._keys: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._cached: dict[str, LeafSubset] = {}

    def allowed(self, keys: np.ndarray | None, where: Where | None) -> LeafSubset | None:
        """Return the leaves that are among `keys` and meet `where`, or None if there is no filter.

        Raises:
            InputError: `where` names an unknown attribute or operator, or has an unusable value.
        """
        if where is not None and not isinstance(where, Mapping):
            raise InputError(f"where is a dict from attributes to values, not {where!r}")
        passing = self._passing(where) if where else None
        if keys is None:
            return passing
        leaves = np.unique(self._catalogue.index.find(keys))
        leaves = leaves[leaves >= 0 if passing is None else passing.contains(leaves)]
        return LeafSubset(self._catalogue.tree, leaves)

    def _passing(self, where: Where) -> LeafSubset:
        tests = [
            (self._column(name), sign, _as_list(values))
            for name, condition in where.items()
            for sign, values in _by_operator(name, condition).items()
        ]
        text = json.dumps([(column.name, *rest) for column, *rest in tests], default=repr)
        if (found := self._cached.get(text)) is None:
            passes = functools.reduce(operator.and_, (self._test(*test) for test in tests))
            found = LeafSubset(self._catalogue.tree, np.flatnonzero(passes))
            # A new dict, since other threads may be reading this one.
            self._cached = dict([*self._cached.items(), (text, found)][-_CACHED_FILTERS:])
        return found

    def _column(self, name: str) -> Column:
        columns = {column.name: column for column in self._catalogue.schema.columns}
        if found := names.match([str(name)], list(columns)):
            return columns[found[str(name)]]
        if not columns:
            raise InputError("where needs the items' attributes: fit the tree with --items")
        raise InputError(
            f"where: the items have no attribute {names.quoted(str(name))}, but "
            f"{names.listing(list(columns))}"
        )

    def _test(self, column: Column, sign: str, values: list[Any]) -> np.ndarray:
        """For each leaf, whether it passes. A missing attribute passes only `!=`."""
        if sign in _ORDERINGS:
            if len(values) != 1:
                raise InputError(f"where: {column.name} {sign} takes one number")
            return _ORDERINGS[sign](self._numbers(column), _to_numbers(column, values)[0])
        if column.kind == "number":
            equal = np.isin(self._numbers(column), _to_numbers(column, values))
        else:
            if column.name not in self._keys:
                self._keys[column.name] = _to_keys(column, self._catalogue.attributes[column.name])
            keys, leaves = self._keys[column.name]
            equal = np.zeros(self._catalogue.tree.num_leaves, bool)
            for value in values:  # One at a time, since they may differ in type.
                equal[leaves[np.isin(keys, _to_keys(column, [value])[0])]] = True
        return equal if sign == "=" else ~equal

    def _numbers(self, column: Column) -> np.ndarray:
        stored = self._catalogue.attributes[column.name]
        try:
            kind = pa.float32() if column.kind == "number" else pa.float64()
            return stored.cast(kind).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            raise InputError(f"where: {column.name} is not a number, so it takes = or !=") from None


def parse_where(conditions: Iterable[str]) -> dict[str, dict[str, list[str]]]:
    """Read conditions as the command takes them.

    >>> parse_where(["genres=Horror", "genres=Thriller", "price < 20"])
    {'genres': {'=': ['Horror', 'Thriller']}, 'price': {'<': ['20']}}
    """
    where: dict[str, dict[str, list[str]]] = {}
    for text in conditions:
        if not (match := _CONDITION.fullmatch(text.strip())):
            raise InputError(f"--where takes a condition such as genres=Horror, not {text!r}")
        name, sign, value = match.groups()
        where.setdefault(name, {}).setdefault(sign.replace("==", "="), []).append(value)
    return where


def _by_operator(name: str, condition: Any) -> Mapping[str, Any]:
    if not isinstance(condition, Mapping):
        return {"=": condition}
    if not condition or not set(condition) <= set(_OPERATORS):
        raise InputError(f"where: the operators for {name} are {', '.join(_OPERATORS)}")
    return condition


def _as_list(values: Any) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    return list(values) if isinstance(values, list | tuple | set | frozenset) else [values]


def _to_numbers(column: Column, values: list[Any]) -> np.ndarray:
    """In the precision of the stored values, so that `price = 9.99` finds them."""
    try:
        numbers = [float(value) for value in values]
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"where: {column.name} needs a number, not {values!r}") from None
    return np.array(numbers, np.float32 if column.kind == "number" else np.float64)


def _to_keys(column: Column, values: pa.Array | list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """The keys of a category or a list, as the model reads them, and the row of each."""
    try:
        batch = to_batch({column.name: values}, Schema(columns=(column,)))
    except InputError as error:
        raise InputError(f"where: {error}") from None
    rows = np.arange(len(batch))
    if column.kind == "list":
        keys, offsets = (part.numpy() for part in batch.lists[column.name])
        rows = np.repeat(rows, np.diff(offsets, append=len(keys)))
    else:
        keys = batch.id(column.name).numpy()
    return keys[keys != MISSING_KEY], rows[keys != MISSING_KEY]
