"""Reads touched rows by key, alike from our tables and from torch's."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from embedloom.checkpoint.manifest import SLOT
from embedloom.compare.recording.backward import in_backward_pass
from embedloom.compare.recording.snapshot import KEY, copy_of
from embedloom.kernels.layout import NO_ROW
from embedloom.nn import TableModule, tables_of
from embedloom.nn.eager import eager
from embedloom.nn.lookup import Lookup
from embedloom.optim import SparseOptimizer
from embedloom.optim.base import delivered
from embedloom.tables import Table
from embedloom.tables.gradients import ready_gradients
from embedloom.tables.lookup import copy_vectors

Columns = dict[str, Tensor]
OnLookup = Callable[[str, Columns], None]
"""Takes a table's name, and the `key`, `count` and `weight` of the distinct keys of one lookup."""


class Tables(abc.ABC):
    """A model's tables of one sort. All that is returned is a copy, by table name."""

    @abc.abstractmethod
    def watched(
        self, wanted: Callable[[], bool], on_lookup: OnLookup
    ) -> contextlib.AbstractContextManager[None]:
        """Ask `wanted` at each lookup in training, and report those that are."""

    @abc.abstractmethod
    def options(self) -> dict[str, dict[str, Any]]: ...

    @abc.abstractmethod
    def outlines(self) -> dict[str, Columns]:
        """Columns without rows, which tell the dim and dtype."""

    @abc.abstractmethod
    def gradients(self, optimizer: Optimizer, looked_up: dict[str, Tensor]) -> dict[str, Columns]:
        """What `optimizer` is about to apply on this rank."""

    @abc.abstractmethod
    def state(self, keys: dict[str, Tensor], optimizers: Sequence[Optimizer]) -> dict[str, Columns]:
        """The slots and weights of those of these keys that still have a row."""


class OwnTables(Tables):
    def __init__(self, model: nn.Module) -> None:
        self._tables = tables_of(model)
        self._modules = {p: m for p, m in model.named_modules() if isinstance(m, TableModule)}

    @property
    def sums_over_ranks(self) -> bool:
        return any(table.ranks.ordered for table in self._tables.values())

    @contextlib.contextmanager
    def watched(self, wanted: Callable[[], bool], on_lookup: OnLookup) -> Iterator[None]:
        def observe(lookup: Lookup) -> None:
            # In ordered mode, a pass without gradients counts the ids before the slices read them.
            only_counts = lookup.tables[0].ranks.ordered and not torch.is_grad_enabled()
            if not only_counts and wanted():
                for table, columns in zip(lookup.tables, _read(lookup), strict=True):
                    on_lookup(table.name, columns)

        with contextlib.ExitStack() as stack:
            for module in self._modules.values():
                module.observers.append(observe)
                stack.callback(module.observers.remove, observe)
            yield

    def options(self) -> dict[str, dict[str, Any]]:
        return {
            name: {
                "kind": "embedloom",
                "module": path,
                "padding_idx": table.padding_idx,
                "seed": table.seed,
                **dataclasses.asdict(table.limits),
            }
            for path, module in self._modules.items()
            for name, table in module.tables.items()
        }

    def outlines(self) -> dict[str, Columns]:
        return {name: _outline(table.dim, table.dtype) for name, table in self._tables.items()}

    def gradients(self, optimizer: Optimizer, looked_up: dict[str, Tensor]) -> dict[str, Columns]:
        if not isinstance(optimizer, SparseOptimizer):
            return {}
        tables, found = list(optimizer.tables.values()), {}
        with delivered(tables):
            for table, gradient in zip(tables, ready_gradients(tables), strict=True):
                if gradient is not None:
                    live, values = gradient.rows != NO_ROW, gradient.values.view(-1, table.dim)
                    found[table.name] = {
                        KEY: gradient.keys[live].cpu(),
                        "weight": values[live].cpu(),
                    }
        return found

    def state(self, keys: dict[str, Tensor], optimizers: Sequence[Optimizer]) -> dict[str, Columns]:
        sparse = [optimizer for optimizer in optimizers if isinstance(optimizer, SparseOptimizer)]
        return {
            n: _gather(table, keys[n], sparse) for n, table in self._tables.items() if n in keys
        }


def _read(lookup: Lookup) -> Iterator[Columns]:
    distinct, tables = lookup.plan.distinct, lookup.tables
    sizes, dims = distinct.sizes, [table.dim for table in tables]
    rows = [
        torch.empty(size, dim, dtype=torch.float32, device=distinct.keys.device)
        for size, dim in zip(sizes, dims, strict=True)
    ]
    targets = np.array([part.data_ptr() for part in rows], np.int64)
    copy_vectors(lookup.rows.addresses, distinct.bounds, dims, lookup.rows.encodings, targets)
    parts = zip(tables, distinct.keys.split(sizes), distinct.counts.split(sizes), rows, strict=True)
    for table, keys, counts, weights in parts:
        yield {
            KEY: copy_of(keys),
            "count": copy_of(counts),
            "weight": weights.to("cpu", table.dtype),
        }


