"""A commented config, made from the config's own docs and from the data's columns."""

import inspect
import json
import textwrap
from collections.abc import Iterator
from typing import Any

import tomli_w
from pydantic import BaseModel

from embedloom.data import Schema
from embedloom.ranking.config import RankingConfig


def commented_config(config: RankingConfig, schema: Schema) -> str:
    """TOML in which defaults are commented out, and the inferred columns are not."""
    found = {"label": schema.label, "weight": schema.weight, "group": schema.group}
    data = config.data.model_copy(update=found | {"columns": {}})
    lines = list(_section(config.model_copy(update={"data": data})))
    for column in schema.columns:
        if settings := column.settings():
            table = tomli_w.dumps({"data": {"columns": {column.name: settings}}})
            lines += ["", *_comment(column.reason), table.rstrip()]
    return "\n".join(lines) + "\n"


def _section(section: BaseModel) -> Iterator[str]:
    plain = section.model_dump(mode="json")
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if isinstance(value, BaseModel):
            yield from ["", *_comment(inspect.getdoc(value)), f"[{name}]", *_section(value)]
        elif name != "columns":
            yield from _comment(field.description)
            line = f"{name} = {_toml(plain[name])}".rstrip()
            yield f"#{line}" if value == field.default else line


def _toml(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, dict):
        pairs = (f"{_toml(key)} = {_toml(item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    return json.dumps(value, ensure_ascii=False)


def _comment(text: str | None) -> list[str]:
    printable = "".join(letter if letter.isprintable() else " " for letter in text or "")
    return textwrap.wrap(printable, 100, initial_indent="# ", subsequent_indent="# ")
