"""Bookkeeping that needs numbers from kernels. For a GPU it is put off, so that nobody waits.

By a store's next lookup the numbers have long arrived. Until then the work is in its backlog.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from embedloom.kernels.transfers import Download

if TYPE_CHECKING:
    from embedloom.tables.store import Store

Stores = Sequence["Store | None"]
Work = Callable[[Stores, np.ndarray], None]


def when_known(numbers: Download, stores: Stores, work: Work) -> None:
    """Call `work(stores, numbers)` before anybody next reads or changes one of the stores."""
    if numbers.is_here:
        work(stores, numbers.get())
        return
    task = _Task(numbers, stores, work)
    for store in stores:
        if store is not None:
            store.backlog.append(task)


class _Task:
    """Runs once. It holds its stores weakly, or a dropped table would keep its GPU memory."""

    def __init__(self, numbers: Download, stores: Stores, work: Work) -> None:
        self._numbers, self._work, self._started = numbers, work, False
        self._stores = [None if store is None else weakref.ref(store) for store in stores]

    def __call__(self) -> None:
        if not self._started:
            numbers = self._numbers.get()
            self._started = True
            self._work([None if store is None else store() for store in self._stores], numbers)
