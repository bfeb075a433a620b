"""All lookups of a training step in one exchange, with their keys sent during the step before.

It is for a loop that knows exactly which ids its model will look up: their keys are counted and
admitted when the rows are fetched, before the model runs.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from embedloom.distributed.sharding import ShardedBackend
from embedloom.nn.fetching import Fetch
from embedloom.nn.module import TableModule
from embedloom.tables.keys import make_plan

Lookups = Sequence[tuple[TableModule, Any]]
"""Modules, each with an input that has the ids of one call. A module's calls are in order."""


def can_plan(backend: ShardedBackend) -> bool:
    """Return whether the ids say all that the tables need. Some need times or clicks too."""
    return not any(t.limits.ttl_seconds or t.limits.click_weight for t in backend.tables)


class PlannedLookups:
    """The lookups of one training step, deduplicated and routed. Making it changes no table.

    Attributes:
        order: For `ShardedBackend.deliver` to send ahead.
    """

    def __init__(self, backend: ShardedBackend, lookups: Lookups) -> None:
        self._backend, self._lookups = backend, []
        for module, input in lookups:
            request = module._request_for(input)
            plan = make_plan(request.ids, request.id_bounds, request.needs_positions, request.world)
            self._lookups.append((module, plan, Fetch(request, plan, counting=True)))
        self.order = backend.order([(fetch.group, fetch.wanted) for *_, fetch in self._lookups])

    @contextlib.contextmanager
    def fetched(self, meanwhile: Callable[[], None]) -> Iterator[None]:
        """Fetch all rows, for the modules to use in this block. This is collective.

        Args:
            meanwhile: Work to do while the rows travel. It must involve no other rank.

        Raises:
            RuntimeError: If the block makes other lookups of these modules, or fewer.
        """
        answers = self._backend.fetch_order(self.order, meanwhile)
        for (module, plan, fetch), rows in zip(self._lookups, answers, strict=True):
            module._fetched.append((plan, fetch.finish(rows)))
        try:
            yield
            if unused := [module for module, *_ in self._lookups if module._fetched]:
                raise RuntimeError(f"a lookup of {list(unused[0].tables)} was planned and not made")
        finally:
            for module, *_ in self._lookups:
                module._fetched.clear()
