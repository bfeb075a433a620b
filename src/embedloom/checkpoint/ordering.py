"""A store's rows in order of bucket, in memory that does not grow with the store."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from embedloom.kernels.cpu.hashing import BUCKET_BITS, mix64
from embedloom.kernels.cpu.jit import kernel
from embedloom.tables import NUM_BUCKETS, Column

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
    keys: Column, num_keys: int, buckets: range, row_bytes: int
) -> Iterator[list[Cut]]:
    """Batches of parts that together hold every row. Each batch reuses the last one's memory."""
    if not num_keys:
        return
    sizes = np.zeros(NUM_BUCKETS, np.int64)
    for _, chunk in _scan(keys, num_keys):
        _count(chunk, sizes)
    starts = np.concatenate([[0], np.cumsum(sizes)])
    assert starts[buckets.stop] - starts[buckets.start] == num_keys, "a key is on the wrong rank"
    batches = list(_runs(buckets, starts, BATCH_ROWS))
    longest = max(starts[batch.stop] - starts[batch.start] for batch in batches)
    rows = np.empty(longest, np.uint32 if num_keys < 2**32 else np.int64)
    for batch in batches:
        places = starts - starts[batch.start]
        cursors = places[batch.start : batch.stop].copy()
        for first_row, chunk in _scan(keys, num_keys):
            _place(chunk, first_row, batch.start, cursors, rows)
        yield [
            Cut(run, sizes[run.start : run.stop], rows[places[run.start] : places[run.stop]])
            for run in _runs(batch, starts, PART_BYTES // row_bytes)
        ]


def _runs(buckets: range, starts: np.ndarray, limit: int) -> Iterator[range]:
    """Split into runs of at most `limit` rows, but never split a bucket."""
    start = buckets.start
    while start < buckets.stop:
        fits = int(np.searchsorted(starts, starts[start] + limit, side="right")) - 1
        stop = min(max(fits, start + 1), buckets.stop)
        yield range(start, stop)
        start = stop


def _scan(keys: Column, num_keys: int) -> Iterator[tuple[int, np.ndarray]]:
    for start in range(0, num_keys, _SCAN_ROWS):
        yield start, keys.read(start, min(start + _SCAN_ROWS, num_keys)).cpu().numpy()


@kernel
def _count(keys: np.ndarray, sizes: np.ndarray) -> None:
    for key in keys:
        sizes[mix64(key) >> np.uint64(64 - BUCKET_BITS)] += 1


@kernel
def _place(
    keys: np.ndarray, first_row: int, first_bucket: int, cursors: np.ndarray, rows: np.ndarray
) -> None:
    for i in range(len(keys)):
        bucket = np.int64(mix64(keys[i]) >> np.uint64(64 - BUCKET_BITS)) - first_bucket
        if 0 <= bucket < len(cursors):
            rows[cursors[bucket]] = first_row + i
            cursors[bucket] += 1
