"""`save`: every rank writes its own buckets, and then rank 0 commits."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer

from embedloom.checkpoint.bundles import write_bundle
from embedloom.checkpoint.draft import Draft
from embedloom.checkpoint.files import PathLike
from embedloom.checkpoint.manifest import Bundle, Manifest, StoredColumns, StoredTable
from embedloom.checkpoint.random_state import capture_random_state
from embedloom.checkpoint.ranks import Ranks
from embedloom.checkpoint.stores import save_store
from embedloom.checkpoint.trainers import Stateful, capture, slot_columns
from embedloom.errors import InputError
from embedloom.nn import dense_state_dict, tables_of
from embedloom.tables import Column, Table

Stored = TypeVar("Stored", bound=StoredColumns)


def save(
    path: PathLike,
    model: nn.Module,
    optimizers: Sequence[Optimizer] = (),
    *,
    schedulers: Sequence[Stateful] = (),
    state: Mapping[str, Any] | None = None,
    rng: bool = True,
) -> None:
    """Write a checkpoint to the folder `path`. One that is there stays until this one is whole.

    `schedulers` are any objects with `state_dict` and `load_state_dict`, a `GradScaler` too.
    `state` is the caller's own, such as the position in the data; `load` returns rank 0's.
    `rng` saves each rank's global random generators. Collective for a parallelized model.
    """
    root = Path(path)
    ranks = Ranks(model, f"save {root}")
    tables = tables_of(model)
    slots = ranks.each(lambda: slot_columns(tables, optimizers))

    with contextlib.ExitStack() as cleanup:
        draft: Draft

        def begin() -> tuple[str, dict[str, Bundle]]:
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
                name: _save_table(root, f"{data}/table{number}", table, slots[name])
                for number, (name, table) in enumerate(tables.items())
            }
            file = f"{data}/random{ranks.rank}.safetensors"
            return stored, [write_bundle(root, file, capture_random_state())] if rng else []

        def commit() -> None:
            merged = {name: _merge_table([share[name] for share, _ in shares]) for name in tables}
            random = [bundle for _, own in shares for bundle in own]
            now = datetime.now(UTC)
            draft.commit(
                Manifest(draft.id, now, merged, ranks.count, None, random=random, **bundles)
            )

        data, bundles = ranks.first(begin)
        shares = ranks.gather(write_share)
        ranks.first(commit)


def _save_table(root: Path, stem: str, table: Table, slots: dict[str, Column]) -> StoredTable:
    waiting, now = None, table.now if table.limits.ttl_seconds else None
    with table.lock:
        rows = save_store(root, stem, table.store, table.store.columns | slots, table.buckets)
        if (store := table.waiting) is not None:
            waiting = save_store(root, f"{stem}-waiting", store, store.columns, table.buckets)
    return StoredTable(rows.columns, rows.parts, table.seed, table.clock, now, waiting)


def _merge_table(shares: list[StoredTable]) -> StoredTable:
    waiting = [share.waiting for share in shares if share.waiting]
    return dataclasses.replace(_merge(shares), waiting=_merge(waiting) if waiting else None)


def _merge(shares: list[Stored]) -> Stored:
    if any(share.columns != shares[0].columns for share in shares):
        raise InputError("cannot save: the ranks were given different tables or optimizers")
    return dataclasses.replace(shares[0], parts=[part for share in shares for part in share.parts])
