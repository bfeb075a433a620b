"""What one rank holds of a table: its hash tables, gradients, clocks and statistics."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, fields
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from embedloom.errors import InputError
from embedloom.kernels.layout import STATS, TIME_BITS
from embedloom.tables.gradients import Gradient
from embedloom.tables.hash_table import HashTable
from embedloom.tables.lock import Lock

YEAR = 365 * 24 * 3600
LONGEST_GAP = 10 * YEAR
"""A longer jump in the data's times is a wrong date, and not time that has passed."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The settings that bound a table's size. They hold for the whole table, over all ranks."""

    admit_after: int = 1
    """A key gets a row when its count, this lookup included, reaches this."""
    click_weight: int = 0
    """What a click adds to the count, beyond the 1 of being shown."""
    max_waiting: int = 4_000_000
    """How many keys without a row are counted. Beyond it, the least recent are forgotten."""
    max_keys: int | None = None
    when_full: Literal["lru", "lfu", "error"] = "lru"
    ttl_steps: int | None = None
    ttl_seconds: int | None = None

    @cached_property
    def drops_keys(self) -> bool:
        """Whether a step may have to evict keys, or forget waiting ones."""
        return bool(self.admit_after > 1 or self.max_keys or self.ttl_steps or self.ttl_seconds)

    def __post_init__(self) -> None:
        for field in fields(self):
            value, least = getattr(self, field.name), 0 if field.name == "click_weight" else 1
            if field.name == "when_full" or (value is None and field.default is None):
                continue
            if not isinstance(value, int) or isinstance(value, bool) or value < least:
                raise InputError(f"{field.name} must be an integer from {least} up, not {value!r}")
        if self.when_full not in ("lru", "lfu", "error"):
            raise InputError(f"when_full must be lru, lfu or error, not {self.when_full!r}")
        if self.ttl_steps and self.ttl_seconds:
            raise InputError("a table has one clock: give ttl_steps or ttl_seconds, not both")


class _Total:
    """A field of `Stats`. It is kept in a record, to which kernels add."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, stats: Any, owner: type) -> int:
        return 0 if stats is None else int(stats._record[self._name][0])

    def __set__(self, stats: Any, value: int) -> None:
        stats._record[self._name] = value


@dataclass
class Stats:
    """This rank's running totals since the table was made. Add them up over the ranks."""

    train_ids: _Total = _Total()
    train_unknown: _Total = _Total()
    """Ids that had no row before their lookup."""
    eval_ids: _Total = _Total()
    eval_unknown: _Total = _Total()
    admitted: _Total = _Total()
    evicted: _Total = _Total()

    def __new__(cls, *_: int, **__: int) -> Self:
        stats: Any = super().__new__(cls)
        stats._record = np.zeros(1, STATS)
        return stats

    def __reduce__(self) -> tuple[Any, ...]:
        return Stats, astuple(self)

    @property
    def address(self) -> int:
        """That of its `STATS` record."""
        return int(vars(self)["_record"].ctypes.data)

    @property
    def hit_rate(self) -> float:
        """The share of ids in training that had a row already."""
        return 1 - self.train_unknown / max(self.train_ids, 1)


class BatchTimes(NamedTuple):
    """When the rows of the present batch happened, on the data's clock."""

    rows: Tensor | None
    """The time of each of this rank's rows, if they were given one by one."""
    earliest: int
    """Over all ranks."""


