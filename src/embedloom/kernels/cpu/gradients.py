"""The backward pass: sums the gradients of bags into one gradient per distinct key.

There are three strategies, by table, by row and by key. Each adds a key's terms in the order of
their positions, so all give the same bits.
"""

from typing import Any

import numpy as np

from embedloom.kernels.cpu.jit import helper, kernel
from embedloom.kernels.cpu.lanes import (
    PAIR,
    STRIP,
    WIDTH,
    line_of,
    load,
    load_like,
    store,
    store_whole,
    strip_of,
)
from embedloom.kernels.cpu.pointers import (
    AHEAD,
    LINE,
    address_of,
    choose,
    int32s,
    int64s,
    prefetch,
    prefetch_bytes,
    prefetch_far,
    prefetch_once,
    rows_ahead,
    stack_memory,
)
from embedloom.kernels.cpu.pooling import bag_range, share_of, weight_at
from embedloom.kernels.cpu.threads import Team, parallel, shared

Ids = tuple[Any, Any, int]
"""The id and the key's number at each position, and the last position."""

MOST_COLUMNS = 16
"""Those in a group of `sum_by_row`."""

_room_for_columns = stack_memory(8 * MOST_COLUMNS)
_ONE = np.float32(1)
_MINUS_ZEROS = np.full(STRIP, -0.0, np.float32)


@helper
def _so_far(total: int, is_first: bool) -> int:
    """What a term is added to. For a first one that is -0.0, which changes no bit."""
    return choose(is_first, address_of(_MINUS_ZEROS), total)


@helper
def _add(total: int, is_first: bool, term: int, scale: Any, dim: int, coming: int) -> None:
    """Add `term * scale` to `total`, asking for the row at `coming` on the way."""
    line, in_lines = line_of(0.0), dim - dim % PAIR
    for at in range(0, 4 * in_lines, 4 * PAIR):
        prefetch(coming + at)
        before = load_like(line, _so_far(total + at, is_first))
        store_whole(total + at, before + load_like(line, term + at) * scale)
    for j in range(in_lines, dim, WIDTH):
        prefetch(coming + 4 * j)
        rest = load(_so_far(total + 4 * j, is_first), 0, dim - j)
        store(total, j, dim, rest + load(term, j, dim) * scale)


@helper
def _add_feature(width: int, feature: Any, vectors: int, sums: int, unseen: int, ids: Ids) -> int:
    """Keys are numbered as they appear, so `unseen` tells a first term. Returns its new value."""
    size, stride, (_, inverse, last) = 4 * feature.dim, feature.stride, ids
    first_id, is_pooled, ahead = feature.first_id, feature.offsets != 0, rows_ahead(4 * width)
    for bag in range(feature.num_bags):
        prefetch_bytes(vectors + (bag + ahead) * stride, 4 * width)
        begin, end, share = first_id + bag, first_id + bag + 1, _ONE
        if is_pooled:
            begin, end = bag_range(feature, bag)
            share = share_of(feature, begin, end, ids[0])
        for i in range(begin, end):
            key, coming = inverse[i], sums + size * inverse[min(i + AHEAD, last)]
            scale = weight_at(feature, i) * share
            _add(sums + size * key, key == unseen, vectors + bag * stride, scale, width, coming)
            unseen = max(unseen, key + 1)
    return unseen


@helper
def _add_lines(feature: Any, vectors: int, sums: int, unseen: int, ids: Ids) -> int:
    """`_add_feature` for one cache line of vectors that each belong to one id."""
    size, stride, first_id, (_, inverse, last) = (
        4 * feature.dim,
        feature.stride,
        feature.first_id,
        ids,
    )
    line = line_of(0.0)
    for i in range(first_id, first_id + feature.num_bags):
        prefetch(vectors + AHEAD * stride)
        prefetch(sums + size * inverse[min(i + AHEAD, last)])
        key = inverse[i]
        total = sums + size * key
        store_whole(
            total, load_like(line, _so_far(total, key == unseen)) + load_like(line, vectors)
        )
        unseen, vectors = max(unseen, key + 1), vectors + stride
    return unseen


@helper
def _add_bags(
    like: Any, part: int, width: int, feature: Any, vectors: int, sums: int, unseen: int, ids: Ids
) -> int:
    """`_add_feature` for bags without weights. `part` values of a term stay in registers."""
    size, stride, (_, inverse, last) = 4 * feature.dim, feature.stride, ids
    bags_ahead = rows_ahead(4 * width)
    for bag in range(feature.num_bags):
        prefetch_bytes(vectors + (bag + bags_ahead) * stride, 4 * width)
        begin, end = bag_range(feature, bag)
        share = share_of(feature, begin, end, ids[0])
        ahead, unseen_before = min(AHEAD, last + 1 - end), unseen
        for offset in range(0, 4 * width, 4 * part):
            term, unseen = load_like(like, vectors + bag * stride + offset) * share, unseen_before
            for i in range(begin, end):
                prefetch_bytes(sums + size * inverse[i + ahead] + offset, 4 * part)
                key = inverse[i]
                total = sums + size * key + offset
                store_whole(total, load_like(like, _so_far(total, key == unseen)) + term)
                unseen = max(unseen, key + 1)
    return unseen


