"""The `weight` of a converted module: a parameter that is a view of its table's first keys."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.nn import Module

from embedloom.errors import InputError
from embedloom.kernels.layout import NO_ROW
from embedloom.nn.anchors import (
    RAW_TENSOR,
    ShowsGradient,
    collect_matrix,
    show_gradient,
    table_behind,
)
from embedloom.nn.copies import HOW_TO_AVERAGE, Original
from embedloom.nn.eager import eager
from embedloom.nn.lookup import read_rows
from embedloom.nn.module import TableModule
from embedloom.nn.saved_rows import SavedRows, unlink_saved_rows
from embedloom.nn.views import TableView, name_of
from embedloom.tables import Table

_BLOCK = 1 << 16
_MOST_MEASURED = 1 << 16
_FILLS = {"normal_", "uniform_", "fill_", "zero_"}
_INDEXING = torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default


class Weight(ShowsGradient, TableView):
    """The rows of the keys from 0 to `num_rows - 1`. On a sharded table, any use is collective.

    Attributes:
        has_several_users: Whether several modules look rows up in this table.
        copied_from: The table that this one is a deep copy of, if any.
    """

    has_several_users = False
    copied_from: Original | None = None

    @property
    def span(self) -> range:
        first, dim = int(self.storage_offset()), self.table.dim
        last = first + sum(
            (n - 1) * step for n, step in zip(self.shape, self.stride(), strict=True)
        )
        return range(first // dim, last // dim + 1 if self.numel() else first // dim)

    def read(self, span: range) -> Tensor:
        if old := self.old_memory:
            return old.rows[span.start : span.stop].to(self.dtype, copy=True)
        keys = torch.arange(span.start, span.stop, device=self.table.device)
        return read_rows(self.table, keys).to(self.dtype)

    def write(self, span: range, rows: Tensor, sources: Sequence[TableView] = ()) -> None:
        if old := self.old_memory:
            old.rows.data[span.start : span.stop] = rows
        elif self.is_whole:
            self._check_no_source_is_skipped(sources)
            if self._differs_from(rows):
                self._check_no_own_key_is_skipped()
                write_rows(self.table, rows)
        else:  # Only those that differ, so that evicted keys stay away and a delta stays small.
            changed = (rows != self.read(span)).any(1).nonzero()[:, 0]
            self.table.assign(changed + span.start, rows[changed])

    @classmethod
    @eager
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """`weight[keys]` and `weight[keys] = rows` touch those keys alone."""
        weight = args[0]
        is_load = operator is torch.ops.aten.copy_.default and hasattr(args[1], "is_loaded")
        if is_load and isinstance(weight, Weight):
            # A tied layer loads the same rows again, which must not change the scale of new ones.
            if weight._differs_from(rows := checked_rows(weight.table, args[1].clone())):
                write_rows(weight.table, rows)
            return weight
        if operator in _INDEXING and isinstance(weight, Weight) and weight.is_whole:
            keys, *others = args[1]
            if keys is not None and keys.dtype == torch.int64 and not (others or args[3:]):
                keys = keys.to(weight.device)
                if ((keys >= 0) & (keys < weight.num_rows)).all():
                    if len(args) == 2:
                        return read_rows(weight.table, keys).to(weight.dtype)
                    weight.table.assign(keys, args[2].expand(*keys.shape, weight.table.dim))
                    return weight
        return super().__torch_dispatch__(operator, types, args, kwargs)

    def apply_to_whole(self, operator: OpOverload, *args: Any, **kwargs: Any) -> Any:
        """Initializers, scaling and clamping also reach the keys that came after the conversion."""
        name, store = name_of(operator), self.table.store
        if name not in _FILLS:  # Those skip no key, so a copy of a model may take them too.
            if not (name.endswith("_") and torch.Tag.pointwise in operator.tags):
                return super().apply_to_whole(operator, *args, **kwargs)
            self._check_no_source_is_skipped(())
        changed = operator(self.read(self.span), *args, **kwargs)
        if name in _FILLS or self._differs_from(changed):
            write_rows(self.table, changed)
        with self.table.lock:
            self.table.assignments += 1
            for rows in store.row_blocks():
                keys = store.columns["key"].gather(rows.to(store.device))
                if len(keys := keys[(keys < 0) | (keys >= self.num_rows)]):
                    rows, column = store.find_or_append(keys), store.columns["weight"]
                    column.scatter(rows, operator(column.gather(rows).float(), *args, **kwargs))
        return self

    def _differs_from(self, rows: Tensor) -> bool:
        """On a sharded table the ranks might not agree, so there the answer is always yes."""
        return not (self.table.is_local and torch.equal(rows.to(self.device), self.read(self.span)))

    def _check_no_source_is_skipped(self, sources: Sequence[TableView]) -> None:
        """Averaging two models over `parameters()` cannot reach keys that are in no `weight`."""
        anchor: Any = self.table.anchor
        tables = [view.table for view in sources if isinstance(view, Weight)]
        if anchor.copied_from and not self.table.optimizers and not self.table.pending:
            tables.append(anchor.copied_from())  # A copy that is not trained follows its original.
        for other in filter(None, tables):
            if other is not self.table and other.name == self.table.name and _has_new_keys(other):
                raise InputError(
                    f"table {other.name!r} has keys outside range({len(other.anchor)}), which "
                    f"copying or averaging its weight would skip. {HOW_TO_AVERAGE}"
                )

    def _check_no_own_key_is_skipped(self) -> None:
        """A matrix that replaces the weight, such as an average of its clones, has no new keys."""
        table = self.table
        if table.is_local and table.pending and not table.optimizers:
            return  # A torch optimizer's step, which fails if a new key has a gradient.
        has_new_keys = torch.tensor([_has_new_keys(table)], device=table.device)
        if torch.cat(table.backend.all_gather(has_new_keys.long())).any():
            raise InputError(
                f"table {table.name!r} has keys outside range({self.num_rows}), which overwriting "
                "its weight would skip. To set only these rows, write "
                f"module.assign(torch.arange({self.num_rows}), rows). nn.init.normal_, uniform_, "
                f"xavier_* and kaiming_* reach all keys. {HOW_TO_AVERAGE}"
            )

    @property
    def data(self) -> Tensor:
        return RAW_TENSOR.data.__get__(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        table = table_behind(self)
        if table is None:
            raise InputError("set the data of a converted module's weight, not of a view of it")
        if isinstance(value, Weight) and value.table is table and value.is_whole:
            return
        # A table that is moved or cast gives its anchor an empty tensor, which brings no rows.
        rows = None if value.shape == (0,) else checked_rows(table, value)
        if rows is not None:
            self._check_no_source_is_skipped(())
            if rows.shape != self.shape or self._differs_from(rows):
                self._check_no_own_key_is_skipped()
        self.replace_data(value, rows)

    def replace_data(self, value: Tensor, rows: Tensor | None) -> None:
        """Take the dtype and device of `value`, and the `rows` that `checked_rows` made of it."""
        table = self.table
        if rows is not None:
            self._keep_old_rows()
        if value.device != table.device:
            table.move_to(value.device)
        if value.dtype != self.dtype:
            table.store_as(value.dtype)
        self.num_rows = self.num_rows if rows is None else len(rows)
        RAW_TENSOR.data.__set__(self, Weight.of(table, self.num_rows, value.dtype))
        if rows is not None and self._differs_from(rows):
            write_rows(table, rows)

    def _keep_old_rows(self) -> None:
        """After `old = weight.data; weight.data = new`, `old` still has the earlier values."""
        unlink_saved_rows(self.table)
        memory = self.replace_memory(self.table)
        if memory or not self.table.is_local:  # All ranks read, whichever of them hold a view.
            rows = self.read(self.span)
            if memory:
                memory.rows = rows

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy: Any = self._copy()  # The copy of the module makes it a `Weight` again.
        copy.copied_from = Original(self.table) if table_behind(self) else None
        return copy


def copy_tied_weights(model: Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A `state_dict` hook that gives a tied layer's `weight` the memory that file writers need."""
    for name, value in state.items():
        if isinstance(value, Weight) and value.table.is_local and value.is_whole:
            keys = torch.arange(value.num_rows, device=value.device)
            state[name] = SavedRows.of(value.table, keys, value.read(value.span), all_keys=False)


