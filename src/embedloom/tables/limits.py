"""The settings that bound a table's size."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Literal

from embedloom.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Limits:
    """All of them hold for the table as a whole, over all ranks."""

    admit_after: int = 1
    """A key gets a row when its count, this lookup included, reaches this."""
    click_weight: int = 0
    """What a click adds to the count, beyond the 1 of being shown."""
    max_waiting: int = 4_000_000
    """How many keys without a row are counted. Beyond it, the least recent are forgotten."""
    max_keys: int | None = None
    when_full: Literal["lru", "lfu", "error"] = "lru"
    ttl_steps: int | None = None
    ttl_seconds: int | None = None

    @cached_property
    def drops_keys(self) -> bool:
        return bool(self.admit_after > 1 or self.max_keys or self.ttl_steps or self.ttl_seconds)

    def __post_init__(self) -> None:
        for field in fields(self):
            value, least = getattr(self, field.name), 0 if field.name == "click_weight" else 1
            if field.name == "when_full" or (value is None and field.default is None):
                continue
            if not isinstance(value, int) or isinstance(value, bool) or value < least:
                raise InputError(f"{field.name} must be an integer from {least} up, not {value!r}")
        if self.when_full not in ("lru", "lfu", "error"):
            raise InputError(f"when_full must be lru, lfu or error, not {self.when_full!r}")
        if self.ttl_steps and self.ttl_seconds:
            raise InputError("a table has one clock: give ttl_steps or ttl_seconds, not both")