@shared(grain=1)
def _sum_table(
    _: int,
    task: int,
    __: int,
    parts: int,
    features: np.ndarray,
    first_features: np.ndarray,
    key_bounds: np.ndarray,
    starts: np.ndarray,
    result: int,
    ids: Ids,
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
            sums = result + 4 * (starts[table] + start - feature.dim * key_bounds[table])
            work = feature, vectors, sums, unseen, ids
            if width == PAIR and not feature.weights and not feature.offsets:
                unseen = _add_lines(*work)
            elif feature.weights or not feature.offsets or width % PAIR:
                unseen = _add_feature(width, *work)
            elif width % STRIP:
                unseen = _add_bags(line_of(0.0), PAIR, width, *work)
            else:
                unseen = _add_bags(strip_of(0.0), STRIP, width, *work)


@kernel
def sum_by_table(
    team: Team,
    features: np.ndarray,
    first_features: np.ndarray,
    id_bounds: np.ndarray,
    key_bounds: np.ndarray,
    starts: np.ndarray,
    result: int,
    ids: int,
    inverse: int,
) -> None:
    """Each table's sums go to its place in `starts`. `first_features` is room for this kernel."""
    tables, number = len(id_bounds) - 1, 0
    for table in range(tables + 1):
        while number < len(features) and features[number].first_id < id_bounds[table]:
            number += 1
        first_features[table] = number
    parts, numbered = -(-team[1] // tables), (int64s(ids), int32s(inverse), id_bounds[tables] - 1)
    work = parts, features, first_features, key_bounds, starts, result, numbered
    _sum_table(team, (0, parts * tables), *work)


@kernel
def lay_out_sums(key_bounds: np.ndarray, dims: np.ndarray, starts: np.ndarray) -> int:
    """Find where each table's first sum starts among all values, and return how many there are."""
    size = 0
    for table in range(len(dims)):
        starts[table] = size
        size += (key_bounds[table + 1] - key_bounds[table]) * dims[table]
    return size


@helper
def _add_columns(dim: int, features: np.ndarray, inverse: Any, unseen: Any, sums: int) -> None:
    size, height, strip = 4 * dim, features[0].num_bags, strip_of(0.0)
    ahead, in_strips = min(max(4096 // (size * len(features)), 1), 16), dim - dim % STRIP
    for row in range(height):
        far = min(row + 2 * ahead, height - 1)
        for column in range(len(features)):
            feature = features[column]
            key, term = inverse[feature.first_id + row], feature.vectors + row * feature.stride
            is_first, unseen[column] = key == unseen[column], max(unseen[column], key + 1)
            total, next_total = sums + size * key, sums + size * inverse[feature.first_id + far]
            next_term = term + ahead * feature.stride
            for at in range(0, 4 * in_strips, 4 * STRIP):
                for line in range(0, 4 * STRIP, LINE):
                    prefetch_far(next_total + at + line)
                    prefetch_once(next_term + at + line)
                before = load_like(strip, _so_far(total + at, is_first))
                store_whole(total + at, before + load_like(strip, term + at))
            if in_strips < dim:
                at = 4 * in_strips
                prefetch_bytes(next_total + at, size - at)
                _add(total + at, is_first, term + at, _ONE, dim - in_strips, next_term + at)


@parallel(grain=1)
def sum_by_row(
    _: int,
    group: int,
    __: int,
    groups: int,
    features: np.ndarray,
    key_bounds: np.ndarray,
    inverse: int,
    sums: int,
) -> None:
    """One thread walks some columns of a matrix, each with its own table, in memory's order."""
    first, last = len(features) * group // groups, len(features) * (group + 1) // groups
    unseen = int64s(_room_for_columns())
    for column in range(first, last):
        unseen[column - first] = key_bounds[column]
    _add_columns(features[0].dim, features[first:last], int32s(inverse), unseen, sums)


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
) -> None:
    """One thread gathers a key's terms. That is slower, but has work for any number of threads."""
    dim = dims[table]
    ahead, last = rows_ahead(4 * dim), len(positions) - 1
    for key in range(start, stop):
        total, first = outputs[table] + (key - key_bounds[table]) * dim * 4, starts[np.uint64(key)]
        for k in range(first, starts[np.uint64(key + 1)]):
            position = np.uint64(positions[np.uint64(k)])
            coming = sources[np.uint64(positions[np.uint64(min(k + ahead, last))])]
            scale = scales[position] if len(scales) else _ONE
            _add(total, k == first, sources[position], scale, dim, coming)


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
