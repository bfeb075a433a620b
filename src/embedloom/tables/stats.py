"""What a table counts of its own use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from embedloom import kernels
from embedloom.kernels.plans import Plan, sizes_of
from embedloom.kernels.transfers import Download
from embedloom.tables.backlog import Stores, when_known

if TYPE_CHECKING:
    from embedloom.tables.table import Table


@dataclass(slots=True)
class Stats:
    """This rank's running totals since the table was made. Add them up over the ranks."""

    train_ids: int = 0
    train_unknown: int = 0
    """Ids that had no row before their lookup."""
    eval_ids: int = 0
    eval_unknown: int = 0
    admitted: int = 0
    evicted: int = 0

    @property
    def hit_rate(self) -> float:
        """The share of ids in training that had a row already."""
        return 1 - self.train_unknown / max(self.train_ids, 1)


def note_lookup(tables: Sequence["Table"], plan: Plan, known: Tensor, training: bool) -> None:
    totals = [table.unsettled_stats for table in tables]
    sizes = sizes_of(plan.id_bounds).tolist()

    def add(_: Stores, unknown: np.ndarray) -> None:
        for stats, ids, misses in zip(totals, sizes, unknown.tolist(), strict=True):
            if training:
                stats.train_ids += ids
                stats.train_unknown += misses
            else:
                stats.eval_ids += ids
                stats.eval_unknown += misses

    unknown = kernels.on(known.device).count_unknown(plan.distinct, known)
    when_known(unknown, [table.store for table in tables], add)


def note_admitted(tables: Sequence["Table"], bounds: Download) -> None:
    totals = [table.unsettled_stats for table in tables]

    def add(_: Stores, bounds: np.ndarray) -> None:
        for stats, size in zip(totals, sizes_of(bounds).tolist(), strict=True):
            stats.admitted += size

    when_known(bounds, [table.store for table in tables], add)
