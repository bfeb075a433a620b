"""How tables sit in an optimizer's parameter groups."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from embedloom.errors import InputError
from embedloom.nn import tables_of
from embedloom.nn.anchors import table_behind
from embedloom.tables import Table
from embedloom.tables.gradients import ready_gradients


class Handle(Tensor):
    """An empty tensor whose `grad` is a table's real gradient, for `GradScaler` to work on."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    table: Table

    @classmethod
    def of(cls, table: Table) -> "Handle":
        handle = torch.empty(0, device="cpu").as_subclass(cls)
        handle.table = table
        return handle

    @property
    def grad(self) -> Tensor | None:
        table = self.table
        with table.lock:
            table.ranks.share_overflow()
            if table.ranks.overflowed:
                return torch.full((1,), math.inf, device=table.device)
            (gradient,) = ready_gradients([table])
        return None if gradient is None else gradient.values.view(-1, table.dim)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is not None:
            raise InputError("a table's gradient can be cleared or changed in place, not replaced")
        self.table.discard_gradients()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Handle.of, (self.table,)

    __deepcopy__ = None  # type: ignore[assignment]  # Makes `copy` use `__reduce_ex__`.


def find_tables(source: Any) -> list[Table]:
    """The tables in a module, a table, or any iterable of those or of a model's parameters."""
    if isinstance(source, Module):
        return list(tables_of(source).values())
    if isinstance(source, Table):
        return [source] if source.fallback is None else [source, source.fallback]
    if isinstance(source, Tensor):
        table = source.table if isinstance(source, Handle) else table_behind(source)
        return [] if table is None else [table]
    if isinstance(source, Iterable) and not isinstance(source, str):
        return list(dict.fromkeys(table for item in source for table in find_tables(item)))
    raise InputError(f"expected a model, a table or a list of them, not {type(source).__name__}")
