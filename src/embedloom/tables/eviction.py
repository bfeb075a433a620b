"""Eviction: holds tables to their limits at the end of each step, over all ranks.

Keys leave in order of (score, key hash), where the score is `last_seen`, or for LFU the count and
then `last_seen`. A local table on the CPU that is small, or must lose many keys, is simply scanned.

Elsewhere, one scan caches the lowest-scoring eighth of the keys as candidates for many steps.
Scores only rise, so a candidate whose score has changed is skipped. The queue is used only below
the lowest score that a later lookup could give. Rows that are dated in the past can give lower
ones, so their keys are listed beside the queue as late keys.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from embedloom import kernels
from embedloom.errors import InputError
from embedloom.kernels import layout, records
from embedloom.kernels.cpu import ops as cpu_ops
from embedloom.kernels.plans import lengths_to_offsets
from embedloom.kernels.transfers import send
from embedloom.tables.backend import Backend
from embedloom.tables.hash_table import HashTable, HashTables
from embedloom.tables.table import Table

_NEVER = np.iinfo(np.int64).max
_SHARE_QUEUED = 8
_FEWEST_QUEUED = _MOST_LATE_KEYS = 16384
_MOST_LATE_LOOKUPS = 64
_MOST_SCANNED = 64
"""Scanning this many rows costs about as much as taking one key through a queue."""
_SITUATION, _READERS = attrgetter("is_local", "store.device"), attrgetter("readers")


class TableFullError(InputError):
    """A table with `when_full="error"` has more than `max_keys` keys."""


class EvictionQueue:
    """The lowest-scoring keys of a hash table at the time of a scan, in order of eviction."""

    def __init__(self, keys: Tensor, scores: Tensor) -> None:
        self.keys, self.scores, self.start = keys, scores, 0
        self.complete_below = -_NEVER
        """Every key with a lower score is in the queue or in `late`, now and after any lookups."""
        self.late: list[Tensor] = []
        self.late_before = -_NEVER
        """A key that is seen at an earlier time is late."""
        levels, counts = scores.unique_consecutive(return_counts=True)
        self.levels, self._ends = levels.cpu().numpy(), lengths_to_offsets(counts.cpu().numpy())

    def note_lookup(self, keys: Tensor, earliest: int) -> None:
        """List the keys of a lookup as late, if its earliest time calls for it."""
        if earliest < self.late_before:
            self.late.append(keys)
            if len(self.late) > _MOST_LATE_LOOKUPS:
                self.invalidate()

    def invalidate(self) -> None:
        """Have the next request make a new scan."""
        self.complete_below = self.late_before = -_NEVER
        self.late = []

    def stop_after(self, score: int) -> int:
        """Return the place after the last key with at most this score."""
        return max(int(self._ends[self.levels.searchsorted(score, "right")]), self.start)


@dataclass(slots=True)
class EvictionRequest:
    """Asks for a hash table's `wanted` lowest keys, or if that is 0, all up to `highest_score`."""

    store: HashTable
    by_count: bool
    next_time: int
    """The earliest time that a later lookup gives a key that is not late."""
    least_count: int
    """The lowest count that a key can enter with."""
    spared: Tensor | None
    wanted: int = 0
    highest_score: int = _NEVER - 1


@dataclass(slots=True)
class EvictionCandidates:
    """The answer to a request: rows in order of eviction, and their places in the queue or -1."""

    request: EvictionRequest
    queue: EvictionQueue
    rows: Tensor
    places: Tensor

    def __len__(self) -> int:
        return self.rows.numel()

    def first(self, count: int) -> "EvictionCandidates":
        """Return only the first `count` of them."""
        if count == len(self):
            return self
        return replace(self, rows=self.rows[:count], places=self.places[:count])

    def ranking(self) -> Tensor:
        """Return (score, key hash) for each, to compare with other ranks' candidates."""
        keys = self.request.store.columns["key"].gather(self.rows)
        hashes = kernels.on(self.rows.device).hash_keys(keys)
        return torch.stack([_scores(self.request, self.rows), hashes ^ ~_NEVER], dim=1)


