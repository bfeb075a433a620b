"""Activation checkpointing repeats a forward pass, which must read the rows that the first did."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from embedloom.kernels.plans import Plan
from embedloom.nn.lookup import Lookup
from embedloom.nn.requests import Request
from embedloom.tables.lookup import Rows, copy_rows

_MOST_REMEMBERED = 64


class _Entry(NamedTuple):
    lookup: Lookup
    clock: int
    next_node: int
    """The number that autograd was about to give its next node."""

    @property
    def is_current(self) -> bool:
        return self.clock == self.lookup.tables[0].clock and not self.lookup.finished


def is_repeat() -> bool:
    """A repeat runs from inside the backward pass."""
    return torch._C._current_graph_task_id() != -1


class RecentLookups:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    def remember(self, lookup: Lookup) -> None:
        """Note a lookup whose rows, if read again, could be others or could block."""
        tables = lookup.tables
        if not tables[0].is_local or any(table.waiting is not None for table in tables):
            current = [entry for entry in self._entries if entry.is_current]
            entry = _Entry(lookup, tables[0].clock, torch.autograd._get_sequence_nr())
            self._entries = [*current[1 - _MOST_REMEMBERED :], entry]

    def preserve(self, read: Callable[[Request, Plan], Rows]) -> None:
        """Copy the last lookup's rows, before another admits keys that were waiting in it."""
        if self._entries and self._entries[-1].is_current:
            lookup = self._entries[-1].lookup
            if lookup.rows.copy is None:
                rows, dims = read(lookup.request, lookup.plan), lookup.request.layout.dims
                lookup.rows = copy_rows(rows, lookup.plan.distinct.bounds, dims)

    def recall(self, request: Request) -> Rows | None:
        matches = [
            entry
            for entry in self._entries
            if entry.is_current
            and entry.lookup.tables == request.layout.tables
            and request.fits(entry.lookup.plan)
        ]
        node = torch._C._current_autograd_node()
        if len(matches) > 1 and node is not None:
            # A reentrant checkpoint's node is made before its lookups, and any other after them.
            later = [entry for entry in matches if entry.next_node > node._sequence_nr()]
            earlier = matches[: len(matches) - len(later)]
            is_reentrant = "CheckpointFunction" in node.name()
            matches = later[:1] if later and (is_reentrant or not earlier) else earlier
        rows = matches[-1].lookup.rows if matches else None
        return rows if rows is not None and rows.copy is not None else None
