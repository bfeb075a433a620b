"""The sparse optimizers' update rules, with the operations of `cpu/optimizers.py` in order."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from embedloom.kernels import layout
from embedloom.kernels.cuda import vectors
from embedloom.kernels.cuda.hashing import mix64, row_state
from embedloom.kernels.cuda.launching import (
    DIM,
    ENCODING,
    NO_ROW,
    SEED,
    STORE_WORDS,
    WEIGHTS,
    alignment_of,
    block_of,
    constant,
    field,
    float32s,
    grid_for,
    headers_at,
    int64s,
    kernel,
    launch,
    row_address,
    segment_of,
    tile_for,
    words_in,
)
from embedloom.kernels.plans import offsets_to_lengths

_WORDS = words_in(layout.UPDATE)
_KEYS, _ROWS = field(layout.UPDATE, "keys"), field(layout.UPDATE, "rows")
_GRADIENTS, _STEP = field(layout.UPDATE, "gradients"), field(layout.UPDATE, "step")
_SLOTS, _SETTINGS = field(layout.UPDATE, "first_slot"), field(layout.UPDATE, "a")


def update(rule: str, records: np.ndarray, bounds: np.ndarray, device: torch.device) -> None:
    if rule == "ftrl":  # A schedule may start or end at a rate of 0, and the rule divides by it.
        bounds = np.append(0, (offsets_to_lengths(bounds) * (records["a"] != 0)).cumsum())
    headers = headers_at(records["store"])
    align = alignment_of(headers["dim"], records["gradients"])
    tile = tile_for(headers["dim"], align)
    launch(
        _update,
        device,
        grid_for(offsets_to_lengths(bounds), tile["height"]),
        *(constant(part, device) for part in (headers, records, bounds)),
        rule=rule,
        **tile,
        align=align,
        narrow=bool(headers["encoding"].any()),
    )


@kernel
def _update(
    stores: tl.tensor,
    updates: tl.tensor,
    bounds: tl.tensor,
    rule: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    align: tl.constexpr,
    narrow: tl.constexpr,
) -> None:
    store, record = stores + tl.program_id(1) * STORE_WORDS, updates + tl.program_id(1) * _WORDS
    dim, encoding = tl.load(store + DIM), tl.load(store + ENCODING)
    _, size = segment_of(bounds)
    i, active = block_of(size, height)
    rows = tl.load(int64s(tl.load(record + _ROWS)) + i, mask=active, other=NO_ROW)
    mask = vectors.tile_mask(rows != NO_ROW, dim, width, align)
    addresses = row_address(tl.load(store + WEIGHTS), rows, rows != NO_ROW)
    w = vectors.load_rows(addresses, mask, encoding, align, narrow)
    g = vectors.load(tl.load(record + _GRADIENTS) + 4 * dim * i, mask, align)
    if rule == "sgd":
        w = w - _setting(record, 0) * (g + _setting(record, 1) * w)
    elif rule == "adagrad":
        w = _adagrad(record, rows, w, g, mask, align)
    elif rule == "row_wise_adagrad":
        w = _row_wise_adagrad(record, rows, w, g, dim)
    elif rule == "adam":
        w = _adam(record, rows, w, g, mask, align)
    else:
        tl.static_assert(rule == "ftrl")
        w = _ftrl(record, rows, w, g, mask, align)
    keys = tl.load(int64s(tl.load(record + _KEYS)) + i, mask=active, other=0)
    noise = row_state(tl.load(store + SEED).to(tl.uint64) ^ mix64(tl.load(record + _STEP)), keys)
    vectors.store_rows(addresses, w, mask, encoding, noise, align, narrow)


@triton.jit
def _setting(record: tl.tensor, number: tl.constexpr) -> tl.tensor:
    return tl.load(float32s(record) + _SETTINGS + number)


@triton.jit
def _slot(record: tl.tensor, number: tl.constexpr, rows: tl.tensor) -> tl.tensor:
    return row_address(tl.load(record + _SLOTS + number), rows, rows != NO_ROW)


@triton.jit
def _adagrad(
    record: tl.tensor,
    rows: tl.tensor,
    w: tl.tensor,
    g: tl.tensor,
    mask: tl.tensor,
    align: tl.constexpr,
) -> tl.tensor:
    lr, weight_decay, eps = _setting(record, 0), _setting(record, 1), _setting(record, 2)
    sums = _slot(record, 0, rows)
    g += weight_decay * w
    squares = vectors.load(sums, mask, align) + g * g
    vectors.store(sums, squares, mask, align)
    return w - lr * tl.div_rn(g, tl.sqrt_rn(squares) + eps)


@triton.jit
def _row_wise_adagrad(
    record: tl.tensor, rows: tl.tensor, w: tl.tensor, g: tl.tensor, dim: tl.tensor
) -> tl.tensor:
    lr, weight_decay, eps = _setting(record, 0), _setting(record, 1), _setting(record, 2)
    sums = float32s(_slot(record, 0, rows))
    g = tl.where(weight_decay != 0, g + weight_decay * w, g)
    squares = tl.load(sums, mask=rows != NO_ROW, other=1.0)
    squares += tl.div_rn(tl.sum(g * g, axis=1), dim.to(tl.float32))
    tl.debug_barrier()  # Several warps read each accumulator, and one writes it.
    tl.store(sums, squares, mask=rows != NO_ROW)
    return w - tl.div_rn(lr, tl.sqrt_rn(squares) + eps)[:, None] * g


@triton.jit
def _adam(
    record: tl.tensor,
    rows: tl.tensor,
    w: tl.tensor,
    g: tl.tensor,
    mask: tl.tensor,
    align: tl.constexpr,
) -> tl.tensor:
    step_size, kept, eps = _setting(record, 0), _setting(record, 1), _setting(record, 2)
    averages, squares = _slot(record, 0, rows), _slot(record, 1, rows)
    m, v = vectors.load(averages, mask, align), vectors.load(squares, mask, align)
    m += (g - m) * _setting(record, 3)
    v += (g * g - v) * _setting(record, 4)
    vectors.store(averages, m, mask, align)
    vectors.store(squares, v, mask, align)
    return w * kept - step_size * tl.div_rn(m, tl.sqrt_rn(v) + eps)


@triton.jit
def _ftrl(
    record: tl.tensor,
    rows: tl.tensor,
    w: tl.tensor,
    g: tl.tensor,
    mask: tl.tensor,
    align: tl.constexpr,
) -> tl.tensor:
    lr, l1, l2 = _setting(record, 0), _setting(record, 1), _setting(record, 2)
    accumulators, linears = _slot(record, 0, rows), _slot(record, 1, rows)
    before = vectors.load(accumulators, mask, align)
    after = before + g * g
    growth = tl.div_rn(tl.sqrt_rn(after) - tl.sqrt_rn(before), lr)
    z = vectors.load(linears, mask, align) + g - growth * w
    vectors.store(accumulators, after, mask, align)
    vectors.store(linears, z, mask, align)
    w = tl.div_rn(vectors.with_sign_of(l1, z) - z, tl.div_rn(tl.sqrt_rn(after), lr) + (l2 + l2))
    return tl.where(tl.abs(z) <= l1, 0.0, w)


def square_norms(matrix: Tensor) -> Tensor:
    norms, tile = matrix.new_empty(len(matrix)), tile_for(matrix.shape[1])
    grid = grid_for(len(matrix), tile["height"])
    launch(_square_norms, matrix.device, grid, matrix.data_ptr(), *matrix.shape, norms, **tile)
    return norms


@kernel
def _square_norms(
    matrix: tl.int64,
    size: tl.int64,
    dim: tl.int64,
    norms: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Unlike torch's, its order of summation does not depend on the number of rows."""
    i, active = block_of(size, height)
    values = vectors.load(matrix + 4 * dim * i, vectors.tile_mask(active, dim, width, 1), 1)
    tl.store(norms + i, tl.sum(values * values, axis=1), mask=active)