class Evictor:
    """Holds an optimizer's tables to their limits. It is made once, and used at every step."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables = [table for table in tables if table.limits.drops_keys]
        self._expiring = [t for t in tables if t.limits.ttl_steps or t.limits.ttl_seconds]
        self._may_raise = any(table.limits.when_full == "error" for table in tables)
        stores, limits, stats = [], [], []
        for table in tables:
            own, padding = table.limits, table.padding_idx
            if own.max_keys and own.when_full != "error":
                order = own.when_full == "lfu", padding is not None, padding or 0
                stores.append(table.store)
                limits.append((table.store.address, *[min(own.max_keys, _NEVER)] * 2, *order))
                stats.append(table.totals.address)
            if table.waiting is not None:
                most = min(own.max_waiting, _NEVER)
                stores.append(table.waiting)
                limits.append((table.waiting.address, most, _waiting_kept(most), False, False, 0))
                stats.append(0)
        self._stores, self._limits = HashTables(stores), np.array(limits, layout.LIMIT)
        self._stats = np.array(stats, np.int64)

    def end_step(self) -> None:
        """Evict expired keys, and then those over a size limit. Collective on sharded tables.

        Raises:
            TableFullError: If a table with `when_full="error"` is over its limit.
        """
        tables = self._tables
        if not tables:
            return
        if set(map(_SITUATION, tables)) != {(True, kernels.CPU)} or any(map(_READERS, tables)):
            for group in _limited(tables):
                _enforce(group, expire=True)
            return
        _expire(self._expiring, [None] * len(self._expiring))
        rows, bounds, is_left = cpu_ops.find_victims(self._limits, _MOST_SCANNED, _FEWEST_QUEUED)
        self._stores.remove(rows, bounds)
        records.count_evicted(self._stats, bounds)
        if is_left or self._may_raise:
            _trim(tables, [None] * len(tables), tables[0].backend)


def _waiting_kept(max_waiting: int) -> int:
    """Counts are cheap to lose, so an eighth goes at once and most steps do nothing."""
    return max_waiting - max_waiting // 8


def trim(tables: Sequence[Table]) -> None:
    """Hold tables to `max_keys` and `max_waiting` between steps. Collective on sharded tables."""
    for group in _limited(tables):
        _drop_queues(group)
        _enforce(group, expire=False)
        _drop_queues(group)  # They assume that the clock is about to move.


def evict_surplus(table: Table, count: int) -> None:
    """Evict the `count` keys of this rank that `when_full` ranks lowest. It takes a full scan."""
    request = _request(table, None, wanted=count)
    _drop_queues([table])
    found = find_candidates([request])
    _remove([(table, request)], found, [len(found[0])])
    _drop_queues([table])


def _limited(tables: Sequence[Table]) -> list[list[Table]]:
    groups: dict[tuple[Backend | None, torch.device], list[Table]] = {}
    for table in tables:
        if table.limits.drops_keys:
            backend = None if table.is_local else table.backend
            groups.setdefault((backend, table.device), []).append(table)
    return list(groups.values())


def _enforce(tables: list[Table], expire: bool) -> None:
    backend = tables[0].backend
    in_flight = _keys_in_flight(tables, backend)
    # Keys in flight are spared for this step only, so queues cannot be shared with other steps.
    unsure = [table for table, keys in zip(tables, in_flight, strict=True) if keys is not None]
    _drop_queues(unsure)
    try:
        if expire:
            _expire(tables, in_flight)
        _trim(tables, in_flight, backend)
    finally:
        _drop_queues(unsure)


def _drop_queues(tables: list[Table]) -> None:
    for table in tables:
        for part in table.stores:
            part.queues.clear()


def _keys_in_flight(tables: list[Table], backend: Backend) -> list[Tensor | None]:
    """The keys of lookups whose backward pass is still to come, on any rank."""
    own = [table.keys_in_flight() if table.readers else [] for table in tables]
    counts = _sum_over(backend, list(map(len, own)))
    if not any(counts):
        return [None] * len(tables)
    none = torch.empty(0, dtype=torch.int64, device=tables[0].device)
    return [
        torch.cat(backend.all_gather(torch.cat([none, *parts]))) if count else None
        for parts, count in zip(own, counts, strict=True)
    ]


def _sum_over(backend: Backend, numbers: list[Any]) -> list[Any]:
    return (
        numbers
        if backend.world == 1
        else backend.all_reduce(torch.tensor(numbers, device="cpu")).tolist()
    )


def _request(
    table: Table, spared: Tensor | None, *, wanted: int = 0, highest_score: int = _NEVER - 1
) -> EvictionRequest:
    """Ask for the `wanted` keys that `when_full` ranks lowest, or for those that have expired."""
    if table.padding_idx is not None:
        padding = send(np.array([table.padding_idx]), table.device)
        spared = padding if spared is None else torch.cat([spared, padding])
    by_count, least = wanted > 0 and table.limits.when_full == "lfu", table.limits.admit_after
    return EvictionRequest(
        table.store, by_count, _next_time(table), least, spared, wanted, highest_score
    )


def _next_time(table: Table) -> int:
    return table.now if table.limits.ttl_seconds else table.clock + 1


def _expire(tables: list[Table], in_flight: list[Tensor | None]) -> None:
    expiring = []
    for table, spared in zip(tables, in_flight, strict=True):
        limits = table.limits
        if limits.ttl_seconds and not table.is_timed:
            warnings.warn(
                f"table {table.name!r} has ttl_seconds, but no time: call embedloom.set_time",
                stacklevel=1,
            )
        if ttl := limits.ttl_steps or limits.ttl_seconds:
            expiring.append((table, _request(table, spared, highest_score=table.present - ttl)))
    if expiring:
        found = find_candidates([request for _, request in expiring])
        _remove(expiring, found, [len(candidates) for candidates in found])


def _trim(tables: list[Table], in_flight: list[Tensor | None], backend: Backend) -> None:
    sizes = _sum_over(
        backend, [[len(t.store), 0 if t.waiting is None else len(t.waiting)] for t in tables]
    )
    crowded, full = [], []
    for table, spared, (num_keys, num_waiting) in zip(tables, in_flight, sizes, strict=True):
        limits = table.limits
        if limits.max_keys and num_keys > limits.max_keys:
            if limits.when_full == "error":
                full.append(f"table {table.name!r} has {num_keys:,} keys, over {limits.max_keys:,}")
            else:
                crowded.append((table, _request(table, spared, wanted=num_keys - limits.max_keys)))
        if table.waiting is not None and num_waiting > limits.max_waiting:
            wanted = num_waiting - _waiting_kept(limits.max_waiting)
            crowded.append(
                (table, EvictionRequest(table.waiting, False, _next_time(table), 1, None, wanted))
            )
    if crowded:
        found = find_candidates([request for _, request in crowded])
        shares = _own_shares(found, [request.wanted for _, request in crowded], backend)
        _remove(crowded, found, shares)
    if full:
        raise TableFullError(f"{full[0]}: raise max_keys, or set when_full to 'lru' or 'lfu'")


def _own_shares(found: list[EvictionCandidates], wanted: list[int], backend: Backend) -> list[int]:
    """For each request, count this rank's candidates that are among the lowest of all ranks."""
    if backend.world == 1:
        return [len(candidates) for candidates in found]
    rankings = [candidates.ranking() for candidates in found]
    own = torch.cat([functional.pad(part, (1, 0), value=n) for n, part in enumerate(rankings)])
    parts = backend.all_gather(own)
    is_own = torch.cat([torch.full_like(p[:, 0], r == backend.rank) for r, p in enumerate(parts)])
    everyone = torch.column_stack([torch.cat(parts), is_own])
    for column in 2, 1, 0:
        everyone = everyone[everyone[:, column].argsort(stable=True)]
    numbers, limits = everyone[:, 0].contiguous(), send(np.array(wanted), own.device)
    places = torch.arange(len(numbers), device=own.device) - torch.searchsorted(numbers, numbers)
    is_lowest = places < limits[numbers]
    return torch.zeros_like(limits).index_add_(0, numbers, everyone[:, 3] * is_lowest).tolist()


