"""One trained row for all the keys of a table that have none of their own.

The row is key 0 of a table of its own, so it is sharded, updated and saved like any other.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from embedloom import kernels
from embedloom.kernels.layout import NO_ROW
from embedloom.kernels.plans import KeySet, sizes_of
from embedloom.kernels.transfers import send
from embedloom.tables import Table
from embedloom.tables.buckets import owners_of
from embedloom.tables.gradients import Gradient
from embedloom.tables.lookup import STALE, Rows


def fetch_with_fallbacks(
    tables: Sequence[Table], wanted: KeySet, id_bounds: np.ndarray, padding: Tensor | None
) -> Rows:
    """Fetch the keys and the fallback rows together, and point rowless keys at the latter."""
    fallbacks = {n: table.fallback for n, table in enumerate(tables) if table.fallback is not None}
    extended = _with_key_zero(wanted, sizes_of(id_bounds)[list(fallbacks)])
    rows = tables[0].ranks.fetch([*tables, *fallbacks.values()], extended)

    size, addresses, borrowers = len(wanted.keys), rows.addresses, {}
    rowless = rows.numbers[:size] == NO_ROW
    if padding is not None:
        rowless &= ~padding
    for place, number in enumerate(fallbacks, size):
        own = slice(*wanted.bounds[number : number + 2].tolist())
        borrowers[number] = rowless[own]
        addresses[own] = torch.where(rowless[own], addresses[place], addresses[own])
    return replace(
        rows,
        addresses=addresses[:size],
        encodings=rows.encodings[: len(tables)],
        numbers=rows.numbers[:size],
        versions=rows.versions[: len(tables)],
        known=rows.known[:size],
        borrowers=borrowers,
    )


def _with_key_zero(wanted: KeySet, counts: np.ndarray) -> KeySet:
    """The set with a further table for each count, of key 0 alone."""
    keys = torch.cat([wanted.keys, wanted.keys.new_zeros(len(counts))])
    bounds = np.append(wanted.bounds, len(wanted.keys) + 1 + np.arange(len(counts)))
    by_owner, all_counts = wanted.by_owner, wanted.counts
    if len(all_counts):
        all_counts = torch.cat([all_counts, send(counts, keys.device)])
    if by_owner is not None:
        by_owner = np.pad(by_owner, [(0, 0), (0, len(counts))])
        owner = int(owners_of(torch.tensor(0, device="cpu"), len(by_owner)))
        by_owner[owner, -len(counts) :] = 1
    return KeySet(keys, all_counts, bounds, by_owner)


def fallback_gradient(sums: Tensor, dim: int, borrowers: Tensor) -> Gradient:
    total = kernels.on(sums.device).sum_rows(sums.view(-1, dim), borrowers)
    row = borrowers.any().long().view(1) + NO_ROW  # It takes no update unless a key has read it.
    return Gradient.of(torch.zeros_like(row), row, total, STALE)
