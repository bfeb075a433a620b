"""Samples of the rows that a run has learned from, which show when new data has them again.

A sample holds the rows with the smallest hashes, so two samples pick the same rows wherever those
are stored. Each is one uint64: the hash of its values, that of its labels, and how often it occurs.
"""

import base64
import math
from typing import Any

import numpy as np

from embedloom.data import Batch, Dataset
from embedloom.distributed.collectives import world
from embedloom.errors import InputError

_KEY_SHIFT, _LABEL_SHIFT, _LABELS, _COUNT = map(np.uint64, (16, 2, 0x3FFF, 3))
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_COMPARED_ROWS = 1 << 18
# The sample from n commands ago keeps one nth of these.
_STORED_ROWS = 4096
_STORED_SAMPLES = 64
_LEAST_MATCHES = 8
# Different events with equal values differ in their labels more than this part of what any two do.
_LABEL_CHANGES = 0.1


def with_new_rows(record: dict[str, Any], data: Dataset, step: int) -> dict[str, Any]:
    """Return the record of samples with one of new data first. Collective.

    Args:
        record: What this function returned for the data before, or an empty dict.
        data: All of the new rows, those to be held out too.
        step: The steps that the run has taken.

    Raises:
        InputError: The data has rows that the run has learned from, or a bad one.
    """
    columns = record.get("columns", [])
    earlier = [sample for sample in record.get("samples", []) if sample["step"] < step]
    if not earlier or not set(columns) <= set(data.event_columns):
        columns, earlier = data.event_columns, []
    # Any rows serve to be remembered, but all must be read to find the remembered ones.
    rows, timed = _sample(data, columns, None if earlier else _COMPARED_ROWS)
    stored = [np.frombuffer(base64.b64decode(sample["rows"]), "<u8") for sample in earlier]
    repeated = [
        (sample["step"], share)
        for sample, old in zip(earlier, stored, strict=True)
        if (share := _repeated_share(old, rows, timed))
    ]
    if repeated:
        first, share = repeated[-1]
        raise InputError(
            f"the new data overlaps what the run has learned: it repeats about {share:.0%} of the "
            f"rows that were begun at step {first:,}, and the run's counts of labels would give "
            "those away. Give only the rows that are new, or train a new run on all of them"
        )
    steps = [step, *(sample["step"] for sample in earlier)]
    samples = [
        {"step": at, "rows": base64.b64encode(own[: _STORED_ROWS // age].tobytes()).decode()}
        for age, (at, own) in enumerate(zip(steps, [rows, *stored], strict=True), 1)
    ]
    return {"columns": columns, "samples": samples[:_STORED_SAMPLES]}


def _sample(data: Dataset, columns: list[str], most_rows: int | None) -> tuple[np.ndarray, bool]:
    """The data's sample, and whether a clock that is finer than hours tells its events apart."""
    batches = data.scan(columns, most_rows)

    def own_sample() -> tuple[np.ndarray, bool]:
        parts, waiting, limit, timed = [np.empty(0, np.uint64)], 0, ~np.uint64(0), False
        for batch in batches:
            timed |= batch.times is not None and bool((batch.times.numpy() % 3600).any())
            rows = _entries(batch)
            parts.append(rows[rows >> _KEY_SHIFT <= limit])
            if (waiting := waiting + len(parts[-1])) > _COMPARED_ROWS:
                parts, waiting = [_merged(parts)], 0
                if len(parts[0]) == _COMPARED_ROWS:
                    limit = parts[0][-1] >> _KEY_SHIFT
        return _merged(parts), timed

    samples, timed = zip(*world().run_and_gather(own_sample), strict=True)
    return _merged(list(samples)), any(timed)


def _entries(batch: Batch) -> np.ndarray:
    assert batch.labels is not None
    values = [batch.ids.numpy(), batch.numbers.numpy().view(np.int32)]
    if batch.times is not None:
        values.append(batch.times.numpy()[:, None])
    labels = _hashes([batch.labels.numpy().reshape(len(batch), -1).view(np.int32)]) & _LABELS
    return _hashes(values) >> _KEY_SHIFT << _KEY_SHIFT | labels << _LABEL_SHIFT | np.uint64(1)


def _hashes(grids: list[np.ndarray]) -> np.ndarray:
    hashes = np.full(len(grids[0]), _GOLDEN)
    for column in (column for grid in grids for column in grid.T):
        hashes += column.astype(np.uint64)
        for _ in range(2):
            hashes *= _GOLDEN
            hashes ^= hashes >> np.uint64(32)
    return hashes


def _merged(samples: list[np.ndarray]) -> np.ndarray:
    """One sample of them all, which does not depend on how the rows were divided."""
    rows = np.sort(np.concatenate(samples))
    firsts = np.flatnonzero(np.diff(rows >> _KEY_SHIFT, prepend=~np.uint64(0)))
    counts = np.minimum(np.add.reduceat(rows & _COUNT, firsts), _COUNT)
    return (rows[firsts] & ~_COUNT | counts)[:_COMPARED_ROWS]


def _repeated_share(old: np.ndarray, new: np.ndarray, timed: bool) -> float:
    """The share of the old rows that are among the new ones, or 0 if chance explains them.

    Of the values that occur twice in all, say `a` are twice among the old rows and `b` twice among
    the new. If the rows are different events, at most `2 * sqrt(a * b)` are expected to be once
    in each, whatever their two distributions are (by the Cauchy-Schwarz inequality).
    """
    if not len(old) or not len(new):
        return 0.0
    last = min(old[-1], new[-1]) >> _KEY_SHIFT
    old, new = (rows[rows >> _KEY_SHIFT <= last] for rows in (old, new))
    _, in_old, in_new = np.intersect1d(old >> _KEY_SHIFT, new >> _KEY_SHIFT, True, True)
    roots = [
        math.sqrt(np.count_nonzero(np.delete(rows, shared) & _COUNT == 2))
        for rows, shared in ((old, in_old), (new, in_new))
    ]
    once = (old[in_old] & _COUNT == 1) & (new[in_new] & _COUNT == 1)
    before, after = old[in_old[once]], new[in_new[once]]
    # The root of a count has a deviation of a half.
    if len(before) <= 3 * (roots[0] + 1.5) * (roots[1] + 1.5) + _LEAST_MATCHES:
        return 0.0
    chance = 2 * roots[0] * roots[1]
    if not timed:
        # A log with one row a day for each user and item repeats its values, but not its labels.
        _, counts = np.unique(before >> _LABEL_SHIFT & _LABELS, return_counts=True)
        differing = 1 - np.square(counts / len(before)).sum()
        by_chance, beyond = differing * chance, differing * (len(before) - chance)
        allowed = by_chance + 3 * math.sqrt(by_chance) + _LABEL_CHANGES * beyond
        if beyond < _LEAST_MATCHES or np.count_nonzero(before != after) > allowed:
            return 0.0
    return max(0.01, len(in_old) / len(old))
