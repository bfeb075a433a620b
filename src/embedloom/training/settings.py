"""Reading a config from TOML and `--set`, and writing it back."""

import difflib
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args, get_origin

import tomli_w
from pydantic import BaseModel, ValidationError

from embedloom.errors import InputError

Config = TypeVar("Config", bound=BaseModel)


class Toml(NamedTuple):
    """A config's text, and where it came from, for messages."""

    text: str
    origin: str

    @classmethod
    def read(cls, path: Path) -> "Toml":
        """Read a file once, since it may be a pipe. Raises `InputError` if that fails."""
        try:
            return cls(path.read_text(encoding="utf-8-sig"), str(path))
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise InputError(f"{path}: a config must be saved as UTF-8 text") from None


def read_toml(source: Path | Toml) -> dict[str, Any]:
    """Parse a config, or raise `InputError` naming the file and the cause."""
    text, origin = source if isinstance(source, Toml) else Toml.read(source)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{origin}: not valid TOML: {error}") from None


def load_config(
    kind: type[Config], files: Sequence[Path | Toml], overrides: Sequence[str] = ()
) -> Config:
    """Build a config from the defaults, then each file, then each `KEY=VALUE`. Later ones win.

    Raises:
        InputError: A key is unknown or a value invalid. The message says where it was given.
    """
    values: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for file in files:
        layer = read_toml(file)
        origin = file.origin if isinstance(file, Toml) else str(file)
        sources |= dict.fromkeys(flatten(layer), origin)
        _merge(values, layer)
    for override in overrides:
        layer = _parse_override(kind, override)
        sources |= dict.fromkeys(flatten(layer), "--set")
        _merge(values, layer)
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise InputError(_explain(kind, error.errors()[0], sources)) from None


def config_values(config: BaseModel) -> dict[str, Any]:
    """As TOML holds them: a key without a value is left out."""
    return config.model_dump(mode="json", exclude_none=True)


def to_toml(config: BaseModel) -> str:
    return tomli_w.dumps(config_values(config))


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """
    >>> flatten({"seed": 0, "train": {"steps": 5}})
    {'seed': 0, 'train.steps': 5}
    """
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def unflatten(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `flatten`, for keys whose parts have no dot of their own."""
    values: dict[str, Any] = {}
    for key, value in flat.items():
        for name in reversed(key.split(".")):
            value = {name: value}
        _merge(values, value)
    return values


def _merge(values: dict[str, Any], layer: Mapping[str, Any]) -> None:
    for name, value in layer.items():
        if isinstance(value, dict) and isinstance(values.get(name), dict):
            _merge(values[name], value)
        else:
            values[name] = value


def _parse_override(kind: type[BaseModel], override: str) -> dict[str, Any]:
    """A value is TOML where that suits the key. Else it is text, or a list cut at commas.

    No value at all unsets the key.
    """
    key, equals, text = (part.strip() for part in override.partition("="))
    if not key or not equals:
        raise InputError(f"--set takes KEY=VALUE, such as train.epochs=2, not {override!r}")

    def nested(value: Any) -> dict[str, Any]:
        for name in reversed(key.split(".")):
            value = {name: value}
        return value

    if not text:
        return nested(None)
    try:
        first = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        first = text
    try:
        kind.model_validate(nested(first))
    except ValidationError as error:
        problem = error.errors()[0]["type"]
        if problem == "string_type" and not isinstance(first, list | dict):
            return nested(text)
        if problem in ("list_type", "tuple_type"):
            # A shell strips the quotes from ["a","b"].
            return nested([item.strip() for item in text.strip("[]").split(",")])
    return nested(first)


def _explain(kind: type[BaseModel], problem: Mapping[str, Any], sources: dict[str, str]) -> str:
    key = ".".join(part for part in problem["loc"] if isinstance(part, str))
    given = [
        name for name in sources if f"{name}.".startswith(f"{key}.") or key.startswith(f"{name}.")
    ]
    where = f"{sources[given[-1]]}: " if given else ""
    if problem["type"] == "extra_forbidden":
        unknown = given[-1] if given else key
        return f"{where}unknown key {unknown}; did you mean {_nearest_key(kind, unknown)}?"
    if problem["type"] == "model_type":
        return f"{where}{key} is a section: set one of its keys, as {key}.KEY"
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if isinstance(problem["input"], dict):
        return f"{where}{key}: {reason}" if key else reason
    return f"{where}{key} cannot be {problem['input']!r}: {reason}"


def _nearest_key(kind: type[BaseModel], unknown: str) -> str:
    known = list(_keys(kind, unknown.split(".")))
    misplaced = [key for key in known if key.rpartition(".")[2] == unknown.rpartition(".")[2]]
    return difflib.get_close_matches(unknown, misplaced or known, n=1, cutoff=0)[0]


def _keys(kind: Any, typed: list[str], path: tuple[str, ...] = ()) -> Iterator[str]:
    """All keys. Where users name the sections, as for columns, the name is taken from `typed`."""
    if get_origin(kind) is dict and len(typed) > len(path) + 1:
        yield from _keys(get_args(kind)[1], typed, (*path, typed[len(path)]))
    elif isinstance(kind, type) and issubclass(kind, BaseModel):
        for name, field in kind.model_fields.items():
            yield from _keys(field.annotation, typed, (*path, name))
    else:
        yield ".".join(path)
