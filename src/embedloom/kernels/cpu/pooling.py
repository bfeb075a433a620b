"""The forward pass: from the rows of the distinct keys to one vector per bag.

A feature is a `FEATURE` record. Positions count among all ids of the lookup. Kernels take the
addresses of tensors, and pass pointers to their helpers.
"""

from typing import Any

import numpy as np

from embedloom.kernels.cpu.jit import helper, kernel
from embedloom.kernels.cpu.lanes import (
    PAIR,
    STRIP,
    WIDTH,
    by_dim,
    finish_streaming,
    line_of,
    load,
    load_like,
    splat,
    store,
    store_whole,
    stream,
    strip_of,
    total,
)
from embedloom.kernels.cpu.pointers import (
    AHEAD,
    BURST,
    LINE,
    float32s,
    int32s,
    int64s,
    prefetch,
    prefetch_bytes,
    rows_ahead,
)
from embedloom.kernels.cpu.rows import element_bytes, load_line, load_row
from embedloom.kernels.cpu.threads import Team, parallel, shared
from embedloom.kernels.layout import FLOAT32

CACHE_BYTES = 8 << 20
"""An output larger than this is written past the cache, which it would only flush."""

Rows = tuple[Any, Any, int]
"""Each position's key, the address of each key's row, and the last position."""


@helper
def bag_range(feature: Any, bag: int) -> tuple[int, int]:
    offsets = int64s(feature.offsets)
    end = offsets[bag + 1] if bag + 1 < feature.num_bags else feature.num_ids
    return feature.first_id + offsets[bag], feature.first_id + end


@helper
def is_padding(feature: Any, key: int) -> bool:
    return feature.padded != 0 and key == feature.padding_key


@helper
def weight_at(feature: Any, position: int) -> Any:
    if feature.weights:
        return float32s(feature.weights)[position - feature.first_id]
    return np.float32(1)


@helper
def divisor(feature: Any, begin: int, end: int, ids: Any) -> int:
    """What the sum of a bag is divided by."""
    if not feature.mean:
        return 1
    members = end - begin
    if feature.padded:
        for i in range(begin, end):
            members -= ids[i] == feature.padding_key
    return max(members, 1)


@helper
def share_of(feature: Any, begin: int, end: int, ids: Any) -> Any:
    """How much of a bag's gradient each of its ids gets, before any weight."""
    return np.float32(1 / divisor(feature, begin, end, ids)) if feature.mean else np.float32(1)


@kernel
def check_offsets(features: np.ndarray, faulty: np.ndarray) -> None:
    """Mark the features whose offsets are invalid, before any other kernel trusts them."""
    for number in range(len(features)):
        feature = features[number]
        offsets, size = int64s(feature.offsets), feature.num_bags + feature.closed
        faulty[number] = False
        if feature.offsets and size:
            last = offsets[size - 1]
            wrong = last != feature.num_ids if feature.closed else last > feature.num_ids
            for i in range(1, size):
                wrong |= offsets[i] < offsets[i - 1]
            faulty[number] = wrong or offsets[0] != 0


@helper
def _row_at(position: int, rows: Rows) -> int:
    return rows[1][rows[0][position]]


@helper
def _write(address: int, vector: Any, bypass: bool) -> None:
    if bypass:
        stream(address, vector)
    else:
        store_whole(address, vector)


@by_dim
def _copy_lines(dim: int, feature: Any, first: int, last: int, rows: Rows, bypass: bool) -> None:
    """`_copy_bags` for vectors of whole cache lines, which can be written past the cache."""
    vectors, stride, first_id = feature.vectors, feature.stride, feature.first_id
    encoding, final = feature.encoding, rows[2]
    for bag in range(first, last):
        if dim > PAIR and bag % BURST == 0:
            far = first_id + bag + AHEAD + BURST
            for i in range(far, min(far + BURST, final)):
                prefetch(_row_at(i, rows))
        coming = _row_at(min(first_id + bag + AHEAD, final), rows)
        row, vector = _row_at(first_id + bag, rows), vectors + bag * stride
        for j in range(0, dim, PAIR):
            prefetch(coming + element_bytes(encoding) * j)
            _write(vector + 4 * j, load_line(row, j, encoding), bypass)


@helper
def _copy_bags(feature: Any, first: int, last: int, rows: Rows) -> None:
    vectors, stride, first_id = feature.vectors, feature.stride, feature.first_id
    dim, encoding = feature.dim, feature.encoding
    size = dim * element_bytes(encoding)
    for bag in range(first, last):
        prefetch_bytes(_row_at(min(first_id + bag + AHEAD, rows[2]), rows), size)
        row, vector = _row_at(first_id + bag, rows), vectors + bag * stride
        for j in range(0, dim, WIDTH):
            store(vector, j, dim, load_row(row, j, dim, encoding))


@helper
def _sum_rows(sums: Any, size: int, offset: int, begin: int, end: int, rows: Rows) -> Any:
    """Add to `sums` the `size` bytes at `offset` of the rows of a bag."""
    ahead = min(AHEAD, rows[2] + 1 - end)
    for i in range(begin, end):
        prefetch_bytes(_row_at(i + ahead, rows) + offset, size)
        sums = sums + load_like(sums, _row_at(i, rows) + offset)
    return sums


