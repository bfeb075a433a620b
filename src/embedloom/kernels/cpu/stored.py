"""Kernels for stored tables: sorting rows by bucket, and reading a mapped export."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from embedloom.kernels.cpu.hashing import mix64
from embedloom.kernels.cpu.jit import helper, kernel
from embedloom.kernels.cpu.lanes import FLOATS, WIDTH, emit_load, lanes, repeat, store
from embedloom.kernels.cpu.pointers import instruction, int64s, prefetch, prefetch_bytes, rows_ahead
from embedloom.kernels.cpu.threads import parallel
from embedloom.kernels.layout import BUCKET_BITS

EXPORTED_TABLE = np.dtype(
    [
        ("directory", "i8"),  # an address, as are `keys` and `rows`
        ("keys", "i8"),
        ("rows", "i8"),  # 0 in a layer of removed keys
        ("num_keys", "i8"),
        ("row_bytes", "i8"),
        ("slot_shift", "u8"),  # from a hash to its slot
        ("block_shift", "i8"),  # from a slot to its block
        ("first_block", "i8"),  # among the blocks of all tables and layers
        ("checked", "i8"),  # the address of an int64 for each of its blocks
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
    default_row: int,
    found: np.ndarray,
) -> None:
    """The address of each key's row; or `~block`, if its block has not been checked yet.

    `tables` has a row of layers for each table, the newest first.
    """
    find_in_layers(tables[number], keys, start, stop, default_row, found)


@helper
def find_in_layers(
    layers: np.ndarray, keys: np.ndarray, start: int, stop: int, default_row: int, found: np.ndarray
) -> None:
    """Each pass prefetches what the next one reads.

    Row numbers are clamped, so that no content of a file leads outside it.
    """
    for i in range(start, stop):
        found[i] = 0
    for depth in range(len(layers)):
        layer = layers[depth]
        if not layer.directory:
            continue
        directory, stored, num_keys = int64s(layer.directory), int64s(layer.keys), layer.num_keys
        for i in range(start, stop):
            prefetch(layer.directory + 8 * np.int64(mix64(keys[i]) >> layer.slot_shift))
        for i in range(start, stop):
            prefetch(layer.keys + 8 * directory[mix64(keys[i]) >> layer.slot_shift])
        for i in range(start, stop):
            if found[i]:
                continue
            slot = np.int64(mix64(keys[i]) >> layer.slot_shift)
            if not int64s(layer.checked)[slot >> layer.block_shift]:
                found[i] = ~(layer.first_block + (slot >> layer.block_shift))
                continue
            for row in range(max(directory[slot], 0), min(directory[slot + 1], num_keys)):
                if stored[row] == keys[i]:
                    found[i] = layer.rows + row * layer.row_bytes if layer.rows else default_row
    for i in range(start, stop):
        if not found[i]:
            found[i] = default_row


@instruction(lanes(types.int64, types.int64, types.int64))
def load_int8(builder: Any, row: Any, start: Any, dim: Any) -> Any:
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
            store(target, j, dim, load_int8(addresses[i], j, dim))
