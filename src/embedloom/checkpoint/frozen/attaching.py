"""Has a model read its rows from frozen tables.

Only the step from keys to rows is replaced. Pooling stays the model's own, so fp32 rows give the
bits that they gave in training.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from embedloom.checkpoint.frozen.tables import FrozenTables
from embedloom.errors import InputError
from embedloom.kernels.layout import FLOAT32, NO_ROW
from embedloom.kernels.plans import KeySet, bounds_of
from embedloom.nn import tables_of
from embedloom.tables import Table
from embedloom.tables.lookup import STALE, Rows, addresses_in
from embedloom.tables.ranks import Ranks


def attach(model: nn.Module, frozen: FrozenTables) -> None:
    """On a parallelized model too: every rank then reads every key, and none asks another."""
    tables = tables_of(model)
    own = {name: table.dim for name, table in tables.items()}
    stored = {name: shape.dim for name, shape in frozen.layout.shapes.items()}
    for name in own | stored:
        if own.get(name) != stored.get(name):
            here, there = (
                f"of dim {dims[name]}" if name in dims else "absent" for dims in (own, stored)
            )
            raise InputError(f"table {name!r} is {here} in the model, but {there} in {frozen.path}")
    reader = _Reader(frozen)
    for name, table in tables.items():
        table.ranks = reader
        table.contains = functools.partial(frozen.contains, name)  # type: ignore[method-assign]


class _Reader(Ranks):
    def __init__(self, frozen: FrozenTables) -> None:
        self._frozen = frozen

    def fetch(self, tables: Sequence[Table], wanted: KeySet) -> Rows:
        if len(wanted.counts):
            raise InputError(f"{self._frozen.path} is for inference only: call model.eval()")
        frozen, bounds, copy = self._frozen, wanted.bounds, None
        addresses = frozen.find([table.name for table in tables], wanted.keys, bounds)
        known = frozen.known(addresses)
        if frozen.encoding is None:
            dims, sizes = [table.dim for table in tables], np.diff(bounds)
            copy = frozen.decode(addresses, bounds, dims)
            starts = copy.data_ptr() + 4 * bounds_of(sizes * dims)[:-1]
            addresses = addresses_in(starts, sizes, np.array(dims))
        return Rows(
            addresses=addresses,
            encodings=[FLOAT32 if frozen.encoding is None else frozen.encoding] * len(tables),
            numbers=torch.from_numpy(np.where(known.numpy(), 0, NO_ROW)),
            versions=[STALE] * len(tables),
            known=known,
            copy=copy,
        )
