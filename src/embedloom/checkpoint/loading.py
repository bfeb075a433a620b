"""`load` and `warm_start`, which replace a model's state on every rank or on none."""

import contextlib
import copy
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from embedloom.checkpoint.bundles import read_bundle
from embedloom.checkpoint.delta import chain_of, link
from embedloom.checkpoint.format import SLOT, Bundle, Manifest, StoredTable, table_named
from embedloom.checkpoint.history import resolve
from embedloom.checkpoint.shards import TableReader
from embedloom.checkpoint.stores import fill_store, fill_within_limit, spec_of
from embedloom.checkpoint.training_state import (
    Stateful,
    match_states,
    restore_random_state,
    restore_states,
    slot_columns,
)
from embedloom.distributed.collectives import Group, world
from embedloom.errors import InputError, listed
from embedloom.nn import dense_state_dict, is_parallel, load_dense_state_dict, tables_of
from embedloom.optim import SparseOptimizer
from embedloom.optim.combined import separated
from embedloom.storage import PathLike, explained, verify_checksums
from embedloom.tables import HashTable, PagedColumn, Stats, Table, eviction

_log = logging.getLogger(__name__)


def load(
    path: PathLike,
    model: nn.Module,
    optimizers: Sequence[Optimizer] = (),
    *,
    schedulers: Sequence[Stateful] = (),
    rng: bool | None = None,
) -> dict[str, Any]:
    """Restore what `save` wrote, on any number of ranks. If parallelized, all must call this.

    Args:
        path: A checkpoint, or a run's folder.
        model: A model with the saved tables and dense weights.
        optimizers: The saved optimizers, in their order. Dense or sparse ones may be left out.
        schedulers: The saved schedulers, in their order, or none.
        rng: Whether to restore the global random generators. By default, only with optimizers.

    Returns:
        The `state` that was given to `save`.

    Raises:
        InputError: The checkpoint is damaged or does not fit, or a table's disk is full. The
            model, optimizers and schedulers are unchanged on every rank.
    """
    ranks = ranks_of(model)
    root, manifest = _open_on_all_ranks(path, ranks)
    own = tables_of(model)
    fallbacks = _FallbackChanges(own, manifest.tables)
    tables = {name: table for name, table in own.items() if table not in fallbacks.gained.values()}
    random = manifest.random[ranks.rank : ranks.rank + 1]
    plan = _LoadPlan(root, model)

    @explained(f"load {root}")
    def prepare() -> list[Any]:
        _require_same("tables", manifest.tables.keys() - fallbacks.lost, tables, root)
        slots = slot_columns(own, optimizers)
        for name, table in tables.items():
            plan.add_table(table, manifest.tables[name], slots[name])
        # An import has slots, but no settings to go with them.
        owners = [
            optimizer
            for optimizer in separated(optimizers)
            if not (manifest.imported_from and isinstance(optimizer, SparseOptimizer))
        ]
        plan.add_dense(manifest.dense)
        for kind, given in ("optimizers", owners), ("schedulers", schedulers):
            if given:
                saved = read_bundle(root, getattr(manifest, kind))
                plan.states += match_states(given, saved, kind, root)
        for owner, saved in plan.states:
            if isinstance(owner, SparseOptimizer):
                fallbacks.adapt(saved)
        plan.check_sizes()
        wanted = bool(optimizers) if rng is None else rng
        return [read_bundle(root, item) for item in (manifest.state, *(random if wanted else ()))]

    state, *random_states = ranks.run(prepare)
    plan.apply(ranks)
    for name, table in tables.items():
        stored = manifest.tables[name]
        table.restore_clocks(stored.clock, stored.now)
        if table.row_scale and stored.row_scale:
            table.row_scale = stored.row_scale
        if "last_seen" not in stored.columns:
            table.mark_all_seen()
    fallbacks.reset(own)
    for random_state in random_states:
        restore_random_state(random_state)
    return state


