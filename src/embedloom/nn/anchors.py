"""The parameter that stands for a table, and how its `grad` reaches the table's gradient.

Each table puts a parameter, its anchor, among its module's. That carries `requires_grad_` and
`.to()`. Most anchors are empty and have no `grad`. That of a converted table, or of one in
`optim.combine`, shows the rows' gradient, so that code which clips over `parameters()` reaches it.

A dense optimizer that was given `model.parameters()` holds the anchors too, and must leave alone
the gradient of a table that has its own optimizer. So an anchor hides it during that one's step.
`Module.zero_grad` and the dense optimizer's both set `p.grad = None`. The two differ in one way:
the module does it while it walks its parameters.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from embedloom.errors import InputError
from embedloom.kernels.layout import NO_ROW
from embedloom.nn.eager import eager
from embedloom.nn.views import TableView, name_of
from embedloom.tables import Table, ready_gradients
from embedloom.tables.gradients import Gradient

RAW_TENSOR: Any = torch._C.TensorBase
"""Has the `grad` and `data` that autograd sees, under the properties of subclasses."""
_NORMS = {"linalg_vector_norm", "norm"}
_KEEP_ZEROS = {"mul_", "div_", "neg_", "clamp_", "clamp_min_", "clamp_max_", "nan_to_num_"}
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"

_tables_by_anchor: weakref.WeakValueDictionary[int, Table] = weakref.WeakValueDictionary()


def table_behind(parameter: Tensor) -> Table | None:
    """Return the table that a tensor out of `model.parameters()` stands for, if any."""
    table = _tables_by_anchor.get(id(parameter))
    return table if table is not None and table.anchor is parameter else None


def dense_weights(model: torch.nn.Module) -> list[Tensor]:
    """Return the parameters that do not stand for a table."""
    return [weight for weight in model.parameters() if table_behind(weight) is None]


def summed_gradient(table: Table) -> tuple[Tensor, Tensor]:
    """Return this rank's keys that have a gradient, and a view of it. Collective when sharded.

    A key that takes no update, such as the padding key, has zeros.
    """
    with table.lock:
        table.backend.deliver_gradients()
        (gradient,) = ready_gradients([table])
    if gradient is None:
        keys = torch.empty(0, dtype=torch.int64, device=table.device)
        return keys, keys.new_empty((0, table.dim), dtype=torch.float32)
    values = gradient.values.view(-1, table.dim)
    return gradient.keys, values.masked_fill_((gradient.rows == NO_ROW)[:, None], 0)


def gradient_matrix(table: Table, keys: Tensor, values: Tensor) -> Tensor:
    """Return the gradient of distinct keys as a matrix in the shape of the table's `weight`.

    Raises:
        InputError: If that would leave out a key's gradient.
    """
    num_rows = len(table.anchor)
    inside = (keys >= 0) & (keys < num_rows)
    if not table.is_local or values[~inside].any():
        cause = f"has keys outside range({num_rows})" if table.is_local else "is sharded"
        advice = "To watch its size, write weight.grad.norm()"
        if not table.optimizers:
            advice = (
                "Train the table with an optimizer from embedloom.optim, such as "
                "el.optim.combine(dense_optimizer, el.optim.Adam(model)). It updates only the rows "
                "that have a gradient, as SparseAdam does"
            )
        raise InputError(
            f"the gradient of table {table.name!r} {cause}, so it can be clipped and scaled but "
            f"is no matrix. {advice}"
        )
    matrix = values.new_zeros(num_rows, table.dim).index_copy_(0, keys[inside], values[inside])
    return matrix.to(table.anchor.dtype)


def collect_matrix(table: Table, matrix: Tensor, keys: Tensor | None = None) -> None:
    """Add a gradient in the shape of the table's `weight`: all its rows, or those at `keys`."""
    keys = torch.arange(len(matrix), device=matrix.device) if keys is None else keys
    values = matrix.detach().to_dense()[keys].float().view(-1)
    with table.lock:
        table.pending.append(Gradient.of(table.store, keys, torch.zeros_like(keys), values))
    note_gradient(table)


def note_gradient(table: Table) -> None:
    """Note that the table has a gradient that no dense optimizer's step has passed over yet."""
    if isinstance(anchor := table.anchor, ShowsGradient):
        anchor.hidden = anchor.spared = False


