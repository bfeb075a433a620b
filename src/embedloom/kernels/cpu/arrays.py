"""Small operations on int64 arrays, for which NumPy would need several calls."""

import numpy as np

from embedloom.kernels.cpu.hashing import mix64
from embedloom.kernels.cpu.jit import kernel
from embedloom.kernels.cpu.pointers import int64s
from embedloom.kernels.layout import BUCKET_BITS, NO_ROW


@kernel
def segmented_arange(lines: np.ndarray, out: int) -> None:
    """`lines` has a column for each segment: its first value, its step and its size."""
    for segment in range(lines.shape[1]):
        first, step, size = lines[0, segment], lines[1, segment], lines[2, segment]
        for i in range(size):
            int64s(out)[i] = first + step * i
        out += 8 * size


@kernel
def group_by_owner(
    bounds: np.ndarray,
    tables: np.ndarray,
    world: int,
    counts: np.ndarray,
    room: np.ndarray,
    keys: int,
    rows: int,
    order: int,
) -> None:
    """A counting sort. The last of `counts` is that of the keys that are left out."""
    last, size = len(counts) - 1, bounds[-1]
    labels, ends = room[:size], room[size:]
    counts[:] = 0
    for number, table in enumerate(tables):
        for i in range(bounds[number], bounds[number + 1]):
            bucket = np.int64(mix64(int64s(keys)[i]) >> np.uint64(64 - BUCKET_BITS))
            labels[i] = (bucket * world >> BUCKET_BITS) * (last // world) + table
            if table < 0 or (rows and int64s(rows)[i] == NO_ROW):
                labels[i] = last
            counts[labels[i]] += 1
    start = 0
    for label, count in enumerate(counts):
        ends[label] = start
        start += count
    for i, label in enumerate(labels):
        int64s(order)[ends[label]] = i
        ends[label] += 1


@kernel
def lay_out_segments(
    sizes: np.ndarray,
    dims: np.ndarray,
    trailer: bool,
    by_segment: np.ndarray,
    by_rank: np.ndarray,
    table_bounds: np.ndarray,
) -> None:
    """Fill in the arrays of `Segments`, in the order in which it names them."""
    world, tables = sizes.shape
    keys = floats = 0
    table_bounds[:] = 0
    for rank in range(world):
        first_key, first_float = keys, floats
        for table in range(tables):
            size, here, there = (
                max(sizes[rank, table], 0),
                rank * tables + table,
                table * world + rank,
            )
            by_segment[0, here], by_segment[1, here], by_segment[2, here] = keys, size, 4 * floats
            by_segment[3, there], by_segment[4, there] = keys, size
            table_bounds[table + 1] += size
            keys += size
            floats += size * dims[here]
        by_rank[0, rank], by_rank[1, rank] = keys - first_key, floats
        floats += trailer * (keys - first_key)
        by_rank[2, rank] = floats - first_float
    by_segment[0, -1] = keys
    for table in range(tables):
        table_bounds[table + 1] += table_bounds[table]
