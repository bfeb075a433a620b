"""Collects one step, stage by stage."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from embedloom.checkpoint.tensors import can_store
from embedloom.compare.recording import context
from embedloom.compare.recording.snapshot import (
    KEY,
    Item,
    Kind,
    Snapshot,
    add_up,
    copy_of,
    first_of_each,
)
from embedloom.compare.recording.tables import (
    Columns,
    OwnTables,
    TorchTables,
    parameters_of,
    slots_of,
)
from embedloom.nn import dense_state_dict
from embedloom.nn.anchors import table_behind


class Subject:
    """A model and its optimizers, sorted into tables and dense weights."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.model, self.optimizers = model, optimizers
        self.own, self.plain = OwnTables(model), TorchTables(model)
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


class Capture:
    def __init__(self, subject: Subject, config: dict[str, Any], *, with_start: bool) -> None:
        self._subject = subject
        self._snapshot = Snapshot(settings=config | context.environment(subject.parameters))
        self._lookups: dict[str, list[Columns]] = defaultdict(list)
        self._arguments: dict[str, list[Tensor]] = defaultdict(list)
        self._losses: list[Tensor] = []
        self._updated: dict[str, Tensor] = {}
        if not subject.own.sums_over_ranks:
            self._snapshot.loss_divisor = context.rank_and_world()[1]
        for tables in subject.tables:
            self._snapshot.tables |= tables.options()
        if with_start:
            dense = subject.dense(buffers=True)
            self._add("start", "dense", {n: {"weight": copy_of(t)} for n, t in dense.items()})
            self._add("start", "table", subject.own.outlines() | subject.plain.outlines())

    def add_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for name, tensor in context.tensor_arguments(self._subject.model, args, kwargs):
            self._arguments[name].append(copy_of(tensor))

    def add_lookup(self, table: str, columns: Columns) -> None:
        self._lookups[table].append(columns)

    def add_loss(self, loss: Tensor) -> None:
        self._losses.append(copy_of(loss).reshape(()))

    def add_gradients(self, optimizer: Optimizer) -> None:
        subject, trained = self._subject, parameters_of(optimizer)
        self._snapshot.settings |= context.optimizer_settings(
            subject.optimizers.index(optimizer), optimizer
        )
        dense = {
            name: {"weight": copy_of(weight.grad)}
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
            parts = slots_of(weight, subject.optimizers) | {"weight": weight}
            self._add("update", "dense", {name: {n: copy_of(t) for n, t in parts.items()}})

    def finish(self) -> Snapshot:
        for name, lookups in self._lookups.items():
            keys, counts, rows = (torch.cat([c[n] for c in lookups]) for n in lookups[0])
            first = first_of_each(keys)
            self._add("input", "table", {name: add_up(keys, counts)})
            self._add("lookup", "table", {name: {KEY: keys[first], "weight": rows[first]}})
        self._add("input", "argument", {n: _numbered(t) for n, t in self._arguments.items()})
        if self._losses:
            self._add("loss", "loss", {"loss": _numbered(self._losses)})
        return self._snapshot

    def _add(self, stage: str, kind: Kind, named: dict[str, Columns]) -> None:
        self._snapshot.items += [Item(stage, kind, name, parts) for name, parts in named.items()]


def _numbered(tensors: Iterable[Tensor]) -> Columns:
    return {str(number): tensor for number, tensor in enumerate(tensors)}
