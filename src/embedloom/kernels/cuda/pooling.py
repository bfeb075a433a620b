"""The forward pass: from the rows of the distinct keys to one vector per bag.

A feature is a `FEATURE` record. Positions count among all ids of the lookup.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from embedloom.kernels import layout
from embedloom.kernels.cuda import vectors
from embedloom.kernels.cuda.launching import (
    alignment_of,
    any_of,
    block_of,
    constant,
    field,
    float32s,
    grid_for,
    int64s,
    kernel,
    launch,
    segment_of,
    tile_for,
    words_in,
)
from embedloom.kernels.plans import Plan, offsets_to_lengths
from embedloom.kernels.transfers import Download

FIRST_ID, NUM_IDS = field(layout.FEATURE, "first_id"), field(layout.FEATURE, "num_ids")
NUM_BAGS, OFFSETS = field(layout.FEATURE, "num_bags"), field(layout.FEATURE, "offsets")
DIM, ENCODING = field(layout.FEATURE, "dim"), field(layout.FEATURE, "encoding")
MEAN = field(layout.FEATURE, "mean")
_VECTORS, _STRIDE = field(layout.FEATURE, "vectors"), field(layout.FEATURE, "stride")
_PADDED, _PADDING_KEY = field(layout.FEATURE, "padded"), field(layout.FEATURE, "padding_key")
_CLOSED, _WEIGHTS = field(layout.FEATURE, "closed"), field(layout.FEATURE, "weights")
_WORDS = words_in(layout.FEATURE)


@triton.jit
def own_feature(features: tl.tensor) -> tl.tensor:
    return features + tl.program_id(1) * _WORDS


@triton.jit
def bag_vectors(feature: tl.tensor, bags: tl.tensor) -> tl.tensor:
    return tl.load(feature + _VECTORS) + bags * tl.load(feature + _STRIDE)


@triton.jit
def bag_ranges(
    feature: tl.tensor, bags: tl.tensor, active: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The position of each bag's first id, and its number of ids."""
    offsets = int64s(tl.load(feature + OFFSETS)) + bags
    has_next = bags + 1 < tl.load(feature + NUM_BAGS)
    starts = tl.load(offsets, mask=active, other=0)
    ends = tl.where(
        has_next, tl.load(offsets + 1, mask=has_next, other=0), tl.load(feature + NUM_IDS)
    )
    return tl.load(feature + FIRST_ID) + starts, tl.where(active, ends - starts, 0)


@triton.jit
def is_member(
    feature: tl.tensor, ids: tl.tensor, positions: tl.tensor, active: tl.tensor
) -> tl.tensor:
    """Which of the active positions hold no padding."""
    checked = active & (tl.load(feature + _PADDED) != 0)
    keys = tl.load(ids + positions, mask=checked, other=0)
    return active & ~(checked & (keys == tl.load(feature + _PADDING_KEY)))


@triton.jit
def weights_at(feature: tl.tensor, positions: tl.tensor, active: tl.tensor) -> tl.tensor:
    weights = tl.load(feature + _WEIGHTS)
    own = float32s(weights) + (positions - tl.load(feature + FIRST_ID))
    return tl.load(own, mask=active & (weights != 0), other=1.0)


def check_offsets(features: np.ndarray, device: torch.device) -> Download:
    faulty = torch.zeros(len(features), dtype=torch.bool, device=device)
    grid = grid_for(features["num_bags"] + features["closed"])
    launch(_check_offsets, device, grid, constant(features, device), faulty)
    return Download(faulty)


@kernel
def _check_offsets(features: tl.tensor, faulty: tl.tensor) -> None:
    feature = own_feature(features)
    address, num_ids = tl.load(feature + OFFSETS), tl.load(feature + NUM_IDS)
    num_bags = tl.load(feature + NUM_BAGS)
    i, active = block_of(tl.where(address != 0, num_bags + tl.load(feature + _CLOSED), 0))
    offsets = tl.load(int64s(address) + i, mask=active, other=0)
    before = tl.load(int64s(address) + i - 1, mask=active & (i > 0), other=0)
    wrong_end = ((i == 0) & (offsets != 0)) | ((i == num_bags) & (offsets != num_ids))
    wrong = active & ((offsets < before) | (offsets > num_ids) | wrong_end)
    tl.store(faulty + tl.program_id(1), True, mask=any_of(wrong))


