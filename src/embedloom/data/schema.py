"""The schema: what each column is to the model. It is saved with a run, and decodes later data."""

import json
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from embedloom.data.batch import BatchNames
from embedloom.data.config import LabelKind, TimePart, Transform
from embedloom.data.lists import ListSyntax
from embedloom.data.names import natural_order
from embedloom.data.notation import PLAIN, Notation
from embedloom.errors import InputError

VERSION = 2

Kind = Literal["label", "weight", "number", "id", "list", "vector", "time", "ignore"]
INPUTS: tuple[Kind, ...] = "number", "id", "list", "vector", "time"
"""The kinds of column that a model reads."""

STATED = "set in the config"
"""The reason for a kind that was not guessed."""
EMPTY = "it is empty in the sampled rows"
"""The reason for leaving out a column that may yet get values."""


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
    notation: Notation = PLAIN
    both: bool = False
    transform: Transform = "none"
    offset: float | None = None
    mean: float = 0.0
    deviation: float = 1.0
    """With `mean`, the centre and the scale that `standardize` and `robust` take out."""
    buckets: bool | list[float] = False
    """True stands for two buckets per power of two."""
    span: tuple[float, float] | None = None
    """Where inferred bounds apply. Beyond it there are two buckets per doubling of the distance."""
    table: str | None = None
    separator: str | None = None
    other_separators: str | None = None
    """They split a list too, since no item has them. None reads lists as version 1 did."""
    weight_separator: str | None = None
    max_length: int | None = None
    newest: Literal["first", "last"] = "last"
    candidate: str | None = None
    padding: int | None = None
    """The id that fills a history up to a fixed length. It is dropped."""
    dim: int = 0
    means: tuple[float, ...] = ()
    """Of each place in a vector, as is `deviations`."""
    deviations: tuple[float, ...] = ()
    parts: tuple[TimePart, ...] = ()
    time_format: str | None = None
    """For strptime, if the column holds times that are neither numbers nor ISO 8601."""
    label: Label = Label()
    """For the kind `label` only."""

    def settings(self) -> dict[str, Any]:
        """Returns the entry of `data.columns` that would give this column."""
        if self.kind in ("label", "weight"):
            return {}
        settings: dict[str, Any] = {"kind": self.kind, "both": self.both or None}
        if self.is_number:
            settings |= self.model_dump(include={"transform", "offset", "buckets"})
            settings["buckets"] = True if self.span else self.buckets
        if self.kind == "list":
            settings |= self.model_dump(include={"weight_separator", "max_length", "candidate"})
            settings["newest"] = "first" if self.newest == "first" else None
        settings["parts"] = list(self.parts) if self.kind == "time" else None
        settings |= {"dim": self.dim or None, "table": self.table, "separator": self.separator}
        return {key: value for key, value in settings.items() if value is not None}

    @property
    def list_syntax(self) -> ListSyntax:
        """How text is split into its list or vector."""
        if self.other_separators is None:
            return ListSyntax(self.separator or "|,;", self.weight_separator, only_brackets=True)
        return ListSyntax((self.separator or "") + self.other_separators, self.weight_separator)

    @property
    def is_id(self) -> bool:
        """Whether its value is looked up as a key."""
        return self.kind == "id" or self.both

    @property
    def is_number(self) -> bool:
        """Whether its value is read as a quantity."""
        return self.kind == "number" or self.both

    @property
    def feature(self) -> Feature:
        """The column as a feature. Its table has the column's name, unless one is set."""
        return Feature(self.name, self.table or self.name)

    @property
    def derived_features(self) -> list[Feature]:
        """The ids that are computed from its value: a number's bucket, or the parts of a time."""
        if self.is_number and self.buckets and not self.both:
            return [self.feature]
        parts = ["bucket"] if self.is_number and self.buckets else self.parts
        return [Feature(f"{self.name}.{part}", f"{self.name}.{part}") for part in parts]

    def summary(self) -> str:
        """Returns the kind and settings in a few words."""
        details = [*self.label.details(), *self.parts]
        if self.is_number:
            details.append(self.transform)
            details += ["with buckets"] if self.buckets and self.transform != "bucket" else []
        details += [f"{self.dim} numbers"] if self.dim else []
        details += [f"split at {self.separator!r}"] if self.separator else []
        details += [f"weights after {self.weight_separator!r}"] if self.weight_separator else []
        details += [f"history of {self.candidate!r}"] if self.candidate else []
        details += [f"the {self.newest} {self.max_length:,} ids"] if self.max_length else []
        details += [f"padded with {self.padding}"] if self.padding is not None else []
        details += [f"{self.notation.digits} digits"] if self.notation.digits else []
        details += [f"table {self.table!r}"] if self.table not in (None, self.candidate) else []
        kind = "left out" if self.kind == "ignore" else "id and number" if self.both else self.kind
        return f"{kind} ({', '.join(details)})" if details else kind


class Join(BaseModel):
    """How a side table is joined to the log. Its columns are among the schema's."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    """`users` or `items`."""
    key: Column
    """The log's column. The table's keys are read as its values are."""
    columns: dict[str, str]
    """The table's own name of each column, by the schema's name, in the table's order."""

    @property
    def own_key(self) -> str:
        """The table's name for its column of keys."""
        return self.columns[self.key.name]


class Schema(BaseModel):
    """The columns in the order of the training files.

    The model's inputs are in order of name, so the order in a file never matters.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    columns: tuple[Column, ...]
    group: str | None = None
    time: str | None = None
    """The clock: the column that says when each row happened."""
    joins: tuple[Join, ...] = ()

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
    def id_columns(self) -> list[Column]:
        """The columns whose values are the first columns of `Batch.ids`."""
        return [column for column in self.of_kind("id", "number") if column.is_id]

    @property
    def number_columns(self) -> list[Column]:
        """The columns that are read as quantities."""
        return [column for column in self.of_kind("id", "number") if column.is_number]

    @property
    def num_numbers(self) -> int:
        """The width of `Batch.numbers`."""
        return sum(column.transform != "bucket" for column in self.number_columns)

    @property
    def id_features(self) -> tuple[Feature, ...]:
        """The columns of `Batch.ids`: id columns, then numbers' buckets, then times' parts."""
        sources = self.number_columns + self.of_kind("time")
        derived = (feature for column in sources for feature in column.derived_features)
        return (*(column.feature for column in self.id_columns), *derived)

    @property
    def list_features(self) -> tuple[Feature, ...]:
        """The entries of `Batch.lists`."""
        return tuple(column.feature for column in self.of_kind("list"))

    @property
    def histories(self) -> dict[str, str]:
        """For each list that is a history, the id feature that is its candidate."""
        return {c.name: c.candidate for c in self.of_kind("list") if c.candidate}

    @property
    def vector_dims(self) -> dict[str, int]:
        """The length of each vector feature, in the order of `Batch.vectors`."""
        return {column.name: column.dim for column in self.of_kind("vector")}

    @property
    def batch_names(self) -> BatchNames:
        """The names of the columns of a batch's packed tensors."""
        ids = tuple(feature.name for feature in self.id_features)
        numbers = tuple(c.name for c in self.number_columns if c.transform != "bucket")
        return BatchNames(ids, numbers, self.labels, tuple(self.vector_dims.items()))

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
