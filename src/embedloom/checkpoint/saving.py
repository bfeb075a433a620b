"""Writing a checkpoint: `save` from a live model, and `merge` from a chain of deltas."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn
from torch.optim import Optimizer

from embedloom import storage
from embedloom.checkpoint import delta, shards
from embedloom.checkpoint.bundles import write_bundle
from embedloom.checkpoint.delta import Stored
from embedloom.checkpoint.format import (
    MANIFEST,
    Bundle,
    Delta,
    Manifest,
    Shard,
    StoredColumns,
    StoredTable,
    read_manifest,
)
from embedloom.checkpoint.history import fetched_run, resolve, run_lock
from embedloom.checkpoint.loading import open_checkpoint, ranks_of, table_lock_order
from embedloom.checkpoint.shards import TableReader, in_threads, write_shard
from embedloom.checkpoint.stores import save_store, spec_of
from embedloom.checkpoint.tensors import StreamedTensor
from embedloom.checkpoint.training_state import (
    Stateful,
    capture_random_state,
    capture_states,
    slot_columns,
)
from embedloom.checkpoint.writer import CheckpointWriter, note_delta
from embedloom.errors import InputError
from embedloom.nn import dense_state_dict, tables_of
from embedloom.optim.combined import separated
from embedloom.storage import PathLike, copy_file, explained, verify_checksums
from embedloom.tables import HashTable, PagedColumn, Table, buckets_of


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
    """Write a checkpoint. For a parallelized model, every rank must call this.

    Args:
        path: The checkpoint's folder or S3 URL. One that is there stays until the new one is whole.
        model: Any module, with or without tables.
        optimizers: Dense and sparse optimizers.
        schedulers: Any objects with `state_dict` and `load_state_dict`, a `GradScaler` too.
        state: The caller's own values, such as the position in the data. Rank 0's are stored.
        rng: Whether to store each rank's global random generators.
        since: An earlier checkpoint, which must then be kept. Only the rows that differ from its
            rows are written.

    Raises:
        InputError: A value cannot be stored, `since` is damaged, or the folder cannot be written.
            The folder's previous checkpoint is unchanged.
    """
    if since is not None and storage.is_url(since) != storage.is_url(path):
        raise InputError("a delta and its base are both in S3, or both on this machine")
    root, ranks, tables = storage.working_copy(path), ranks_of(model), tables_of(model)
    optimizers = separated(optimizers)
    slots = ranks.run(lambda: slot_columns(tables, optimizers))

    with explained(f"save {root}"), contextlib.ExitStack() as cleanup:
        # Held to the end, or a change between writing and tracking would be in no delta.
        for table in table_lock_order(tables.values()):
            cleanup.enter_context(table.lock)
        writer: CheckpointWriter

        def begin() -> tuple[str, _BaseSave | None, dict[str, Any]]:
            """The small things first, since they are what may turn out not to be storable."""
            nonlocal writer
            cleanup.enter_context(storage.mirrored(path, wait=True))
            writer = cleanup.enter_context(CheckpointWriter(root))
            base = None if since is None else _open_base(since, root)
            values = {
                "state": dict(state or {}),
                "dense": dense_state_dict(model),
                "optimizers": capture_states(optimizers),
                "schedulers": capture_states(schedulers),
            }
            bundles = {
                name: write_bundle(root, f"{writer.data}/{name}.safetensors", value)
                for name, value in values.items()
            }
            return writer.data, base, bundles

        def write_share() -> tuple[dict[str, StoredTable], list[Bundle]]:
            if not (root / data).is_dir():
                raise InputError(f"cannot save {root}: all ranks must see the same folder there")
            stored = {
                name: _save_table(root, f"{data}/table{number}", table, slots[name], base)
                for number, (name, table) in enumerate(tables.items())
            }
            file = f"{data}/random{ranks.rank}.safetensors"
            return stored, [write_bundle(root, file, capture_random_state())] if rng else []

        def commit() -> str:
            if base and read_manifest(base.root).save_id != base.manifest.save_id:
                raise InputError(f"cannot save {root}: its base {base.root} was replaced meanwhile")
            manifest = Manifest(
                writer.id,
                datetime.now(UTC),
                {name: _join_table([share[name] for share, _ in shares]) for name in tables},
                ranks.size,
                random=[bundle for _, own in shares for bundle in own],
                base=delta.base_reference(root, *base) if base else None,
                **bundles,
            )
            writer.commit(manifest)
            storage.send_changes(root)
            return manifest.save_id

        data, base, bundles = ranks.run_on_first(begin)
        shares = ranks.run_and_gather(write_share)
        save_id = ranks.run_on_first(commit)
        for table in tables.values():
            # A program without deltas does not pay for tracking.
            if base or delta.PURPOSE in table.store.changes:
                delta.track_changes(table, save_id)


class _BaseSave(NamedTuple):
    """The checkpoint that a delta is saved against."""

    root: Path
    manifest: Manifest


def _open_base(since: PathLike, root: Path) -> _BaseSave:
    chain = delta.chain_of(resolve(fetched_run(since, beside=root)).resolve())
    if any(folder == root.resolve() for folder, _ in chain):
        raise InputError(f"cannot save a delta over {root}, which it would rest on")
    base = _BaseSave(chain[0][0], delta.link(chain))
    files = (file for table in base.manifest.tables.values() for file in table.files())
    verify_checksums(base.root, files, contents=False)
    note_delta(base.root, root, always=storage.is_url(since))
    return base


def _save_table(
    root: Path, stem: str, table: Table, slots: dict[str, PagedColumn], base: _BaseSave | None
) -> StoredTable:
    def write(
        stem: str, store: HashTable, columns: dict[str, PagedColumn], before: StoredColumns | None
    ) -> StoredColumns:
        changes = None
        if base and before and before.columns == {n: spec_of(c) for n, c in columns.items()}:
            reader = TableReader(base.root, before, list(columns), table.buckets)
            changes = delta.changes_since(store, columns, reader, base.manifest.save_id)
        return save_store(root, stem, store, columns, table.buckets, changes)

    before = base.manifest.tables.get(table.name) if base else None
    rows, waiting = write(stem, table.store, table.store.columns | slots, before), None
    if (store := table.waiting) is not None:
        waiting = write(f"{stem}-waiting", store, store.columns, before.waiting if before else None)
    return StoredTable(
        rows.columns,
        rows.shards,
        delta=rows.delta,
        seed=table.seed,
        clock=table.clock,
        now=table.now if table.limits.ttl_seconds else None,
        waiting=waiting,
        limits=dataclasses.asdict(table.limits),
        stats=dataclasses.asdict(table.stats),
        row_scale=table.row_scale,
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
    removed = [shard for share in shares for shard in share.removed]
    joined = shares[0].delta and Delta(removed, sum(share.num_keys for share in shares))
    return replace(shares[0], shards=[s for share in shares for s in share.shards], delta=joined)


def merge(path: PathLike, out: PathLike) -> None:
    """Write a delta and its bases as one full checkpoint. Later deltas still apply to it.

    Args:
        path: A checkpoint, or a run's folder.
        out: A new folder, or the checkpoint's own.

    Raises:
        InputError: A file is damaged, or `out` holds another checkpoint or cannot be written.
    """
    with (
        explained(f"merge into {out}"),
        storage.mirrored(out) as out,
        run_lock(out),
        CheckpointWriter(out) as writer,
    ):
        root, manifest = open_checkpoint(path)
        if (out / MANIFEST).exists() and not out.samefile(root):
            raise InputError(f"{out} holds another checkpoint: merge into a new folder")
        verify_checksums(root, manifest.files())

        def copy(bundle: Bundle) -> Bundle:
            if bundle.file is None:
                return bundle
            source = root / bundle.file.path
            return Bundle(bundle.value, copy_file(source, out, f"{writer.data}/{source.name}"))

        tables = {}
        for number, (name, table) in enumerate(manifest.tables.items()):
            stem = f"{writer.data}/table{number}"
            waiting = table.waiting and _merge_columns(root, table.waiting, out, f"{stem}-waiting")
            tables[name] = replace(_merge_columns(root, table, out, stem), waiting=waiting)
        merged = replace(
            manifest,
            id=writer.id,
            base=None,
            merged_from=manifest.save_id,
            tables=tables,
            state=copy(manifest.state),
            dense=copy(manifest.dense),
            optimizers=copy(manifest.optimizers),
            schedulers=copy(manifest.schedulers),
            random=[copy(bundle) for bundle in manifest.random],
        )
        writer.commit(merged)


def _merge_columns(root: Path, stored: Stored, out: Path, stem: str) -> Stored:
    reader = TableReader(root, stored, list(stored.columns))

    def write(buckets: range) -> Shard | None:
        batches = list(dataclasses.replace(reader, buckets=buckets).batches())
        if not batches:
            return None
        of_key = buckets_of(torch.cat([batch["key"] for batch in batches])).numpy()
        sizes = np.bincount(of_key - buckets.start, minlength=len(buckets))
        tensors = {n: StreamedTensor.joined([b[n] for b in batches]) for n in stored.columns}
        return write_shard(out, stem, buckets, sizes, tensors)

    # Two shards are in memory at once, so that one is read while the other goes to the disk.
    written = in_threads(write, reader.runs(shards.SHARD_BYTES // 2), threads=2)
    return replace(stored, shards=list(filter(None, written)), delta=None, bases=())
