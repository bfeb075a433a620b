"""Writing a live model's checkpoint, at once or beside training."""

import contextlib
import dataclasses
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch import nn
from torch.optim import Optimizer

from embedloom import storage
from embedloom.checkpoint import delta
from embedloom.checkpoint.background import PendingSave, wait_for_save
from embedloom.checkpoint.bundles import PackedBundle
from embedloom.checkpoint.delta import Stored
from embedloom.checkpoint.format import (
    Bundle,
    Delta,
    Manifest,
    StoredColumns,
    StoredTable,
    read_manifest,
)
from embedloom.checkpoint.history import fetched_run, resolve
from embedloom.checkpoint.loading import ranks_of, table_lock_order
from embedloom.checkpoint.shards import TableReader
from embedloom.checkpoint.stores import RowsToSave, save_keys, save_rows, spec_of
from embedloom.checkpoint.training_state import (
    Stateful,
    capture_random_state,
    capture_states,
    slot_columns,
)
from embedloom.checkpoint.writer import CheckpointWriter, note_delta
from embedloom.distributed.collectives import Group
from embedloom.errors import InputError
from embedloom.nn import dense_state_dict, tables_of
from embedloom.optim.combined import separated
from embedloom.storage import PathLike, explained, verify_checksums
from embedloom.tables import HashTable, PagedColumn, Table
from embedloom.tables.snapshots import Snapshot, Snapshots

# The others wait this long for a rank that is still writing. One that has died is noticed at once.
_WRITING_TIMEOUT = timedelta(days=1)
# Beside training, one thread writes for every so many that train.
_THREADS_PER_WRITER = 4

_writers_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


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
    Save(path, model, optimizers, schedulers, state, rng, since).run()


def async_save(
    path: PathLike,
    model: nn.Module,
    optimizers: Sequence[Optimizer] = (),
    *,
    schedulers: Sequence[Stateful] = (),
    state: Mapping[str, Any] | None = None,
    rng: bool = True,
    since: PathLike | None = None,
) -> PendingSave:
    """As `save`, but return after a short pause, and write while training goes on.

    The checkpoint holds the state at the call, whatever changes afterwards. The next save, a read
    of this checkpoint and the end of the program each wait for it, and raise an error that `wait`
    has not raised.

    Args:
        path: As for `save`.
        model: As for `save`. If it is parallelized, every rank must call this.
        optimizers: As for `save`.
        schedulers: As for `save`.
        state: As for `save`.
        rng: As for `save`.
        since: As for `save`.

    Returns:
        The save, whose `wait()` returns once the checkpoint is whole.

    Raises:
        InputError: As for `save`, if that shows at once. Or the save before this one failed.
    """
    return Save(path, model, optimizers, schedulers, state, rng, since).start()


