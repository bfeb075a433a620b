"""The backward pass: sums the gradients of bags into one gradient per distinct key.

There are three strategies, by table, by row and by key. Each adds a key's terms in the order of
their positions, so all give the same bits.
"""

from typing import Any

import numpy as np

from embedloom.kernels.cpu.jit import helper
from embedloom.kernels.cpu.lanes import (
    PAIR,
    STRIP,
    WIDTH,
    by_dim,
    load,
    load_strip,
    store,
    store_sum,
    times,
)
from embedloom.kernels.cpu.pointers import AHEAD, prefetch, prefetch_bytes, rows_ahead
from embedloom.kernels.cpu.pooling import bag_range, share_of, weight_at
from embedloom.kernels.cpu.threads import parallel

_ONE = np.float32(1)


@helper
def _add(total: int, before: int, term: int, scale: Any, dim: int, coming: int) -> None:
    """`total = before + term * scale`, asking for the row at `coming` on the way.

    For a key's first term, `before` is a row of -0.0, which changes no bit and spares a branch.
    """
    for j in range(0, dim, PAIR):
        prefetch(coming + 4 * j)
        if j + PAIR <= dim:
            end = j + PAIR
            store(total, j, end, load(before, j, end) + load(term, j, end) * scale)
            k = j + WIDTH
            store(total, k, end, load(before, k, end) + load(term, k, end) * scale)
        else:
            for k in range(j, dim, WIDTH):
                store(total, k, dim, load(before, k, dim) + load(term, k, dim) * scale)


@by_dim
def _add_feature(
    width: int,
    feature: Any,
    vectors: int,
    sums: int,
    unseen: int,
    ids: np.ndarray,
    inverse: np.ndarray,
    nothing: int,
) -> int:
    """Keys are numbered as they appear, so `unseen` tells a first term. Returns its new value."""
    size, stride, last = 4 * feature.dim, feature.stride, len(inverse) - 1
    first_id, is_pooled, ahead = feature.first_id, feature.offsets != 0, rows_ahead(4 * width)
    for bag in range(feature.num_bags):
        prefetch_bytes(vectors + (bag + ahead) * stride, 4 * width)
        begin, end, share = first_id + bag, first_id + bag + 1, _ONE
        if is_pooled:
            begin, end = bag_range(feature, bag)
            share = share_of(feature, begin, end, ids)
        for i in range(begin, end):
            key, coming = inverse[np.uint64(i)], inverse[np.uint64(min(i + AHEAD, last))]
            total, scale = sums + size * key, weight_at(feature, i) * share
            before = nothing if key == unseen else total
            unseen = max(unseen, key + 1)
            _add(total, before, vectors + bag * stride, scale, width, sums + size * coming)
    return unseen


@helper
def _add_strips(
    width: int,
    feature: Any,
    vectors: int,
    sums: int,
    unseen: int,
    ids: np.ndarray,
    inverse: np.ndarray,
    nothing: int,
) -> int:
    """`_add_feature` for bags without weights, in whole strips. The term stays in registers."""
    size, stride, bags_ahead = 4 * feature.dim, feature.stride, rows_ahead(4 * width)
    for bag in range(feature.num_bags):
        prefetch_bytes(vectors + (bag + bags_ahead) * stride, 4 * width)
        begin, end = bag_range(feature, bag)
        share = share_of(feature, begin, end, ids)
        ahead, unseen_before = min(AHEAD, len(inverse) - end), unseen
        for offset in range(0, 4 * width, 4 * STRIP):
            term, unseen = times(load_strip(vectors + bag * stride + offset), share), unseen_before
            for i in range(begin, end):
                prefetch_bytes(sums + size * inverse[np.uint64(i + ahead)] + offset, 4 * STRIP)
                key = inverse[np.uint64(i)]
                total = sums + size * key + offset
                before = nothing if key == unseen else total
                unseen = max(unseen, key + 1)
                store_sum(total, before, term)
    return unseen


