"""Finds, reads and writes rows by their numbers."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from embedloom.kernels import layout
from embedloom.kernels.cuda.launching import (
    constant,
    grid_for,
    headers_at,
    kernel,
    launch,
    tile_for,
)
from embedloom.kernels.cuda.records import (
    NO_ROW,
    STORE_WORDS,
    WEIGHTS,
    block_of,
    field,
    float32s,
    row_address,
    segment_of,
)
from embedloom.kernels.cuda.vectors import tile_mask
from embedloom.kernels.plans import sizes_of

_DEFAULT_ROW = field(layout.STORE, "default_row")


def units_for(sizes: np.ndarray, *offsets: int) -> dict[str, int]:
    """The tile of `copy_bytes`. It moves 4 bytes at a time if all is aligned for that, else 2."""
    unit = 2 if (np.append(sizes, offsets).astype(np.int64) % 4).any() else 4
    return {**tile_for(sizes // unit), "unit": unit}


@triton.jit
def copy_bytes(
    targets: tl.tensor,
    sources: tl.tensor,
    size: tl.tensor,
    active: tl.tensor,
    width: tl.constexpr,
    unit: tl.constexpr,
) -> None:
    pointer: tl.constexpr = tl.pointer_type(tl.int32 if unit == 4 else tl.int16)
    j, mask = tl.arange(0, width)[None, :], tile_mask(active, size // unit, width, 1)
    values = tl.load(sources.to(pointer)[:, None] + j, mask=mask)
    tl.store(targets.to(pointer)[:, None] + j, values, mask=mask)


def locate(stores: np.ndarray, rows: Tensor, bounds: np.ndarray) -> Tensor:
    device, addresses = rows.device, torch.empty_like(rows)
    tables = constant(headers_at(stores), device), constant(bounds, device)
    launch(_locate, device, grid_for(sizes_of(bounds)), *tables, rows, addresses)
    return addresses


@kernel
def _locate(
    stores: tl.tensor, bounds: tl.tensor, all_rows: tl.tensor, addresses: tl.tensor
) -> None:
    store = stores + tl.program_id(1) * STORE_WORDS
    first, size = segment_of(bounds)
    i, active = block_of(size)
    rows = tl.load(all_rows + first + i, mask=active, other=NO_ROW)
    own = row_address(tl.load(store + WEIGHTS), rows, rows != NO_ROW)
    found = tl.where(rows != NO_ROW, own, tl.load(store + _DEFAULT_ROW))
    tl.store(addresses + first + i, found, mask=active)


def transfer(pages: int, offset: int, size: int, rows: Tensor, values: Tensor, write: bool) -> None:
    outside = values.data_ptr(), values.stride(0) * values.itemsize
    tile = units_for(np.array([size]), offset, *outside)
    grid, given = grid_for(len(rows), tile["height"]), (pages, offset, size, rows, len(rows))
    launch(_transfer, rows.device, grid, *given, *outside, int(write), **tile)


@kernel
def _transfer(
    pages: tl.int64,
    offset: tl.int64,
    size: tl.int64,
    rows: tl.tensor,
    count: tl.int64,
    values: tl.int64,
    stride: tl.int64,
    write: tl.int64,
    height: tl.constexpr,
    width: tl.constexpr,
    unit: tl.constexpr,
) -> None:
    i, active = block_of(count, height)
    stored = row_address(pages, tl.load(rows + i, mask=active, other=0), active) + offset
    outside = values + i * stride
    targets, sources = tl.where(write != 0, stored, outside), tl.where(write != 0, outside, stored)
    copy_bytes(targets, sources, size, active, width, unit)


def raise_to_one(pages: int, rows: Tensor) -> None:
    launch(_raise_to_one, rows.device, grid_for(len(rows)), pages, rows, len(rows))


@kernel
def _raise_to_one(pages: tl.int64, all_rows: tl.tensor, count: tl.int64) -> None:
    i, active = block_of(count)
    rows = tl.load(all_rows + i, mask=active, other=NO_ROW)
    values = float32s(row_address(pages, rows, rows != NO_ROW))
    tl.store(values, 1.0, mask=tl.load(values, mask=rows != NO_ROW, other=1.0) == 0)
