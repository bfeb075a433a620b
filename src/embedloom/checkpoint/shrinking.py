"""Loads more keys than a table's `max_keys`, without ever holding them all."""

from collections.abc import Mapping

import torch

from embedloom.checkpoint.parts import TableReader
from embedloom.checkpoint.stores import batch_bytes, put
from embedloom.tables import Column, Table
from embedloom.tables.victims import Demand, find_candidates


def fill_within_limit(table: Table, columns: Mapping[str, Column], reader: TableReader) -> None:
    """Keep this rank's best `max_keys` or so. The best over all ranks are among them."""
    limit, store = table.limits.max_keys, table.store
    assert limit is not None
    by_count = table.limits.when_full == "lfu"
    spared = None if table.padding_idx is None else torch.tensor([table.padding_idx])
    for batch in reader.batches(batch_bytes(store)):
        put(store, columns, batch)
        if (surplus := len(store) - limit) > limit // 4:  # Finding victims takes a scan.
            (victims,) = find_candidates([Demand(store, by_count, 0, 1, spared, surplus)])
            store.remove(victims.rows)
            store.queues.clear()
            table.stats.evicted += len(victims.rows)
