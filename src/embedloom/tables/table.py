"""One embedding table: its store, its settings and the gradients that wait for a step."""

import operator
import os
import weakref
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from embedloom import kernels
from embedloom.errors import InputError
from embedloom.kernels.layout import NO_ROW
from embedloom.tables.buckets import owned_buckets, owners_of
from embedloom.tables.gradients import Gradient
from embedloom.tables.ids import as_keys
from embedloom.tables.initializers import Constant, Initializer, Normal
from embedloom.tables.limits import Limits
from embedloom.tables.lock import Lock
from embedloom.tables.log import Log
from embedloom.tables.ranks import Ranks
from embedloom.tables.stats import Stats
from embedloom.tables.store import ENCODINGS, Store
from embedloom.tables.tiered import TieredStore, Tiers

_DEFAULT_INIT = Normal()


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
        gpu_budget: int | None = None,
        device: str | torch.device | None = None,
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
        for option, budget in ("memory_budget", memory_budget), ("gpu_budget", gpu_budget):
            if budget is not None and (type(budget) is not int or budget < 1):
                raise InputError(f"table {name!r}: {option} is in bytes, not {budget!r}")
        self.name, self.dim, self.seed = name, int(dim), operator.index(seed)
        self.padding_idx = None if padding_idx is None else int(padding_idx)
        self.limits = Limits(**limits)
        row_seed = xxhash.xxh64_intdigest(name.encode(), seed=self.seed % 2**64)
        rows = self.dim, dtype, row_seed, init.draw(self.dim)
        tiers = Tiers(None if disk_folder is None else Path(disk_folder), memory_budget, gpu_budget)
        self.store = TieredStore(*rows, tiers) if memory_budget or gpu_budget else Store(*rows)
        self.waiting = Store() if self.limits.admit_after > 1 else None
        self.unsettled_stats = Stats()
        """On a GPU they lack the last lookup, but reading them makes nobody wait."""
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
            self.fallback = Table(
                dim, name=f"{name}.fallback", init=Constant(), dtype=dtype, device=device
            )
            self.fallback.is_fallback = True
        default = torch.get_default_device()
        self.move_to(device or (default if default.type in kernels.BACKENDS else "cpu"))

    def move_to(self, name: str | torch.device) -> None:
        """Move the rows, and the slots that optimizers have attached."""
        device = kernels.checked_device(name)
        with self.lock:
            for store in self.stores:
                if store.device != device:
                    store.move_to(device)
            self.pending = [gradient.to(device) for gradient in self.pending]
            self.delivered = [gradient.to(device) for gradient in self.delivered]
            self.anchor.data = self.anchor.to(device)

    def settle(self) -> None:
        """Catch up with what lookups on a GPU have done."""
        with self.lock:
            for store in self.stores:
                store.settle()

    @property
    def device(self) -> torch.device:
        return self.store.device

    @property
    def stats(self) -> Stats:
        self.settle()
        return self.unsettled_stats

    @stats.setter
    def stats(self, stats: Stats) -> None:
        self.unsettled_stats = stats

    @property
    def dtype(self) -> torch.dtype:
        return self.store.columns["weight"].dtype

    @property
    def num_keys(self) -> int:
        with self.lock:
            return len(self.store)

    @property
    def nbytes(self) -> int:
        """Rows, optimizer slots, counters and index, in the memory of the table's device."""
        with self.lock:
            return sum(store.nbytes for store in self.stores)

    @property
    def disk_bytes(self) -> int:
        log = self.store.log if isinstance(self.store, TieredStore) else None
        return log.nbytes if isinstance(log, Log) else 0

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
            return self.store.columns["key"].gather(torch.arange(self.num_keys, device=self.device))

    def contains(self, keys: Any) -> Tensor:
        """Whether each key has a row."""
        keys = as_keys(keys)
        with self.lock:
            asked = self.ranks.gather(keys.reshape(-1).cpu())
            found = self.ranks.sum((self.store.find(torch.cat(asked)) != NO_ROW).int())
        own = found.split([len(part) for part in asked])[self.ranks.rank]
        return own.to(keys.device, torch.bool).view(keys.shape)

    def assign(self, keys: Any, rows: Any) -> None:
        """Set the rows of these keys, adding the keys that are new. Of repeats, the last wins."""
        keys, rows = as_keys(keys), torch.as_tensor(rows).detach()
        if rows.shape != (*keys.shape, self.dim):
            raise InputError(
                f"table {self.name!r}: rows for keys of shape {tuple(keys.shape)} must have shape "
                f"{(*keys.shape, self.dim)}, not {tuple(rows.shape)}"
            )
        with self.lock:
            keys, rows = keys.to(self.device), rows.to(self.device, self.dtype)
            keys = torch.cat(self.ranks.gather(keys.reshape(-1)))
            rows = torch.cat(self.ranks.gather(rows.reshape(-1, self.dim)))
            distinct, inverse = keys.unique(return_inverse=True)
            last = torch.zeros_like(distinct).scatter_reduce_(
                0, inverse, torch.arange(len(keys), device=self.device), "amax"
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
            keys = torch.cat(self.ranks.gather(keys.reshape(-1).to(self.device))).unique()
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
        self.store.header["now"] = now = self._now if self.limits.ttl_seconds else self._clock
        if self.waiting is not None:
            self.waiting.header["now"] = now

    def __getstate__(self) -> dict[str, Any]:
        if self.ranks.world > 1:
            raise InputError(f"table {self.name!r} is sharded and cannot be copied: use el.save")
        self.settle()
        return self.__dict__ | {"pending": [], "delivered": [], "optimizers": None, "readers": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, optimizers=weakref.WeakSet(), readers=weakref.WeakSet())
        self._stamp()

    def __repr__(self) -> str:
        return f"Table({self.dim}, name={self.name!r}, num_keys={self.num_keys})"


def _forget(store: Store, keys: Tensor) -> None:
    rows = store.find(keys)
    store.remove(rows[rows != NO_ROW])
