"""Publishing a model while it trains, at a cost that grows with the rows that have changed."""

import contextlib
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from embedloom import storage
from embedloom.checkpoint.export.changes import Change
from embedloom.checkpoint.export.folder import Checkpoint, check_dtype
from embedloom.checkpoint.export.layout import EncodedRows, RowType, dtype_for, encode
from embedloom.checkpoint.export.publishing import (
    Contents,
    DamagedVersion,
    NewVersion,
    publish_weights,
)
from embedloom.checkpoint.export.store import Store
from embedloom.checkpoint.loading import ranks_of, table_lock_order
from embedloom.checkpoint.saving import save
from embedloom.kernels.layout import NO_ROW
from embedloom.nn import dense_state_dict, tables_of
from embedloom.storage import PathLike
from embedloom.tables import Table

_PURPOSE = "store"


class _Share(NamedTuple):
    """One rank's changes to one table, and how many keys it holds now."""

    keys: np.ndarray
    rows: np.ndarray
    removed: np.ndarray
    num_keys: int


class Publisher:
    """Adds versions of a live model to a store. For a parallelized model, all ranks make each call.

    The first version goes through a checkpoint, and is compared with what the store has. From then
    on the tables track their changes, which takes 4 bytes a key.

    Args:
        store: A store, or a new or empty folder. It may be an S3 URL.
        model: Any module.
        contents: The model's other files.
        scratch: A folder that all ranks see, with room for that checkpoint.
        dtype: How rows are stored. By default as in the current version, or else as fp32.

    Raises:
        InputError: `store` holds something else, or cannot be written.
    """

    def __init__(
        self,
        store: PathLike,
        model: nn.Module,
        contents: Contents,
        scratch: Path,
        *,
        dtype: RowType | None = None,
    ) -> None:
        if dtype is not None:
            check_dtype(dtype)
        self._model, self._contents, self._dtype = model, contents, dtype
        self._scratch = scratch / ".publication.staging"
        self._mark = ""
        """The id of the version that the tables' changes are counted from."""

        def open_store() -> None:
            self._store = Store(store)
            with self._store.changing():
                pass

        ranks_of(model).run_on_first(open_store)

    def publish(self) -> dict[str, Any]:
        """Make the model, as it is between two steps, the store's current version.

        Returns:
            `version`, `delta`, `changed`, `removed`, `keys` and `bytes`.

        Raises:
            InputError: A weight is not finite, or the store cannot be written. It then serves what
                it served before, and the next call publishes these changes too.
        """
        ranks, tables = ranks_of(self._model), tables_of(self._model)
        with contextlib.ExitStack() as locks:
            for table in table_lock_order(tables.values()):
                locks.enter_context(table.lock)
            is_tracked = self._mark and all(map(self._is_tracked, tables.values()))
            if all(ranks.all_gather_object(is_tracked)) and (result := self._publish_changes()):
                return result
            return self._publish_all()

    def _label(self, table: Table) -> str:
        return f"{self._mark} {table.buckets}"  # A table that is sharded later starts over.

    def _is_tracked(self, table: Table) -> bool:
        tracker = table.store.changes.get(_PURPOSE)
        return tracker is not None and tracker.label == self._label(table)

    def _publish_all(self) -> dict[str, Any]:
        def publish() -> tuple[dict[str, Any], str]:
            weights, store = Checkpoint(self._scratch), self._store
            result = publish_weights(store, weights, self._contents, dtype=self._dtype)
            return result, weights.id

        ranks = ranks_of(self._model)
        try:
            save(self._scratch, self._model, rng=False)
            result, self._mark = ranks.run_on_first(publish)
        finally:
            if ranks.rank == 0:
                storage.remove(self._scratch)
        for table in tables_of(self._model).values():
            table.store.track_changes(_PURPOSE, self._label(table))
        return result

    def _publish_changes(self) -> dict[str, Any] | None:
        """Returns None if the current version is not the marked one, as after a rollback."""
        ranks, tables = ranks_of(self._model), tables_of(self._model)
        changed = {name: _changed_rows(table) for name, table in tables.items()}
        shares = ranks.run_and_gather(lambda: {n: _share(tables[n], changed[n]) for n in tables})

        def changes(dtype: RowType) -> Iterator[Change]:
            for name in tables:
                keys, rows, removed = (
                    np.concatenate([s[name][i] for s in shares]) for i in range(3)
                )
                stored_as = dtype_for(name, dtype)
                written = encode(name, torch.from_numpy(keys), torch.from_numpy(rows), stored_as)
                yield Change(name, written.in_order(), EncodedRows.of(removed).in_order())

        def publish() -> tuple[dict[str, Any], str] | None:
            dims = {name: table.dim for name, table in tables.items()}
            with self._store.changing() as index, self._store.folder.staging() as staged:
                new, id = NewVersion(self._store, index, staged, self._dtype), secrets.token_hex(8)
                is_marked = new.previous is not None and new.previous.id == self._mark
                if not (is_marked and new.can_build_on(self._contents.kind, dims)):
                    return None
                num_keys = {name: sum(share[name].num_keys for share in shares) for name in tables}
                try:
                    new.write_delta(changes(new.dtype), num_keys)
                except DamagedVersion:
                    return None
                return new.commit(id, dense_state_dict(self._model), self._contents), id

        if (published := ranks.run_on_first(publish)) is None:
            return None
        result, self._mark = published
        for name, table in tables.items():
            table.store.changes[_PURPOSE].move_mark(self._label(table), changed[name])
        return result


def _changed_rows(table: Table) -> Tensor:
    return torch.from_numpy(np.flatnonzero(table.store.changes[_PURPOSE].mask(len(table.store))))


def _share(table: Table, rows: Tensor) -> _Share:
    store, left = table.store, table.store.changes[_PURPOSE].left()
    keys, weights = (store.columns[name].gather(rows) for name in ("key", "weight"))
    removed = left[store.find(left) == NO_ROW]
    return _Share(keys.numpy(), weights.float().numpy(), removed.numpy(), len(store))
