"""The keys of both kinds of run config."""

import inspect
import json
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from embedloom.ranking import RankingConfig
from embedloom.retrieval.config import RetrievalConfig
from tests.reference.page import Page

INTRODUCTION = """\
Defaults come first, then `--config FILE` (TOML), then each `--set KEY=VALUE`. `--set KEY=` unsets a
key. `NAME` stands for a name of yours, in which `*` matches any text."""

FOR_TREES = """\
`embedloom tree` takes the keys above too, except `[data]`, `[model]`, `eval.patience`, and all of
`[tables]` but `dim`. The keys below are its own or have other defaults.
The window scorer [changes some](../retrieval.md#scorers)."""
NOT_FOR_TREES = "tables.", "eval.patience"

SAME_AS = {
    "tables.by_name.NAME.": "Any key of `[tables]` but `dim` and `init`, for those tables alone.",
    "data.items.NAME.": "As `[data.columns.NAME]`, for the columns of `--items`.",
    "data.users.NAME.": "As `[data.columns.NAME]`, for the columns of `--users`.",
}


def page():
    result = Page("Config keys", INTRODUCTION)
    clicks, trees = dict(_sections(RankingConfig)), dict(_sections(RetrievalConfig))
    result.add("## Click models")
    for prefix, section in clicks.items():
        _add_section(result, prefix, section, _rows(prefix, section))
    result.add("## Trees", FOR_TREES)
    for prefix, section in trees.items():
        known = {key: (default, text) for key, default, text in _rows(prefix, clicks.get(prefix))}
        rows = [
            [key, default, text or known.get(key, ("", ""))[1]]
            for key, default, text in _rows(prefix, section)
            if prefix in ("data.", "model.") or key not in known or known[key][0] != default
        ]
        _add_section(result, prefix, section, rows)

    for kind, sections in ("click", clicks), ("tree", trees):
        for prefix, section in sections.items():
            result.facts.update(f"{kind} config {fact}" for fact in _facts(kind, prefix, section))
    return result


def _facts(kind, prefix, section):
    """No more than the page shows."""
    for key, field in _keys(prefix, section):
        if kind == "tree" and key != "tables.dim" and key.startswith(NOT_FOR_TREES):
            continue
        if prefix in SAME_AS:
            yield f"{key} is a key"
        else:
            yield f"{key} = {json.dumps(field.default)}"
            yield from (f"{key} may be {choice}" for choice in _choices(field.annotation))


def _add_section(result, prefix, section, rows):
    if rows and prefix in SAME_AS:
        result.add(f"### `[{prefix[:-1]}]`", SAME_AS[prefix])
        return
    if rows and prefix:
        result.add(f"### `[{prefix[:-1]}]`", section.__doc__ and inspect.cleandoc(section.__doc__))
    result.add_table(["Key", "Default", "Meaning"], rows)


def _sections(section, prefix=""):
    yield prefix, section
    for name, field in section.model_fields.items():
        if inner := _inner(field.annotation):
            named = "NAME." if get_origin(field.annotation) is dict else ""
            yield from _sections(inner, f"{prefix}{name}.{named}")


def _inner(annotation):
    kind = get_args(annotation)[1] if get_origin(annotation) is dict else annotation
    return kind if inspect.isclass(kind) and issubclass(kind, BaseModel) else None


def _keys(prefix, section):
    fields = section.model_fields.items() if section else ()
    return [(prefix + name, field) for name, field in fields if not _inner(field.annotation)]


def _rows(prefix, section):
    return [
        [f"`{key}`", "" if f.default is None else f"`{json.dumps(f.default)}`", _meaning(f)]
        for key, f in _keys(prefix, section)
    ]


def _meaning(field):
    text, choices = field.description or "", _choices(field.annotation)
    if text and not all(len(choice) > 1 and choice in text for choice in choices):
        text += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    return text


def _choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]
