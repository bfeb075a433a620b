"""One lookup: its forward and backward pass, and repeats of it."""

import enum
import functools
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from embedloom import kernels
from embedloom.errors import InputError
from embedloom.kernels.layout import NO_ROW
from embedloom.kernels.plans import Plan
from embedloom.nn.anchors import gradient_matrix, note_gradient
from embedloom.nn.fetching import fetch_rows
from embedloom.nn.requests import BagsRequest, FeatureLayout, Request, unpooled
from embedloom.nn.views import TableView
from embedloom.tables import FetchedRows, Table, gradients
from embedloom.tables.gradients import Gradient
from embedloom.tables.keys import make_plan
from embedloom.tables.rows import copy_rows

_MOST_PENDING = 16
_MOST_REMEMBERED = 64


class Destination(enum.Enum):
    """Where a backward pass puts the rows' gradient."""

    TABLE = enum.auto()
    AUTOGRAD = enum.auto()
    """It becomes the gradient of a converted table's `weight`, as a matrix."""
    NOWHERE = enum.auto()


def destination_of(node: Any, table: Table) -> Destination:
    """Return what the running backward pass wants of a table, given its anchor's autograd node."""
    anchor = table.anchor
    try:
        if not torch._C._will_engine_execute_node(node):
            return Destination.NOWHERE
    except RuntimeError:  # So torch answers for an input of `torch.autograd.grad`.
        return Destination.AUTOGRAD if isinstance(anchor, TableView) else Destination.NOWHERE
    # A `weight` has one hook of its own, and others must see all of its gradient.
    if isinstance(anchor, TableView) and (
        anchor._backward_hooks or len(anchor._post_accumulate_grad_hooks or ()) > 1
    ):
        return Destination.AUTOGRAD
    return Destination.TABLE


class Lookup:
    """One lookup, with all that its backward pass needs.

    Attributes:
        learning: For each table, whether it takes a gradient.
        finished: Whether the backward pass has run.
        in_eval: Whether its module was in eval mode, where tables must take no gradient.
    """

    in_eval = False

    def __init__(
        self, request: Request, plan: Plan, rows: FetchedRows, learning: list[bool]
    ) -> None:
        self.request, self.plan, self.rows, self.learning = request, plan, rows, learning
        self.tables = request.layout.tables
        self.finished = False

    def run(self) -> Sequence[Tensor]:
        """Return the outputs, as part of autograd's graph if anything needs a gradient."""
        weights = list(self.request.weights.values())
        weights_learn = torch.is_grad_enabled() and any(t.requires_grad for t in weights)
        if not (weights_learn or any(self.learning)):
            return self.forward()
        self.prepare_backward(weights_learn)
        anchor = self.tables[self.learning.index(True)].anchor if any(self.learning) else None
        return _LookupFunction.apply(self, anchor, *weights)

    def prepare_backward(self, weights_learn: bool) -> None:
        """Keep the keys from eviction, and copy the rows if per-sample weights take a gradient."""
        if weights_learn:
            self.rows = copy_rows(self.rows, self.plan.distinct.bounds, self.request.layout.dims)
        if tables := self.request.layout.evicting:
            self._reader = weakref.ref(self, functools.partial(_release, tables))
            for table in tables:
                table.readers.add(self._reader)

    def forward(self) -> Sequence[Tensor]:
        """Expand or pool the rows into new outputs."""
        request, plan = self.request, self.plan
        outputs = request.new_outputs()
        self._shapes = [output.shape for output in outputs]
        request.point_at(outputs)
        if any(encodings := self.rows.encodings):  # Records start with that of float32, which is 0.
            request.features["encoding"] = np.array(encodings)[request.layout.table_numbers]
        request.ops.read_bags(request.features, plan, self.rows.addresses, self.rows.copy is None)
        return outputs

    def backward(
        self, given: Sequence[Tensor | None], wanted: Sequence[bool], destination: Destination
    ) -> list[Any]:
        """Sum the rows' gradients. Return the anchor's, and those of the per-sample weights."""
        request, plan = self.request, self.plan
        learning = self.learning
        if any(gradient is None for gradient in given):
            # As in torch, a table whose outputs the loss does not use gets no gradient at all.
            flags = request.by_feature([gradient is not None for gradient in given])
            is_used = np.array(flags)[request.layout.order]
            used = set(request.layout.table_numbers[is_used].tolist())
            learning = [learns and number in used for number, learns in enumerate(learning)]
            zero = torch.zeros((), dtype=torch.float32, device=request.device)
            pairs = zip(given, self._shapes, strict=True)
            given = [zero.expand(shape) if g is None else g for g, shape in pairs]
        _alive = request.point_at(cast(Sequence[Tensor], given))
        matrix = None
        if any(learning) and destination is not Destination.NOWHERE:
            dims = request.layout.group.stores.dim_array
            sums = request.ops.sum_gradients(request.features, plan, dims, request.scaled)
            if destination is Destination.TABLE:
                self._collect(sums, learning)
            else:
                sums = sums.view(-1, dims[0]).masked_fill((self.rows.numbers == NO_ROW)[:, None], 0)
                matrix = gradient_matrix(self.tables[0], plan.distinct.keys, sums)
        if destination is Destination.TABLE:
            self.finished = True
            if request.layout.evicting:
                _release(request.layout.evicting, self._reader)
        return [matrix] + [
            self._weight_gradient(feature) if is_wanted else None
            for feature, is_wanted in zip(request.weights, wanted, strict=True)
        ]

    def keys_of(self, table: Table) -> Tensor:
        """Return the distinct keys that were looked up in one table."""
        return self.plan.distinct.keys.split(self.plan.distinct.sizes)[self.tables.index(table)]

    def _collect(self, values: Tensor, learning: list[bool]) -> None:
        if self.in_eval:
            raise InputError(
                f"table {self.tables[0].name!r} was read in eval mode, where it takes no gradient: "
                "call train() on the embedding module alone to train it, which leaves dropout off, "
                "or requires_grad_(False) to freeze it"
            )
        note_gradient(self.tables[0])
        distinct, stores, rows = self.plan.distinct, self.request.layout.group.stores, self.rows
        parts = gradients.GroupGradient(
            stores, distinct.keys, distinct.bounds, rows.numbers, values, rows.versions
        ).split()
        with self.tables[0].lock:
            for table, learns, part in zip(self.tables, learning, parts, strict=True):
                if not learns:
                    continue
                if not table.optimizers and not isinstance(table.anchor, TableView):
                    warnings.warn(
                        f"table {table.name!r} gets gradients, but no optimizer updates it: "
                        "give it to one from embedloom.optim, or freeze it",
                        stacklevel=1,
                    )
                table.pending.append(part)
                if len(table.pending) >= _MOST_PENDING and not table.backend.ordered:
                    gradients.merge([table.store], [table.pending])
            for number, fallback in self.request.layout.fallbacks.items():
                if learning[number]:
                    mask = rows.fallback_masks[number]
                    fallback.pending.append(
                        _fallback_gradient(fallback, parts[number].values, mask)
                    )

    def _weight_gradient(self, feature: int) -> Tensor:
        request = self.request
        result, record = torch.empty_like(request.weights[feature]), request.features[[feature]]
        request.ops.weight_gradients(record, self.plan, self.rows.addresses, result)
        return result


