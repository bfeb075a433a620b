"""The sparse optimizers' update rules. Each reads a row, its slots and its gradient once."""

from collections.abc import Callable
from typing import Any

import numpy as np

from embedloom.kernels.cpu.hashing import mix64, row_state
from embedloom.kernels.cpu.jit import helper
from embedloom.kernels.cpu.lanes import (
    WIDTH,
    dot,
    load,
    magnitude,
    sqrt,
    store,
    where_above,
    with_sign_of,
)
from embedloom.kernels.cpu.pointers import (
    BURST,
    LINE,
    float32s,
    int64s,
    open_pages,
    prefetch_bytes,
    prefetch_rows,
    row_address,
    store_at,
)
from embedloom.kernels.cpu.rows import load_row, store_row
from embedloom.kernels.cpu.threads import parallel
from embedloom.kernels.layout import FLOAT32, NO_ROW

Row = tuple[int, int, int, Any]
"""A row's address, dim, encoding and rounding noise."""


def _rule(apply: Callable[..., None]) -> Callable[..., None]:
    """Turn `apply(settings, row, gradient, first_slot, second_slot)` into a kernel."""
    compiled = helper(apply)

    def update_rows(
        table: int, start: int, stop: int, bounds: np.ndarray, updates: np.ndarray
    ) -> None:
        update = updates[table]
        target = store_at(update.store)
        dim, encoding = target.dim, target.encoding
        settings = update.a, update.b, update.c, update.d, update.e
        weights = open_pages(target.weights)
        firsts = open_pages(update.first_slot or target.weights)
        seconds = open_pages(update.second_slot or target.weights)
        columns = weights, firsts, seconds
        in_use = 1 + (update.first_slot != 0) + (update.second_slot != 0)
        rows, seed = int64s(update.rows), target.seed ^ mix64(update.step)
        first, last = start - bounds[table], stop - bounds[table]
        for burst in range(first - 2 * BURST, last, BURST):
            far, end = burst + 2 * BURST, min(burst + 3 * BURST, last)
            for column in range(in_use):
                prefetch_rows(columns[column], rows, far, end)
            for i in range(max(burst, first), min(burst + BURST, last)):
                if 4 * dim > LINE:  # The rest of a longer row follows.
                    coming = max(rows[min(i + BURST, last - 1)], 0)
                    for column in range(in_use):
                        pages = columns[column]
                        prefetch_bytes(row_address(pages, coming) + LINE, pages[2] - LINE)
                if rows[i] != NO_ROW:
                    noise = seed if encoding == FLOAT32 else row_state(seed, int64s(update.keys)[i])
                    compiled(
                        settings,
                        (row_address(weights, rows[i]), dim, encoding, noise),
                        update.gradients + 4 * dim * i,
                        row_address(firsts, rows[i]),
                        row_address(seconds, rows[i]),
                    )

    update_rows.__qualname__ = f"update_by_{apply.__name__}"
    return parallel(grain=512)(update_rows)


@helper
def _read(row: Row, start: int) -> Any:
    return load_row(row[0], start, row[1], row[2])


@helper
def _write(row: Row, start: int, value: Any) -> None:
    store_row(row[0], start, row[1], row[2], value, row[3])


@_rule
def sgd(settings: tuple, row: Row, gradient: int, _: int, __: int) -> None:
    lr, weight_decay = settings[0], settings[1]
    dim = row[1]
    for j in range(0, dim, WIDTH):
        w = _read(row, j)
        _write(row, j, w - lr * (load(gradient, j, dim) + weight_decay * w))


@_rule
def adagrad(settings: tuple, row: Row, gradient: int, sums: int, _: int) -> None:
    lr, weight_decay, eps = settings[0], settings[1], settings[2]
    dim = row[1]
    for j in range(0, dim, WIDTH):
        w = _read(row, j)
        g = load(gradient, j, dim) + weight_decay * w
        squares = load(sums, j, dim) + g * g
        store(sums, j, dim, squares)
        _write(row, j, w - lr * (g / (sqrt(squares) + eps)))


@_rule
def row_wise_adagrad(settings: tuple, row: Row, gradient: int, sums: int, _: int) -> None:
    lr, weight_decay, eps = settings[0], settings[1], settings[2]
    dim = row[1]
    if weight_decay != 0:
        for j in range(0, dim, WIDTH):
            store(gradient, j, dim, load(gradient, j, dim) + weight_decay * _read(row, j))
    squares = float32s(sums)[0] + dot(gradient, gradient, dim) / np.float32(dim)
    float32s(sums)[0] = squares
    rate = lr / (np.sqrt(squares) + eps)
    for j in range(0, dim, WIDTH):
        _write(row, j, _read(row, j) - rate * load(gradient, j, dim))


@_rule
def adam(settings: tuple, row: Row, gradient: int, averages: int, squares: int) -> None:
    step_size, kept, eps, average_rate, square_rate = settings
    dim = row[1]
    for j in range(0, dim, WIDTH):
        g, m, v = load(gradient, j, dim), load(averages, j, dim), load(squares, j, dim)
        m = m + (g - m) * average_rate
        v = v + (g * g - v) * square_rate
        store(averages, j, dim, m)
        store(squares, j, dim, v)
        _write(row, j, _read(row, j) * kept - step_size * (m / (sqrt(v) + eps)))


@_rule
def ftrl(settings: tuple, row: Row, gradient: int, accumulators: int, linears: int) -> None:
    lr, l1, l2 = settings[0], settings[1], settings[2]
    if lr == 0:  # A schedule may start or end there, and the rule divides by it.
        return
    dim = row[1]
    for j in range(0, dim, WIDTH):
        g, before = load(gradient, j, dim), load(accumulators, j, dim)
        after = before + g * g
        z = load(linears, j, dim) + g - (sqrt(after) - sqrt(before)) / lr * _read(row, j)
        store(accumulators, j, dim, after)
        store(linears, j, dim, z)
        w = (with_sign_of(l1, z) - z) / (sqrt(after) / lr + (l2 + l2))
        _write(row, j, where_above(magnitude(z), l1, w))


@parallel(grain=2048)
def square_norms(_: int, start: int, stop: int, vectors: int, dim: int, norms: np.ndarray) -> None:
    for i in range(start, stop):
        vector = vectors + 4 * dim * i
        norms[i] = dot(vector, vector, dim)
