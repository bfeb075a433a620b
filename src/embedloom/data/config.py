"""The `[data]` section of a run's config."""

import itertools
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, field_validator

Transform = Literal["robust", "log", "standardize", "bucket", "none"]
TimePart = Literal["hour", "weekday"]
LabelKind = Literal["binary", "regression", "tweedie"]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class ColumnConfig(_Section):
    """The settings of one column. Whatever is left unset is inferred."""

    kind: Literal["number", "id", "list", "vector", "time", "ignore"] | None = None
    """A quantity, one id, a list of ids, a vector of numbers, a time, or nothing to the model."""

    both: bool | None = None
    """Whether a number also serves as an id, or an id also as a number."""

    transform: Transform | None = None
    """How a number reaches the model. With `bucket` it does so only as the id of its bucket."""

    offset: FiniteFloat | None = None
    """Makes the `log` transform ln(x + offset) in place of sign(x) ln(1 + |x|)."""

    buckets: bool | list[FiniteFloat] | None = None
    """Whether a number also gives the id of its bucket, or the rising bounds between buckets."""

    table: str | None = Field(default=None, min_length=1)
    """The table for this column's ids. Columns that name the same table share it."""

    separator: str | None = None
    """The character between the items of a list or vector in text. Of several, each splits."""

    weight_separator: str | None = None
    """The character between an id and its weight in a list, as in `a:0.5`. Empty for none."""

    max_length: int | None = Field(default=None, ge=1)
    """The most ids that a list keeps: its newest."""

    newest: Literal["first", "last"] | None = None
    """Where a list has its newest id. By default, last."""

    candidate: str | None = None
    """The id column that a list is a history of, and whose table it shares. Empty for none."""

    dim: int | None = Field(default=None, ge=1)
    """The length of a vector."""

    parts: list[TimePart] | None = None
    """Which of a time's hour and weekday the model gets, as ids."""

    @field_validator("buckets")
    @classmethod
    def _bounds_rise(cls, value: bool | list[float] | None) -> bool | list[float] | None:
        if isinstance(value, list) and (
            not value or any(low >= high for low, high in itertools.pairwise(value))
        ):
            raise ValueError("the bounds must be one or more rising numbers")
        return value

    @field_validator("separator")
    @classmethod
    def _check_separator(cls, value: str | None) -> str | None:
        if value in (None, "", "\\t"):
            return _one_character(value)
        return "".join(_one_character(character) or "" for character in value or "")

    @field_validator("weight_separator")
    @classmethod
    def _check_weight_separator(cls, value: str | None) -> str | None:
        return value and _one_character(value)


class LabelConfig(_Section):
    """The settings of one label. Whatever is left unset is inferred."""

    kind: LabelKind | None = None
    """0 or 1, a quantity such as a rating, or (tweedie) a skewed amount such as a spend."""

    weight: FiniteFloat = Field(default=1.0, ge=0)
    """The factor of this label's loss, where there are several."""

    positive: str | None = Field(default=None, min_length=1)
    """The value that counts as 1. Every other value then counts as 0."""

    empty: Literal["unknown", "zero"] | None = None
    """What an empty value means. By default unknown if there are several labels, else an error."""

    unknown: FiniteFloat | None = None
    """A number that stands for an unknown label, such as -1."""

    implies: str | None = None
    """The binary label that is 1 wherever this one is above 0, as a click is for a purchase."""


class ReadConfig(_Section):
    """How rows are read. Ranking and retrieval each add their own keys to these."""

    skip_bad_rows: bool = False
    """Count and skip rows that cannot be read, rather than stop at the first."""

    separator: str | None = None
    """What is between the fields of a text file, such as `;` or `::`. By default it is detected."""

    header: bool | None = None
    """Whether a text file has a line of column names. By default it is detected."""

    packed: bool | None = None
    """Whether a TFRecord holds several rows, or one row of lists. By default it is detected."""

    decimal: Literal[".", ","] | None = None
    """The decimal mark in text files. By default it is detected."""

    encoding: str | None = None
    """The encoding of text files that have no byte order mark. By default UTF-8."""

    pad_short_rows: bool | None = None
    """Read a row's absent last fields as missing. By default, only if many first rows lack them."""

    time_format: str | None = None
    """The format of times that are neither numbers nor ISO 8601, as for strptime."""

    @field_validator("separator")
    @classmethod
    def _check_separator(cls, value: str | None) -> str | None:
        value = value and value.replace("\\t", "\t")
        if value is not None and (not value or not value.isascii() or set(value) & set('"\r\n')):
            raise ValueError("must be ASCII characters other than a quote or a line break")
        return value

    @property
    def named_columns(self) -> list[str]:
        """The columns that these settings name. A line that has one of them is a header."""
        roles = "label", "weight", "group", "time", "user", "item", "history", "target"
        values = [getattr(self, role, None) or [] for role in roles]
        listed = [name for v in values for name in (v.split(",") if isinstance(v, str) else v)]
        named = [*listed, *getattr(self, "columns", ())]
        return [name for name in named if name != "none" and not name.isdigit()]

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str | None) -> str | None:
        try:
            "a".encode("utf-8" if value is None else value)
        except LookupError:
            raise ValueError("not a known text encoding; Windows often uses cp1252") from None
        return value


class SideTableConfig(ReadConfig):
    """How a side table is joined and read. What is unset is detected, or read as the log is."""

    key: str | None = None
    """The log's column that holds the table's keys."""

    own_key: str | None = None
    """The table's column of keys, if it has another name."""


class DataConfig(ReadConfig):
    """How the rows of a ranking model are read, split and shuffled."""

    label: str | list[str] | None = Field(default=None, min_length=1)
    """The column to predict, or several, as in A,B. By default, one with a name like `label`."""

    weight: str | None = None
    """The column of sample weights. By default `sample_weight`, if there is one."""

    group: str | None = None
    """The column that grouped AUC groups by. By default, the one that names the user."""

    time: str | None = None
    """The column with each row's time, or `none`. By default it is found."""

    shuffle: bool = True
    """Shuffle all rows for training, anew in each epoch."""

    shuffle_rows: int = Field(default=262_144, ge=1)
    """The most rows to shuffle together. They may take 128 MiB of the files, or 512 B each."""

    holdout: float = Field(default=0.2, ge=0, lt=1)
    """The share of rows to evaluate on when no other data is given: the latest ones."""

    keep_negatives: float = Field(default=1.0, gt=0, le=1)
    """The share of rows with label 0 to train on. Scores are corrected for it."""

    columns: dict[str, ColumnConfig] = {}
    """Settings by column name. `*` in a name stands for any text; an exact name wins over it."""

    labels: dict[str, LabelConfig] = {}
    """Settings by label name."""

    users: SideTableConfig = SideTableConfig()
    """The table of `--users`."""

    items: SideTableConfig = SideTableConfig()
    """The table of `--items`."""


def _one_character(value: str | None) -> str | None:
    value = "\t" if value == "\\t" else value
    if value is not None and (len(value.encode()) != 1 or value in '"\r\n'):
        raise ValueError("must be one ASCII character other than a quote or a line break")
    return value
