"""What a lookup asks of its tables' backend: counts, times, and rows for keys that have none."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from embedloom.kernels.layout import NO_ROW
from embedloom.kernels.plans import NO_COUNTS, KeySet, Plan, offsets_to_lengths
from embedloom.kernels.transfers import send
from embedloom.nn.requests import Request
from embedloom.tables import FetchedRows, owners_of


def fetch_rows(
    request: Request, plan: Plan, counting: bool = False, clicks: Tensor | None = None
) -> FetchedRows:
    """Get the rows of a request's distinct keys now. The arguments are those of `Fetch`."""
    fetch = Fetch(request, plan, counting, clicks)
    return fetch.finish(request.layout.tables[0].backend.fetch(fetch.group, fetch.wanted))


class Fetch:
    """The keys that a request needs, and how the backend's rows for them become the request's.

    A fallback row is key 0 of a table of its own, so it is sharded, updated and saved like any row.

    Args:
        request: The lookup's ids.
        plan: Their distinct keys.
        counting: Whether the keys are counted, and may be admitted.
        clicks: One value per sample. Where it is not 0, the sample's ids count `click_weight` more.

    Attributes:
        group: The tables to ask, with their fallbacks.
        wanted: The keys to ask for.
    """

    def __init__(
        self, request: Request, plan: Plan, counting: bool, clicks: Tensor | None = None
    ) -> None:
        layout, keys = request.layout, plan.distinct
        self._layout, self._padding = layout, _padding_mask(request, keys)
        counts = _counts(request, plan, clicks, self._padding) if counting else NO_COUNTS
        times = _times(request, plan) if counting and layout.group.timed else None
        self.group = layout.group
        self.wanted = KeySet(keys.keys, counts, keys.bounds, keys.by_owner, times, keys.route)
        if fallbacks := layout.fallbacks:
            self.group = layout.group_with_fallbacks
            uses = offsets_to_lengths(plan.id_bounds)[list(fallbacks)]
            self.wanted = _with_key_zero(self.wanted, uses)
            if times is not None:
                steps = send(np.array([table.clock for table in fallbacks.values()]), times.device)
                self.wanted.times = torch.cat([times, steps])

    def finish(self, rows: FetchedRows) -> FetchedRows:
        """Turn the rows of `wanted` into those of the plan's keys."""
        if self._layout.fallbacks:
            rows = self._with_fallbacks(rows)
        if self._padding is not None:
            rows.numbers.masked_fill_(self._padding, NO_ROW)
            rows.known.masked_fill_(self._padding, True)
        return rows

    def _with_fallbacks(self, rows: FetchedRows) -> FetchedRows:
        """Point the keys that have no row at their table's fallback row."""
        bounds, num_tables = self.wanted.bounds.tolist(), len(self._layout.tables)
        size, addresses, masks = bounds[num_tables], rows.addresses, {}
        rowless = rows.numbers[:size] == NO_ROW
        if self._padding is not None:
            rowless &= ~self._padding
        for place, number in enumerate(self._layout.fallbacks, size):
            own = slice(bounds[number], bounds[number + 1])
            masks[number] = rowless[own]
            addresses[own] = torch.where(rowless[own], addresses[place], addresses[own])
        return replace(
            rows,
            addresses=addresses[:size],
            encodings=rows.encodings[:num_tables],
            numbers=rows.numbers[:size],
            versions=rows.versions[:num_tables],
            known=rows.known[:size],
            fallback_masks=masks,
        )


def _counts(request: Request, plan: Plan, clicks: Tensor | None, padding: Tensor | None) -> Tensor:
    counts = plan.distinct.counts
    if clicks is not None:
        weights = np.array([table.limits.click_weight for table in request.layout.tables])
        per_id = request.ops.segmented_arange(
            weights, 0, offsets_to_lengths(plan.id_bounds), request.device
        )
        clicked = request.per_id(clicks.to(request.device) != 0)
        counts = counts.index_add(0, plan.inverse, per_id * clicked)
    return counts if padding is None else counts.masked_fill(padding, 0)


def _times(request: Request, plan: Plan) -> Tensor:
    """When each distinct key was seen: with `ttl_seconds`, at the latest time of its own rows."""
    group, bounds, device = request.layout.group, plan.distinct.bounds, request.device
    times, latest = group.present_times(bounds, device), None
    for number, table in group.timed.items():
        if table.batch_times is None or table.batch_times.rows is None:
            continue
        if latest is None:  # `set_time` gives all tables the same rows' times.
            per_id = request.per_id(send(table.batch_times.rows, device), default=table.now)
            latest = torch.zeros_like(times).scatter_reduce_(0, plan.inverse.long(), per_id, "amax")
        own = slice(*bounds[number : number + 2].tolist())
        times[own] = latest[own]
    return times


def _padding_mask(request: Request, keys: KeySet) -> Tensor | None:
    """Which of the distinct keys are their table's padding key, if any table has one."""
    if not request.layout.has_padding:
        return None
    mask = torch.zeros_like(keys.keys, dtype=torch.bool)
    for number, table in enumerate(request.layout.tables):
        if table.padding_idx is not None:
            own = slice(*keys.bounds[number : number + 2].tolist())
            torch.eq(keys.keys[own], table.padding_idx, out=mask[own])
    return mask


def _with_key_zero(wanted: KeySet, counts: np.ndarray) -> KeySet:
    """Add a table to the set for each count, with key 0 alone."""
    keys = torch.cat([wanted.keys, wanted.keys.new_zeros(len(counts))])
    bounds = np.append(wanted.bounds, len(wanted.keys) + 1 + np.arange(len(counts)))
    by_owner, all_counts = wanted.by_owner, wanted.counts
    if len(all_counts):
        all_counts = torch.cat([all_counts, send(counts, keys.device)])
    if by_owner is not None:
        by_owner = np.pad(by_owner, [(0, 0), (0, len(counts))])
        owner = int(owners_of(torch.tensor(0, device="cpu"), len(by_owner)))
        by_owner[owner, -len(counts) :] = 1
    return KeySet(keys, all_counts, bounds, by_owner)