def warm_start(
    path: PathLike,
    model: nn.Module,
    optimizers: Sequence[Optimizer] = (),
    *,
    tables: Iterable[str] | Mapping[str, str] | None = None,
    dense: bool = False,
) -> list[str]:
    """Replace the rows of some tables with another run's. If parallelized, all ranks call this.

    Counts and a fallback row come along with the rows. Steps, clocks and learning rates do not.

    Args:
        path: A checkpoint, or a run's folder.
        model: The model to change.
        optimizers: Sparse optimizers, which get the slots that the checkpoint has too.
        tables: A list of names, or a dict from the model's names to the checkpoint's. By default,
            every table that both have.
        dense: Whether to take the dense weights too.

    Returns:
        The model's names for the tables that were replaced.

    Raises:
        InputError: As for `load`, or there is no table to take. Nothing is changed.
    """
    ranks = ranks_of(model)
    root, manifest = _open_on_all_ranks(path, ranks)
    own = tables_of(model)
    if tables is None:
        tables = [name for name in own if name in manifest.tables and not own[name].is_fallback]
    if isinstance(tables, str):
        tables = [tables]
    sources = tables if isinstance(tables, Mapping) else {name: name for name in tables}
    if not sources and not dense:
        raise InputError(
            f"no table to take from {root}: it has {listed(manifest.tables)}, "
            f"and the model has {listed(own)}"
        )
    plan = _LoadPlan(root, model)

    @explained(f"load {root}")
    def prepare() -> None:
        slots = slot_columns(own, optimizers)
        for name, source in sources.items():
            table = table_named(name, own, "the model")
            plan.add_rows(table, table_named(source, manifest.tables, root), slots[name])
            if (row := table.fallback) and (stored := manifest.tables.get(_fallback_of(source))):
                plan.add_rows(row, stored, slots[row.name])
        if dense:
            plan.add_dense(manifest.dense)
        plan.check_sizes()

    ranks.run(prepare)
    plan.apply(ranks)
    for table in plan.fills:
        table.mark_all_seen()  # The times that were loaded are on the other run's clock.
    return list(sources)


def restore_tables(
    path: Path, model: nn.Module, optimizers: Sequence[Optimizer], names: Collection[str]
) -> None:
    """Put some tables back to a checkpoint of the same run, with their slots and clocks.

    One that the checkpoint lacks is emptied. If parallelized, all ranks call this.

    Raises:
        InputError: As for `load`.
    """
    ranks = ranks_of(model)
    root, manifest = _open_on_all_ranks(path, ranks)
    own, plan = tables_of(model), _LoadPlan(root, model)
    stored = {name: manifest.tables[name] for name in names if name in manifest.tables}

    @explained(f"load {root}")
    def prepare() -> None:
        slots = slot_columns(own, optimizers)
        for name, table in stored.items():
            plan.add_table(own[name], table, slots[name])
        plan.check_sizes()

    ranks.run(prepare)
    plan.apply(ranks)
    for name in names:
        if name in stored:
            own[name].restore_clocks(stored[name].clock, stored[name].now)
        else:
            own[name].clear()


def open_checkpoint(path: PathLike) -> tuple[Path, Manifest]:
    """Return a checkpoint's folder and its manifest, linked to its bases if it is a delta."""
    root = resolve(path)
    return root, link(chain_of(root))


def ranks_of(model: nn.Module) -> Group:
    """Return the ranks that share a model. One that is not parallelized is this process's alone."""
    return world() if is_parallel(model) else Group()


def table_lock_order(tables: Iterable[Table]) -> list[Table]:
    """Sort tables so that two threads that lock them all cannot deadlock."""
    return sorted(tables, key=lambda table: id(table.lock))


def _open_on_all_ranks(path: PathLike, ranks: Group) -> tuple[Path, Manifest]:
    with explained(f"load {path}"):
        root, manifest = ranks.run(lambda: open_checkpoint(path))
    if len(set(ranks.all_gather_object(manifest.id))) > 1:
        raise InputError(f"the ranks see different checkpoints at {path}")
    return root, manifest


