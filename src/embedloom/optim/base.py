"""What all optimizers of tables share."""

import abc
import contextlib
import copy
import inspect
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from embedloom import kernels
from embedloom.errors import InputError
from embedloom.kernels import layout
from embedloom.kernels.plans import bounds_of
from embedloom.nn.eager import eager
from embedloom.optim.handles import Handle, find_tables
from embedloom.tables import Column, Table, eviction
from embedloom.tables.gradients import ready_gradients

Group = dict[str, Any]
SlotSpecs = dict[str, tuple[tuple[int, ...], float]]
"""Each slot's shape for one key, and the value that it starts at."""

_PAGES_ADDRESS = operator.attrgetter("pages.address")


class SparseOptimizer(torch.optim.Optimizer, abc.ABC):
    """Updates each row once per step, by the sum of the gradients collected for its key.

    `params` is a model, a table, a list of those, or parameter groups: dicts with such `params`.
    """

    _rule: ClassVar[str]
    """The name of the kernel, in each device's `updates.py`."""
    _step_supports_amp_scaling = True  # `GradScaler` then lets `step` drop an overflowed gradient.

    def __init__(self, params: Any, defaults: Group) -> None:
        self.tables: dict[str, Table] = {}
        self.slots: dict[str, dict[str, Column]] = {}
        self._steps: dict[str, int] = {}
        items = [params] if isinstance(params, torch.nn.Module | Table | dict) else list(params)
        groups: Any = items if items and isinstance(items[0], dict) else [{"params": items}]
        super().__init__(groups, defaults)

    def _slot_specs(self, group: Group, dim: int) -> SlotSpecs:
        return {}

    @abc.abstractmethod
    def _settings(self, group: Group, step: int) -> tuple[float, ...]:
        """The kernel's settings for a table's `step`-th update, counted from 1."""

    def add_param_group(self, param_group: Group) -> None:
        tables = find_tables(param_group["params"])
        if not tables:
            raise InputError(
                f"{type(self).__name__} was given no table: it updates only Embedloom's modules, "
                "and dense parameters need an optimizer from torch.optim"
            )
        names = [*self.tables, *(table.name for table in tables)]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise InputError(f"the optimizer was given a table named {repeated[0]!r} twice")
        group = {**self.defaults, **param_group, "params": [Handle.of(t) for t in tables]}
        _check_settings(group, self.defaults)
        # Past torch's wrapper, which would import its compiler.
        inspect.unwrap(torch.optim.Optimizer.add_param_group)(self, group)
        for table in tables:
            self._adopt(table, group)

    def _adopt(self, table: Table, group: Group) -> None:
        specs = self._slot_specs(group, table.dim)
        with table.lock:
            self.slots[table.name] = {slot: table.store.attach(*s) for slot, s in specs.items()}
        self.tables[table.name], self._steps[table.name] = table, 0
        table.optimizers.add(self)

    def _grouped_tables(self) -> Iterator[tuple[Group, Table]]:
        return ((group, handle.table) for group in self.param_groups for handle in group["params"])

    def zero_grad(self, set_to_none: bool = True) -> None:
        for table in self.tables.values():
            table.discard_gradients()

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
                eviction.end_step(tables)
            self.zero_grad()
        return loss

    def _update(self, tables: list[Table], loss_scale: torch.Tensor | None) -> None:
        launches: dict[torch.device, tuple[list[tuple[Any, ...]], list[int]]] = {}
        settings: dict[tuple[int, int], tuple[float, ...]] = {}
        gradients = zip(self._grouped_tables(), ready_gradients(tables), strict=True)
        work = [(*pair, gradient) for pair, gradient in gradients if gradient is not None]
        # First, since a full disk must stop the step before it has changed anything.
        frames = {
            t: t.store.resident(gradient.rows) for _, t, gradient in work if t.store.is_tiered
        }
        for group, table, gradient in work:
            store, name = table.store, table.name
            if loss_scale is not None:
                gradient.values.mul_(loss_scale.double().reciprocal().float().to(store.device))
            step = self._steps[name] = self._steps[name] + 1
            if (rates := settings.get((id(group), step))) is None:
                rates = settings[id(group), step] = (*self._settings(group, step), 0, 0, 0, 0)[:5]
            if store.changes:
                store.changes.note_changed(gradient.rows)
            keys, rows, values = gradient.addresses
            if store.is_tiered:
                rows = frames[table].data_ptr()
            slots = [*map(_PAGES_ADDRESS, self.slots[name].values()), 0, 0]
            records, sizes = launches.setdefault(store.device, ([], []))
            records.append((store.address, keys, rows, values, *slots[:2], table.clock, *rates))
            sizes.append(gradient.size)
        for device, (records, sizes) in launches.items():
            updates = np.array(records, layout.UPDATE)
            kernels.on(device).update(self._rule, updates, bounds_of(sizes), device)
        if not any(self._steps.values()) and any(t.anchor.requires_grad for t in tables):
            warnings.warn(
                f"{type(self).__name__}.step() found no gradient for any table: call backward() "
                "first, with the model in training mode and no zero_grad() in between",
                stacklevel=5,
            )

    def settings_dict(self) -> dict[str, Any]:
        """All of the state but the slots, as plain data, with tables by name."""
        groups = [
            {**_plain(group), "params": [handle.table.name for handle in group["params"]]}
            for group in self.param_groups
        ]
        return {"param_groups": groups, "steps": dict(self._steps)}

    def check_settings_dict(self, settings: dict[str, Any]) -> None:
        """Raise unless `load_settings_dict` would take these."""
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
        self.check_settings_dict(settings)
        for group, saved in zip(self.param_groups, settings["param_groups"], strict=True):
            for name, value in saved.items():
                if name != "params":
                    group[name] = tuple(value) if name == "betas" else copy.deepcopy(value)
        self._steps = {name: int(settings["steps"][name]) for name in self.tables}

    def state_dict(self) -> dict[str, Any]:
        """As torch's, with tables by name, and each one's `key` beside its slots."""
        settings = self.settings_dict()
        state = {}
        for name, table in self.tables.items():
            with table.lock:
                slots = {slot: c.read(0, table.num_keys) for slot, c in self.slots[name].items()}
                state[name] = {"step": self._steps[name], **slots}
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
            steps_taken, saved = self._steps[table.name], state[table.name]
            self._adopt(table, group)  # Keys that the state lacks start afresh.
            self._steps[table.name] = steps_taken
            if "key" in saved:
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
        self.tables, self.slots, self._steps = {}, {}, {}
        for group, table in self._grouped_tables():
            self._adopt(table, group)
        self.load_state_dict(saved)


