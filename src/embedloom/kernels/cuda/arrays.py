"""Steps on whole arrays whose results have a size that the host knows beforehand."""

from collections.abc import Sequence

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from embedloom.kernels.cuda.hashing import find_buckets, hash_keys
from embedloom.kernels.cuda.launching import (
    block_of,
    constant,
    grid_for,
    kernel,
    launch,
    segment_of,
)
from embedloom.kernels.layout import BUCKET_BITS, NO_ROW
from embedloom.kernels.plans import KeySet, Selection, lengths_to_offsets, offsets_to_lengths
from embedloom.kernels.transfers import Download


def has_row(rows: Tensor) -> Tensor:
    return rows != NO_ROW


def select(mask: Tensor, bounds: np.ndarray) -> Selection:
    places = mask.nonzero_static(size=len(mask), fill_value=len(mask)).view(-1)
    cuts = torch.searchsorted(places, constant(bounds, mask.device))
    return Selection(places, cuts, Download(cuts), offsets_to_lengths(bounds))


def select_new(wanted: KeySet, rows: Tensor) -> Selection:
    return select((rows == NO_ROW).logical_and_(wanted.counts), wanted.bounds)


def group_by_owner(
    keys: KeySet, tables: np.ndarray, shape: tuple[int, ...], rows: Tensor | None
) -> tuple[Tensor, Download]:
    (world, num_tables), device = shape, keys.keys.device
    last, owners = world * num_tables, find_buckets(keys.keys).mul_(world) >> BUCKET_BITS
    firsts, sizes = np.where(tables < 0, last, tables), offsets_to_lengths(keys.bounds)
    labels = segmented_arange(firsts, 0, sizes, device).add_(owners, alpha=num_tables)
    if rows is not None:
        labels.clamp_(max=last).masked_fill_(rows == NO_ROW, last)
    # A radix sort takes one pass for each byte.
    narrow = torch.uint8 if last < 255 else torch.int32
    rising, order = labels.to(narrow).sort(stable=True)
    edges = torch.arange(last + 1, dtype=narrow, device=device)
    return order, Download(torch.searchsorted(rising, edges).diff())


def lay_out_columns(matrix: Tensor, order: np.ndarray) -> Tensor:
    return matrix.t().index_select(0, constant(order, matrix.device)).reshape(-1)


def cross_columns(matrix: Tensor, columns: np.ndarray) -> Tensor:
    own, hashed = constant(columns.T.copy(), matrix.device).view(2, -1)
    hashes = hash_keys(matrix.index_select(1, hashed.clamp(min=0)).view(-1))
    return (hashes.view(-1, len(columns)) * (hashed >= 0)) ^ matrix.index_select(1, own)


def concatenate(parts: Sequence[Tensor], bounds: np.ndarray) -> Tensor:
    return torch.cat(list(parts))


def sum_rows(matrix: Tensor, mask: Tensor) -> Tensor:
    return matrix.masked_fill(~mask[:, None], 0).sum(0)


def segmented_arange(
    firsts: np.ndarray, steps: np.ndarray | int, sizes: np.ndarray, device: torch.device
) -> Tensor:
    bounds = lengths_to_offsets(sizes)
    lines = constant(np.column_stack([firsts, np.broadcast_to(steps, len(sizes))]), device)
    values = torch.empty(int(bounds[-1]), dtype=torch.int64, device=device)
    launch(_segmented_arange, device, grid_for(sizes), lines, constant(bounds, device), values)
    return values


@kernel
def _segmented_arange(lines: tl.tensor, bounds: tl.tensor, values: tl.tensor) -> None:
    first, size = segment_of(bounds)
    i, active = block_of(size)
    line = lines + 2 * tl.program_id(1)
    tl.store(values + first + i, tl.load(line) + i * tl.load(line + 1), mask=active)