def _require_same(what: str, stored: Iterable[str], own: Iterable[str], root: Path) -> None:
    missing, surplus = sorted({*own} - {*stored}), sorted({*stored} - {*own})
    faults = [f"it lacks {listed(missing)}"] if missing else []
    faults += [f"the model lacks {listed(surplus)}"] if surplus else []
    if faults:
        raise InputError(
            f"{root} has other {what} than the model: {'; '.join(faults)}. "
            "To load only some tables, use a warm start"
        )


@dataclass
class _LoadPlan:
    """All that a load will replace. Adding to it checks against the model, and changes nothing."""

    root: Path
    model: nn.Module
    fills: dict[Table, list[tuple[HashTable, dict[str, PagedColumn], TableReader]]] = field(
        default_factory=dict
    )
    stats: dict[Table, dict[str, int]] = field(default_factory=dict)
    over_limit: list[Table] = field(default_factory=list)
    """The tables whose `max_keys` is too low for the keys that were saved."""
    states: list[tuple[Stateful, Any]] = field(default_factory=list)
    dense: dict[str, Any] | None = None

    def add_table(self, table: Table, stored: StoredTable, slots: dict[str, PagedColumn]) -> None:
        """Rows, slots, statistics and waiting keys."""
        self._add(table, stored, slots)
        for name, column in slots.items():
            if stored.columns.get(name) != spec_of(column):
                raise InputError(
                    f"{name} of table {table.name!r} is {stored.columns.get(name, 'absent')} in "
                    f"{self.root}, but {spec_of(column)} here. A warm start resets such slots"
                )
        self.stats[table] = stored.stats
        if stored.waiting and (store := table.waiting) is not None:
            reader = TableReader(self.root, stored.waiting, list(store.columns), table.buckets)
            self.fills[table].append((store, store.columns, reader))
        elif stored.waiting and stored.waiting.num_keys:
            _log.warning("Table %r admits every key, so no waiting key is loaded", table.name)

    def add_rows(self, table: Table, stored: StoredTable, slots: dict[str, PagedColumn]) -> None:
        """Rows, and the slots that fit."""
        fitting = {n: c for n, c in slots.items() if stored.columns.get(n) == spec_of(c)}
        self._add(table, stored, fitting)
        if stored.slots and (fresh := [n.removeprefix(SLOT) for n in slots if n not in fitting]):
            _log.warning(
                "Table %r was saved with another optimizer: %s will start afresh",
                table.name,
                listed(fresh),
            )

    def add_dense(self, bundle: Bundle) -> None:
        own = dense_state_dict(self.model)
        stored = self.dense = read_bundle(self.root, bundle)
        _require_same("dense weights", stored, own, self.root)
        for name, value in stored.items():
            sized = isinstance(own[name], Tensor) and not nn.parameter.is_lazy(own[name])
            if sized and value.shape != own[name].shape:
                raise InputError(
                    f"{name} has shape {[*value.shape]} in {self.root}, "
                    f"but {[*own[name].shape]} in the model"
                )

    def check_sizes(self) -> None:
        """The contents are verified as they are read."""
        readers = [reader for fills in self.fills.values() for *_, reader in fills]
        verify_checksums(self.root, (f for r in readers for f in r.files()), contents=False)

    def apply(self, ranks: Group) -> None:
        """Replace everything, keeping the old state until all ranks have the new one."""
        with (
            explained(f"load {self.root}"),
            contextlib.ExitStack() as tables,
            contextlib.ExitStack() as undo,
        ):
            # Only an optimizer can tell whether a state fits it, so these go before the slow part.
            ranks.run(lambda: restore_states(self.states, undo, self.root))
            ranks.run(lambda: self._replace_tables(tables, ranks.rank))
            ranks.run(lambda: self._replace_dense(undo))
            undo.pop_all()
        for table in self.over_limit:
            with table.lock:
                eviction.trim([table])

    def _replace_tables(self, stack: contextlib.ExitStack, rank: int) -> None:
        for table in table_lock_order(self.fills):
            stack.enter_context(table.replacing())
            table.assignments += 1
            if table in self.stats:  # They are totals, and are added up over the ranks.
                totals = self.stats[table] if rank == 0 else {}
                table.stats = Stats(**{f.name: totals.get(f.name, 0) for f in fields(Stats)})
            for store, columns, reader in self.fills[table]:
                if table in self.over_limit and store is table.store:
                    fill_within_limit(table, columns, reader)
                else:
                    fill_store(store, columns, reader)

    def _replace_dense(self, undo: contextlib.ExitStack) -> None:
        if self.dense is None:
            return
        before = dense_state_dict(self.model)
        if not any(map(nn.parameter.is_lazy, before.values())):  # A lazy model has no weights yet.
            undo.callback(load_dense_state_dict, self.model, _copy_to_host(before))
        load_dense_state_dict(self.model, self.dense)

    def _add(self, table: Table, stored: StoredTable, slots: dict[str, PagedColumn]) -> None:
        self._check_weights(table, stored)
        self._check_limit(table, stored)
        columns = {n: c for n, c in table.store.columns.items() if n in stored.columns} | slots
        reader = TableReader(self.root, stored, list(columns), table.buckets)
        self.fills[table] = [(table.store, columns, reader)]

    def _check_weights(self, table: Table, stored: StoredTable) -> None:
        if stored.dim != table.dim:
            raise InputError(
                f"table {table.name!r} has dim {table.dim} in the model, "
                f"but dim {stored.dim} in {self.root}"
            )
        if table.dtype not in (torch.float32, stored.columns["weight"].dtype):
            _log.warning("The rows of table %r are rounded to %s", table.name, table.dtype)

    def _check_limit(self, table: Table, stored: StoredTable) -> None:
        limit = table.limits.max_keys
        # Under the same limit, the next step evicts the surplus, as it would have after the save.
        if not limit or stored.num_keys <= limit or limit == stored.limits.get("max_keys"):
            return
        if table.limits.when_full == "error":
            raise InputError(
                f"table {table.name!r} has {stored.num_keys:,} keys in {self.root}, and its "
                f"max_keys is {limit:,}: raise that, or set when_full to 'lru' or 'lfu'"
            )
        _log.warning("Table %r keeps %d of the %d keys saved", table.name, limit, stored.num_keys)
        self.over_limit.append(table)


def _copy_to_host(state: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value.to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
        for name, value in state.items()
    }


def _fallback_of(name: str) -> str:
    return f"{name}.fallback"


class _FallbackChanges:
    """The fallback rows that a model has gained or lost since a save. Each is a small table."""

    def __init__(self, own: Mapping[str, Table], stored: Collection[str]) -> None:
        shared = [name for name in own if name in stored]
        self.gained = {
            name: row for name in shared if (row := own[name].fallback) and row.name not in stored
        }
        self.lost = {_fallback_of(name) for name in shared} & {*stored} - {*own}
        for name in sorted(self.lost):
            _log.warning("The model has no fallback row, so %r is not loaded", name)

    def adapt(self, settings: dict[str, Any]) -> None:
        """Make a sparse optimizer's saved settings name the tables that it has now."""
        for group in settings["param_groups"]:
            gained = [self.gained[name].name for name in group["params"] if name in self.gained]
            group["params"] = [name for name in group["params"] if name not in self.lost] + gained
            settings["steps"] |= dict.fromkeys(gained, 0)

    def reset(self, own: Mapping[str, Table]) -> None:
        """A gained row starts at zeros, which is what its keys read at the save."""
        for name, row in self.gained.items():
            row.clear()
            row.clock = own[name].clock
