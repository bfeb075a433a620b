"""Counts keys that have no row in the stores where they wait."""

import numpy as np

from embedloom.kernels.cpu.index import prefetch_entry, prefetch_slot, row_of
from embedloom.kernels.cpu.pointers import entry_at, open_pages, row_address, store_at
from embedloom.kernels.cpu.threads import parallel
from embedloom.kernels.layout import NO_ROW


@parallel(grain=512)
def screen(
    table: int,
    start: int,
    stop: int,
    stores: np.ndarray,
    thresholds: np.ndarray,
    keys: np.ndarray,
    counts: np.ndarray,
    rows: np.ndarray,
    totals: np.ndarray,
    places: np.ndarray,
    new: np.ndarray,
    verdicts: np.ndarray,
) -> None:
    """`verdicts` has the masks ready, arriving and leaving. `new` is scratch."""
    end = start
    for i in range(start, stop):
        totals[i] = counts[i]
        verdicts[0, i] = verdicts[1, i] = verdicts[2, i] = False
        new[end] = i
        end += (rows[i] == NO_ROW) & (counts[i] > 0)
    store = store_at(stores[table])
    for number in range(start, end):
        i, place = new[number], NO_ROW
        if stores[table]:
            prefetch_slot(store, keys[new[min(number + 16, end - 1)]])
            prefetch_entry(store, keys[new[min(number + 8, end - 1)]])
            place = places[i] = row_of(store, keys[i])
        if place != NO_ROW:
            entry = entry_at(row_address(open_pages(store.entries), place))
            entry.count = totals[i] = entry.count + counts[i]
            entry.last_seen = store.now
        ready, waiting = totals[i] >= thresholds[table], place != NO_ROW
        verdicts[0, i], verdicts[1, i], verdicts[2, i] = ready, ~(ready | waiting), ready & waiting
