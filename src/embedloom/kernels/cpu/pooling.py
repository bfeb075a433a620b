"""The forward pass: from the rows of the distinct keys to one vector per bag.

A feature is a `FEATURE` record. Positions count among all ids of the lookup.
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
    load,
    load_strip,
    over,
    plus,
    splat,
    store,
    store_strip,
    stream,
    total,
    zero_strip,
)
from embedloom.kernels.cpu.pointers import (
    AHEAD,
    BURST,
    LINE,
    address_of,
    float32s,
    int64s,
    prefetch,
    prefetch_bytes,
    rows_ahead,
)
from embedloom.kernels.cpu.rows import element_bytes, load_row
from embedloom.kernels.cpu.threads import parallel
from embedloom.kernels.layout import FLOAT32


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
def divisor(feature: Any, begin: int, end: int, ids: np.ndarray) -> int:
    """What the sum of a bag is divided by."""
    if not feature.mean:
        return 1
    members = end - begin
    if feature.padded:
        for i in range(begin, end):
            members -= ids[np.uint64(i)] == feature.padding_key
    return max(members, 1)


@helper
def share_of(feature: Any, begin: int, end: int, ids: np.ndarray) -> Any:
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
def _row_at(position: int, inverse: np.ndarray, addresses: np.ndarray) -> int:
    return addresses[np.uint64(inverse[np.uint64(position)])]


@by_dim
def _stream_bags(
    dim: int, feature: Any, first: int, last: int, inverse: np.ndarray, addresses: np.ndarray
) -> None:
    """`_copy_bags` for vectors of whole cache lines, which are written past the cache."""
    vectors, stride, first_id = feature.vectors, feature.stride, feature.first_id
    encoding, final = feature.encoding, len(inverse) - 1
    for bag in range(first, last):
        if dim > PAIR and bag % BURST == 0:
            far = first_id + bag + AHEAD + BURST
            for i in range(far, min(far + BURST, final)):
                prefetch(_row_at(i, inverse, addresses))
        coming = _row_at(min(first_id + bag + AHEAD, final), inverse, addresses)
        row, vector = _row_at(first_id + bag, inverse, addresses), vectors + bag * stride
        for j in range(0, dim, PAIR):
            prefetch(coming + element_bytes(encoding) * j)
            stream(vector + 4 * j, load_row(row, j, j + PAIR, encoding))
            stream(vector + 4 * (j + WIDTH), load_row(row, j + WIDTH, j + PAIR, encoding))
    finish_streaming()


@helper
def _copy_bags(
    feature: Any, first: int, last: int, inverse: np.ndarray, addresses: np.ndarray
) -> None:
    vectors, stride, first_id = feature.vectors, feature.stride, feature.first_id
    dim, encoding, final = feature.dim, feature.encoding, len(inverse) - 1
    size = dim * element_bytes(encoding)
    for bag in range(first, last):
        prefetch_bytes(_row_at(min(first_id + bag + AHEAD, final), inverse, addresses), size)
        row, vector = _row_at(first_id + bag, inverse, addresses), vectors + bag * stride
        for j in range(0, dim, WIDTH):
            store(vector, j, dim, load_row(row, j, dim, encoding))


@helper
def _pool_bags(
    feature: Any, first: int, last: int, ids: np.ndarray, inverse: np.ndarray, addresses: np.ndarray
) -> None:
    """A bag is summed in registers, one strip or cache line of its vector at a time."""
    dim, encoding = feature.dim, feature.encoding
    is_plain = encoding == FLOAT32 and not feature.weights and not feature.padded
    in_strips = dim - dim % STRIP if is_plain else 0
    for bag in range(first, last):
        vector = feature.vectors + bag * feature.stride
        begin, end = bag_range(feature, bag)
        ahead, members = min(AHEAD, len(inverse) - end), divisor(feature, begin, end, ids)
        for j in range(0, in_strips, STRIP):
            strip = zero_strip()
            for i in range(begin, end):
                prefetch_bytes(_row_at(i + ahead, inverse, addresses) + 4 * j, 4 * STRIP)
                strip = plus(strip, load_strip(_row_at(i, inverse, addresses) + 4 * j))
            store_strip(vector + 4 * j, over(strip, members) if members > 1 else strip)
        for j in range(in_strips, dim, PAIR):
            low = high = splat(0.0)
            if is_plain and j + PAIR <= dim:
                for i in range(begin, end):
                    prefetch(_row_at(i + ahead, inverse, addresses) + 4 * j)
                    line = _row_at(i, inverse, addresses) + 4 * j
                    low, high = low + load(line, 0, PAIR), high + load(line, WIDTH, PAIR)
            else:
                for i in range(begin, end):
                    prefetch(_row_at(i + ahead, inverse, addresses) + element_bytes(encoding) * j)
                    if not is_padding(feature, ids[np.uint64(i)]):
                        row, weight = _row_at(i, inverse, addresses), weight_at(feature, i)
                        low = low + load_row(row, j, dim, encoding) * weight
                        if j + WIDTH < dim:
                            high = high + load_row(row, j + WIDTH, dim, encoding) * weight
            if members > 1:
                low, high = low / members, high / members
            store(vector, j, dim, low)
            if j + WIDTH < dim:
                store(vector, j + WIDTH, dim, high)


@parallel(grain=1024)
def read_bags(
    number: int,
    start: int,
    stop: int,
    features: np.ndarray,
    bag_bounds: np.ndarray,
    ids: np.ndarray,
    inverse: np.ndarray,
    addresses: np.ndarray,
    bypass_cache: bool,
) -> None:
    feature = features[number]
    first, last = start - bag_bounds[number], stop - bag_bounds[number]
    if feature.offsets:
        _pool_bags(feature, first, last, ids, inverse, addresses)
    elif bypass_cache and (feature.vectors | feature.stride | 4 * feature.dim) % LINE == 0:
        _stream_bags(feature.dim, feature, first, last, inverse, addresses)
    else:
        _copy_bags(feature, first, last, inverse, addresses)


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


@parallel(grain=256)
def transpose(
    _: int, start: int, stop: int, matrix: np.ndarray, columns: np.ndarray, ids: np.ndarray
) -> None:
    """Lay the columns of a flat matrix end to end, in the order given."""
    width = len(columns)
    height = len(matrix) // width
    prefetch_bytes(address_of(matrix) + 8 * width * start, 8 * width * (stop - start))
    for place in range(width):
        column = columns[place]
        for row in range(start, stop):
            ids[np.uint64(place * height + row)] = matrix[np.uint64(row * width + column)]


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
