"""Copies one training step out of a model and its optimizers, stage by stage."""

import abc
import contextlib
import dataclasses
import inspect
import platform
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from embedloom import __version__
from embedloom.checkpoint.format import SLOT
from embedloom.checkpoint.tensors import can_store
from embedloom.compare.recording.format import (
    KEY,
    Kind,
    RecordedItem,
    Snapshot,
    count_by_key,
    first_of_each,
)
from embedloom.compare.settings import flat_settings
from embedloom.kernels.layout import NO_ROW
from embedloom.nn import TableModule, dense_state_dict, tables_of
from embedloom.nn.anchors import table_behind
from embedloom.nn.eager import eager
from embedloom.nn.lookup import Lookup
from embedloom.optim import SparseOptimizer
from embedloom.optim.base import delivered
from embedloom.tables import Table, copy_vectors
from embedloom.tables.gradients import ready_gradients

Columns = dict[str, Tensor]
OnLookup = Callable[[str, Columns], None]
"""Takes a table's name, and the `key`, `count` and `weight` of the distinct keys of one lookup."""


def _copy_of(tensor: Tensor) -> Tensor:
    """A dense CPU tensor that nothing in the run can change."""
    return tensor.detach().to_dense().to("cpu", copy=True, memory_format=torch.contiguous_format)


def in_backward_pass() -> bool:
    """Whether autograd is running. Activation checkpointing repeats forward passes inside it."""
    return torch._C._current_graph_task_id() != -1


class TableProbe(abc.ABC):
    """Reads rows by key from a model's tables of one kind. Results are copies, by table name."""

    @abc.abstractmethod
    def watched(
        self, wanted: Callable[[], bool], on_lookup: OnLookup
    ) -> contextlib.AbstractContextManager[None]:
        """Within the block, call `on_lookup` for each training lookup at which `wanted()`."""

    @abc.abstractmethod
    def options(self) -> dict[str, dict[str, Any]]:
        """Each table's settings."""

    @abc.abstractmethod
    def outlines(self) -> dict[str, Columns]:
        """Columns without rows, which tell the dim and dtype."""

    @abc.abstractmethod
    def gradients(self, optimizer: Optimizer, looked_up: dict[str, Tensor]) -> dict[str, Columns]:
        """What `optimizer` is about to apply on this rank."""

    @abc.abstractmethod
    def state(self, keys: dict[str, Tensor], optimizers: Sequence[Optimizer]) -> dict[str, Columns]:
        """The slots and weights of those of these keys that still have a row."""


class EmbedloomTables(TableProbe):
    """Embedloom's tables."""

    def __init__(self, model: nn.Module) -> None:
        self._tables = tables_of(model)
        self._modules = {p: m for p, m in model.named_modules() if isinstance(m, TableModule)}

    @property
    def sums_over_ranks(self) -> bool:
        return any(table.backend.ordered for table in self._tables.values())

    @contextlib.contextmanager
    def watched(self, wanted: Callable[[], bool], on_lookup: OnLookup) -> Iterator[None]:
        def observe(lookup: Lookup) -> None:
            # In ordered mode, a pass without gradients counts the ids before the slices read them.
            only_counts = lookup.tables[0].backend.ordered and not torch.is_grad_enabled()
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
            KEY: _copy_of(keys),
            "count": _copy_of(counts),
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


class TorchTables(TableProbe):
    """`nn.Embedding` and `nn.EmbeddingBag`, named by their paths. A row's number is its key."""

    def __init__(self, model: nn.Module) -> None:
        self._modules: dict[str, nn.Embedding | nn.EmbeddingBag] = {}
        self._names: dict[nn.Module, str] = {}
        by_weight: dict[Tensor, str] = {}
        for path, module in model.named_modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and not isinstance(
                module, TableModule
            ):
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
        trained, found = _parameters_of(optimizer), {}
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
                columns = _slots_of(weight, optimizers) | {"weight": weight.detach()}
                found[name] = {KEY: keys[name].clone()} | {
                    column: _copy_of(values.index_select(0, rows))
                    for column, values in columns.items()
                    if values.shape[:1] == weight.shape[:1]
                }
        return found


