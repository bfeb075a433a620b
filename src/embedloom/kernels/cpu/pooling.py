"""From distinct rows to a vector per bag, and from the bags' gradients back to one per key."""

from typing import Any

import numpy as np

from embedloom.kernels.cpu.encodings import element_bytes, load_row
from embedloom.kernels.cpu.jit import helper
from embedloom.kernels.cpu.lanes import WIDTH, finish_streaming, load, splat, store, stream, total
from embedloom.kernels.cpu.pointers import (
    LINE,
    address_of,
    float32s,
    int64s,
    prefetch_bytes,
    rows_ahead,
)
from embedloom.kernels.cpu.threads import parallel


@helper
def _bag_range(feature: Any, bag: int) -> tuple[int, int]:
    offsets = int64s(feature.offsets)
    end = offsets[bag + 1] if bag + 1 < feature.num_bags else feature.num_ids
    return feature.first_id + offsets[bag], feature.first_id + end


@helper
def _is_padding(feature: Any, key: int) -> bool:
    return feature.padded != 0 and key == feature.padding_key


@helper
def _weight(feature: Any, position: int) -> Any:
    if feature.weights:
        return float32s(feature.weights)[position - feature.first_id]
    return np.float32(1)


@helper
def _expand(
    feature: Any, first: int, last: int, inverse: np.ndarray, addresses: np.ndarray, bypass: bool
) -> None:
    dim, encoding, stride = feature.dim, feature.encoding, feature.stride
    size = dim * element_bytes(encoding)
    ahead, vectors = rows_ahead(size), feature.vectors
    numbers, rows = inverse[feature.first_id :], int64s(address_of(addresses))
    bypass = bypass and (vectors | stride | 4 * dim) % LINE == 0
    for bag in range(first, last):
        prefetch_bytes(rows[numbers[np.uint64(min(bag + ahead, last - 1))]], size)
        row, vector = rows[numbers[np.uint64(bag)]], vectors + bag * stride
        if bypass:
            for j in range(0, dim, WIDTH):
                stream(vector + 4 * j, load_row(row, j, j + WIDTH, encoding))
        else:
            for j in range(0, dim, WIDTH):
                store(vector, j, dim, load_row(row, j, dim, encoding))
    if bypass:
        finish_streaming()


@helper
def _pool(
    feature: Any, first: int, last: int, ids: np.ndarray, inverse: np.ndarray, addresses: np.ndarray
) -> None:
    dim, encoding = feature.dim, feature.encoding
    size = dim * element_bytes(encoding)
    ahead, rows = rows_ahead(size), int64s(address_of(addresses))
    for bag in range(first, last):
        vector = feature.vectors + bag * feature.stride
        for j in range(0, dim, WIDTH):
            store(vector, j, dim, 0.0)
        begin, end = _bag_range(feature, bag)
        members = 0
        for i in range(begin, end):
            prefetch_bytes(rows[inverse[np.uint64(min(i + ahead, len(inverse) - 1))]], size)
            if not _is_padding(feature, ids[np.uint64(i)]):
                members += 1
                row, weight = rows[inverse[np.uint64(i)]], _weight(feature, i)
                for j in range(0, dim, WIDTH):
                    term = load_row(row, j, dim, encoding) * weight
                    store(vector, j, dim, load(vector, j, dim) + term)
        if feature.mean and members > 1:
            for j in range(0, dim, WIDTH):
                store(vector, j, dim, load(vector, j, dim) / members)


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
        _pool(feature, first, last, ids, inverse, addresses)
    else:
        _expand(feature, first, last, inverse, addresses, bypass_cache)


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
    first, last = start - bag_bounds[number], stop - bag_bounds[number]
    vectors, stride, first_id = feature.vectors, feature.stride, feature.first_id
    if not feature.offsets:
        for bag in range(first, last):
            sources[np.uint64(first_id + bag)] = vectors + bag * stride
        if len(scales):
            for bag in range(first, last):
                scales[np.uint64(first_id + bag)] = 1
        return
    for bag in range(first, last):
        begin, end = _bag_range(feature, bag)
        members = 0
        for i in range(begin, end):
            sources[np.uint64(i)] = vectors + bag * stride
            members += not _is_padding(feature, ids[np.uint64(i)])
        if len(scales):
            share = np.float32(1 / max(members, 1) if feature.mean else 1)
            for i in range(begin, end):
                scales[np.uint64(i)] = _weight(feature, i) * share


@parallel(grain=256)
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
    """One thread adds up each key's vectors, in the order of their positions."""
    dim = dims[table]
    ahead, last = rows_ahead(4 * dim), starts[stop] - 1
    for key in range(start, stop):
        output = outputs[table] + (key - key_bounds[table]) * dim * 4
        first = starts[np.uint64(key)]
        for k in range(first, starts[np.uint64(key + 1)]):
            prefetch_bytes(sources[np.uint64(positions[np.uint64(min(k + ahead, last))])], 4 * dim)
            position = np.uint64(positions[np.uint64(k)])
            source = sources[position]
            scale = scales[position] if len(scales) else np.float32(1)
            if k == first:
                for j in range(0, dim, WIDTH):
                    store(output, j, dim, load(source, j, dim) * scale)
            else:
                for j in range(0, dim, WIDTH):
                    store(output, j, dim, load(output, j, dim) + load(source, j, dim) * scale)


@parallel(grain=1)
def sum_columns(
    _: int,
    group: int,
    __: int,
    cuts: np.ndarray,
    features: np.ndarray,
    inverse: np.ndarray,
    unseen: np.ndarray,
    sums: int,
) -> None:
    """`sum_by_key` for a group of a matrix's columns, each with a table of its own.

    It gives the same bits, but reads the gradient in the order of memory. Keys are numbered as
    they appear, so `unseen[group]`, at first each column's first key, tells a first appearance.
    """
    first, last = cuts[group], cuts[group + 1]
    height, dim, stride = len(inverse) // len(features), features[0].dim, features[0].stride
    size, next_keys = 4 * dim, unseen[group]
    ahead = min(max(4096 // (size * (last - first)), 1), 16)
    for row in range(height):
        coming = min(row + ahead, height - 1)
        for column in range(np.uint64(first), np.uint64(last)):
            vectors, first_id = features[column].vectors, features[column].first_id
            prefetch_bytes(sums + size * inverse[np.uint64(first_id + coming)], size)
            prefetch_bytes(vectors + coming * stride, size)
            key = inverse[np.uint64(first_id + row)]
            output, source = sums + size * key, vectors + row * stride
            if key == next_keys[column]:
                next_keys[column] += 1
                for j in range(0, dim, WIDTH):
                    store(output, j, dim, load(source, j, dim))
            else:
                for j in range(0, dim, WIDTH):
                    store(output, j, dim, load(output, j, dim) + load(source, j, dim))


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
        gradients[i] = 0 if _is_padding(feature, ids[position]) else total(products)


@parallel(grain=128)
def transpose(
    _: int, start: int, stop: int, matrix: np.ndarray, columns: np.ndarray, ids: np.ndarray
) -> None:
    """Lay the columns of a flat matrix end to end, in the order given."""
    width = len(columns)
    height = len(matrix) // width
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
