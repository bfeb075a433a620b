"""DLRM's pairwise dot products, and their gradients.

A row's vectors are read once, into the core's cache, while the next row's are prefetched.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from embedloom.kernels.cpu import lanes, memory
from embedloom.kernels.cpu.jit import helper
from embedloom.kernels.cpu.pointers import LINE, copy_bytes, float32s, int64s, prefetch_bytes
from embedloom.kernels.cpu.threads import parallel
from embedloom.kernels.dense.tiles import COLUMNS, LANES, NOTHING, ROWS, tile_of_pairs, tile_product

_WIDTH = 16
_HEIGHT = LANES // COLUMNS
_TASKS_PER_THREAD = 8
_FEWEST_TERMS_IN_TASK = 1 << 18
_CACHE_BYTES = 8 << 20
_AHEAD = LINE // 4

_tile_of_pairs = tile_of_pairs(LANES)
_tile_product = tile_product(_WIDTH)


def forward(dense: Tensor, vectors: Tensor) -> Tensor:
    """[rows, dim] and [rows, n, dim] -> the first, then the products of all n + 1, pair by pair."""
    rows, count, dim = vectors.shape
    out = memory.empty(rows, dim + count * (count + 1) // 2)
    _run(_dots, dense, vectors, out.data_ptr())
    return out


def backward(dense: Tensor, vectors: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of `dense` and `vectors`, given that of the output."""
    to_dense, to_vectors = memory.empty(*dense.shape), memory.empty(*vectors.shape)
    past_cache = to_vectors.nbytes > _CACHE_BYTES and dense.shape[1] % lanes.WIDTH == 0
    addresses = (tensor.data_ptr() for tensor in (upstream, to_dense, to_vectors))
    _run(_gradients, dense, vectors, *addresses, past_cache)
    return to_dense, to_vectors


def _run(kernel: Callable[..., None], dense: Tensor, vectors: Tensor, *more: int) -> None:
    """Each task has room for a row's vectors twice, and for their products."""
    rows, count, dim = vectors.shape
    side, length = (math.ceil(n / _WIDTH) * _WIDTH for n in (count + 1, dim))
    tasks = math.ceil(rows * side * side * length / _FEWEST_TERMS_IN_TASK)
    tasks = min(tasks, rows, _TASKS_PER_THREAD * torch.get_num_threads())
    room = side * (2 * length + side)
    scratch = memory.empty(tasks, room).zero_()
    sources = dense.data_ptr(), vectors.data_ptr()
    sizes = rows, count, dim, side, length
    kernel(tasks, tasks, sizes, (scratch.data_ptr(), 4 * room), sources, *more)


@parallel(grain=1)
def _dots(
    _: int, task: int, __: int, tasks: int, sizes: tuple, scratch: tuple, sources: tuple, out: int
) -> None:
    rows, count, dim, side, length = sizes
    starts = scratch[0] + task * scratch[1]
    cells, pairs = starts + 8 * side * length, count * (count + 1) // 2
    for row in range(rows * task // tasks, rows * (task + 1) // tasks):
        dense, vectors = sources[0] + 4 * row * dim, sources[1] + 4 * row * count * dim
        int64s(starts)[0] = dense
        for number in range(count + COLUMNS):  # The last stands in for those beyond it.
            int64s(starts)[number + 1] = vectors + 4 * min(number, count - 1) * dim
        for first in range(1, count + 1, _HEIGHT):
            prefetch_bytes(vectors + 4 * (count + first - 1) * dim, 4 * _HEIGHT * dim)
            # From the diagonal back, so that what goes past a vector's pairs is overwritten.
            for column in range((first + _HEIGHT - 2) & -COLUMNS, -1, -COLUMNS):
                at = cells + 4 * (first * (first - 1) // 2 + column)
                _tile_of_pairs(starts + 8 * first, starts + 8 * column, dim, at, first)
        own = out + 4 * row * (dim + pairs)
        copy_bytes(own, dense, 4 * dim)
        copy_bytes(own + 4 * dim, cells, 4 * pairs)


@helper
def _join(joined: int, length: int, sources: tuple, row: int, count: int, dim: int) -> int:
    """Put the row's vectors under one another. Returns where the next row's are."""
    source = sources[0] + 4 * row * dim
    for number in range(count + 1):
        for start in range(0, dim, lanes.WIDTH):
            values = lanes.load(source, start, dim)
            lanes.store(joined + 4 * (number * length + start), 0, lanes.WIDTH, values)
        source = sources[1] + 4 * (row * count + number) * dim
    return source


@parallel(grain=1)
def _gradients(
    _: int,
    task: int,
    __: int,
    tasks: int,
    sizes: tuple,
    scratch: tuple,
    sources: tuple,
    upstream: int,
    to_dense: int,
    to_vectors: int,
    past_cache: bool,
) -> None:
    """The products are symmetric, so one matrix product gives every vector's gradient."""
    rows, count, dim, side, length = sizes
    joined = scratch[0] + task * scratch[1]
    sums, cells = joined + 4 * side * length, joined + 8 * side * length
    width = dim + count * (count + 1) // 2
    for row in range(rows * task // tasks, rows * (task + 1) // tasks):
        ahead = _join(joined, length, sources, row, count, dim)
        given, square, at = float32s(upstream + 4 * row * width), float32s(cells), dim
        for i in range(1, count + 1):
            for j in range(i):
                square[i * side + j] = square[j * side + i] = given[at + j]
            at += i
        for first in range(0, count + 1, ROWS):
            for column in range(0, dim, _WIDTH):
                _tile_product(
                    (count + 1 - first, _WIDTH, count + 1),
                    (cells + 4 * first * side, 4 * side),
                    (joined + 4 * column, 4 * length),
                    (ahead, _AHEAD),
                    (sums + 4 * (first * length + column), 4 * length),
                    NOTHING,
                    NOTHING,
                    False,
                )
                ahead += _AHEAD * (count + 1 & -4)
        for j in range(dim):
            float32s(to_dense)[row * dim + j] = float32s(sums)[j] + given[j]
        for number in range(count):
            target = to_vectors + 4 * (row * count + number) * dim
            for start in range(0, dim, lanes.WIDTH):
                values = lanes.load(sums + 4 * ((number + 1) * length + start), 0, lanes.WIDTH)
                if past_cache:
                    lanes.stream(target + 4 * start, values)
                else:
                    lanes.store(target, start, dim, values)
    lanes.finish_streaming()