@contextlib.contextmanager
def delivered(tables: Sequence[Table]) -> Iterator[None]:
    """Hold the tables' locks, with every gradient at the rank that owns its key."""
    with contextlib.ExitStack() as stack:
        for lock in sorted({table.lock for table in tables}, key=id):
            stack.enter_context(lock)
        for ranks in dict.fromkeys(table.ranks for table in tables if not table.is_local):
            ranks.deliver_gradients()
        yield


def _plain(group: Group) -> Group:
    settings = {name: value for name, value in group.items() if name != "params"}
    return {k: v.tolist() if isinstance(v, torch.Tensor) else v for k, v in settings.items()}


def _check_settings(group: Group, defaults: Group) -> None:
    for name in defaults:
        value = group[name]
        if name == "betas":
            if len(value) != 2 or not all(0 <= beta < 1 for beta in value):
                raise InputError(f"betas must be two numbers from 0 to below 1, not {value!r}")
        elif not 0 <= value < float("inf"):
            raise InputError(f"{name} must be finite and not negative, not {value!r}")


def _check_slots(table: str, slots: dict[str, Column], saved: dict[str, Any]) -> None:
    if saved.keys() - {"step", "key"} != slots.keys():
        raise InputError(f"table {table!r}: the saved state does not have the slots {list(slots)}")
    for slot, column in slots.items():
        shape = (len(saved["key"]), *column.shape)
        if saved[slot].shape != shape or len(saved["key"].unique()) != shape[0]:
            raise InputError(f"table {table!r}: {slot} must have shape {shape}, for distinct keys")
