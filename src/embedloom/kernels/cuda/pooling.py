"""From distinct rows to a vector per bag, or to a packed copy."""

import numpy as np
import triton.language as tl
from torch import Tensor

from embedloom.kernels.cuda import vectors
from embedloom.kernels.cuda.features import (
    DIM,
    ENCODING,
    FIRST_ID,
    MEAN,
    NUM_BAGS,
    bag_ranges,
    bag_vectors,
    is_member,
    own_feature,
    weights_at,
)
from embedloom.kernels.cuda.launching import (
    alignment_of,
    constant,
    grid_for,
    kernel,
    launch,
    tile_for,
)
from embedloom.kernels.cuda.records import block_of, segment_of
from embedloom.kernels.plans import Plan, sizes_of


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
    grid, given = grid_for(sizes_of(bounds), tile["height"]), (constant(bounds, device), segments)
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
