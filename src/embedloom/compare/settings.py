"""The settings of a run as flat names, and those in which two runs differ."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

UNSET = "(unset)"


@dataclass(frozen=True)
class SettingDiff:
    """A setting that differs between the runs."""

    name: str
    test: Any
    golden: Any
    step: int | None = None
    """The first step at which it differs."""


def flat_settings(value: Any, name: str) -> dict[str, Any]:
    """Nested values under dotted names, as JSON can hold them.

    >>> flat_settings({"adam": {"betas": (0.9, 0.99)}, "layers": [{"width": 8}]}, "run")
    {'run.adam.betas': [0.9, 0.99], 'run.layers[0].width': 8}
    """
    if isinstance(value, Mapping):
        children = {f"{name}.{key}" if name else key: item for key, item in value.items()}
    elif isinstance(value, list | tuple) and any(isinstance(item, Mapping) for item in value):
        children = {f"{name}[{number}]": item for number, item in enumerate(value)}
    else:
        return {name: _plain(value)}
    return {k: v for path, item in children.items() for k, v in flat_settings(item, path).items()}


def _plain(value: Any) -> Any:
    match value:
        case Tensor() | np.ndarray() | np.generic():
            return _plain(value.tolist())
        case list() | tuple():
            return [_plain(item) for item in value]
        case float() if not math.isfinite(value):
            return str(value)
        case None | bool() | int() | float() | str():
            return value
    return str(value)


def differing(
    test: Mapping[str, Any], golden: Mapping[str, Any], step: int | None = None
) -> list[SettingDiff]:
    """The flat settings that differ, or that only one run has."""
    pairs = {name: (test.get(name, UNSET), golden.get(name, UNSET)) for name in {**golden, **test}}
    return [SettingDiff(name, *pair, step) for name, pair in pairs.items() if pair[0] != pair[1]]


def differing_options(
    test: Mapping[str, Mapping[str, Any]],
    golden: Mapping[str, Mapping[str, Any]],
    step: int | None = None,
) -> list[SettingDiff]:
    """The differing options of tables in both runs. Tables that differ alike share an entry."""
    groups: dict[str, tuple[SettingDiff, list[str]]] = {}
    for table in (table for table in golden if table in test):
        for option in differing(test[table], golden[table], step):
            if UNSET not in (option.test, option.golden):
                groups.setdefault(repr(option), (option, []))[1].append(table)
    return [
        SettingDiff(f"{option.name} of {_tables(tables)}", option.test, option.golden, step)
        for option, tables in groups.values()
    ]


def _tables(names: list[str]) -> str:
    return f"table {names[0]!r}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