def read_bags(features: np.ndarray, plan: Plan, addresses: Tensor, in_stores: bool) -> None:
    device, is_pooled = addresses.device, features["offsets"] != 0
    for function, given, own in (_expand, (), ~is_pooled), (_pool, (plan.ids,), is_pooled):
        if len(chosen := features[own]):
            dims = chosen["dim"]
            align = alignment_of(dims, chosen["vectors"], chosen["stride"]) if in_stores else 1
            tile = tile_for(dims, align)
            launch(
                function,
                device,
                grid_for(chosen["num_bags"], tile["height"]),
                *(constant(chosen, device), *given, plan.inverse, addresses),
                **tile,
                align=align,
                narrow=bool(chosen["encoding"].any()),
            )


@kernel
def _expand(
    features: tl.tensor,
    inverse: tl.tensor,
    addresses: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    align: tl.constexpr,
    narrow: tl.constexpr,
) -> None:
    feature = own_feature(features)
    bags, active = block_of(tl.load(feature + NUM_BAGS), height)
    numbers = tl.load(inverse + tl.load(feature + FIRST_ID) + bags, mask=active, other=0)
    rows = tl.load(addresses + numbers, mask=active, other=0)
    mask = vectors.tile_mask(active, tl.load(feature + DIM), width, align)
    values = vectors.load_rows(rows, mask, tl.load(feature + ENCODING), align, narrow)
    vectors.store(bag_vectors(feature, bags), values, mask, align)


@kernel
def _pool(
    features: tl.tensor,
    ids: tl.tensor,
    inverse: tl.tensor,
    addresses: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    align: tl.constexpr,
    narrow: tl.constexpr,
) -> None:
    """Each bag is added up in the order of its ids, which gives the CPU's bits."""
    feature = own_feature(features)
    dim, encoding = tl.load(feature + DIM), tl.load(feature + ENCODING)
    bags, active = block_of(tl.load(feature + NUM_BAGS), height)
    starts, lengths = bag_ranges(feature, bags, active)
    sums, members = tl.zeros([height, width], tl.float32), tl.zeros([height], tl.int32)
    longest = tl.max(lengths, axis=0)
    k = longest * 0
    while k < longest:
        counts = is_member(feature, ids, starts + k, k < lengths)
        numbers = tl.load(inverse + starts + k, mask=counts, other=0)
        rows = tl.load(addresses + numbers, mask=counts, other=0)
        mask = vectors.tile_mask(counts, dim, width, align)
        values = vectors.load_rows(rows, mask, encoding, align, narrow)
        sums += values * weights_at(feature, starts + k, counts)[:, None]
        members += counts.to(tl.int32)
        k += 1
    if tl.load(feature + MEAN) != 0:
        sums = tl.div_rn(sums, tl.maximum(members, 1).to(tl.float32)[:, None])
    whole = vectors.tile_mask(active, dim, width, align)
    vectors.store(bag_vectors(feature, bags), sums, whole, align)


def copy_vectors(
    addresses: Tensor,
    bounds: np.ndarray,
    dims: np.ndarray,
    encodings: np.ndarray,
    targets: np.ndarray,
) -> None:
    device, tile = addresses.device, tile_for(dims)
    segments = constant(np.column_stack([dims, encodings, targets]), device)
    grid, given = (
        grid_for(offsets_to_lengths(bounds), tile["height"]),
        (constant(bounds, device), segments),
    )
    launch(_copy_vectors, device, grid, *given, addresses, **tile, narrow=bool(encodings.any()))


@kernel
def _copy_vectors(
    bounds: tl.tensor,
    segments: tl.tensor,
    addresses: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    narrow: tl.constexpr,
) -> None:
    segment = segments + 3 * tl.program_id(1)
    dim, encoding, target = tl.load(segment), tl.load(segment + 1), tl.load(segment + 2)
    first, size = segment_of(bounds)
    i, active = block_of(size, height)
    rows = tl.load(addresses + first + i, mask=active, other=0)
    mask = vectors.tile_mask(active, dim, width, 1)
    vectors.store(target + 4 * dim * i, vectors.load_rows(rows, mask, encoding, 1, narrow), mask, 1)