def _remove(
    requests: list[tuple[Table, EvictionRequest]],
    found: list[EvictionCandidates],
    counts: list[int],
) -> None:
    stores = HashTables([request.store for _, request in requests])
    stores.remove(_take(found, counts), lengths_to_offsets(counts))
    for (table, request), count in zip(requests, counts, strict=True):
        if request.store is table.store:
            table.totals.evicted += count


def find_candidates(requests: Sequence[EvictionRequest]) -> list[EvictionCandidates]:
    """Answer requests on one device, scanning a hash table only if its queue is not enough."""
    for request in requests:
        request.store.synchronize()
    queues = [request.store.queues.get(request.by_count) or _empty(request) for request in requests]
    found = _walk(requests, queues, [queue.complete_below - 1 for queue in queues])
    for number, (request, queue) in enumerate(zip(requests, queues, strict=True)):
        if queue.late:
            found[number] = _with_late_keys(found[number])
        enough = 0 < request.wanted == len(found[number])
        if not enough and queue.complete_below <= request.highest_score:
            fresh = request.store.queues[request.by_count] = _scan(request)
            found[number] = _walk([request], [fresh], [_NEVER])[0]
    return found


def _take(found: Sequence[EvictionCandidates], counts: Sequence[int]) -> Tensor:
    """Pop the first `count` candidates of each queue, and return their rows end to end."""
    taken = [part.first(count) for part, count in zip(found, counts, strict=True) if count]
    if not taken:
        return found[0].rows[:0]
    places = torch.cat([part.places for part in taken]).cpu().numpy()
    lasts = np.maximum.reduceat(places, lengths_to_offsets(list(map(len, taken)))[:-1])
    for part, last in zip(taken, lasts.tolist(), strict=True):
        part.queue.start = max(part.queue.start, last + 1)
    return torch.cat([part.rows for part in taken])