def _rows_of(gradient: Tensor, looked_up: Tensor) -> Columns:
    """The rows that were looked up, and any that other ranks or tied layers gave a gradient."""
    if gradient.is_sparse:
        gradient = gradient.clone().coalesce()
        reached = gradient.indices()[0]
    else:
        reached = gradient.ne(0).any(1).nonzero()[:, 0]
    keys = torch.cat([looked_up, reached]).unique()
    return {KEY: keys.cpu(), "weight": _copy_of(gradient.index_select(0, keys))}


def _outline(dim: int, dtype: torch.dtype) -> Columns:
    keys = torch.empty(0, dtype=torch.int64, device="cpu")
    return {KEY: keys, "weight": keys.new_empty((0, dim), dtype=dtype)}


def _parameters_of(optimizer: Optimizer) -> set[Tensor]:
    """The parameters that an optimizer trains."""
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}


def _slots_of(parameter: Tensor, optimizers: Sequence[Optimizer]) -> dict[str, Tensor]:
    """What torch's optimizers keep for a parameter."""
    return {
        f"{SLOT}{slot}": values
        for optimizer in optimizers
        for slot, values in optimizer.state.get(parameter, {}).items()
        if isinstance(values, Tensor)
    }


class RecordedModel:
    """A model and its optimizers, sorted into tables and dense weights."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.model, self.optimizers = model, optimizers
        self.own, self.plain = EmbedloomTables(model), TorchTables(model)
        self.tables = self.own, self.plain
        names = {parameter: name for name, parameter in list(model.named_parameters())}
        for number, optimizer in enumerate(optimizers):
            trained = (p for group in optimizer.param_groups for p in group["params"])
            for place, parameter in enumerate(p for p in trained if p not in names):
                if isinstance(parameter, nn.Parameter):  # Such as the temperature of a loss.
                    names[parameter] = f"optimizers[{number}].params[{place}]"
        self.parameters: list[Tensor] = list(names)
        self._dense = {
            name: parameter
            for parameter, name in names.items()
            if parameter not in self.plain.weights and not table_behind(parameter)
        }

    def dense(self, *, buffers: bool) -> dict[str, Tensor]:
        found: dict[str, Tensor] = dict(self._dense)
        if buffers:
            saved = dense_state_dict(self.model)
            found |= {name: buffer for name, buffer in self.model.named_buffers() if name in saved}
        return {n: t for n, t in found.items() if not nn.parameter.is_lazy(t) and can_store(t)}


class StepCapture:
    """Builds the snapshot of one step. The recorder calls it as the step proceeds."""

    def __init__(self, subject: RecordedModel, config: dict[str, Any], *, with_start: bool) -> None:
        self._subject = subject
        self._snapshot = Snapshot(settings=config | _environment(subject.parameters))
        self._lookups: dict[str, list[Columns]] = defaultdict(list)
        self._arguments: dict[str, list[Tensor]] = defaultdict(list)
        self._losses: list[Tensor] = []
        self._updated: dict[str, Tensor] = {}
        if not subject.own.sums_over_ranks:
            self._snapshot.loss_divisor = rank_and_world()[1]
        for tables in subject.tables:
            self._snapshot.tables |= tables.options()
        if with_start:
            dense = subject.dense(buffers=True)
            self._add("start", "dense", {n: {"weight": _copy_of(t)} for n, t in dense.items()})
            self._add("start", "table", subject.own.outlines() | subject.plain.outlines())

    def add_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for name, tensor in _tensor_arguments(self._subject.model, args, kwargs):
            self._arguments[name].append(_copy_of(tensor))

    def add_lookup(self, table: str, columns: Columns) -> None:
        self._lookups[table].append(columns)

    def add_loss(self, loss: Tensor) -> None:
        self._losses.append(_copy_of(loss).reshape(()))

    def add_gradients(self, optimizer: Optimizer) -> None:
        subject, trained = self._subject, _parameters_of(optimizer)
        self._snapshot.settings |= _optimizer_settings(
            subject.optimizers.index(optimizer), optimizer
        )
        dense = {
            name: {"weight": _copy_of(weight.grad)}
            for name, weight in reversed(subject.dense(buffers=False).items())
            if weight in trained and weight.grad is not None
        }
        looked_up = {n: torch.cat([c[KEY] for c in parts]) for n, parts in self._lookups.items()}
        rows = {n: c for t in subject.tables for n, c in t.gradients(optimizer, looked_up).items()}
        # `GradScaler` leaves it to some optimizers to unscale.
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            for columns in (*dense.values(), *rows.values()):
                columns["weight"].div_(float(scale))
        self._updated |= {name: columns[KEY].clone() for name, columns in rows.items()}
        self._add("gradient", "dense", dense)
        self._add("gradient", "table", rows)

    def add_updates(self) -> None:
        subject = self._subject
        for tables in subject.tables:
            self._add("update", "table", tables.state(self._updated, subject.optimizers))
        for name, weight in subject.dense(buffers=True).items():
            parts = _slots_of(weight, subject.optimizers) | {"weight": weight}
            self._add("update", "dense", {name: {n: _copy_of(t) for n, t in parts.items()}})

    def finish(self) -> Snapshot:
        for name, lookups in self._lookups.items():
            keys, counts, rows = (torch.cat([c[n] for c in lookups]) for n in lookups[0])
            first = first_of_each(keys)
            self._add("input", "table", {name: count_by_key(keys, counts)})
            self._add("lookup", "table", {name: {KEY: keys[first], "weight": rows[first]}})
        self._add("input", "argument", {n: _numbered(t) for n, t in self._arguments.items()})
        if self._losses:
            self._add("loss", "loss", {"loss": _numbered(self._losses)})
        return self._snapshot

    def _add(self, stage: str, kind: Kind, named: dict[str, Columns]) -> None:
        self._snapshot.items += [
            RecordedItem(stage, kind, name, parts) for name, parts in named.items()
        ]


def _numbered(tensors: Iterable[Tensor]) -> Columns:
    return {str(number): tensor for number, tensor in enumerate(tensors)}


def rank_and_world() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def _environment(parameters: Sequence[Tensor]) -> dict[str, Any]:
    """Versions, devices and precision. Call it in the forward pass, where autocast applies."""
    devices = sorted({parameter.device for parameter in parameters}, key=str)
    kinds = [device.type for device in devices if torch.amp.is_autocast_available(device.type)]
    autocast = [torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)]
    return {
        "embedloom": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "device": ", ".join(dict.fromkeys(map(_device_name, devices))),
        "processor": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "ranks": rank_and_world()[1],
        "autocast": str(autocast[0]).removeprefix("torch.") if autocast else None,
    }


def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _optimizer_settings(number: int, optimizer: Optimizer) -> dict[str, Any]:
    groups = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
    home = type(optimizer).__module__.partition(".")[0]
    name = f"optimizers[{number}]"
    return {name: f"{home} {type(optimizer).__name__}"} | flat_settings(
        groups[0] if len(groups) == 1 else groups, name
    )


def _tensor_arguments(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[str, Tensor]]:
    """The tensors in a call of the model, by names such as `batch.numbers`."""
    try:
        named = inspect.signature(model.forward).bind(*args, **kwargs).arguments
    except (TypeError, ValueError):
        named = {"args": args, **kwargs}
    for name, value in named.items():
        yield from _tensors_in(value, name)


def _tensors_in(value: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        if can_store(value) and not value.is_nested:
            yield path, value
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _tensors_in(item, f"{path}.{name}")
    elif isinstance(value, list | tuple):
        for number, item in enumerate(value):
            yield from _tensors_in(item, f"{path}[{number}]")
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _tensors_in(getattr(value, field.name, None), f"{path}.{field.name}")
