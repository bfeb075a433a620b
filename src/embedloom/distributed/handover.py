"""Checks that the ranks have the same tables, and moves rows that they hold to their owners."""

from collections.abc import Sequence

import numpy as np
import torch
import xxhash
from torch import Tensor

from embedloom.distributed.collectives import Group
from embedloom.distributed.routes import route_to_owners
from embedloom.errors import InputError
from embedloom.kernels.plans import NO_COUNTS, KeySet
from embedloom.tables import Store, Table
from embedloom.tables.buckets import owners_of

_BLOCK = 1 << 16


def check_same_tables(tables: Sequence[Table], group: Group) -> None:
    description = repr(
        [(t.name, t.dim, t.seed, t.dtype, t.padding_idx, t.limits, t.device.type) for t in tables]
    )
    digests = torch.cat(
        group.all_gather(torch.tensor([xxhash.xxh32_intdigest(description.encode())]))
    )
    if len(digests.unique()) > 1:
        other = int((digests != digests[0]).int().argmax())
        raise InputError(
            f"ranks 0 and {other} have different tables: names, order, dims, seeds, dtypes, "
            "limits and kinds of device must be the same on every rank"
        )


def hand_over(stores: Sequence[Store], group: Group) -> None:
    """Leave each rank with the keys that it owns. Where several hold a key, the lowest rank's row
    wins, as DDP starts from rank 0's weights."""
    sizes = torch.stack(group.all_gather(torch.tensor([len(store) for store in stores])), dim=1)
    for store, store_sizes in zip(stores, sizes.tolist(), strict=True):
        if any(store_sizes):
            _hand_over(store, store_sizes, group)


def _hand_over(store: Store, sizes: list[int], group: Group) -> None:
    # Rows that arrive are appended, so only the rank's first rows can be claimed by a lower rank.
    replaceable = torch.ones(sizes[group.rank] + 1, dtype=torch.bool)
    replaceable[-1] = False
    for source, size in enumerate(sizes):
        if source == group.rank:
            replaceable[:] = False
        for start in range(0, size, _BLOCK):
            stop = min(start + _BLOCK, size) if source == group.rank else start
            columns = _send_to_owners(store, torch.arange(start, stop), group)
            known = len(store)
            rows = store.find_or_append(columns["key"])
            place = rows.clamp(max=len(replaceable) - 1)
            wins = (rows >= known) | replaceable[place]
            replaceable[place] = False
            for name, values in columns.items():
                store.columns[name].scatter(rows[wins], values[wins])
    owners = owners_of(store.columns["key"].read(0, len(store)), group.size)
    store.remove((owners != group.rank).nonzero()[:, 0])


def _send_to_owners(store: Store, rows: Tensor, group: Group) -> dict[str, Tensor]:
    keys = store.columns["key"].gather(rows)
    whole = KeySet(keys, NO_COUNTS, np.array([0, len(keys)]))
    route = route_to_owners(whole, np.array([0]), group.size, 1)
    sent, received = route.sizes[:, 0], group.all_to_all_rows(route.sizes)[:, 0]
    return {
        name: group.all_to_all(column.gather(rows[route.order]), sent, received)
        for name, column in store.columns.items()
    }
