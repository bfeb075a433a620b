"""Kernels for stored tables: sorting rows by bucket, and reading a mapped export."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from embedloom.kernels.cpu.hashing import mix64
from embedloom.kernels.cpu.jit import kernel
from embedloom.kernels.cpu.lanes import FLOATS, WIDTH, emit_load, lanes, repeat, store
from embedloom.kernels.cpu.pointers import instruction, int64s, prefetch, prefetch_bytes, rows_ahead
from embedloom.kernels.cpu.threads import parallel
from embedloom.kernels.layout import BUCKET_BITS

EXPORTED_TABLE = np.dtype(
    [
        ("directory", "i8"),  # an address, as are `keys` and `rows`
        ("keys", "i8"),
        ("rows", "i8"),
        ("num_keys", "i8"),
        ("row_bytes", "i8"),
        ("slot_shift", "u8"),  # from a hash to its slot
        ("block_shift", "i8"),  # from a slot to its block
        ("first_block", "i8"),  # among the blocks of all tables
    ]
)


@kernel
def count_buckets(keys: np.ndarray, sizes: np.ndarray) -> None:
    """Add the number of keys in each bucket to `sizes`."""
    for key in keys:
        sizes[mix64(key) >> np.uint64(64 - BUCKET_BITS)] += 1


@kernel
def sort_by_bucket(
    keys: np.ndarray, numbers: np.ndarray, first_bucket: int, cursors: np.ndarray, rows: np.ndarray
) -> None:
    """Counting sort: put each key's number in `rows` at its bucket's cursor, if that has one."""
    for i in range(len(keys)):
        bucket = np.int64(mix64(keys[i]) >> np.uint64(64 - BUCKET_BITS)) - first_bucket
        if 0 <= bucket < len(cursors):
            rows[cursors[bucket]] = numbers[i]
            cursors[bucket] += 1


@kernel
def hash_keys(keys: np.ndarray, hashes: np.ndarray) -> None:
    """Write each key's 64-bit hash to `hashes`."""
    for i in range(len(keys)):
        hashes[i] = mix64(keys[i])


@parallel(grain=512)
def find_exported(
    number: int,
    start: int,
    stop: int,
    tables: np.ndarray,
    keys: np.ndarray,
    checked: np.ndarray,
    default_row: int,
    found: np.ndarray,
) -> None:
    """The address of each key's row; or `~block`, if its block has not been checked yet.

    Each pass prefetches what the next one reads. Row numbers are clamped, so that no content of
    the file leads outside it.
    """
    table = tables[number]
    directory, stored, num_keys = int64s(table.directory), int64s(table.keys), table.num_keys
    for i in range(start, stop):
        found[i] = mix64(keys[i]) >> table.slot_shift
        prefetch(table.directory + 8 * found[i])
    for i in range(start, stop):
        prefetch(table.keys + 8 * directory[found[i]])
    for i in range(start, stop):
        slot, key, address = found[i], keys[i], default_row
        block = table.first_block + (slot >> table.block_shift)
        if checked[block]:
            for row in range(max(directory[slot], 0), min(directory[slot + 1], num_keys)):
                if stored[row] == key:
                    address = table.rows + row * table.row_bytes
        else:
            address = ~block
        found[i] = address


@instruction(lanes(types.int64, types.int64, types.int64))
def _load_int8(builder: Any, row: Any, start: Any, dim: Any) -> Any:
    values = emit_load(builder, ir.VectorType(ir.IntType(8), WIDTH), row, start, dim)
    end = builder.inttoptr(builder.add(row, dim), FLOATS.element.as_pointer())
    return builder.fmul(builder.sitofp(values, FLOATS), repeat(builder, builder.load(end, align=1)))


@parallel(grain=1024)
def expand_int8(
    segment: int,
    start: int,
    stop: int,
    bounds: np.ndarray,
    dims: np.ndarray,
    addresses: np.ndarray,
    targets: np.ndarray,
) -> None:
    """Write the rows of each segment of `addresses` to its target, as packed float32."""
    dim = dims[segment]
    ahead = rows_ahead(dim)
    for i in range(start, stop):
        coming = addresses[min(i + ahead, stop - 1)]
        prefetch_bytes(coming, dim)
        prefetch(coming + dim + 3)
        target = targets[segment] + 4 * dim * (i - bounds[segment])
        for j in range(0, dim, WIDTH):
            store(target, j, dim, _load_int8(addresses[i], j, dim))