@helper
def _pool_bags(feature: Any, first: int, last: int, ids: Any, rows: Rows, bypass: bool) -> None:
    """A bag is summed in registers, one strip or cache line of its vector at a time."""
    dim, encoding = feature.dim, feature.encoding
    is_plain = encoding == FLOAT32 and not feature.weights and not feature.padded
    in_strips, in_lines = (dim - dim % STRIP, dim - dim % PAIR) if is_plain else (0, 0)
    for bag in range(first, last):
        vector = feature.vectors + bag * feature.stride
        begin, end = bag_range(feature, bag)
        ahead, members = min(AHEAD, rows[2] + 1 - end), divisor(feature, begin, end, ids)
        for j in range(0, in_strips, STRIP):
            strip = _sum_rows(strip_of(0.0), 4 * STRIP, 4 * j, begin, end, rows)
            _write(vector + 4 * j, strip / members if members > 1 else strip, bypass)
        for j in range(in_strips, in_lines, PAIR):
            line = _sum_rows(line_of(0.0), LINE, 4 * j, begin, end, rows)
            _write(vector + 4 * j, line / members if members > 1 else line, bypass)
        for j in range(in_lines, dim, PAIR):
            low = high = splat(0.0)
            for i in range(begin, end):
                prefetch(_row_at(i + ahead, rows) + element_bytes(encoding) * j)
                if not is_padding(feature, ids[i]):
                    row, weight = _row_at(i, rows), weight_at(feature, i)
                    low = low + load_row(row, j, dim, encoding) * weight
                    if j + WIDTH < dim:
                        high = high + load_row(row, j + WIDTH, dim, encoding) * weight
            if members > 1:
                low, high = low / members, high / members
            store(vector, j, dim, low)
            if j + WIDTH < dim:
                store(vector, j + WIDTH, dim, high)


@shared(grain=1024)
def _read_bags(
    number: int,
    start: int,
    stop: int,
    features: np.ndarray,
    bag_bounds: np.ndarray,
    ids: Any,
    rows: Rows,
    is_large: bool,
) -> None:
    feature = features[number]
    first, last = start - bag_bounds[number], stop - bag_bounds[number]
    in_lines = (feature.vectors | feature.stride | 4 * feature.dim) % LINE == 0
    if feature.offsets:
        _pool_bags(feature, first, last, ids, rows, is_large and in_lines)
    elif in_lines:
        _copy_lines(feature.dim, feature, first, last, rows, is_large)
    else:
        _copy_bags(feature, first, last, rows)
    if is_large:
        finish_streaming()


@kernel
def read_bags(
    team: Team, features: np.ndarray, bounds: np.ndarray, ids: int, inverse: int, addresses: int
) -> None:
    """Write each bag's vector. `bounds` is room for the bounds of the features' bags."""
    size = num_ids = bounds[0] = 0
    for number in range(len(features)):
        feature = features[number]
        bounds[number + 1] = bounds[number] + feature.num_bags
        size, num_ids = size + 4 * feature.num_bags * feature.dim, num_ids + feature.num_ids
    rows = int32s(inverse), int64s(addresses), num_ids - 1
    _read_bags(team, bounds, features, bounds, int64s(ids), rows, size > CACHE_BYTES)


@parallel(grain=1024)
def weight_gradients(
    _: int,
    start: int,
    stop: int,
    features: np.ndarray,
    ids: np.ndarray,
    inverse: np.ndarray,
    addresses: np.ndarray,
    sources: np.ndarray,
    gradients: np.ndarray,
) -> None:
    """For each id of the first feature, its row times its bag's gradient."""
    feature = features[0]
    dim = feature.dim
    for i in range(start, stop):
        position = feature.first_id + i
        row, products = addresses[inverse[position]], splat(0.0)
        for j in range(0, dim, WIDTH):
            term = load_row(row, j, dim, feature.encoding) * load(sources[position], j, dim)
            products = products + term
        gradients[i] = 0 if is_padding(feature, ids[position]) else total(products)


@shared(grain=256)
def _transpose(
    _: int, start: int, stop: int, height: int, matrix: int, columns: np.ndarray, ids: Any
) -> None:
    width = len(columns)
    prefetch_bytes(matrix + 8 * width * start, 8 * width * (stop - start))
    for place in range(width):
        column = columns[place]
        for row in range(start, stop):
            ids[place * height + row] = int64s(matrix)[row * width + column]


@kernel
def transpose(team: Team, height: int, matrix: int, columns: np.ndarray, ids: int) -> None:
    """Lay the columns of a matrix end to end, in the order given."""
    _transpose(team, (0, height), height, matrix, columns, int64s(ids))


@parallel(grain=32768)
def concatenate(
    part: int, start: int, stop: int, bounds: np.ndarray, sources: np.ndarray, ids: int
) -> None:
    """Lay arrays of ids end to end. `sources` has the address and the stride of each."""
    source, stride = sources[part, 0] - 8 * sources[part, 1] * bounds[part], sources[part, 1]
    low = high = stop
    if stride == 1 and 8 * bounds[len(bounds) - 1] > CACHE_BYTES:
        low = min(start + -(ids + 8 * start) % LINE // 8, stop)
        high = stop - (stop - low) % (LINE // 8)
        for offset in range(8 * low, 8 * high, LINE):
            stream(ids + offset, load_like(line_of(0.0), source + offset))
        finish_streaming()
    for first, last in (start, low), (high, stop):
        for i in range(first, last):
            int64s(ids)[i] = int64s(source)[i * stride]


@parallel(grain=1024)
def copy_vectors(
    segment: int,
    start: int,
    stop: int,
    bounds: np.ndarray,
    dims: np.ndarray,
    encodings: np.ndarray,
    addresses: np.ndarray,
    targets: np.ndarray,
) -> None:
    dim, encoding = dims[segment], encodings[segment]
    size = dim * element_bytes(encoding)
    ahead = rows_ahead(size)
    for i in range(start, stop):
        prefetch_bytes(addresses[min(i + ahead, stop - 1)], size)
        target = targets[segment] + 4 * dim * (i - bounds[segment])
        for j in range(0, dim, WIDTH):
            store(target, j, dim, load_row(addresses[i], j, dim, encoding))