def _empty(request: EvictionRequest) -> EvictionQueue:
    none = torch.empty(0, dtype=torch.int64, device=request.store.device)
    return EvictionQueue(none, none)


def _walk(
    requests: Sequence[EvictionRequest], queues: list[EvictionQueue], limits: list[int]
) -> list[EvictionCandidates]:
    walks = []
    for request, queue, limit in zip(requests, queues, limits, strict=True):
        stop = queue.stop_after(min(limit, request.highest_score))
        wanted = min(request.wanted or _NEVER, stop - queue.start)
        addresses = request.store.address, queue.keys.data_ptr(), queue.scores.data_ptr()
        walks.append((*addresses, queue.start, stop, request.by_count, wanted))
    device = requests[0].store.device
    taken = kernels.on(device).take_candidates(np.array(walks, layout.QUEUE), device)
    return [
        EvictionCandidates(r, q, *part) for r, q, part in zip(requests, queues, taken, strict=True)
    ]


def _with_late_keys(found: EvictionCandidates) -> EvictionCandidates:
    """Merge the queue's late keys into its candidates, and forget those that no longer matter."""
    request, queue, store = found.request, found.queue, found.request.store
    keys = torch.cat(queue.late).unique()
    if request.spared is not None:
        keys = keys[~torch.isin(keys, request.spared)]
    rows = store.find(keys)
    rows = rows[rows != layout.NO_ROW]
    scores = _scores(request, rows)
    low = scores < queue.complete_below
    due = rows[low & (scores <= request.highest_score) & ~torch.isin(rows, found.rows)]
    staying = rows[low if request.wanted else low & (scores > request.highest_score)]
    if len(staying) > _MOST_LATE_KEYS:
        queue.invalidate()
        return found.first(0)
    queue.late = [store.columns["key"].gather(staying)] if len(staying) else []

    rows, places = torch.cat([found.rows, due]), torch.cat([found.places, torch.full_like(due, -1)])
    ops, keys = kernels.on(store.device), store.columns["key"].gather(rows)
    order = ops.order_victims(_scores(request, rows), keys)[: request.wanted or None]
    return replace(found, rows=rows[order], places=places[order])


def _scores(request: EvictionRequest, rows: Tensor) -> Tensor:
    """What the kernel `score_rows` gives, for chosen rows."""
    scores = request.store.columns["last_seen"].gather(rows)
    if request.by_count:
        counts = request.store.columns["count"].gather(rows)
        scores += counts.clamp_(max=layout.MOST_COUNTED) << layout.TIME_BITS
    return scores


def _scan(request: EvictionRequest) -> EvictionQueue:
    store, ops = request.store, kernels.on(request.store.device)
    scores = ops.score_rows(store.address, len(store), request.by_count, store.device)
    if request.spared is not None:
        spared = store.find(request.spared.to(store.device))
        scores.index_fill_(0, spared[spared != layout.NO_ROW], _NEVER)

    size = max(len(store) // _SHARE_QUEUED, 2 * request.wanted, _FEWEST_QUEUED)
    cutoff = ops.nth_lowest(scores, size) if size < len(store) else _NEVER
    cutoff = min(cutoff if request.wanted else max(cutoff, request.highest_score), _NEVER - 1)
    low = ops.select(scores <= cutoff, np.array([0, len(store)]))
    rows = low.places[: low.known_bounds.get()[1]]
    keys, scores = store.columns["key"].gather(rows), scores.index_select(0, rows)
    order = ops.order_victims(scores, keys)
    queue = EvictionQueue(keys.index_select(0, order), scores.index_select(0, order))

    later = request.next_time
    if request.by_count:
        lowest = int(queue.levels[0]) if len(rows) else 0
        later += min(request.least_count, (lowest >> layout.TIME_BITS) + 1) << layout.TIME_BITS
    queue.complete_below = min(cutoff + 1, later)
    queue.late_before = request.next_time if request.by_count else queue.complete_below
    return queue