@dataclasses.dataclass
class Save:
    """One save, with the arguments of `save`. It first takes the state, and then writes it.

    Attributes:
        deltas_follow: Track changes from now on, so that the first delta need not compare.
        then: Called on the first rank once the checkpoint is whole, as part of the save.
    """

    path: PathLike
    model: nn.Module
    optimizers: Sequence[Optimizer]
    schedulers: Sequence[Stateful] = ()
    state: Mapping[str, Any] | None = None
    rng: bool = True
    since: PathLike | None = None
    deltas_follow: bool = False
    then: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        if self.since is not None and storage.is_url(self.since) != storage.is_url(self.path):
            raise InputError("a delta and its base are both in S3, or both on this machine")
        self._root, self._ranks = storage.working_copy(self.path), ranks_of(self.model)
        self._tables, self._threads = tables_of(self.model), 0
        self._snapshots = Snapshots({})

    def run(self) -> None:
        """Write the checkpoint from the live tables."""
        with self._prepared(in_background=False) as cleanup:
            self._write(self._ranks, cleanup)

    def start(self) -> PendingSave:
        """Take a snapshot, and write it on another thread."""
        self._root = self._root.absolute()  # The working folder may change meanwhile.
        with self._prepared(in_background=True) as prepared:
            ranks = _group_for_writers(self._ranks)
            self._threads = max(1, torch.get_num_threads() // _THREADS_PER_WRITER)
            cleanup = prepared.pop_all()
        base, cancel = self._base and self._base.root, self._snapshots.cancel
        gpus = [table.device for table in self._tables.values() if table.device.type != "cpu"]

        def write() -> None:
            for gpu in gpus[:1]:  # A new thread has GPU 0, and would open a context there.
                torch.get_device_module(gpu).set_device(gpu)
            self._write(ranks, cleanup)

        return PendingSave(self._root.resolve(), base, write, cancel)

    @contextlib.contextmanager
    def _prepared(self, in_background: bool) -> Iterator[contextlib.ExitStack]:
        """Lock the tables and take their state. Yields what holds the folder."""
        self._ranks.run(wait_for_save)
        with (
            explained(f"save {self._root}"),
            contextlib.ExitStack() as locks,
            contextlib.ExitStack() as cleanup,
        ):
            for table in table_lock_order(self._tables.values()):
                locks.enter_context(table.lock)
            slots = self._ranks.run(lambda: slot_columns(self._tables, self.optimizers))
            self._id, self._data, self._base = self._ranks.run_on_first(
                lambda: self._begin(cleanup, in_background)
            )
            self._ranks.run(lambda: self._take_state(slots, cleanup, in_background))
            yield cleanup

    def _begin(
        self, cleanup: contextlib.ExitStack, copy: bool
    ) -> tuple[str, str, "_BaseSave | None"]:
        """The small things first, since they are what may turn out not to be storable."""
        cleanup.enter_context(storage.mirrored(self.path, wait=True))
        self._writer = cleanup.enter_context(CheckpointWriter(self._root))
        base = None if self.since is None else _open_base(self.since, self._root)
        values = {
            "state": dict(self.state or {}),
            "dense": dense_state_dict(self.model),
            "optimizers": capture_states(separated(self.optimizers)),
            "schedulers": capture_states(self.schedulers),
        }
        self._bundles = {name: PackedBundle(name, own, copy=copy) for name, own in values.items()}
        return self._writer.id, self._writer.data, base

    def _take_state(
        self,
        slots: Mapping[str, dict[str, PagedColumn]],
        cleanup: contextlib.ExitStack,
        in_background: bool,
    ) -> None:
        root, base = self._root, self._base
        if not (root / self._data).is_dir():
            raise InputError(f"cannot save {root}: all ranks must see the same folder there")
        self._saves = {
            name: _TableSave(table, f"{self._data}/table{number}", slots[name], base)
            for number, (name, table) in enumerate(self._tables.items())
        }
        self._random = PackedBundle("random", capture_random_state()) if self.rng else None
        self._parts = [part for table in self._saves.values() for part in table.parts]
        if in_background:
            self._snapshots = Snapshots({p.store: (p.columns, p.chosen) for p in self._parts})
            cleanup.callback(self._snapshots.close)
            for part in self._parts:
                part.snapshot = self._snapshots.taken.get(part.store)
                if part.snapshot is None:
                    part.write(root)
            # Tables that are watched come first, since they slow training until they are written.
            self._parts.sort(key=lambda part: not (part.snapshot and part.snapshot.is_watching))
        for table in self._tables.values():
            # A program without deltas does not pay for tracking. If this save fails, the next
            # delta finds a mark that is not its base's, and compares.
            if base or self.deltas_follow or delta.PURPOSE in table.store.changes:
                delta.track_changes(table, self._id)

    def _write(self, ranks: Group, cleanup: contextlib.ExitStack) -> None:
        with explained(f"save {self._root}"), cleanup:
            shares = ranks.run_and_gather(self._write_share)

            def commit() -> None:
                self._commit(shares)
                cleanup.close()

            ranks.run_on_first(commit)
        ranks.run_on_first(self.then)

    def _write_share(self) -> tuple[dict[str, StoredTable], list[Bundle]]:
        root = self._root
        try:
            for part in self._parts:
                part.write(root, self._threads)
        finally:
            self._snapshots.close()  # Training must not wait for this rank's peers.
        stored = {name: table.stored() for name, table in self._saves.items()}
        for table in stored.values():
            for file in table.files():
                storage.sync(root / file.path)
        path = f"{self._data}/random{self._ranks.rank}.safetensors"
        return stored, [self._random.write(root, path)] if self._random else []

    def _commit(self, shares: list[tuple[dict[str, StoredTable], list[Bundle]]]) -> None:
        root, base = self._root, self._base
        bundles: dict[str, Any] = {
            name: bundle.write(root, f"{self._data}/{name}.safetensors")
            for name, bundle in self._bundles.items()
        }
        if base and read_manifest(base.root).save_id != base.manifest.save_id:
            raise InputError(f"cannot save {root}: its base {base.root} was replaced meanwhile")
        manifest = Manifest(
            self._id,
            datetime.now(UTC),
            {name: _join_table([share[name] for share, _ in shares]) for name in self._tables},
            self._ranks.size,
            random=[bundle for _, own in shares for bundle in own],
            base=delta.base_reference(root, *base) if base else None,
            **bundles,
        )
        self._writer.commit(manifest, sync=False)
        storage.send_changes(root)


def _group_for_writers(ranks: Group) -> Group:
    """The same ranks over connections of their own, so that training's collectives never mix in."""
    if ranks.size == 1:
        return ranks
    if (job := dist.group.WORLD) not in _writers_groups:
        _writers_groups[job] = dist.new_group(backend="gloo", timeout=_WRITING_TIMEOUT)
    return Group(ranks.rank, ranks.size, _writers_groups[job])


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


class _StoreSave:
    """The rows of one hash table that a save writes: all, or those that differ from `before`."""

    def __init__(
        self,
        store: HashTable,
        columns: dict[str, PagedColumn],
        stem: str,
        buckets: range,
        before: tuple[_BaseSave, StoredColumns] | None,
    ) -> None:
        self.store, self.columns, self._stem, self._buckets = store, columns, stem, buckets
        self._specs = {name: spec_of(column) for name, column in columns.items()}
        self._size, self._changes = len(store), None
        if before and before[1].columns == self._specs:
            base, stored = before
            reader = TableReader(base.root, stored, list(columns), buckets)
            self._changes = delta.changes_since(store, columns, reader, base.manifest.save_id)
        self.chosen = self._changes.changed if self._changes else None
        self.snapshot: Snapshot | None = None
        self.stored: StoredColumns | None = None

    def write(self, root: Path, threads: int = 0) -> None:
        if self.stored:
            return
        rows, changes = RowsToSave(self.columns, self._size, self.chosen), None
        if snapshot := self.snapshot:
            rows = RowsToSave(snapshot.columns, snapshot.size, None, snapshot.release)
        shards = save_rows(root, self._stem, rows, self._buckets, threads)
        if snapshot:
            snapshot.close()
        if self._changes:
            removed = save_keys(root, f"{self._stem}-removed", self._changes.removed, self._buckets)
            changes = Delta(removed, self._size)
        self.stored = StoredColumns(self._specs, shards, delta=changes)


class _TableSave:
    """A table's rows and waiting keys, and its clocks and statistics as they are now."""

    def __init__(
        self, table: Table, stem: str, slots: dict[str, PagedColumn], base: _BaseSave | None
    ) -> None:
        def part(store: HashTable, stem: str, extra: Any, old: StoredColumns | None) -> _StoreSave:
            before = (base, old) if base and old else None
            return _StoreSave(store, store.columns | extra, stem, table.buckets, before)

        old = base.manifest.tables.get(table.name) if base else None
        self.parts = [part(table.store, stem, slots, old)]
        if table.waiting is not None:
            self.parts += [part(table.waiting, f"{stem}-waiting", {}, old.waiting if old else None)]
        self._fields: dict[str, Any] = {
            "seed": table.seed,
            "clock": table.clock,
            "now": table.now if table.limits.ttl_seconds else None,
            "limits": _fields_of(table.limits),
            "stats": _fields_of(table.stats),
            "row_scale": table.row_scale,
        }

    def stored(self) -> StoredTable:
        """Return the entry for the manifest, once the parts are written."""
        rows, waiting, *_ = *(part.stored for part in self.parts), None
        assert rows is not None
        return StoredTable(
            rows.columns, rows.shards, delta=rows.delta, waiting=waiting, **self._fields
        )


def _fields_of(values: Any) -> dict[str, Any]:
    """As `dataclasses.asdict`, without its slow copies."""
    return {field.name: getattr(values, field.name) for field in dataclasses.fields(values)}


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
