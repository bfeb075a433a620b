"""One trained row for all the keys of a table that have none of their own.

The row is key 0 of a table of its own, so it is sharded, updated and saved like any other.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from embedloom.kernels.layout import NO_ROW
from embedloom.tables import Table
from embedloom.tables.gradients import Gradient
from embedloom.tables.keyset import KeySet
from embedloom.tables.lookup import STALE, Rows


def fetch_with_fallbacks(
    tables: Sequence[Table], wanted: KeySet, id_bounds: np.ndarray, padding: list[int]
) -> Rows:
    """Fetch the keys and the fallback rows together, and point rowless keys at the latter."""
    fallbacks = {n: table.fallback for n, table in enumerate(tables) if table.fallback is not None}
    size, counts = len(wanted.keys), wanted.counts
    if len(counts):
        counts = torch.cat([counts, torch.from_numpy(np.diff(id_bounds)[list(fallbacks)])])
    keys = torch.cat([wanted.keys, wanted.keys.new_zeros(len(fallbacks))])
    bounds = np.append(wanted.bounds, size + 1 + np.arange(len(fallbacks)))
    rows = tables[0].ranks.fetch([*tables, *fallbacks.values()], KeySet(keys, counts, bounds))

    rowless = rows.numbers.numpy() == NO_ROW
    rowless[padding] = False
    addresses, borrowers = rows.addresses.numpy(), {}
    for place, number in enumerate(fallbacks, size):
        own = slice(*bounds[number : number + 2])
        borrowers[number] = rowless[own].nonzero()[0]
        addresses[own][borrowers[number]] = addresses[place]
    return replace(
        rows,
        addresses=rows.addresses[:size],
        encodings=rows.encodings[: len(tables)],
        numbers=rows.numbers[:size],
        versions=rows.versions[: len(tables)],
        known=rows.known[:size],
        borrowers=borrowers,
    )


def fallback_gradient(sums: Tensor, dim: int, borrowers: np.ndarray) -> Gradient:
    # NumPy's order of summation does not depend on the thread count.
    total = torch.from_numpy(sums.numpy().reshape(-1, dim)[borrowers].sum(0))
    return Gradient(
        torch.tensor([0]), total, torch.tensor([0 if len(borrowers) else NO_ROW]), STALE
    )
