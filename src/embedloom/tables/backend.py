"""Where a table's rows are: in this process, sharded over ranks, or in an export."""

import abc

from torch import Tensor

from embedloom.kernels.layout import NO_ROW
from embedloom.kernels.plans import KeySet, Route
from embedloom.tables.group import TableGroup
from embedloom.tables.rows import FetchedRows
from embedloom.tables.state import TableState


class Backend(abc.ABC):
    """Turns keys into rows. Deduplication and pooling are the same above every backend.

    A backend on one rank needs only `fetch` and `contains`. On several ranks, every method is
    collective.

    Attributes:
        rank: This process's number among the ranks that share the rows.
        world: The number of those ranks.
        ordered: Whether gradients must reach their owner unmerged, to be added in a fixed order.
        replaying: Whether the ids of the present lookups have been counted already.
        overflowed: Whether a gradient that `GradScaler` looked at is not finite on some rank.
    """

    rank, world = 0, 1
    ordered = replaying = overflowed = False

    @abc.abstractmethod
    def fetch(self, group: TableGroup, wanted: KeySet) -> FetchedRows:
        """Return the rows of each table's distinct keys. Keys with a count may be admitted."""

    @abc.abstractmethod
    def contains(self, table: TableState, keys: Tensor) -> Tensor:
        """Return whether each int64 key has a row, in the shape and on the device of `keys`."""

    def route(self, group: TableGroup, keys: KeySet) -> Route | None:
        """Return how `fetch` would send the keys to other ranks. It is the one local method."""
        return None

    def deliver_gradients(self) -> None:  # noqa: B027
        """Move every collected gradient to the rank that owns its key."""

    def share_overflow(self) -> None:  # noqa: B027
        """Deliver the gradients if a lookup has made more, and set `overflowed`."""

    def all_reduce(self, values: Tensor) -> Tensor:
        """Return the sum of the ranks' tensors."""
        return values

    def all_gather(self, values: Tensor) -> list[Tensor]:
        """Return every rank's tensor. They may differ in their first dimension."""
        return [values]


class LocalBackend(Backend):
    """All rows are in this process's hash tables."""

    def fetch(self, group: TableGroup, wanted: KeySet) -> FetchedRows:
        return group.look_up(wanted)

    def contains(self, table: TableState, keys: Tensor) -> Tensor:
        return (table.store.find(keys.reshape(-1)) != NO_ROW).view(keys.shape)
