"""The schema: what each column is to the model. It is saved with a run, and decodes later data."""

import json
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from embedloom.data.batch import BatchNames
from embedloom.data.config import LabelKind, Transform
from embedloom.data.names import natural_order
from embedloom.errors import InputError

VERSION = 2

Kind = Literal["label", "weight", "number", "id", "list", "ignore"]


class Feature(NamedTuple):
    """A source of keys, and the table that they are looked up in."""

    name: str
    table: str


class Label(BaseModel):
    """What a label's values mean. `LabelConfig` explains the settings."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    position: int = 0
    """Its place among the labels. The first one leads: it picks the best checkpoint."""
    kind: LabelKind = "binary"
    mean: float = 0.0
    """In the sampled rows, as is `deviation`. Both set the scale of the model's output."""
    deviation: float = 1.0
    signed: bool = False
    """Whether -1 is read as 0."""
    positive: str | None = None
    negative: str | None = None
    """With `positive`: the only value that counts as 0."""
    empty: Literal["unknown", "zero"] | None = None
    unknown: float | None = None
    implies: str | None = None

    def details(self) -> list[str]:
        """Returns what sets it apart from a plain label of 0 and 1, in a few words each."""
        details = [] if self.kind == "binary" else [self.kind, f"mean {self.mean:.4g}"]
        details += [f"1 is {self.positive!r}"] if self.positive else []
        details += [f"implies {self.implies!r}"] if self.implies else []
        return details


class Column(BaseModel):
    """One column of the training data. `ColumnConfig` explains the settings."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    kind: Kind
    reason: str = ""
    holds: Literal["numbers", "text"] | None = None
    """The type of its values in the training data. Other data is checked against it."""
    transform: Transform = "none"
    offset: float | None = None
    mean: float = 0.0
    deviation: float = 1.0
    buckets: bool | list[float] = False
    """True stands for two buckets per power of two."""
    table: str | None = None
    separator: str | None = None
    label: Label = Label()
    """For the kind `label` only."""

    def settings(self) -> dict[str, Any]:
        """Returns the entry of `data.columns` that would give this column."""
        if self.kind in ("label", "weight"):
            return {}
        settings: dict[str, Any] = {"kind": self.kind}
        if self.kind == "number":
            settings |= {"transform": self.transform, "offset": self.offset}
            settings["buckets"] = self.buckets
        settings |= {"table": self.table, "separator": self.separator}
        return {key: value for key, value in settings.items() if value is not None}

    @property
    def feature(self) -> Feature:
        """The column as a feature. Its table has the column's name, unless one is set."""
        return Feature(self.name, self.table or self.name)

    def summary(self) -> str:
        """Returns the kind and settings in a few words."""
        details = self.label.details()
        if self.kind == "number":
            details.append(self.transform)
            details += ["with buckets"] if self.buckets and self.transform != "bucket" else []
        details += [f"split at {self.separator!r}"] if self.separator else []
        details += [f"table {self.table!r}"] if self.table else []
        kind = "left out" if self.kind == "ignore" else self.kind
        return f"{kind} ({', '.join(details)})" if details else kind


class Schema(BaseModel):
    """The columns in the order of the training files.

    The model's inputs are in order of name, so the order in a file never matters.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    columns: tuple[Column, ...]
    group: str | None = None
    time: str | None = None

    def of_kind(self, *kinds: Kind) -> list[Column]:
        """Returns the columns of the given kinds, in natural order of name."""
        chosen = (column for column in self.columns if column.kind in kinds)
        return sorted(chosen, key=lambda column: natural_order(column.name))

    @property
    def label_columns(self) -> list[Column]:
        """The labels, in the order of `data.label` and of `Batch.labels`."""
        labels = (column for column in self.columns if column.kind == "label")
        return sorted(labels, key=lambda column: column.label.position)

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of `label_columns`."""
        return tuple(column.name for column in self.label_columns)

    @property
    def label(self) -> str | None:
        """The first label, if there is one."""
        return next(iter(self.labels), None)

    @property
    def weight(self) -> str | None:
        """The column of sample weights, if there is one."""
        return next((column.name for column in self.of_kind("weight")), None)

    @property
    def num_numbers(self) -> int:
        """The width of `Batch.numbers`."""
        return sum(column.transform != "bucket" for column in self.of_kind("number"))

    @property
    def id_features(self) -> tuple[Feature, ...]:
        """The columns of `Batch.ids`: the id columns, then the buckets of numbers."""
        bucketed = [column for column in self.of_kind("number") if column.buckets]
        return tuple(column.feature for column in self.of_kind("id") + bucketed)

    @property
    def list_features(self) -> tuple[Feature, ...]:
        """The entries of `Batch.lists`."""
        return tuple(column.feature for column in self.of_kind("list"))

    @property
    def batch_names(self) -> BatchNames:
        """The names of the columns of a batch's packed tensors."""
        numbers = (c.name for c in self.of_kind("number") if c.transform != "bucket")
        return BatchNames(tuple(f.name for f in self.id_features), tuple(numbers), self.labels)

    def describe(self) -> list[str]:
        """Returns lines to show a user, one for each set of columns that are treated alike."""
        alike: dict[tuple[str, str], list[str]] = {}
        for column in self.columns:
            name = column.name if column.name.isprintable() else repr(column.name)
            alike.setdefault((column.summary(), column.reason), []).append(name)
        return [f"{what}: {', '.join(names)} - {why}" for (what, why), names in alike.items()]

    def to_json(self) -> str:
        """Returns the schema as JSON, with its format version."""
        fields = self.model_dump(mode="json", exclude_defaults=True)
        return json.dumps({"version": VERSION, **fields}, indent=1)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Reads what `to_json` wrote.

        Raises:
            InputError: The text is damaged, or a newer Embedloom wrote it.
        """
        try:
            fields = dict(json.loads(text))
            version = fields.pop("version")
            if version <= VERSION:
                return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise InputError(f"the saved schema is damaged at {place}: {first['msg']}") from None
        except (ValueError, TypeError, KeyError):
            raise InputError("the saved schema is damaged: it is not a versioned object") from None
        raise InputError(f"the saved schema has version {version}, which needs a newer Embedloom")
