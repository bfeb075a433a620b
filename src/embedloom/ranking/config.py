"""The config of a ranking run: its sections, checks that need the data, and `init`'s template."""

import inspect
import json
import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import tomli_w
from pydantic import BaseModel

from embedloom.data import DataConfig, Dataset, Schema
from embedloom.distributed.collectives import world
from embedloom.errors import InputError
from embedloom.models.config import Section
from embedloom.models.registry import ModelChoice, model_section
from embedloom.training.config import FollowConfig, RunConfig
from embedloom.training.devices import memory_limit
from embedloom.training.settings import Toml, flatten, load_config

# Beside each weight, training holds its gradient and this many values of the optimizer's.
_OPTIMIZER_SLOTS = {"sgd": 0, "adagrad": 1, "adam": 2, "adamw": 2}

if TYPE_CHECKING:
    ModelConfig = ModelChoice
else:
    ModelConfig = model_section()


class ReportConfig(Section):
    """What a run keeps for people to look at."""

    page: bool = True
    """Write report.html, with the curves, calibration, importance and a baseline."""
    id_texts: bool = True
    """Keep the text of each hashed id, for the page, `compare` and `export --table`."""


class RankingConfig(RunConfig):
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    report: ReportConfig = ReportConfig()
    follow: FollowConfig = FollowConfig()


class _AnyKeys(BaseModel, extra="allow"):
    """A part of a config, which need not be valid without the rest."""


def given_keys(config_file: Toml | None, overrides: Sequence[str]) -> dict[str, Any]:
    """Return the keys that the caller's own config file and overrides set, by dotted name."""
    return flatten(dict(load_config(_AnyKeys, [config_file] if config_file else [], overrides)))


def named_class(config_file: Toml | None, overrides: Sequence[str]) -> str | None:
    """Return the `model.name` that the caller gave, which is the only class to be imported.

    `config_file` is the caller's own, never the one in a run or an export.
    """
    return given_keys(config_file, overrides).get("model.name")


def check_model_fits(data: Dataset, config: RankingConfig) -> None:
    """Raise `InputError` if training the model on the CPU must run out of memory."""
    architecture = config.model.architecture
    need = None if architecture is None else architecture.memory_need(data.schema)
    if need is None or config.device != "cpu":
        return
    copies = 2 + _OPTIMIZER_SLOTS[config.dense.optimizer]
    slices = config.train.num_slices if config.deterministic else world().size

    def needed(rows: int) -> int:
        return 4 * (copies * need.weights + 2 * (rows // slices) * need.activations)

    rows, limit = config.train.batch_size, memory_limit()
    if needed(0) <= limit < needed(rows):  # The data may not fill a batch.
        with data.batches(rows) as batches:
            rows = len(next(batches, ()))
    if needed(rows) > limit:
        raise InputError(
            f"{need.cause}. Training that in batches of {rows:,} needs at least "
            f"{needed(rows) / 1e9:,.1f} GB, and this process may use {limit / 1e9:,.1f} GB. "
            f"{need.remedy}"
        )


def commented_config(config: RankingConfig, schema: Schema) -> str:
    """Return TOML with every key explained, the defaults commented out, and the columns set."""
    label = list(schema.labels) if len(schema.labels) > 1 else schema.label
    found = {"label": label, "weight": schema.weight, "group": schema.group}
    data = config.data.model_copy(update=found | {"columns": {}})
    lines = list(_section(config.model_copy(update={"data": data})))
    for column in schema.columns:
        if settings := column.settings():
            table = tomli_w.dumps({"data": {"columns": {column.name: settings}}})
            lines += ["", *_comment(column.reason), table.rstrip()]
    return "\n".join(lines) + "\n"


def _section(section: BaseModel, prefix: str = "") -> Iterator[str]:
    plain, fields = section.model_dump(mode="json"), type(section).model_fields
    if isinstance(section, ModelChoice):  # the chosen model's keys, with its own defaults
        own = section.architecture
        fields = ModelChoice.model_fields | (type(own).model_fields if own else {})
    for name in sorted(fields, key=lambda name: isinstance(getattr(section, name), BaseModel)):
        field, value = fields[name], getattr(section, name)
        if isinstance(value, BaseModel):
            yield from ["", *_comment(inspect.getdoc(value)), f"[{prefix}{name}]"]
            yield from _section(value, f"{prefix}{name}.")
        elif name != "columns":
            yield from _comment(field.description)
            line = f"{name} = {toml_value(plain[name])}".rstrip()
            yield f"#{line}" if value == field.default else line


def toml_value(value: Any) -> str:
    """Return a value as one line of TOML, or nothing for None."""
    if value is None:
        return ""
    if isinstance(value, dict):
        pairs = (f"{toml_value(key)} = {toml_value(item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    return json.dumps(value, ensure_ascii=False)


def _comment(text: str | None) -> list[str]:
    printable = "".join(letter if letter.isprintable() else " " for letter in text or "")
    return textwrap.wrap(printable, 100, initial_indent="# ", subsequent_indent="# ")
