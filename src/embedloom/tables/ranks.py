"""What a table needs to know of the ranks that share it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from embedloom.kernels.plans import KeySet
from embedloom.tables.lookup import Rows, look_up

if TYPE_CHECKING:
    from embedloom.tables.table import Table


class Ranks:
    """One rank that holds every key. `distributed.Exchange` is the same for several."""

    rank, world = 0, 1
    ordered = False
    """Whether gradients must reach their owner as they were made, so that all add them alike."""
    replaying = False
    """Whether the ids of the present lookups were counted already."""
    overflowed = False
    """Whether a gradient that `GradScaler` looked at is not finite on some rank."""

    def fetch(self, tables: Sequence["Table"], wanted: KeySet) -> Rows:
        return look_up(tables, wanted)

    def deliver_gradients(self) -> None:
        """Move every collected gradient to the rank that owns its key."""

    def share_overflow(self) -> None:
        """Deliver the gradients if a lookup has made more, and set `overflowed`."""

    def sum(self, values: Tensor) -> Tensor:
        return values

    def gather(self, values: Tensor) -> list[Tensor]:
        """Every rank's tensor. They may differ in their first dimension."""
        return [values]