class RowGradient(TableView):
    """An anchor's `grad`. Norms, scaling and clamping take in every key, and make no matrix."""

    of_optimizer = False
    """Whether it came from a sparse optimizer's parameter group, and not from an anchor."""

    @classmethod
    def present(cls, table: Table, dtype: torch.dtype) -> Self:
        """Return a view of the table's gradient, which lasts until that is dropped."""
        view = cls.of(table, len(table.anchor), dtype)
        view.memory = cls.current_memory(table)
        return view

    def read(self, span: range) -> Tensor:
        if self.old_memory:
            raise InputError(
                f"this gradient of table {self.table.name!r} has been dropped: to keep one past "
                "zero_grad() or step(), write weight.grad.clone()"
            )
        return gradient_matrix(self.table, *summed_gradient(self.table)).to(self.dtype)

    def write(self, span: range, rows: Tensor, sources: Sequence[TableView] = ()) -> None:
        keys, _ = summed_gradient(self.table)
        keys = keys[(keys >= 0) & (keys < len(rows))]
        self.table.discard_gradients()
        collect_matrix(self.table, rows, torch.cat([keys, rows.any(1).nonzero()[:, 0]]).unique())

    def apply_to_whole(self, operator: OpOverload, *args: Any, **kwargs: Any) -> Any:
        name = name_of(operator)
        if name == "zero_":
            if not self.table.anchor.spared:  # type: ignore[attr-defined]
                self.table.discard_gradients()
        elif name in _KEEP_ZEROS:
            operator(summed_gradient(self.table)[1], *args, **kwargs)
        elif name in _NORMS and not any(args[1:]):
            return self._norm(2 if not args or args[0] is None else args[0], kwargs.get("dtype"))
        else:
            return super().apply_to_whole(operator, *args, **kwargs)
        return self

    def _norm(self, order: float, dtype: torch.dtype | None) -> Tensor:
        values = summed_gradient(self.table)[1]
        own = torch.linalg.vector_norm(values, order) if len(values) else values.new_zeros(())
        norms = torch.cat(self.table.backend.all_gather(own.view(1)))
        return torch.linalg.vector_norm(norms, order or 1).to(dtype or self.dtype)

    @classmethod
    @eager
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(operator)
        if name == _UNSCALE:
            # A table's optimizer has it unscaled, so a dense one that holds its anchor must not.
            others = [g for g in args[0] if not isinstance(g, RowGradient)]
            rows = [g for g in args[0] if isinstance(g, RowGradient)]
            own = [g.table for g in rows if g.of_optimizer or not g.table.optimizers]
            return operator([*others, *(summed_gradient(t)[1] for t in own)], *args[1:])
        single = name.removeprefix("_foreach_")
        per_tensor = any(isinstance(value, list) for value in args[1:])
        if single != name and single in {*_NORMS, *_KEEP_ZEROS, "zero_"} and not per_tensor:
            results = [getattr(tensor, single)(*args[1:], **kwargs) for tensor in args[0]]
            return results if single in _NORMS else None
        return super().__torch_dispatch__(operator, types, args, kwargs)


class ShowsGradient:
    """A base class for anchors whose `grad` is their table's gradient.

    Attributes:
        hidden: Whether a dense optimizer that holds this anchor is taking a step.
        spared: Whether one has done so since the last backward pass. Its `zero_grad()` may then
            come before the step of the table's own optimizer, and must drop nothing.
    """

    hidden = spared = False

    @property
    def grad(self: Any) -> Tensor | None:
        if (table := table_behind(self)) is None:
            return RAW_TENSOR.grad.__get__(self)
        # On a sharded table, another rank may have a gradient, and all must clip alike.
        exists = table.pending if table.is_local else self.requires_grad
        return RowGradient.present(table, self.dtype) if exists and not self.hidden else None

    @grad.setter
    def grad(self: Any, value: Tensor | None) -> None:
        if (table := table_behind(self)) is None:
            RAW_TENSOR.grad.__set__(self, value)
        elif value is None:
            if not self.spared:
                table.discard_gradients()
                RowGradient.replace_memory(table)
        elif not (isinstance(value, RowGradient) and value.table is table and value.is_whole):
            RowGradient.present(table, self.dtype).copy_(value.detach())


class _EmptyAnchor(ShowsGradient, torch.nn.Parameter):
    """The anchor of a table that has no `weight`, once it shows the gradient."""


def show_gradient(table: Table) -> None:
    """Make the table's gradient the `grad` of its anchor."""
    if not isinstance(table.anchor, ShowsGradient):
        table.anchor.__class__ = _EmptyAnchor
    _tables_by_anchor[id(table.anchor)] = table
    _watch_optimizers()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(lambda optimizer, *_: _hide(_held_by(optimizer), False))


def _held_by(optimizer: Optimizer) -> list[Any]:
    """The anchors in a dense optimizer whose tables have an optimizer of their own."""
    held = [p for group in optimizer.param_groups for p in group["params"]]
    tables = (table_behind(p) for p in held if isinstance(p, ShowsGradient))  # type: ignore[arg-type]
    found = [table for table in tables if table]
    if isinstance(optimizer, torch.optim.SparseAdam) and not all(t.optimizers for t in found):
        raise InputError("in place of SparseAdam write el.optim.Adam(model), which has its rule")
    return [table.anchor for table in found if table.optimizers]


def _hide(anchors: Sequence[ShowsGradient], hidden: bool) -> None:
    for anchor in anchors:
        anchor.hidden, anchor.spared = hidden, True


def _before_step(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    anchors = _held_by(optimizer)
    _hide(anchors, True)
    for anchor in anchors:  # Adagrad starts with a state as large as the weight.
        optimizer.state.pop(anchor, None)
    closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
    if not anchors or closure is None:
        return None

    def with_gradients_shown() -> Any:
        for anchor in anchors:
            anchor.hidden = anchor.spared = False
        loss = closure()
        _hide(anchors, True)
        return loss

    return args[:1], kwargs | {"closure": with_gradients_shown}


class _Marker(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    zeroed = False

    def zero_(self) -> "_Marker":
        self.zeroed = True
        return self


class Anchors(dict[str, Any]):
    """A table module's `_parameters`. While it is walked, clearing a `grad` reaches the table."""

    tables: Sequence[Table] = ()

    def items(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        tables = {id(table.anchor): table for table in self.tables}
        _tables_by_anchor.update(tables)
        for name, parameter in super().items():
            table = tables.get(id(parameter))
            if table is None or not (table.pending or table.delivered):
                yield name, parameter
            else:
                with _clearable(table, parameter):
                    yield name, parameter


@contextlib.contextmanager
def _clearable(table: Table, anchor: Any) -> Iterator[None]:
    if isinstance(anchor, ShowsGradient):
        spared, anchor.spared = anchor.spared, False
        try:
            yield
        finally:
            anchor.spared = spared
    elif anchor.grad is not None:  # This walk is inside another.
        yield
    else:
        anchor.grad = marker = torch.empty_like(anchor).as_subclass(_Marker)
        try:
            yield
        finally:
            if anchor.grad is None or marker.zeroed:
                table.discard_gradients()
            anchor.grad = None
