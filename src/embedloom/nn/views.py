"""Tensors that have no memory of their own, and stand for a matrix that a table holds.

Every torch operator on such a tensor arrives in `__torch_dispatch__`, below autograd. There the
rows that it spans are read, the operator runs on that copy, and any change is written back.
"""

import weakref
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from embedloom.errors import InputError
from embedloom.nn.eager import eager
from embedloom.tables import Table

_NEED_NO_VALUES = {
    *(f"{kind}_like" for kind in ("empty", "zeros", "ones", "full", "rand", "randn")),
    *(f"new_{kind}" for kind in ("empty", "empty_strided", "zeros", "ones", "full")),
}


class Memory:
    """Stands for the memory that views would share in torch, and keep when it is replaced.

    Attributes:
        is_replaced: Whether the table has another matrix by now.
        rows: The values that it had then, if they were kept.
    """

    is_replaced = False
    rows: Tensor


_memories: weakref.WeakValueDictionary[tuple[type, int], Memory] = weakref.WeakValueDictionary()


class TableView(Tensor):
    """A matrix with a row for each key from 0 to `num_rows - 1`, or a strided part of it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    table: Table
    num_rows: int
    memory: Memory | None = None
    """None for a parameter itself, which follows its table."""

    @classmethod
    def current_memory(cls, table: Table) -> Memory:
        """Return what the views of a table's present matrix share."""
        return _memories.setdefault((cls, id(table)), Memory())

    @classmethod
    def replace_memory(cls, table: Table) -> Memory | None:
        """Cut the existing views off from the table. Return what they share, if there are any."""
        if (memory := _memories.pop((cls, id(table)), None)) is not None:
            memory.is_replaced = True
        return memory

    @staticmethod
    def any_exist() -> bool:
        """Return whether any table has views that `replace_memory` would cut off."""
        return bool(_memories)

    @property
    def old_memory(self) -> Memory | None:
        """This view's memory, if it is no longer the table's."""
        return self.memory if self.memory and self.memory.is_replaced else None

    @classmethod
    def of(
        cls, table: Table, num_rows: int, dtype: torch.dtype, part: Tensor | None = None
    ) -> Self:
        """Make a view of the whole matrix, or one with the shape, strides and offset of `part`."""
        shape: Sequence[int] = (num_rows, table.dim) if part is None else part.shape
        strides, offset = (None, None) if part is None else (part.stride(), part.storage_offset())
        view = Tensor._make_wrapper_subclass(
            cls, shape, strides, offset, dtype=dtype, device=table.device
        )
        view.table, view.num_rows = table, num_rows
        return view

    @property
    def span(self) -> range:
        """The rows that must be read for this view."""
        return range(self.num_rows)

    def read(self, span: range) -> Tensor:
        """Return a copy of these rows of the matrix, in this view's dtype."""
        raise NotImplementedError

    def write(self, span: range, rows: Tensor, sources: Sequence["TableView"] = ()) -> None:
        """Store these rows of the matrix. `sources` are the views that they were computed from."""
        raise NotImplementedError

    def apply_to_whole(self, operator: OpOverload, *args: Any, **kwargs: Any) -> Any:
        """Run an operator on the whole matrix, given no other. A subclass may reach all keys."""
        return _run_on_copies(operator, (self, *args), kwargs)

    @property
    def is_whole(self) -> bool:
        """Whether this view has every value of the table's present matrix."""
        has_all = self.shape == (self.num_rows, self.table.dim) and self.is_contiguous()
        return has_all and not self.old_memory

    @classmethod
    @eager
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name, first = kwargs or {}, name_of(operator), args[0]
        if not isinstance(first, TableView):
            return _run_on_copies(operator, args, kwargs)
        if torch.Tag.inplace_view in operator.tags:
            raise InputError(f"table {first.table.name!r}: call {name}() on a clone() of its rows")
        if operator.is_view:
            return first._view(operator, args[1:], kwargs)
        if name in _NEED_NO_VALUES:
            blank = torch.empty((), dtype=first.dtype, device=first.device).expand(first.shape)
            return operator(blank, *args[1:], **kwargs)
        tensors = [leaf for leaf in tree_leaves((args[1:], kwargs)) if isinstance(leaf, Tensor)]
        if first.is_whole and all(tensor.numel() == 1 for tensor in tensors):
            return first.apply_to_whole(operator, *args[1:], **kwargs)
        return _run_on_copies(operator, args, kwargs)

    def _view(self, operator: OpOverload, args: Any, kwargs: Any) -> Any:
        # In inference mode, operators such as `to` and `reshape` arrive before they are decomposed.
        if (result := operator.decompose(self, *args, **kwargs)) is not NotImplemented:
            return result
        if operator is torch.ops.aten.view.dtype:
            return _run_on_copies(operator, (self, *args), kwargs)
        outline = torch.empty(self.num_rows, self.table.dim, device="meta")
        parts = operator(self._part_of(outline), *args, **kwargs)
        with torch.inference_mode(self.is_inference()):
            views = tree_map(lambda p: self.of(self.table, self.num_rows, self.dtype, p), parts)
        for view in tree_leaves(views):
            view.memory = self.memory or self.current_memory(self.table)
        return views

    def _part_of(self, rows: Tensor, first: int = 0) -> Tensor:
        offset = self.storage_offset() - first * self.table.dim
        return rows.as_strided(self.shape, self.stride(), offset)

    def numpy(self, *, force: bool = False) -> np.ndarray:
        """Return a copy, which is read-only since a change to it could not reach the table."""
        array = self.clone().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else object.__format__(self, spec)

    def __repr__(self) -> str:  # type: ignore[override]
        if not self.table.is_local:  # Reading would need the other ranks.
            return f"{type(self).__name__}({list(self.shape)}, table={self.table.name!r})"
        return repr(self.detach().clone().requires_grad_(self.requires_grad))

    def _copy(self) -> Tensor:
        if self.table.backend.world > 1:
            raise InputError(
                f"table {self.table.name!r} is sharded and cannot be copied: use el.save"
            )
        copy = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._copy().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._copy()


def name_of(operator: OpOverload) -> str:
    """Return an operator's name without its namespace and overload, such as `mul_`."""
    return operator.overloadpacket.__name__


def _matrix_of(view: TableView) -> tuple[Any, ...]:
    return type(view), view.table, view.old_memory


def _run_on_copies(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    # The views of one matrix get one copy, so that they overlap as they should.
    spans: dict[tuple[Any, ...], range] = {}
    for view in tree_leaves((args, kwargs)):
        if isinstance(view, TableView):
            own, other = view.span, spans.get(_matrix_of(view), view.span)
            both = range(min(own.start, other.start), max(own.stop, other.stop))
            spans[_matrix_of(view)] = both
    copies: dict[tuple[Any, ...], Tensor] = {}
    views: dict[int, TableView] = {}

    def copy_of(view: TableView) -> Tensor:
        if (key := _matrix_of(view)) not in copies:
            copies[key] = view.read(spans[key])
        part = view._part_of(copies[key], spans[key].start)
        views[id(part)] = view
        return part

    plain_args, plain_kwargs = tree_map_only(TableView, copy_of, (args, kwargs))
    result = operator(*plain_args, **plain_kwargs)
    schema = operator._schema.arguments
    given = {argument.name: value for argument, value in zip(schema, args, strict=False)} | kwargs
    changed = [given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
    for view in tree_leaves(changed):
        if isinstance(view, TableView):
            key = _matrix_of(view)
            view.write(spans[key], copies[key], list(views.values()))
    return tree_map_only(Tensor, lambda tensor: views.get(id(tensor), tensor), result)
