"""Has a model read its rows from frozen tables.

Only the step from keys to rows is replaced. Pooling stays the model's own, so fp32 rows give the
bits that they gave in training. A GPU is sent the rows of each lookup's distinct keys.
"""

import functools
from collections.abc import Sequence

import numpy as np
from torch import nn

from embedloom.checkpoint.frozen.tables import FrozenTables
from embedloom.errors import InputError
from embedloom.kernels import CPU
from embedloom.kernels.layout import FLOAT32, NO_ROW
from embedloom.kernels.plans import KeySet, bounds_of
from embedloom.kernels.transfers import send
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
        frozen, bounds, device = self._frozen, wanted.bounds, wanted.keys.device
        addresses = frozen.find([table.name for table in tables], wanted.keys.cpu(), bounds)
        known, encoding, copy = frozen.known(addresses), frozen.encoding, None
        if encoding is None or device != CPU:
            dims, sizes, encoding = [table.dim for table in tables], np.diff(bounds), FLOAT32
            copy = send(frozen.decode(addresses, bounds, dims), device)
            starts = copy.data_ptr() + 4 * bounds_of(sizes * dims)[:-1]
            addresses = addresses_in(starts, sizes, np.array(dims), device)
        return Rows(
            addresses=addresses,
            encodings=[encoding] * len(tables),
            numbers=send(np.where(known.numpy(), 0, NO_ROW), device),
            versions=[STALE] * len(tables),
            known=send(known, device),
            copy=copy,
        )
