"""Decides which new keys get a row. The others wait in a store of counts, with no weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from embedloom import kernels
from embedloom.kernels.plans import KeySet
from embedloom.tables import stats, stores
from embedloom.tables.backlog import Stores, when_known

if TYPE_CHECKING:
    from embedloom.tables.table import Table


def admit(tables: Sequence["Table"], wanted: KeySet, rows: Tensor) -> None:
    """Count the keys whose `rows` are -1, and fill in the rows of those that get one."""
    ops = kernels.on(rows.device)
    if any(table.waiting is not None for table in tables):
        wanted, ready = _let_wait(tables, wanted, rows)
    else:
        ready = ops.wants_row(rows, wanted.counts)
    new = ops.select(ready, wanted.bounds)
    if new.most.any():
        stores.append([table.store for table in tables], wanted, new, rows)
        stats.note_admitted(tables, new.known_bounds)


def _let_wait(tables: Sequence["Table"], wanted: KeySet, rows: Tensor) -> tuple[KeySet, Tensor]:
    """The keys with all that was ever counted for them, and which of them are ready."""
    ops, queues = kernels.on(rows.device), [table.waiting for table in tables]
    thresholds = np.array([table.limits.admit_after for table in tables], np.int64)
    found = stores.screen(queues, thresholds, wanted, rows)
    arriving = ops.select(found.arriving, wanted.bounds)
    stores.append(queues, wanted, arriving, torch.empty_like(rows))
    leaving = ops.select(found.leaving, wanted.bounds)

    def remove(queues: Stores, bounds: np.ndarray) -> None:
        stores.remove(queues, found.places[leaving.places[: bounds[-1]]], bounds)

    when_known(leaving.known_bounds, queues, remove)
    return replace(wanted, counts=found.totals), found.ready
