"""`load` and `warm_start`: every rank checks and verifies, and only then is anything replaced."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from embedloom.checkpoint.fallbacks import Fallbacks, fallback_of
from embedloom.checkpoint.manifest import Manifest
from embedloom.checkpoint.plan import Plan, require_same
from embedloom.checkpoint.random_state import restore_random_state
from embedloom.checkpoint.reading import listed, open_checkpoint, table_named
from embedloom.checkpoint.trainers import Stateful, pair_up, slot_columns
from embedloom.distributed.collectives import Group, world
from embedloom.errors import InputError
from embedloom.nn import is_parallel, tables_of
from embedloom.optim import SparseOptimizer
from embedloom.storage import PathLike, explained


def load(
    path: PathLike,
    model: nn.Module,
    optimizers: Sequence[Optimizer] = (),
    *,
    schedulers: Sequence[Stateful] = (),
    rng: bool | None = None,
) -> dict[str, Any]:
    """Make the model what it was at a `save`, on any number of ranks, and return its `state`.

    `path` is a checkpoint, or a run's folder for its newest. A checkpoint that is damaged or does
    not fit raises `InputError` and changes nothing. `rng` restores the global random generators,
    by default only along with optimizers. Collective for a parallelized model.
    """
    ranks = world() if is_parallel(model) else Group()
    root, manifest = _open_together(path, ranks)
    own = tables_of(model)
    fallbacks = Fallbacks(own, manifest.tables)
    tables = {name: table for name, table in own.items() if table not in fallbacks.gained.values()}
    random = manifest.random[ranks.rank : ranks.rank + 1]
    plan = Plan(root, model)

    @explained(f"load {path}")
    def prepare() -> list[Any]:
        require_same("tables", manifest.tables.keys() - fallbacks.lost, tables, root)
        slots = slot_columns(own, optimizers)
        for name, table in tables.items():
            plan.add_whole(table, manifest.tables[name], slots[name])
        # An import has slots, but no settings to go with them.
        owners = [
            optimizer
            for optimizer in optimizers
            if not (manifest.imported_from and isinstance(optimizer, SparseOptimizer))
        ]
        plan.add_dense(manifest.dense)
        for kind, given in ("optimizers", owners), ("schedulers", schedulers):
            if given:
                plan.pairs += pair_up(given, plan.read(getattr(manifest, kind)), kind, root)
        for owner, saved in plan.pairs:
            if isinstance(owner, SparseOptimizer):
                fallbacks.adapt(saved)
        plan.verify()
        wanted = bool(optimizers) if rng is None else rng
        return [plan.read(bundle) for bundle in (manifest.state, *(random if wanted else ()))]

    state, *random_states = ranks.run(prepare)
    plan.apply(ranks)
    for name, table in tables.items():
        stored = manifest.tables[name]
        table.restore_clocks(stored.clock, stored.now)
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
    """Replace the rows of some tables with another run's, and return the names of those tables.

    `tables` lists names, or maps the model's names to the checkpoint's; by default, all that both
    have. Counts and a fallback row come along, and so do the slots that `optimizers` and the
    checkpoint have in common. Steps, clocks and rates do not. Collective for a parallelized model.
    """
    ranks = world() if is_parallel(model) else Group()
    root, manifest = _open_together(path, ranks)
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
    plan = Plan(root, model)

    @explained(f"load {path}")
    def prepare() -> None:
        slots = slot_columns(own, optimizers)
        for name, source in sources.items():
            table = table_named(name, own, "the model")
            plan.add_rows(table, table_named(source, manifest.tables, root), slots[name])
            if (row := table.fallback) and (stored := manifest.tables.get(fallback_of(source))):
                plan.add_rows(row, stored, slots[row.name])
        if dense:
            plan.add_dense(manifest.dense)
        plan.verify()

    ranks.run(prepare)
    plan.apply(ranks)
    for table in plan.fills:
        table.mark_all_seen()  # The times that were loaded are on the other run's clock.
    return list(sources)


def _open_together(path: PathLike, ranks: Group) -> tuple[Path, Manifest]:
    with explained(f"load {path}"):
        root, manifest = ranks.run(lambda: open_checkpoint(path))
    if len(set(ranks.run_and_gather(lambda: manifest.id))) > 1:
        raise InputError(f"the ranks see different checkpoints at {path}")
    return root, manifest
