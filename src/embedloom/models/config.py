"""The base of all config sections, and the tables' settings. Importing this loads no torch."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, field_serializer

from embedloom.errors import InputError

Count = Annotated[StrictInt, Field(gt=0, lt=2**63)]
Steps = Annotated[StrictInt, Field(ge=0, lt=2**63)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Width = Annotated[int, Field(gt=0, le=65536)]
Few = Annotated[int, Field(gt=0, le=64)]

_COUNTS = ".counts"
_OF_VECTORS = "dim", "dtype", "fallback"
_BOUNDS = "max_keys", "max_waiting", "ttl_steps", "ttl_seconds", "memory_budget", "gpu_budget"


class Section(BaseModel):
    """A section of the config. A docstring below a key is its help text."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class TableSettings(Section):
    """What may differ from table to table."""

    dim: Width = 16
    """The length of a row."""
    dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    """How rows are stored: fp32, bf16 or fp16."""
    admit_after: Count = 1
    """An id gets a row once it has been seen this often."""
    click_weight: Steps = 0
    """What a click adds to an id's count, beyond the 1 of being shown."""
    max_waiting: Count = 4_000_000
    """How many ids without a row are counted. Beyond that, the least recent are forgotten."""
    fallback: bool = False
    """Ids without a row share one trained row, rather than read as zeros."""
    max_keys: Count | None = None
    """The most rows in a table, over all ranks."""
    when_full: Literal["lru", "lfu", "error"] = "lru"
    """At `max_keys`: evict the least recent (lru) or least frequent (lfu), or stop (error)."""
    ttl_steps: Count | None = None
    """Evict a key that has not been seen for this many steps."""
    ttl_seconds: Count | None = None
    """Evict a key that has not been seen for this long, by the column `data.time`."""
    disk_folder: str | None = None
    """Where the rows beyond `memory_budget` are kept while the run goes."""
    memory_budget: Count | None = None
    """With `disk_folder`: the bytes of rows that each rank holds in memory, for each table."""
    gpu_budget: Count | None = None
    """The bytes of rows that each rank holds on its GPU, for each table. The rest are below it."""

    def stated(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, exclude_none=True)


class TablesConfig(TableSettings):
    """The embedding tables. Each limit holds for each table on its own."""

    init: Literal["normal", "variance_scaling"] = "normal"
    """How a new row starts: normal (with a deviation of 0.01) or variance_scaling."""
    by_name: dict[str, TableSettings] = Field(default={})
    """Other values for some tables, as in user_id.max_keys. `*` in a name stands for any text."""

    def by_table(self, names: Collection[str]) -> dict[str, dict[str, Any]]:
        """Each table's `TableSettings`: the common ones, then patterns, then its own name."""
        common = self.model_dump(include=set(TableSettings.model_fields))
        settings = {name: dict(common) for name in names}
        for key in sorted(self.by_name, key=lambda key: key in names):
            chosen = [key] if key in names else [name for name in names if fnmatchcase(name, key)]
            if not chosen and not key.endswith(_COUNTS):
                raise InputError(f"tables.by_name: {key!r} is none of {', '.join(names)}")
            for name in chosen:
                settings[name] |= self.by_name[key].stated()
        return settings

    def for_counts(self, name: str, tables: Sequence[str]) -> dict[str, Any]:
        """The limits of a table of label counts: its columns' tables', and then its own.

        Args:
            name: The table's name, which ends in `.counts`, as must a key of `by_name` to fit it.
            tables: The tables of its one or two columns. Of two bounds, the lower one holds.
        """
        common = self.model_dump(include=set(TableSettings.model_fields))
        changes: dict[str, Any] = {}
        for table in tables:
            for key, value in self._stated_for(table).items():
                both = key in _BOUNDS and key in changes
                changes[key] = min(changes[key], value) if both else value
        settings = common | changes
        if settings["ttl_seconds"]:  # A table has one clock.
            settings["ttl_steps"] = None
        settings |= self._stated_for(name, _COUNTS)
        return {key: value for key, value in settings.items() if key not in _OF_VECTORS}

    def check_counts(self, names: Collection[str]) -> None:
        """Raise `InputError` if `by_name` names a table of counts that the model does not have."""
        for key in self.by_name:
            if key.endswith(_COUNTS) and key not in names and "*" not in key:
                raise InputError(f"tables.by_name: {key!r} is none of {', '.join(names)}")

    def _stated_for(self, name: str, ending: str = "") -> dict[str, Any]:
        keys = [key for key in self.by_name if key.endswith(ending) and fnmatchcase(name, key)]
        keys += [name] if name in self.by_name else []
        return {key: value for own in keys for key, value in self.by_name[own].stated().items()}

    @field_serializer("by_name")
    def _without_defaults(self, by_name: dict[str, TableSettings]) -> dict[str, dict[str, Any]]:
        """Written out, a default would override the common value when read again."""
        return {name: settings.stated() for name, settings in by_name.items()}