def _release(tables: list[Table], reader: "weakref.ref[Lookup]") -> None:
    """Let eviction take the keys of a lookup that has had its backward pass, or is gone."""
    for table in tables:
        table.readers.discard(reader)


class _LookupFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lookup: Lookup, anchor: Tensor | None, *weights: Tensor) -> Any:
        ctx.lookup = lookup
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*weights)
        return tuple(lookup.forward())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        # Only `create_graph` turns grad mode on here, and only then is there work for the wrapper.
        return (_backward_once if torch.is_grad_enabled() else _backward)(ctx, *gradients)


def _backward(ctx: Any, *gradients: Tensor | None) -> Any:
    _ = ctx.saved_tensors  # Raises if the weights were changed in place.
    lookup, destination, needs_gradient = ctx.lookup, Destination.TABLE, ctx.needs_input_grad
    if needs_gradient[1]:
        destination = destination_of(ctx.next_functions[0][0], lookup.tables[0])
    return None, *lookup.backward(gradients, needs_gradient[2:], destination)


_backward_once = torch.autograd.function.once_differentiable(_backward)


def read_rows(table: Table, keys: Tensor) -> Tensor:
    """Return what these keys read in eval mode, as float32. No statistic counts it."""
    request = BagsRequest(FeatureLayout([table]), [unpooled(keys)])
    plan = make_plan(request.ids, request.id_bounds, False, request.world)
    with table.lock:
        return Lookup(request, plan, fetch_rows(request, plan), [False]).forward()[0]


def _fallback_gradient(fallback: Table, sums: Tensor, mask: Tensor) -> Gradient:
    total = kernels.on(sums.device).sum_rows(sums.view(-1, fallback.dim), mask)
    row = mask.any().long().view(1) + NO_ROW  # It takes no update unless a key has read it.
    return Gradient.of(fallback.store, torch.zeros_like(row), row, total)


class _Entry(NamedTuple):
    lookup: Lookup
    clock: int
    next_node: int
    """The number that autograd was about to give its next node."""

    @property
    def is_current(self) -> bool:
        return self.clock == self.lookup.tables[0].clock and not self.lookup.finished


def is_recomputation() -> bool:
    """Return whether this forward pass runs inside a backward pass, as checkpointing's does."""
    return torch._C._current_graph_task_id() != -1


class RecentLookups:
    """Lets a pass that activation checkpointing repeats read the rows that the first pass read."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    def remember(self, lookup: Lookup) -> None:
        """Keep a lookup if fetching it again could give other rows, or need other ranks."""
        tables = lookup.tables
        if not tables[0].is_local or lookup.request.layout.group.has_admission:
            current = [entry for entry in self._entries if entry.is_current]
            entry = _Entry(lookup, tables[0].clock, torch.autograd._get_sequence_nr())
            self._entries = [*current[1 - _MOST_REMEMBERED :], entry]

    def preserve(self) -> None:
        """Copy the last lookup's rows, before another admits keys that were waiting in it."""
        if self._entries and self._entries[-1].is_current:
            lookup = self._entries[-1].lookup
            if lookup.rows.copy is None:
                rows, dims = fetch_rows(lookup.request, lookup.plan), lookup.request.layout.dims
                lookup.rows = copy_rows(rows, lookup.plan.distinct.bounds, dims)

    def recall(self, request: Request) -> FetchedRows | None:
        """Return the copied rows of the lookup that this request repeats, if there are any."""
        matches = [
            entry
            for entry in self._entries
            if entry.is_current
            and entry.lookup.tables == request.layout.tables
            and request.fits(entry.lookup.plan)
        ]
        node = torch._C._current_autograd_node()
        if len(matches) > 1 and node is not None:
            # A reentrant checkpoint's node is made before its lookups, and any other after them.
            later = [entry for entry in matches if entry.next_node > node._sequence_nr()]
            earlier = matches[: len(matches) - len(later)]
            is_reentrant = "CheckpointFunction" in node.name()
            matches = later[:1] if later and (is_reentrant or not earlier) else earlier
        rows = matches[-1].lookup.rows if matches else None
        return rows if rows is not None and rows.copy is not None else None
