"""A store's rows in order of bucket, in memory that does not grow with the store."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from embedloom.kernels.cpu.hashing import mix64
from embedloom.kernels.cpu.jit import kernel
from embedloom.kernels.layout import BUCKET_BITS
from embedloom.tables import NUM_BUCKETS

PART_BYTES = 64 << 20
# So many row numbers are held at once. A larger store has its keys read once for each such batch.
BATCH_ROWS = 16 << 20
_SCAN_ROWS = 1 << 16


@dataclass(frozen=True)
class Cut:
    """The rows of one part, and how many of them each of its buckets has."""

    buckets: range
    sizes: np.ndarray
    rows: np.ndarray


def cut_by_bucket(
    read_keys: Callable[[int, int], Tensor],
    num_keys: int,
    buckets: range,
    row_bytes: int,
    chosen: np.ndarray | None = None,
) -> Iterator[list[Cut]]:
    """Batches of parts with every row, or those under the mask `chosen`. They share memory."""

    def scan() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, num_keys, _SCAN_ROWS):
            stop = min(start + _SCAN_ROWS, num_keys)
            taken = slice(None) if chosen is None else chosen[start:stop]
            yield read_keys(start, stop).cpu().numpy()[taken], np.arange(start, stop)[taken]

    sizes = np.zeros(NUM_BUCKETS, np.int64)
    for keys, _ in scan():
        _count(keys, sizes)
    starts = starts_of(sizes)
    if not starts[-1]:
        return
    assert starts[buckets.stop] - starts[buckets.start] == starts[-1], "a key is on the wrong rank"
    batches = list(runs_of(buckets, starts, BATCH_ROWS))
    longest = max(starts[batch.stop] - starts[batch.start] for batch in batches)
    rows = np.empty(longest, np.uint32 if num_keys < 2**32 else np.int64)
    for batch in batches:
        places = starts - starts[batch.start]
        cursors = places[batch.start : batch.stop].copy()
        for keys, numbers in scan():
            _place(keys, numbers, batch.start, cursors, rows)
        yield [
            Cut(run, sizes[run.start : run.stop], rows[places[run.start] : places[run.stop]])
            for run in runs_of(batch, starts, PART_BYTES // row_bytes)
        ]


def starts_of(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes)])


def runs_of(buckets: range, starts: np.ndarray, limit: int) -> Iterator[range]:
    """Split into runs of at most `limit` rows, but never split a bucket."""
    start = buckets.start
    while start < buckets.stop:
        fits = int(np.searchsorted(starts, starts[start] + limit, side="right")) - 1
        stop = min(max(fits, start + 1), buckets.stop)
        yield range(start, stop)
        start = stop


@kernel
def _count(keys: np.ndarray, sizes: np.ndarray) -> None:
    for key in keys:
        sizes[mix64(key) >> np.uint64(64 - BUCKET_BITS)] += 1


@kernel
def _place(
    keys: np.ndarray, numbers: np.ndarray, first_bucket: int, cursors: np.ndarray, rows: np.ndarray
) -> None:
    for i in range(len(keys)):
        bucket = np.int64(mix64(keys[i]) >> np.uint64(64 - BUCKET_BITS)) - first_bucket
        if 0 <= bucket < len(cursors):
            rows[cursors[bucket]] = numbers[i]
            cursors[bucket] += 1
