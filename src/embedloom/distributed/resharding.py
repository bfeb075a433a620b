"""Making tables that every rank has built into shards of one set of tables."""

from collections.abc import Sequence

import numpy as np
import torch
import xxhash
from torch import Tensor

from embedloom.distributed.collectives import Group
from embedloom.distributed.segments import route_to_owners
from embedloom.errors import InputError
from embedloom.kernels.plans import NO_COUNTS, KeySet
from embedloom.tables import HashTable, Table, owners_of

_BLOCK = 1 << 16


def check_same_tables(tables: Sequence[Table], ranks: Group) -> None:
    """Raise `InputError` on every rank unless all have the same tables. Collective."""
    description = repr(
        [(t.name, t.dim, t.seed, t.dtype, t.padding_idx, t.limits, t.device.type) for t in tables]
    )
    digests = ranks.all_gather_object(xxhash.xxh32_intdigest(description.encode()))
    if other := next((rank for rank, own in enumerate(digests) if own != digests[0]), None):
        raise InputError(
            f"ranks 0 and {other} have different tables: names, order, dims, seeds, dtypes, "
            "limits and kinds of device must be the same on every rank"
        )


def reshard(stores: Sequence[HashTable], ranks: Group) -> None:
    """Move every row to the rank that owns its key. Collective.

    Where several ranks hold a key, the lowest rank's row wins, as DDP starts from rank 0's weights.
    """
    by_rank = ranks.all_gather_object([len(store) for store in stores])
    for store, *store_sizes in zip(stores, *by_rank, strict=True):
        if any(store_sizes):
            _reshard(store, store_sizes, ranks)


def _reshard(store: HashTable, sizes: list[int], ranks: Group) -> None:
    # Rows that arrive are appended, so only the rank's first rows can be claimed by a lower rank.
    replaceable = torch.ones(sizes[ranks.rank] + 1, dtype=torch.bool)
    replaceable[-1] = False
    for source, size in enumerate(sizes):
        if source == ranks.rank:
            replaceable[:] = False
        for start in range(0, size, _BLOCK):
            stop = min(start + _BLOCK, size) if source == ranks.rank else start
            columns = _send_to_owners(store, torch.arange(start, stop), ranks)
            known = len(store)
            rows = store.find_or_append(columns["key"])
            place = rows.clamp(max=len(replaceable) - 1)
            wins = (rows >= known) | replaceable[place]
            replaceable[place] = False
            for name, values in columns.items():
                store.columns[name].scatter(rows[wins], values[wins])
    owners = owners_of(store.columns["key"].read(0, len(store)), ranks.size)
    store.remove((owners != ranks.rank).nonzero()[:, 0])


def _send_to_owners(store: HashTable, rows: Tensor, ranks: Group) -> dict[str, Tensor]:
    keys = store.columns["key"].gather(rows)
    whole = KeySet(keys, NO_COUNTS, np.array([0, len(keys)]))
    route = route_to_owners(whole, np.array([0]), (ranks.size, 1))
    sent, received = (
        own[:, 0].tolist() for own in (route.sizes, ranks.all_to_all_rows(route.sizes))
    )
    return {
        name: ranks.all_to_all(column.gather(rows[route.order]), sent, received)
        for name, column in store.columns.items()
    }
