"""One embedding table: its store, its settings and the gradients that wait for a step."""

import operator
import os
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from embedloom.errors import InputError
from embedloom.kernels.layout import NO_ROW
from embedloom.tables.buckets import owned_buckets, owners_of
from embedloom.tables.gradients import Gradient
from embedloom.tables.ids import as_keys
from embedloom.tables.initializers import Constant, Initializer, Normal
from embedloom.tables.limits import Limits
from embedloom.tables.lock import Lock
from embedloom.tables.ranks import Ranks
from embedloom.tables.store import ENCODINGS, Store
from embedloom.tables.tiered import TieredStore

_DEFAULT_INIT = Normal()


@dataclass(slots=True)
class Stats:
    """This rank's running totals since the table was made. Add them up over the ranks."""

    train_ids: int = 0
    train_unknown: int = 0
    """Ids that had no row before their lookup."""
    eval_ids: int = 0
    eval_unknown: int = 0
    admitted: int = 0
    evicted: int = 0

    @property
    def hit_rate(self) -> float:
        """The share of ids in training that had a row already."""
        return 1 - self.train_unknown / max(self.train_ids, 1)


class Table:
    """Rows by key.

    On a sharded table `contains`, `assign` and `remove` are collective, and each rank may pass
    keys of its own choice. `num_keys`, `nbytes` and `keys` tell of this rank's part.
    """

    def __init__(
        self,
        dim: int,
        *,
        name: str,
        seed: int = 0,
        init: Initializer = _DEFAULT_INIT,
        dtype: torch.dtype = torch.float32,
        padding_idx: int | None = None,
        fallback: bool = False,
        disk_folder: str | os.PathLike[str] | None = None,
        memory_budget: int | None = None,
        **limits: Any,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise InputError(f"a table's name must be text and not empty, not {name!r}")
        if isinstance(dim, bool) or operator.index(dim) < 1:
            raise InputError(f"table {name!r}: dim must be at least 1, not {dim!r}")
        if dtype not in ENCODINGS:
            raise InputError(f"table {name!r}: rows are float32, bfloat16 or float16, not {dtype}")
        if not isinstance(init, Initializer):
            raise InputError(f"table {name!r}: init must be one of embedloom.init, not {init!r}")
        if padding_idx is not None and not -(2**63) <= operator.index(padding_idx) < 2**63:
            raise InputError(f"table {name!r}: padding_idx {padding_idx} is not an int64")
        if (disk_folder is None) != (memory_budget is None):
            raise InputError(f"table {name!r}: give disk_folder and memory_budget together")
        if memory_budget is not None and (type(memory_budget) is not int or memory_budget < 1):
            raise InputError(f"table {name!r}: memory_budget is in bytes, not {memory_budget!r}")
        self.name, self.dim, self.seed = name, int(dim), operator.index(seed)
        self.padding_idx = None if padding_idx is None else int(padding_idx)
        self.limits = Limits(**limits)
        row_seed = xxhash.xxh64_intdigest(name.encode(), seed=self.seed % 2**64)
        rows = self.dim, dtype, row_seed, init.draw(self.dim)
        self.store = (
            Store(*rows)
            if disk_folder is None or memory_budget is None
            else TieredStore(*rows, Path(disk_folder), memory_budget)
        )
        self.waiting = Store() if self.limits.admit_after > 1 else None
        self.stats = Stats()
        self.lock = Lock()
        self.ranks = Ranks()
        self.is_local = True
        """False once `ranks` routes the table's lookups and gradients."""
        self.anchor = torch.nn.Parameter(torch.empty(0, dtype=torch.float32, device="cpu"))
        """Stands for the table among a model's parameters, and has the outputs' dtype."""
        self.pending: list[Gradient] = []
        self.delivered: list[Gradient] = []
        """On a sharded table, the gradients that have reached this rank as their owner."""
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.readers: weakref.WeakSet[Any] = weakref.WeakSet()
        """Lookups whose backward pass is still to come. Their keys are not evicted."""
        self._clock = self._now = 0
        self.is_timed = False
        """Whether the data's clock has been set."""
        self.is_fallback = False
        self.fallback: Table | None = None
        """Its key 0 is the row that this table's waiting and unknown keys read."""
        if fallback:
            self.fallback = Table(dim, name=f"{name}.fallback", init=Constant(), dtype=dtype)
            self.fallback.is_fallback = True

    @property
    def dtype(self) -> torch.dtype:
        return self.store.columns["weight"].dtype

    @property
    def num_keys(self) -> int:
        return len(self.store)

    @property
    def nbytes(self) -> int:
        """Rows, optimizer slots, counters and index, in memory."""
        return sum(store.nbytes for store in self.stores)

    @property
    def disk_bytes(self) -> int:
        return self.store.log.nbytes if isinstance(self.store, TieredStore) else 0

    @property
    def stores(self) -> list[Store]:
        return [self.store] if self.waiting is None else [self.store, self.waiting]

    @property
    def buckets(self) -> range:
        return owned_buckets(self.ranks.rank, self.ranks.world)

    @property
    def clock(self) -> int:
        """Steps taken."""
        return self._clock

    @clock.setter
    def clock(self, steps: int) -> None:
        self._clock = steps
        self._stamp()

    @property
    def now(self) -> int:
        """The data's own time in seconds. `last_seen` holds it if `ttl_seconds` is set."""
        return self._now

    @now.setter
    def now(self, seconds: int) -> None:
        self._now, self.is_timed = seconds, True
        self._stamp()

    def advance_time(self, seconds: int) -> None:
        """Keys from before the first call, such as converted ones, count as seen at its time."""
        was_timed, self.now = self.is_timed, max(self._now, seconds)
        if not was_timed:
            self.mark_all_seen()

    def restore_clocks(self, clock: int, now: int | None) -> None:
        """Set both clocks after loading rows. `now` is None if their `last_seen` counts steps."""
        self._clock, self._now = clock, now or 0
        self.is_timed = bool(now)
        self._stamp()
        if (now is None) == bool(self.limits.ttl_seconds):  # The other clock's times mean nothing.
            self.mark_all_seen()

    def mark_all_seen(self) -> None:
        for store in self.stores:
            store.queues.clear()
            store.note_all_changed()
            for rows in store.row_blocks():
                times = torch.full_like(rows, int(store.header["now"]))
                store.columns["last_seen"].scatter(rows, times)

    def keys(self) -> Tensor:
        with self.lock:
            return self.store.columns["key"].read(0, self.num_keys)

    def contains(self, keys: Any) -> Tensor:
        """Whether each key has a row."""
        keys = as_keys(keys)
        with self.lock:
            asked = self.ranks.gather(keys.reshape(-1))
            found = self.ranks.sum((self.store.find(torch.cat(asked)) != NO_ROW).int())
        return found.split([len(part) for part in asked])[self.ranks.rank].bool().view(keys.shape)

    def assign(self, keys: Any, rows: Any) -> None:
        """Set the rows of these keys, adding the keys that are new. Of repeats, the last wins."""
        keys, rows = as_keys(keys), torch.as_tensor(rows).detach()
        if rows.shape != (*keys.shape, self.dim):
            raise InputError(
                f"table {self.name!r}: rows for keys of shape {tuple(keys.shape)} must have shape "
                f"{(*keys.shape, self.dim)}, not {tuple(rows.shape)}"
            )
        with self.lock:
            keys = torch.cat(self.ranks.gather(keys.reshape(-1)))
            rows = torch.cat(self.ranks.gather(rows.reshape(-1, self.dim).to("cpu", self.dtype)))
            distinct, inverse = keys.unique(return_inverse=True)
            last = torch.zeros_like(distinct).scatter_reduce_(
                0, inverse, torch.arange(len(keys)), "amax"
            )
            last = last[self.owns(distinct)].sort().values
            numbers = self.store.find_or_append(keys[last])
            self.store.columns["weight"].scatter(numbers, rows[last])
            if self.waiting is not None:
                _forget(self.waiting, keys[last])

    def remove(self, keys: Any) -> None:
        """Forget these keys, with their slots and counts. Unknown keys are passed over."""
        keys = as_keys(keys)
        with self.lock:
            keys = torch.cat(self.ranks.gather(keys.reshape(-1))).unique()
            for store in self.stores:
                _forget(store, keys)
            for gradient in (*self.pending, *self.delivered):
                gradient.rows = gradient.rows.masked_fill(torch.isin(gradient.keys, keys), NO_ROW)

    def clear(self) -> None:
        """Forget all of this rank's keys and gradients."""
        with self.lock:
            self.discard_gradients()
            for store in self.stores:
                store.clear()

    def owns(self, keys: Tensor) -> Tensor:
        return owners_of(keys, self.ranks.world) == self.ranks.rank

    def discard_gradients(self) -> None:
        self.pending, self.delivered = [], []

    def _stamp(self) -> None:
        for store in self.stores:
            store.header["now"] = self._now if self.limits.ttl_seconds else self._clock

    def __getstate__(self) -> dict[str, Any]:
        if self.ranks.world > 1:
            raise InputError(f"table {self.name!r} is sharded and cannot be copied: use el.save")
        return self.__dict__ | {"pending": [], "delivered": [], "optimizers": None, "readers": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, optimizers=weakref.WeakSet(), readers=weakref.WeakSet())
        self._stamp()

    def __repr__(self) -> str:
        return f"Table({self.dim}, name={self.name!r}, num_keys={self.num_keys})"


def _forget(store: Store, keys: Tensor) -> None:
    rows = store.find(keys)
    store.remove(rows[rows != NO_ROW])