@parallel(grain=1)
def sum_by_table(
    _: int,
    task: int,
    __: int,
    parts: int,
    features: np.ndarray,
    first_features: np.ndarray,
    key_bounds: np.ndarray,
    outputs: np.ndarray,
    ids: np.ndarray,
    inverse: np.ndarray,
    nothing: int,
) -> None:
    """One thread walks a table's bags, for one of the `parts` into which its vectors are cut."""
    table, part = divmod(task, parts)
    unseen = key_bounds[table]
    for number in range(first_features[table], first_features[table + 1]):
        feature = features[number]
        pairs = (feature.dim + PAIR - 1) // PAIR
        start, stop = pairs * part // parts * PAIR, pairs * (part + 1) // parts * PAIR
        if start < stop:
            width, vectors = min(stop, feature.dim) - start, feature.vectors + 4 * start
            sums = outputs[table] + 4 * (start - feature.dim * key_bounds[table])
            if feature.offsets and not feature.weights and width % STRIP == 0:
                unseen = _add_strips(width, feature, vectors, sums, unseen, ids, inverse, nothing)
            else:
                unseen = _add_feature(width, feature, vectors, sums, unseen, ids, inverse, nothing)


@parallel(grain=1)
def sum_by_row(
    _: int,
    group: int,
    __: int,
    cuts: np.ndarray,
    features: np.ndarray,
    inverse: np.ndarray,
    unseen: np.ndarray,
    sums: int,
    nothing: int,
) -> None:
    """One thread walks a group of a matrix's columns, each with its own table, in memory's order.

    `unseen[group]` starts as each column's first key.
    """
    first, last = cuts[group], cuts[group + 1]
    height, dim = features[0].num_bags, features[0].dim
    size, next_keys = 4 * dim, unseen[group]
    ahead = min(max(4096 // (size * (last - first)), 1), 16)
    for row in range(height):
        coming = min(row + ahead, height - 1)
        for column in range(np.uint64(first), np.uint64(last)):
            feature = features[column]
            prefetch_bytes(sums + size * inverse[np.uint64(feature.first_id + coming)], size)
            key = inverse[np.uint64(feature.first_id + row)]
            total, term = sums + size * key, feature.vectors + row * feature.stride
            before = nothing if key == next_keys[column] else total
            next_keys[column] = max(next_keys[column], key + 1)
            _add(total, before, term, _ONE, dim, feature.vectors + coming * feature.stride)


@parallel(grain=64)
def sum_by_key(
    table: int,
    start: int,
    stop: int,
    key_bounds: np.ndarray,
    dims: np.ndarray,
    outputs: np.ndarray,
    starts: np.ndarray,
    positions: np.ndarray,
    sources: np.ndarray,
    scales: np.ndarray,
    nothing: int,
) -> None:
    """One thread gathers a key's terms. That is slower, but has work for any number of threads."""
    dim = dims[table]
    ahead, last = rows_ahead(4 * dim), len(positions) - 1
    for key in range(start, stop):
        total, before = outputs[table] + (key - key_bounds[table]) * dim * 4, nothing
        for k in range(starts[np.uint64(key)], starts[np.uint64(key + 1)]):
            position = np.uint64(positions[np.uint64(k)])
            coming = sources[np.uint64(positions[np.uint64(min(k + ahead, last))])]
            scale = scales[position] if len(scales) else _ONE
            _add(total, before, sources[position], scale, dim, coming)
            before = total


@parallel(grain=8192)
def trace_bags(
    number: int,
    start: int,
    stop: int,
    features: np.ndarray,
    bag_bounds: np.ndarray,
    ids: np.ndarray,
    sources: np.ndarray,
    scales: np.ndarray,
) -> None:
    """For each id, where its bag's gradient is and, if there is room, what it counts for."""
    feature = features[number]
    for bag in range(start - bag_bounds[number], stop - bag_bounds[number]):
        begin, end = feature.first_id + bag, feature.first_id + bag + 1
        if feature.offsets:
            begin, end = bag_range(feature, bag)
        for i in range(begin, end):
            sources[np.uint64(i)] = feature.vectors + bag * feature.stride
        if len(scales):
            share = share_of(feature, begin, end, ids)
            for i in range(begin, end):
                scales[np.uint64(i)] = weight_at(feature, i) * share