class TableState:
    """The part of a `Table` that table groups and backends work on. No method is collective.

    Attributes:
        store: The keys that have a row.
        waiting: With `admit_after` above 1, the counts of the keys that have none yet.
        totals: The statistics. Unlike `stats`, they may lack the last lookup on a GPU.
        is_timed: Whether the data's clock has been set.
        batch_times: What `set_time` said of the present batch, until the end of its step.
        counting: Whether its rows are counts of labels. What it collects in place of a gradient is
            added to them as it is: no optimizer's rule, rate, clipping or loss scale applies.
        is_local: False once the table is sharded.
        pending: The gradients of this rank's backward passes.
        delivered: On a sharded table, the gradients that have reached this rank as their owner.
        optimizers: Weak references to the optimizers that update the table.
        readers: Weak references to the lookups whose backward pass is still to come.
    """

    counting = False

    def __init__(self, name: str, store: HashTable, limits: Limits) -> None:
        self.name, self.dim, self.limits, self.store = name, store.dim, limits, store
        self.waiting = HashTable() if limits.admit_after > 1 else None
        self.totals, self.lock = Stats(), Lock()
        self._now = 0
        self.is_timed, self.is_local = False, True
        self.batch_times: BatchTimes | None = None
        self.pending: list[Gradient] = []
        self.delivered: list[Gradient] = []
        self.optimizers: set[weakref.ref[Any]] = set()
        self.readers: set[weakref.ref[Any]] = set()

    @property
    def stores(self) -> list[HashTable]:
        """`store`, and `waiting` if there is one."""
        return [self.store] if self.waiting is None else [self.store, self.waiting]

    @property
    def device(self) -> torch.device:
        """Where the index and the rows are."""
        return self.store.device

    @property
    def stats(self) -> Stats:
        """This rank's counts of ids, hits, admissions and evictions."""
        self.synchronize()
        return self.totals

    @stats.setter
    def stats(self, stats: Stats) -> None:
        for field in fields(stats):  # In place, since table groups hold `totals`.
            setattr(self.totals, field.name, getattr(stats, field.name))

    @property
    def clock(self) -> int:
        """The steps taken."""
        return int(self.store.header["steps"])

    @clock.setter
    def clock(self, steps: int) -> None:
        for store in self.stores:
            store.header["steps"] = steps
        self._stamp()

    @property
    def now(self) -> int:
        """The data's own time in seconds. `last_seen` holds it if `ttl_seconds` is set."""
        return self._now

    @now.setter
    def now(self, seconds: int) -> None:
        self._now, self.is_timed = seconds, True
        self._stamp()

    @property
    def present(self) -> int:
        """The time on the clock that `last_seen` uses: `now` with `ttl_seconds`, else `clock`."""
        return self._now if self.limits.ttl_seconds else self.clock

    def advance_time(self, seconds: int) -> None:
        """Move the data's clock on to this time, unless it is later already.

        Keys from before the first call, such as converted ones, count as seen at its time. A jump
        of more than `LONGEST_GAP` either way is followed, and every key keeps its age. So a whole
        batch of wrong dates evicts nothing, and the next batch puts the clock right.
        """
        jump = seconds - self._now
        if not self.is_timed:
            self.now = seconds
            self.mark_all_seen()
        elif abs(jump) > LONGEST_GAP + (self.limits.ttl_seconds or 0):
            self.now = seconds
            self._rewrite_times(lambda times: times.add_(jump).clamp_(0, (1 << TIME_BITS) - 1))
        elif jump > 0:
            self.now = seconds

    def restore_clocks(self, clock: int, now: int | None) -> None:
        """Set both clocks after loading rows. `now` is None if their `last_seen` counts steps."""
        self._now, self.is_timed, self.batch_times = now or 0, bool(now), None
        self.clock = clock
        if (now is None) == bool(self.limits.ttl_seconds):  # The other clock's times mean nothing.
            self.mark_all_seen()

    def mark_all_seen(self) -> None:
        """Set every key's `last_seen` to the present."""
        self._rewrite_times(lambda times: times.fill_(self.present))

    def _rewrite_times(self, rewrite: Callable[[Tensor], Tensor]) -> None:
        for store in self.stores:
            store.queues.clear()
            store.note_all_changed()
            column = store.columns["last_seen"]
            for rows in store.row_blocks():
                column.scatter(rows, rewrite(column.gather(rows)))

    def synchronize(self) -> None:
        """Wait for the lookups that are queued on a GPU, and do their deferred bookkeeping."""
        with self.lock:
            for store in self.stores:
                store.synchronize()

    def keys_in_flight(self) -> list[Tensor]:
        """Return the keys of each of the `readers`. They are not evicted."""
        lookups = [reader() for reader in list(self.readers)]
        return [lookup.keys_of(self) for lookup in lookups if lookup is not None]

    def discard_gradients(self) -> None:
        """Drop the gradients that wait for a step."""
        self.pending, self.delivered = [], []

    def clear(self) -> None:
        """Forget all of this rank's keys and gradients."""
        with self.lock:
            self.discard_gradients()
            for store in self.stores:
                store.clear()

    @contextlib.contextmanager
    def replacing(self) -> Iterator[None]:
        """Lock and clear the table, and put everything back if the block raises.

        Nothing is copied: the old rows keep their memory and disk space until the block ends.
        """
        with self.lock, contextlib.ExitStack() as stack:
            state, stats = dict(vars(self)), copy.copy(self.stats)
            for store in self.stores:
                stack.enter_context(store.replacing())
            self.discard_gradients()
            try:
                yield
            except BaseException:
                self.synchronize()
                vars(self).update(state)
                self.stats = stats
                raise

    def _stamp(self) -> None:
        for store in self.stores:
            store.header["now"] = self.present

    def __getstate__(self) -> dict[str, Any]:
        self.synchronize()
        passing = {"optimizers": None, "readers": None, "steps": self.clock}
        return vars(self) | passing | {"pending": [], "delivered": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, optimizers=set(), readers=set())
        self.clock = vars(self).pop("steps")
