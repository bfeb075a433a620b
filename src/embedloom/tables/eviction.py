"""Holds tables to their limits, at the end of each step and over all ranks."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from embedloom.errors import InputError
from embedloom.kernels.plans import bounds_of
from embedloom.kernels.transfers import send
from embedloom.tables import stores
from embedloom.tables.ranks import Ranks
from embedloom.tables.table import Table
from embedloom.tables.victims import Candidates, Demand, find_candidates, take


class TableFullError(InputError):
    """A table with `when_full="error"` has more than `max_keys` keys."""


def end_step(tables: Sequence[Table]) -> None:
    try:
        for group in _limited(tables):
            _enforce(group, expire=True)
    finally:
        for table in tables:
            table.clock += 1


def trim(tables: Sequence[Table]) -> None:
    """Hold tables to `max_keys` and `max_waiting` between steps. Collective on sharded tables."""
    for group in _limited(tables):
        _drop_queues(group)
        _enforce(group, expire=False)
        _drop_queues(group)  # They assume that the clock is about to move.


def _limited(tables: Sequence[Table]) -> list[list[Table]]:
    groups: dict[tuple[Ranks | None, torch.device], list[Table]] = {}
    for table in tables:
        if table.limits.drops_keys:
            ranks = None if table.is_local else table.ranks
            groups.setdefault((ranks, table.device), []).append(table)
    return list(groups.values())


def _enforce(tables: list[Table], expire: bool) -> None:
    ranks = tables[0].ranks
    stores.settle([store for table in tables for store in table.stores])
    in_flight = _keys_in_flight(tables, ranks)
    demands = [_demand(table, keys) for table, keys in zip(tables, in_flight, strict=True)]
    # A queue made while keys are spared lacks them, and one made before does not spare them.
    unsure = [table for table, keys in zip(tables, in_flight, strict=True) if keys is not None]
    _drop_queues(unsure)
    try:
        if expire:
            _expire(tables, demands)
        _trim(tables, demands, ranks)
    finally:
        _drop_queues(unsure)


def _drop_queues(tables: list[Table]) -> None:
    for table in tables:
        for part in table.stores:
            part.queues.clear()


def _keys_in_flight(tables: list[Table], ranks: Ranks) -> list[Tensor | None]:
    """The keys of lookups whose backward pass is still to come, on any rank."""
    own = [[r.keys_of(table) for r in table.readers] if table.readers else [] for table in tables]
    counts = _sum_over(ranks, [len(parts) for parts in own])
    none = torch.empty(0, dtype=torch.int64, device=tables[0].device)
    return [
        torch.cat(ranks.gather(torch.cat([none, *parts]))) if count else None
        for parts, count in zip(own, counts, strict=True)
    ]


def _sum_over(ranks: Ranks, numbers: list[Any]) -> list[Any]:
    return numbers if ranks.world == 1 else ranks.sum(torch.tensor(numbers, device="cpu")).tolist()


def _demand(table: Table, spared: Tensor | None) -> Demand:
    if table.padding_idx is not None:
        padding = send(np.array([table.padding_idx]), table.device)
        spared = padding if spared is None else torch.cat([spared, padding])
    next_time = table.now if table.limits.ttl_seconds else table.clock + 1
    return Demand(table.store, False, next_time, table.limits.admit_after, spared)


def _expire(tables: list[Table], demands: list[Demand]) -> None:
    expiring = []
    for table, demand in zip(tables, demands, strict=True):
        limits = table.limits
        if limits.ttl_seconds and not table.is_timed:
            warnings.warn(
                f"table {table.name!r} has ttl_seconds, but no time: call embedloom.set_time",
                stacklevel=1,
            )
        if ttl := limits.ttl_steps or limits.ttl_seconds:
            now = table.now if limits.ttl_seconds else table.clock
            expiring.append((table, replace(demand, highest_score=now - ttl)))
    if expiring:
        found = find_candidates([demand for _, demand in expiring])
        _remove(expiring, found, [len(candidates.rows) for candidates in found])


def _trim(tables: list[Table], demands: list[Demand], ranks: Ranks) -> None:
    sizes = _sum_over(ranks, [[len(table.store), len(table.waiting or ())] for table in tables])
    crowded, full = [], []
    for table, demand, (num_keys, num_waiting) in zip(tables, demands, sizes, strict=True):
        limits = table.limits
        if limits.max_keys and num_keys > limits.max_keys:
            if limits.when_full == "error":
                full.append(f"table {table.name!r} has {num_keys:,} keys, over {limits.max_keys:,}")
            else:
                demand.by_count, demand.wanted = (
                    limits.when_full == "lfu",
                    num_keys - limits.max_keys,
                )
                crowded.append((table, demand))
        if table.waiting is not None and num_waiting > limits.max_waiting:
            # Counts are cheap to lose, so an eighth goes at once and most steps do nothing.
            wanted = num_waiting - limits.max_waiting + limits.max_waiting // 8
            crowded.append((table, Demand(table.waiting, False, demand.next_time, 1, None, wanted)))
    if crowded:
        found = find_candidates([demand for _, demand in crowded])
        shares = _own_shares(found, [demand.wanted for _, demand in crowded], ranks)
        _remove(crowded, found, shares)
    if full:
        raise TableFullError(f"{full[0]}: raise max_keys, or set when_full to 'lru' or 'lfu'")


def _own_shares(found: list[Candidates], wanted: list[int], ranks: Ranks) -> list[int]:
    """How many of this rank's candidates are among the lowest of all ranks', for each store."""
    if ranks.world == 1:
        return [len(candidates.rows) for candidates in found]
    rankings = [candidates.ranking() for candidates in found]
    own = torch.cat([functional.pad(part, (1, 0), value=n) for n, part in enumerate(rankings)])
    parts = ranks.gather(own)
    is_own = torch.cat([torch.full_like(p[:, 0], r == ranks.rank) for r, p in enumerate(parts)])
    everyone = torch.column_stack([torch.cat(parts), is_own])
    for column in 2, 1, 0:
        everyone = everyone[everyone[:, column].argsort(stable=True)]
    numbers, limits = everyone[:, 0].contiguous(), send(np.array(wanted), own.device)
    places = torch.arange(len(numbers), device=own.device) - torch.searchsorted(numbers, numbers)
    is_lowest = places < limits[numbers]
    return torch.zeros_like(limits).index_add_(0, numbers, everyone[:, 3] * is_lowest).tolist()


def _remove(
    demands: list[tuple[Table, Demand]], found: list[Candidates], counts: list[int]
) -> None:
    stores.remove([demand.store for _, demand in demands], take(found, counts), bounds_of(counts))
    for (table, demand), count in zip(demands, counts, strict=True):
        if demand.store is table.store:
            table.stats.evicted += count