def _gather(table: Table, keys: Tensor, optimizers: Sequence[SparseOptimizer]) -> Columns:
    columns = {
        SLOT + slot: column
        for optimizer in optimizers
        for slot, column in optimizer.slots.get(table.name, {}).items()
    } | {"weight": table.store.columns["weight"]}
    with table.lock:
        rows = table.store.find(keys)
        present = rows != NO_ROW
        return {KEY: keys[present]} | {n: c.gather(rows[present]) for n, c in columns.items()}


class TorchTables(Tables):
    """`nn.Embedding` and `nn.EmbeddingBag`, named by their paths. A row's number is its key."""

    def __init__(self, model: nn.Module) -> None:
        self._modules: dict[str, nn.Embedding | nn.EmbeddingBag] = {}
        self._names: dict[nn.Module, str] = {}
        by_weight: dict[Tensor, str] = {}
        for path, module in model.named_modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                name = self._names[module] = by_weight.setdefault(module.weight, path)
                self._modules.setdefault(name, module)
        self.weights = set(by_weight)

    @contextlib.contextmanager
    def watched(self, wanted: Callable[[], bool], on_lookup: OnLookup) -> Iterator[None]:
        @eager
        def observe(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
            # A deep copy of the model has this hook too.
            if module in self._names and module.training and not in_backward_pass() and wanted():
                ids = args[0] if args else kwargs["input"]
                keys, counts = ids.long().unique(return_counts=True)
                columns = {KEY: keys, "count": counts, "weight": module.weight.detach()[keys]}
                on_lookup(self._names[module], {n: values.cpu() for n, values in columns.items()})

        with contextlib.ExitStack() as stack:
            for module in self._names:
                stack.enter_context(module.register_forward_hook(observe, with_kwargs=True))
            yield

    def options(self) -> dict[str, dict[str, Any]]:
        return {
            name: {"kind": "torch", "module": name, "padding_idx": module.padding_idx}
            for name, module in self._modules.items()
        }

    def outlines(self) -> dict[str, Columns]:
        return {n: _outline(m.embedding_dim, m.weight.dtype) for n, m in self._modules.items()}

    def gradients(self, optimizer: Optimizer, looked_up: dict[str, Tensor]) -> dict[str, Columns]:
        trained, found = parameters_of(optimizer), {}
        for name, module in self._modules.items():
            if module.weight in trained and (gradient := module.weight.grad) is not None:
                keys = looked_up.get(name, torch.empty(0, dtype=torch.int64, device="cpu"))
                if module.padding_idx is not None:
                    keys = keys[keys != module.padding_idx]
                found[name] = _rows_of(gradient.detach(), keys.to(gradient.device))
        return found

    def state(self, keys: dict[str, Tensor], optimizers: Sequence[Optimizer]) -> dict[str, Columns]:
        found = {}
        for name, module in self._modules.items():
            if name in keys:
                weight, rows = module.weight, keys[name].to(module.weight.device)
                columns = slots_of(weight, optimizers) | {"weight": weight.detach()}
                found[name] = {KEY: keys[name].clone()} | {
                    column: copy_of(values.index_select(0, rows))
                    for column, values in columns.items()
                    if values.shape[:1] == weight.shape[:1]
                }
        return found


def _rows_of(gradient: Tensor, looked_up: Tensor) -> Columns:
    """Other ranks, or a layer that shares the weight, may have reached further rows."""
    if gradient.is_sparse:
        gradient = gradient.clone().coalesce()
        reached = gradient.indices()[0]
    else:
        reached = gradient.ne(0).any(1).nonzero()[:, 0]
    keys = torch.cat([looked_up, reached]).unique()
    return {KEY: keys.cpu(), "weight": copy_of(gradient.index_select(0, keys))}


def _outline(dim: int, dtype: torch.dtype) -> Columns:
    keys = torch.empty(0, dtype=torch.int64, device="cpu")
    return {KEY: keys, "weight": keys.new_empty((0, dim), dtype=dtype)}


def parameters_of(optimizer: Optimizer) -> set[Tensor]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}


def slots_of(parameter: Tensor, optimizers: Sequence[Optimizer]) -> dict[str, Tensor]:
    """What torch's optimizers keep for a parameter."""
    return {
        f"{SLOT}{slot}": values
        for optimizer in optimizers
        for slot, values in optimizer.state.get(parameter, {}).items()
        if isinstance(values, Tensor)
    }
