"""Decides which new keys get a row. The others wait in a store of counts, with no weights."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from embedloom.kernels.layout import NO_ROW
from embedloom.tables import store
from embedloom.tables.keyset import KeySet

if TYPE_CHECKING:
    from embedloom.tables.table import Table


def admit(tables: Sequence["Table"], new: KeySet) -> Tensor:
    """The rows of keys that had none, or -1 for those that must wait."""
    if all(table.waiting is None for table in tables):
        return _give_rows(tables, new)
    # A table without admission stands in for its own waiting store: the keys are not there either.
    queues = [table.store if table.waiting is None else table.waiting for table in tables]
    places = store.find(queues, new).numpy()
    thresholds = np.repeat([table.limits.admit_after for table in tables], new.sizes)
    totals = new.counts.clone()
    store.read_counts(queues, new.bounds, places, totals)
    ready, known = totals.numpy() >= thresholds, places != NO_ROW

    store.append(queues, new.select(torch.from_numpy(~ready & ~known))[0])
    leaving = (ready & known).nonzero()[0]
    cuts = leaving.searchsorted(new.bounds).tolist()
    store.remove(queues, [places[leaving[start:stop]] for start, stop in itertools.pairwise(cuts)])

    admitted, admitted_at = KeySet(new.keys, totals, new.bounds).select(torch.from_numpy(ready))
    rows = torch.full_like(new.keys, NO_ROW)
    rows[admitted_at] = _give_rows(tables, admitted)
    return rows


def _give_rows(tables: Sequence["Table"], admitted: KeySet) -> Tensor:
    rows = store.append([table.store for table in tables], admitted)
    for table, size in zip(tables, admitted.sizes, strict=True):
        table.stats.admitted += size
    return rows
