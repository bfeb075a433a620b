"""The `[data]` section of a tree's config."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from embedloom.data import ColumnConfig, DataConfig
from embedloom.training.config import Section

_READER_KEYS = {"separator", "decimal", "encoding", "skip_bad_rows", "pad_short_rows"}


class InteractionsConfig(Section):
    """How logs, requests, item attributes and user features are read."""

    layout: Literal["log", "lines", "requests"] | None = None
    """An event per row, `user item item ...` lines, or a history per row. Unset: told from it."""
    user: str | None = None
    """The column of user ids. Unset: the one with a usual name, as for the next four."""
    item: str | None = None
    """The column of item ids."""
    time: str | None = None
    """The column that orders a user's events, or `none` for the order of the rows."""
    history: str | None = None
    """Requests: the column with a list of items."""
    target: str | None = None
    """Requests: the column with the item that should be found."""
    time_format: str | None = None
    """For times that are neither numbers nor ISO 8601, their format as for strptime."""
    history_separator: Annotated[str, Field(pattern=r"^[\x01-\x7f]$")] | None = None
    """The character between the items of a history that is stored as text."""
    newest_first: bool = False
    """Whether lists and lines begin with the newest item."""
    holdout: Annotated[int, Field(ge=0, le=1000)] = 1
    """Each user's last events to keep from training. The first of them is evaluated on."""
    items: dict[str, ColumnConfig] = Field(default={})
    """Settings for the columns of --items, as `data.columns` for click models."""
    users: dict[str, ColumnConfig] = Field(default={})
    """The same for --users."""
    skip_bad_rows: bool = False
    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    pad_short_rows: bool | None = None

    def for_readers(self, **others: Any) -> DataConfig:
        return DataConfig(**self.model_dump(include=_READER_KEYS) | others)

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.for_readers()
        return self
