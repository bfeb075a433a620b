"""Kernels that look up a request's few ids in an export: one call, with no deduplication.

They give the bits that `pooling.read_bags` gives. If one needs a block that has not been checked,
it returns False, with `~block` in `scratch[1]`.
"""

from typing import Any

import numpy as np

from embedloom.kernels.cpu.hashing import mix64
from embedloom.kernels.cpu.jit import helper, kernel
from embedloom.kernels.cpu.lanes import WIDTH, splat, store
from embedloom.kernels.cpu.pointers import address_of, prefetch
from embedloom.kernels.cpu.rows import load_row
from embedloom.kernels.cpu.stored import find_in_layers, load_int8

INT8 = -1
"""The encoding of rows that end in their scale."""

FEATURE_FIELDS = COLUMN, CROSSED, DIM, ENCODING, DEFAULT_ROW, PLACE = range(6)
"""A feature is a row of int64: its column of the ids; the column whose hash is XORed into that, or
-1; its table's dim and encoding; the address that unknown keys read; and its place in an output."""


@helper
def _part(row: int, start: int, dim: int, encoding: int) -> Any:
    if encoding == INT8:
        return load_int8(row, start, dim)
    return load_row(row, start, dim, encoding)


@helper
def _all_found(found: np.ndarray, start: int, stop: int) -> bool:
    lowest = 0
    for i in range(start, stop):
        lowest = min(lowest, found[i])
        prefetch(found[i])
    return lowest == 0


@kernel
def read_ids(
    tables: np.ndarray, features: np.ndarray, ids: np.ndarray, scratch: np.ndarray, out: np.ndarray
) -> bool:
    """Write each feature's vectors to its place in the rows of `out`.

    `scratch` is int64 [2, features * rows].
    """
    rows, keys, found = len(ids), scratch[0], scratch[1]
    for number in range(len(features)):
        feature, first = features[number], number * rows
        for row in range(rows):
            keys[first + row] = ids[row, feature[COLUMN]]
            if feature[CROSSED] >= 0:
                keys[first + row] ^= np.int64(mix64(ids[row, feature[CROSSED]]))
        find_in_layers(tables[number], keys, first, first + rows, feature[DEFAULT_ROW], found)
    if not _all_found(found, 0, len(found)):
        return False
    for number in range(len(features)):
        dim, encoding = features[number, DIM], features[number, ENCODING]
        for row in range(rows):
            vector = address_of(out) + 4 * (row * out.shape[1] + features[number, PLACE])
            for j in range(0, dim, WIDTH):
                store(vector, j, dim, _part(found[number * rows + row], j, dim, encoding))
    return True


@kernel
def pool_list(
    tables: np.ndarray,
    features: np.ndarray,
    keys: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    scratch: np.ndarray,
    out: np.ndarray,
) -> bool:
    """Write one feature's mean vectors, or with weights their sums over the root of the length.

    If `out` has more rows than there are offsets, they repeat the first.
    """
    dim, encoding, found = features[0, DIM], features[0, ENCODING], scratch[1]
    find_in_layers(tables[0], keys, 0, len(keys), features[0, DEFAULT_ROW], found)
    if not _all_found(found, 0, len(keys)):
        return False
    first, stride = address_of(out) + 4 * features[0, PLACE], 4 * out.shape[1]
    for bag in range(len(offsets)):
        begin, is_last = offsets[bag], bag + 1 == len(offsets)
        end = len(keys) if is_last else offsets[bag + 1]
        scale = np.float32(1) / np.sqrt(np.float32(end - begin))
        for j in range(0, dim, WIDTH):
            total = splat(0.0)
            for i in range(begin, end):
                weight = weights[i] * scale if len(weights) else np.float32(1)
                total = total + _part(found[i], j, dim, encoding) * weight
            if end - begin > 1 and not len(weights):
                total = total / (end - begin)
            for row in range(bag, len(out) if is_last else bag + 1):
                store(first + row * stride, j, dim, total)
    return True
