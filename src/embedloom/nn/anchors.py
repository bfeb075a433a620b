"""How a parent module's `zero_grad()` reaches a table.

Each table puts an empty parameter, its anchor, among its module's. That carries `requires_grad_`
and `.to()`. But `Module.zero_grad` only sets `p.grad = None`, as does a dense optimizer that was
given `model.parameters()`, and the optimizer must leave the table's gradient alone. The two differ
in one way: the module does it while it walks its parameters. So an anchor shows a gradient during
that walk only.
"""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from embedloom.tables import Table

_tables_by_anchor: weakref.WeakValueDictionary[int, Table] = weakref.WeakValueDictionary()


class _Marker(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    zeroed = False

    def zero_(self) -> "_Marker":
        self.zeroed = True
        return self


class Anchors(dict[str, Any]):
    """A table module's `_parameters`."""

    tables: Sequence[Table] = ()

    def items(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        tables = {id(table.anchor): table for table in self.tables}
        _tables_by_anchor.update(tables)
        for name, parameter in super().items():
            table = tables.get(id(parameter))
            has_gradient = table is not None and (table.pending or table.delivered)
            # If the anchor shows one already, this walk is inside another.
            if table is None or not has_gradient or parameter.grad is not None:
                yield name, parameter
                continue
            parameter.grad = marker = torch.empty_like(parameter).as_subclass(_Marker)
            try:
                yield name, parameter
            finally:
                if parameter.grad is None or marker.zeroed:
                    table.discard_gradients()
                parameter.grad = None


def table_behind(parameter: Tensor) -> Table | None:
    """Return the table that a tensor out of `model.parameters()` stands for, if any."""
    table = _tables_by_anchor.get(id(parameter))
    return table if table is not None and table.anchor is parameter else None