def prepare_load(
    model: Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """A `load_state_dict` hook for the model that was converted. It runs before any change."""
    refuse_assign(metadata, *getattr(state, "_metadata", {}).values())
    for path, module in model.named_modules(prefix=prefix[:-1], remove_duplicate=False):
        for name, parameter in module.named_parameters(path, recurse=False):
            is_tied = isinstance(parameter, Weight) and not isinstance(module, TableModule)
            if is_tied and isinstance(state.get(name), Tensor):
                # The layer loads by `copy_`, which here is meant for the original keys alone.
                state[name] = state[name].detach()
                state[name].is_loaded = True


def refuse_assign(*metadata: dict[str, Any]) -> None:
    """Raise `InputError` if the metadata of a `state_dict` tell of `assign=True`."""
    # torch leaves this mark in the state_dict, where it would also stop the next attempt.
    if any([own.pop("assign_to_params_buffers", False) for own in metadata]):  # noqa: C419
        raise InputError(
            "a table cannot take over a tensor's memory, and assign=True would undo its ties: "
            "call load_state_dict() without it, or before el.convert(model)"
        )


def checked_rows(table: Table, rows: Tensor) -> Tensor:
    """Return `rows` as a plain tensor, and raise `InputError` if they cannot be a `weight`."""
    if rows.dim() != 2 or rows.shape[1] != table.dim or not rows.is_floating_point():
        raise InputError(
            f"the weight of table {table.name!r} must be floats of shape [rows, {table.dim}], not "
            f"{rows.dtype} of shape {list(rows.shape)}: for another dim, convert a new nn.Embedding"
        )
    if table.limits.max_keys and table.limits.max_keys < len(rows):
        raise InputError(f"table {table.name!r}: its {len(rows):,} rows exceed max_keys")
    return rows.detach().clone() if isinstance(rows, TableView) else rows.detach()


def write_rows(table: Table, rows: Tensor) -> None:
    """Set the rows of the keys from 0 on. Unless `init` was given, new keys get their scale."""
    for keys in torch.arange(len(rows), device=rows.device).split(_BLOCK):
        table.assign(keys, rows[keys])
    if table.row_scale is None:
        return
    keys = torch.arange(0, len(rows), 1 + len(rows) // _MOST_MEASURED, device=rows.device)
    values = rows[keys[keys != (-1 if table.padding_idx is None else table.padding_idx)]].double()
    if len(values := values[values.isfinite()]):
        mean, std = values.mean().item(), values.std(correction=0).item()
        is_centered = abs(mean) <= std  # A small mean is chance.
        table.row_scale = (0.0, (mean**2 + std**2) ** 0.5) if is_centered else (mean, std)


def adopt(table: Table, parameter: Tensor) -> None:
    """Turn a parameter into the table's anchor and `Weight`, for all that refer to it.

    Its values must be in the table already. Its memory is freed.
    """
    with torch.inference_mode(False):
        weight, learns = Weight.of(table, len(parameter), parameter.dtype), parameter.requires_grad
        weight._is_param = True
        _replace(parameter, weight)
        parameter.requires_grad_().register_post_accumulate_grad_hook(_hand_over_gradient)
        table.anchor = parameter.requires_grad_(learns)  # type: ignore[assignment]
    show_gradient(table)


def release(weight: Weight, rows: Tensor) -> None:
    """Turn a `Weight` back into an ordinary parameter, with these values."""
    _replace(weight, torch.nn.Parameter(rows, weight.requires_grad))


def _replace(tensor: Tensor, new: Tensor) -> None:
    """As `torch.utils.swap_tensors`, which refuses a tensor that an old output still refers to."""
    tensor.__class__, new.__class__ = type(new), type(tensor)
    of_views = "table", "num_rows", "memory", "_is_param"
    own = {k: v for k, v in vars(tensor).items() if k not in of_views}
    tensor.__dict__ = own | vars(new)
    torch._C._swap_tensor_impl(tensor, new)


def _hand_over_gradient(weight: Any) -> None:
    gradient = RAW_TENSOR.grad.__get__(weight)
    if gradient is not None:
        RAW_TENSOR.grad.__set__(weight, None)
        collect_matrix(weight.table, gradient)


def _has_new_keys(table: Table) -> bool:
    originals = table.store.find(torch.arange(len(table.anchor), device=table.device))
    return table.num_keys > int((originals != NO_ROW).sum())
