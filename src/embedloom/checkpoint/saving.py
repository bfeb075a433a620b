"""`save`: every rank writes its own buckets, and then rank 0 commits."""

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from embedloom.checkpoint.bundles import write_bundle
from embedloom.checkpoint.chain import Stored, base_of, chain_of, link
from embedloom.checkpoint.changes import difference, mark
from embedloom.checkpoint.draft import Draft
from embedloom.checkpoint.history import resolve
from embedloom.checkpoint.manifest import Bundle, Delta, Manifest, StoredColumns, StoredTable
from embedloom.checkpoint.parts import TableReader
from embedloom.checkpoint.random_state import capture_random_state
from embedloom.checkpoint.stores import entry_of, save_store
from embedloom.checkpoint.trainers import Stateful, capture, slot_columns
from embedloom.distributed.collectives import Group, world
from embedloom.errors import InputError
from embedloom.nn import dense_state_dict, is_parallel, tables_of
from embedloom.storage import PathLike, explained, verify_checksums
from embedloom.tables import Column, Store, Table


def save(
    path: PathLike,
    model: nn.Module,
    optimizers: Sequence[Optimizer] = (),
    *,
    schedulers: Sequence[Stateful] = (),
    state: Mapping[str, Any] | None = None,
    rng: bool = True,
    since: PathLike | None = None,
) -> None:
    """Write a checkpoint to the folder `path`. One that is there stays until this one is whole.

    `schedulers` are any objects with `state_dict` and `load_state_dict`, a `GradScaler` too.
    `state` is the caller's own, such as the position in the data; `load` returns rank 0's.
    `rng` saves each rank's global random generators. With `since`, an earlier checkpoint, it
    writes a delta: only the rows that differ from that one's, which must then be kept.
    Collective for a parallelized model.
    """
    root = Path(path)
    ranks = world() if is_parallel(model) else Group()
    tables = tables_of(model)
    slots = ranks.run(lambda: slot_columns(tables, optimizers))

    with explained(f"save {root}"), contextlib.ExitStack() as cleanup:
        earlier = ranks.run_on_first(lambda: None if since is None else _open_earlier(since, root))
        # Held to the end, or a change between writing and marking would be in no delta.
        for lock in sorted({table.lock for table in tables.values()}, key=id):
            cleanup.enter_context(lock)
        draft: Draft

        def begin() -> tuple[str, dict[str, Any]]:
            """The small things first, since they are what may turn out not to be storable."""
            nonlocal draft
            draft = cleanup.enter_context(contextlib.closing(Draft(root)))
            values = {
                "state": dict(state or {}),
                "dense": dense_state_dict(model),
                "optimizers": capture(optimizers),
                "schedulers": capture(schedulers),
            }
            return draft.data, {
                name: write_bundle(root, f"{draft.data}/{name}.safetensors", value)
                for name, value in values.items()
            }

        def write_share() -> tuple[dict[str, StoredTable], list[Bundle]]:
            if not (root / data).is_dir():
                raise InputError(f"cannot save {root}: all ranks must see the same folder there")
            stored = {
                name: _save_table(root, f"{data}/table{number}", table, slots[name], earlier)
                for number, (name, table) in enumerate(tables.items())
            }
            file = f"{data}/random{ranks.rank}.safetensors"
            return stored, [write_bundle(root, file, capture_random_state())] if rng else []

        def commit() -> str:
            manifest = Manifest(
                draft.id,
                datetime.now(UTC),
                {name: _join_table([share[name] for share, _ in shares]) for name in tables},
                ranks.size,
                random=[bundle for _, own in shares for bundle in own],
                base=base_of(root, earlier.root, earlier.manifest) if earlier else None,
                **bundles,
            )
            draft.commit(manifest)
            return manifest.save_id

        data, bundles = ranks.run_on_first(begin)
        shares = ranks.run_and_gather(write_share)
        save_id = ranks.run_on_first(commit)
        for table in tables.values():
            if earlier or table.store.changes:  # Who saves no deltas does not pay for tracking.
                mark(table, save_id)


@dataclass(frozen=True)
class _Earlier:
    """The checkpoint that a delta is saved against."""

    root: Path
    manifest: Manifest


def _open_earlier(since: PathLike, root: Path) -> _Earlier:
    chain = chain_of(resolve(since).resolve())
    if any(folder == root.resolve() for folder, _ in chain):
        raise InputError(f"cannot save a delta over {root}, which it would rest on")
    earlier = _Earlier(chain[0][0], link(chain))
    files = (file for table in earlier.manifest.tables.values() for file in table.files())
    verify_checksums(earlier.root, files, contents=False)
    return earlier


def _save_table(
    root: Path, stem: str, table: Table, slots: dict[str, Column], earlier: _Earlier | None
) -> StoredTable:
    def write(
        stem: str, store: Store, columns: dict[str, Column], base: StoredColumns | None
    ) -> StoredColumns:
        changes = None
        if earlier and base and base.columns == {n: entry_of(c) for n, c in columns.items()}:
            reader = TableReader(earlier.root, base, list(columns), table.buckets)
            changes = difference(store, columns, reader, earlier.manifest.save_id)
        return save_store(root, stem, store, columns, table.buckets, changes)

    base = earlier.manifest.tables.get(table.name) if earlier else None
    rows, waiting = write(stem, table.store, table.store.columns | slots, base), None
    if (store := table.waiting) is not None:
        waiting = write(f"{stem}-waiting", store, store.columns, base.waiting if base else None)
    return StoredTable(
        rows.columns,
        rows.parts,
        delta=rows.delta,
        seed=table.seed,
        clock=table.clock,
        now=table.now if table.limits.ttl_seconds else None,
        waiting=waiting,
        limits=asdict(table.limits),
        stats=asdict(table.stats),
    )


def _join_table(shares: list[StoredTable]) -> StoredTable:
    waiting = [share.waiting for share in shares if share.waiting]
    stats: Counter[str] = Counter()
    for share in shares:
        stats.update(share.stats)
    return replace(_join(shares), waiting=_join(waiting) if waiting else None, stats=dict(stats))


def _join(shares: list[Stored]) -> Stored:
    if any(share.columns != shares[0].columns for share in shares):
        raise InputError("cannot save: the ranks were given different tables or optimizers")
    removed = [part for share in shares for part in share.removed]
    delta = shares[0].delta and Delta(removed, sum(share.num_keys for share in shares))
    return replace(shares[0], parts=[p for share in shares for p in share.parts], delta=delta)
