"""Scores rows for eviction, and checks that cached eviction candidates are still valid."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from embedloom.kernels import layout
from embedloom.kernels.cuda.arrays import segmented_arange, select
from embedloom.kernels.cuda.hashing import hash_keys
from embedloom.kernels.cuda.index import probe
from embedloom.kernels.cuda.launching import (
    COUNT,
    LAST_SEEN,
    NO_ROW,
    STORE_WORDS,
    block_of,
    constant,
    entries_of,
    field,
    grid_for,
    headers_at,
    int64s,
    kernel,
    launch,
    segment_of,
    words_in,
)
from embedloom.kernels.plans import lengths_to_offsets

_WORDS = words_in(layout.QUEUE)
_KEYS, _SCORES = field(layout.QUEUE, "keys"), field(layout.QUEUE, "scores")
_START, _BY_COUNT = field(layout.QUEUE, "start"), field(layout.QUEUE, "by_count")
_MOST_COUNTED, _TIME_BITS = tl.constexpr(layout.MOST_COUNTED), tl.constexpr(layout.TIME_BITS)


@triton.jit
def _scores(store: tl.tensor, rows: tl.tensor, active: tl.tensor, by_count: tl.tensor) -> tl.tensor:
    entries = entries_of(store, rows, active)
    counts = tl.load(entries + COUNT, mask=active & (by_count != 0), other=0)
    last_seen = tl.load(entries + LAST_SEEN, mask=active, other=0)
    return last_seen + (tl.minimum(counts, _MOST_COUNTED) << _TIME_BITS)


def score_rows(store: int, size: int, by_count: bool, device: torch.device) -> Tensor:
    scores = torch.empty(size, dtype=torch.int64, device=device)
    header = constant(headers_at([store]), device)
    launch(_score_rows, device, grid_for(size), header, size, int(by_count), scores)
    return scores


@kernel
def _score_rows(store: tl.tensor, size: tl.int64, by_count: tl.int64, scores: tl.tensor) -> None:
    rows, active = block_of(size)
    tl.store(scores + rows, _scores(store, rows, active, by_count), mask=active)


def nth_lowest(scores: Tensor, number: int) -> int:
    # `kthvalue` would give all the work to one multiprocessor.
    return int(scores.topk(number + 1, largest=False, sorted=False).values.max())


def order_victims(scores: Tensor, keys: Tensor) -> Tensor:
    order = (hash_keys(keys) ^ -(2**63)).argsort()  # In their order as unsigned numbers.
    return order[scores[order].argsort(stable=True)]


def take_candidates(queues: np.ndarray, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """Check a window of each queue all at once, and a larger one if too few keys in it hold."""
    records = constant(headers_at(queues["store"]), device), constant(queues, device)
    wanted, lengths = queues["wanted"], queues["stop"] - queues["start"]
    sizes = np.minimum(2 * wanted, lengths)
    while True:
        bounds = lengths_to_offsets(sizes)
        rows = torch.empty(int(bounds[-1]), dtype=torch.int64, device=device)
        launch(_check_queues, device, grid_for(sizes), *records, constant(bounds, device), rows)
        holding = select(rows != layout.NO_ROW, bounds)
        found = holding.known_bounds.get()
        taken = np.minimum(np.diff(found), wanted)
        if ((taken == wanted) | (sizes == lengths)).all():
            break
        sizes = np.minimum(4 * sizes, lengths)
    at = holding.places[segmented_arange(found[:-1], 1, taken, device)]
    places = at + segmented_arange(queues["start"] - bounds[:-1], 0, taken, device)
    return list(zip(rows[at].split(taken.tolist()), places.split(taken.tolist()), strict=True))


@kernel
def _check_queues(stores: tl.tensor, queues: tl.tensor, bounds: tl.tensor, rows: tl.tensor) -> None:
    """The row of each queued key, or -1 if it has left or has another score by now."""
    store, queue = stores + tl.program_id(1) * STORE_WORDS, queues + tl.program_id(1) * _WORDS
    first, size = segment_of(bounds)
    i, active = block_of(size)
    places = tl.load(queue + _START) + i
    keys = tl.load(int64s(tl.load(queue + _KEYS)) + places, mask=active, other=0)
    queued = tl.load(int64s(tl.load(queue + _SCORES)) + places, mask=active, other=0)
    found = probe(store, keys, active)
    holds = _scores(store, found, found != NO_ROW, tl.load(queue + _BY_COUNT)) == queued
    tl.store(rows + first + i, tl.where(holds, found, NO_ROW), mask=active)
