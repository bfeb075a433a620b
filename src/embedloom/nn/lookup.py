"""One lookup, forward and backward."""

import warnings
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from embedloom.kernels.plans import KeySet, Plan
from embedloom.nn.fallback import fallback_gradient
from embedloom.nn.requests import Request
from embedloom.tables import Table, gradients
from embedloom.tables.lookup import Rows, copy_rows

_MOST_PENDING = 16


class Lookup:
    """A request with its plan and rows: all that the backward pass needs."""

    def __init__(self, request: Request, plan: Plan, rows: Rows, learning: list[bool]) -> None:
        self.request, self.plan, self.rows, self.learning = request, plan, rows, learning
        self.tables = request.layout.tables
        self.finished = False

    def run(self) -> Sequence[Tensor]:
        weights = list(self.request.weights.values())
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in weights):
            # Their gradient needs the rows as they are now.
            self.rows = copy_rows(self.rows, self.plan.distinct.bounds, self.request.layout.dims)
        elif not any(self.learning):
            return self.forward()
        for table in self.request.layout.dropping:
            table.readers.add(self)
        anchor = self.tables[self.learning.index(True)].anchor if any(self.learning) else None
        return _LookupFunction.apply(self, anchor, *weights)

    def forward(self) -> Sequence[Tensor]:
        request, plan = self.request, self.plan
        outputs = request.new_outputs()
        self._shapes = [output.shape for output in outputs]
        request.point_at(outputs)
        request.features["encoding"] = np.array(self.rows.encodings)[request.layout.table_numbers]
        request.ops.read_bags(request.features, plan, self.rows.addresses, self.rows.copy is None)
        return outputs

    def backward(self, given: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Any]:
        """Hand the tables their gradients, and return those of the per-sample weights."""
        request, plan = self.request, self.plan
        learning = self.learning
        if any(gradient is None for gradient in given):
            # As in torch, a table whose outputs the loss does not use gets no gradient at all.
            is_used = np.array([gradient is not None for gradient in given])[request.layout.order]
            used = set(request.layout.table_numbers[is_used].tolist())
            learning = [learns and number in used for number, learns in enumerate(learning)]
            zero = torch.zeros((), dtype=torch.float32, device=request.device)
            pairs = zip(given, self._shapes, strict=True)
            given = [zero.expand(shape) if g is None else g for g, shape in pairs]
        _alive = request.point_at(cast(Sequence[Tensor], given))
        if any(learning):
            dims = np.array(request.layout.dims)
            sums = request.ops.sum_gradients(request.features, plan, dims, request.scaled)
            self._collect(sums, learning)
        self.finished = True
        for table in request.layout.dropping:
            table.readers.discard(self)
        return [
            self._weight_gradient(feature) if is_wanted else None
            for feature, is_wanted in zip(request.weights, wanted, strict=True)
        ]

    def keys_of(self, table: Table) -> Tensor:
        return self.plan.distinct.keys.split(self.plan.distinct.sizes)[self.tables.index(table)]

    def _collect(self, values: Tensor, learning: list[bool]) -> None:
        distinct, dims = self.plan.distinct, self.request.layout.dims
        sums = gradients.Sums(distinct.keys, self.rows.numbers, values, distinct.bounds, dims)
        parts = sums.by_table(self.rows.versions)
        with self.tables[0].lock:
            for table, learns, part in zip(self.tables, learning, parts, strict=True):
                if not learns:
                    continue
                if not table.optimizers:
                    warnings.warn(
                        f"table {table.name!r} gets gradients, but no optimizer updates it: "
                        "give it to one from embedloom.optim, or freeze it",
                        stacklevel=1,
                    )
                table.pending.append(part)
                if len(table.pending) >= _MOST_PENDING and not table.ranks.ordered:
                    gradients.merge([table.pending], [table.dim])
            for number, borrowers in self.rows.borrowers.items():
                fallback = self.tables[number].fallback
                if fallback is not None and learning[number]:
                    fallback.pending.append(
                        fallback_gradient(parts[number].values, fallback.dim, borrowers)
                    )

    def _weight_gradient(self, feature: int) -> Tensor:
        request = self.request
        result, record = torch.empty_like(request.weights[feature]), request.features[[feature]]
        request.ops.weight_gradients(record, self.plan, self.rows.addresses, result)
        return result


class _LookupFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lookup: Lookup, anchor: Tensor | None, *weights: Tensor) -> Any:
        ctx.lookup = lookup
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*weights)
        return tuple(lookup.forward())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *output_gradients: Tensor | None) -> Any:
        _ = ctx.saved_tensors  # Raises if the weights were changed in place.
        return None, None, *ctx.lookup.backward(output_gradients, ctx.needs_input_grad[2:])


def padding_mask(request: Request, keys: KeySet) -> Tensor | None:
    """Which of the distinct keys are their table's padding key, if any table has one."""
    if not request.layout.has_padding:
        return None
    mask = torch.zeros_like(keys.keys, dtype=torch.bool)
    for number, table in enumerate(request.layout.tables):
        if table.padding_idx is not None:
            own = slice(*keys.bounds[number : number + 2].tolist())
            torch.eq(keys.keys[own], table.padding_idx, out=mask[own])
    return mask
