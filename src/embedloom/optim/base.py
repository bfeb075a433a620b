"""The base of the optimizers for tables, and how tables sit in their parameter groups."""

import abc
import copy
import inspect
import math
import operator
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module

from embedloom.errors import InputError
from embedloom.nn import table_behind, tables_of
from embedloom.nn.anchors import RowGradient, ShowsGradient
from embedloom.nn.eager import eager
from embedloom.tables import PagedColumn, Table, TableGroup, eviction, ready_gradients
from embedloom.tables.lock import Lock
from embedloom.tables.updates import Updater, packed

ParamGroup = dict[str, Any]
SlotSpecs = dict[str, tuple[tuple[int, ...], float]]
"""Each slot's shape for one key, and the value that it starts at."""

_ADD = packed(-1.0, 0.0)
"""The rate and the decay at which SGD's kernel adds a gradient to its row."""


class SparseOptimizer(torch.optim.Optimizer, abc.ABC):
    """Updates each row once per step, by the sum of the gradients collected for its key.

    Args:
        params: A model, a table, a list of those, or parameter groups: dicts with such `params`.
        defaults: The settings of a group that gives none.

    Attributes:
        tables: The tables, by name.
        slots: Each table's per-row state, by table and slot name.

    Raises:
        InputError: If a group has no table, a table is given twice, or a setting is out of range.
    """

    _rule: ClassVar[str]
    """The name of the kernel, in each device's `optimizers.py`."""
    _step_supports_amp_scaling = True  # `GradScaler` then lets `step` drop an overflowed gradient.

    def __init__(self, params: Any, defaults: ParamGroup) -> None:
        self.tables: dict[str, Table] = {}
        self.slots: dict[str, dict[str, PagedColumn]] = {}
        self._steps: list[int] = []
        items = [params] if isinstance(params, Module | Table | dict) else list(params)
        groups: Any = items if items and isinstance(items[0], dict) else [{"params": items}]
        super().__init__(groups, defaults)

    def _slot_specs(self, group: ParamGroup, dim: int) -> SlotSpecs:
        return {}

    @abc.abstractmethod
    def _settings(self, group: ParamGroup, step: int) -> tuple[float, ...]:
        """The kernel's settings for a table's `step`-th update, counted from 1."""

    def add_param_group(self, param_group: ParamGroup) -> None:
        tables = _find_tables(param_group["params"])
        if not tables:
            raise InputError(
                f"{type(self).__name__} was given no table: it updates only Embedloom's modules, "
                "and dense parameters need an optimizer from torch.optim"
            )
        names = [*self.tables, *(table.name for table in tables)]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise InputError(f"the optimizer was given a table named {repeated[0]!r} twice")
        group = {**self.defaults, **param_group, "params": [GradientHandle.of(t) for t in tables]}
        _check_settings(group, self.defaults)
        # Past torch's wrapper, which would import its compiler.
        inspect.unwrap(torch.optim.Optimizer.add_param_group)(self, group)
        for table in tables:
            self._adopt(table, group)
        self._steps += [0] * len(tables)
        self._regroup()

    def _adopt(self, table: Table, group: ParamGroup) -> None:
        specs = {} if table.counting else self._slot_specs(group, table.dim)
        with table.lock:
            self.slots[table.name] = {slot: table.store.attach(*s) for slot, s in specs.items()}
        self.tables[table.name] = table
        table.optimizers.add(weakref.ref(self, table.optimizers.discard))

    def _regroup(self) -> None:
        """Make the records that serve every step, once the tables or their slots have changed."""
        tables, groups = list(self.tables.values()), enumerate(self.param_groups)
        rules = ["sgd" if table.counting else self._rule for table in tables]
        self._table_group = TableGroup(tables)
        self._updater = Updater(tables, rules, self.slots)
        self._group_numbers = [
            None if handle.table.counting else number
            for number, group in groups
            for handle in group["params"]
        ]
        self._evictor = eviction.Evictor(tables)
        self._converted = [table for table in tables if table.anchor.dim() == 2]

    def _grouped_tables(self) -> list[tuple[ParamGroup, Table]]:
        return [(group, handle.table) for group in self.param_groups for handle in group["params"]]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the tables' gradients."""
        self._table_group.discard_gradients()
        if RowGradient.any_exist():
            for table in self.tables.values():
                RowGradient.replace_memory(table)

    @eager
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the collected gradients and drop them. Collective on sharded tables."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        tables = list(self.tables.values())
        with delivered(tables):
            if not getattr(self, "found_inf", False):
                self._update(tables, getattr(self, "grad_scale", None))
                try:
                    self._evictor.end_step()
                finally:
                    self._table_group.count_step()
            self.zero_grad()
        return loss

    def _update(self, tables: list[Table], loss_scale: Tensor | None) -> None:
        gradients = ready_gradients(tables)
        if loss_scale is not None:
            factor = loss_scale.double().reciprocal().float()
            for table, gradient in zip(tables, gradients, strict=True):
                if gradient and not table.counting:
                    gradient.values.mul_(factor.to(table.device))
        steps = list(map(operator.add, self._steps, map(bool, gradients)))
        cases = list(zip(self._group_numbers, steps, strict=True))
        settings = {case: self._packed_settings(*case) for case in set(cases)}
        self._updater.apply(gradients, b"".join(map(settings.__getitem__, cases)))
        self._steps = steps
        if self._converted:  # A graph that has kept a `weight` for backward must notice the change.
            torch.autograd.graph.increment_version([table.anchor for table in self._converted])
        if not any(steps) and any(table.anchor.requires_grad for table in tables):
            warnings.warn(
                f"{type(self).__name__}.step() found no gradient for any table: call backward() "
                "first, with the model in training mode and no zero_grad() in between",
                stacklevel=5,
            )

    def _packed_settings(self, group: int | None, step: int) -> bytes:
        if group is None:
            return _ADD
        return packed(*self._settings(self.param_groups[group], max(step, 1)))

    def settings_dict(self) -> dict[str, Any]:
        """Return all of the state but the slots, as plain data, with tables by name."""
        groups = [
            {**_plain(group), "params": [handle.table.name for handle in group["params"]]}
            for group in self.param_groups
        ]
        return {"param_groups": groups, "steps": dict(zip(self.tables, self._steps, strict=True))}

    def check_settings_dict(self, settings: dict[str, Any]) -> None:
        """Raise `InputError` unless `load_settings_dict` would take these."""
        saved, own = (
            [sorted(group["params"]) for group in source["param_groups"]]
            for source in (settings, self.settings_dict())
        )
        if saved != own:
            raise InputError(f"the saved optimizer has the tables {saved}, and this one {own}")
        for group in settings["param_groups"]:
            if missing := sorted(self.defaults.keys() - group.keys()):
                raise InputError(f"the saved optimizer is no {type(self).__name__}: no {missing}")

    def load_settings_dict(self, settings: dict[str, Any]) -> None:
        """Load what `settings_dict` returned."""
        self.check_settings_dict(settings)
        for group, saved in zip(self.param_groups, settings["param_groups"], strict=True):
            for name, value in saved.items():
                if name != "params":
                    group[name] = tuple(value) if name == "betas" else copy.deepcopy(value)
        self._steps = [int(settings["steps"][name]) for name in self.tables]

    def state_dict(self) -> dict[str, Any]:
        """Return the state as torch does, with tables by name and keys beside the slots."""
        settings = self.settings_dict()
        state = {}
        for name, table in self.tables.items():
            with table.lock:
                slots = {slot: c.read(0, table.num_keys) for slot, c in self.slots[name].items()}
                state[name] = {"step": settings["steps"][name], **slots}
                if slots:
                    state[name]["key"] = table.keys().cpu()
        return {"state": state, "param_groups": settings["param_groups"]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the slots by key. It works before or after the model's own `load_state_dict`."""
        state = state_dict["state"]
        steps = {name: saved["step"] for name, saved in state.items()}
        settings = {"param_groups": state_dict["param_groups"], "steps": steps}
        self.check_settings_dict(settings)
        for name, slots in self.slots.items():
            _check_slots(name, slots, state[name])
        self.load_settings_dict(settings)
        for group, table in self._grouped_tables():
            self._adopt(table, group)  # Keys that the state lacks start afresh.
        self._regroup()
        for table in self.tables.values():
            if "key" in (saved := state[table.name]):
                mine = table.owns(saved["key"])
                with table.lock:
                    rows = table.store.find_or_append(saved["key"][mine])
                    for slot, column in self.slots[table.name].items():
                        column.scatter(rows, saved[slot][mine])

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_saved": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = state.pop("_saved")
        super().__setstate__(state)
        self.defaults.pop("differentiable", None)
        self.tables, self.slots = {}, {}
        for group, table in self._grouped_tables():
            self._adopt(table, group)
        self._steps = [0] * len(self.tables)
        self.load_state_dict(saved)


class GradientHandle(Tensor):
    """An empty tensor whose `grad` is a table's real gradient, for `GradScaler` to work on."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    table: Table

    @classmethod
    def of(cls, table: Table) -> "GradientHandle":
        handle = torch.empty(0, device="cpu").as_subclass(cls)
        handle.table = table
        return handle

    @property
    def grad(self) -> Tensor | None:
        table = self.table
        with table.lock:
            table.backend.share_overflow()
            if table.backend.overflowed:
                return torch.full((1,), math.inf, device=table.device)
            if isinstance(table.anchor, ShowsGradient) and (table.pending or not table.is_local):
                shown = RowGradient.present(table, torch.float32)
                shown.of_optimizer = True
                return shown
            (gradient,) = ready_gradients([table])
        return None if gradient is None or table.counting else gradient.values.view(-1, table.dim)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if isinstance(value, RowGradient) and value.table is self.table:
            return  # As in `p.grad *= 2`.
        if value is not None:
            raise InputError("a table's gradient can be cleared or changed in place, not replaced")
        self.table.discard_gradients()
        RowGradient.replace_memory(self.table)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return GradientHandle.of, (self.table,)

    __deepcopy__ = None  # type: ignore[assignment]  # Makes `copy` use `__reduce_ex__`.


def _find_tables(source: Any) -> list[Table]:
    """Return the tables in a module, a table, or an iterable of those or of parameters."""
    if isinstance(source, Module):
        return list(tables_of(source).values())
    if isinstance(source, Table):
        return [source] if source.fallback is None else [source, source.fallback]
    if isinstance(source, Tensor):
        table = source.table if isinstance(source, GradientHandle) else table_behind(source)
        return [] if table is None else [table]
    if isinstance(source, Iterable) and not isinstance(source, str):
        return list(dict.fromkeys(table for item in source for table in _find_tables(item)))
    raise InputError(f"expected a model, a table or a list of them, not {type(source).__name__}")


class delivered:
    """Holds the tables' locks, with every gradient at the rank that owns its key."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables

    def __enter__(self) -> None:
        self._held: list[Lock] = []
        try:
            for lock in sorted({table.lock for table in self._tables}, key=id):
                lock.__enter__()
                self._held.append(lock)
            for backend in {table.backend: None for table in self._tables if not table.is_local}:
                backend.deliver_gradients()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        for lock in self._held:
            lock.__exit__()


def _plain(group: ParamGroup) -> ParamGroup:
    settings = {name: value for name, value in group.items() if name != "params"}
    return {k: v.tolist() if isinstance(v, Tensor) else v for k, v in settings.items()}


def _check_settings(group: ParamGroup, defaults: ParamGroup) -> None:
    for name in defaults:
        value = group[name]
        if name == "betas":
            if len(value) != 2 or not all(0 <= beta < 1 for beta in value):
                raise InputError(f"betas must be two numbers from 0 to below 1, not {value!r}")
        elif not 0 <= value < float("inf"):
            raise InputError(f"{name} must be finite and not negative, not {value!r}")


def _check_slots(table: str, slots: dict[str, PagedColumn], saved: dict[str, Any]) -> None:
    if saved.keys() - {"step", "key"} != slots.keys():
        raise InputError(f"table {table!r}: the saved state does not have the slots {list(slots)}")
    for slot, column in slots.items():
        shape = (len(saved["key"]), *column.shape)
        if saved[slot].shape != shape or len(saved["key"].unique()) != shape[0]:
            raise InputError(f"table {table!r}: {slot} must have shape {shape}, for distinct keys")
