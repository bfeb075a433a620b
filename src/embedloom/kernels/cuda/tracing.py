"""From the gradients of bags back to their ids."""

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from embedloom.kernels.cuda import vectors
from embedloom.kernels.cuda.features import (
    DIM,
    ENCODING,
    FIRST_ID,
    MEAN,
    NUM_BAGS,
    NUM_IDS,
    OFFSETS,
    bag_ranges,
    bag_vectors,
    is_member,
    own_feature,
    weights_at,
)
from embedloom.kernels.cuda.launching import LANES, constant, grid_for, kernel, launch, tile_for
from embedloom.kernels.cuda.records import block_of
from embedloom.kernels.plans import Plan


def trace_bags(features: np.ndarray, ids: Tensor, scaled: bool) -> tuple[Tensor, Tensor | None]:
    """For each id, where its bag's gradient is and, if `scaled`, what it counts for."""
    device, sources = ids.device, torch.empty_like(ids)
    scales = torch.empty_like(ids, dtype=torch.float32) if scaled else None
    grid = grid_for(features["num_bags"])
    launch(_trace_bags, device, grid, constant(features, device), ids, sources, scales)
    return sources, scales


@kernel
def _trace_bags(features: tl.tensor, ids: tl.tensor, sources: tl.tensor, scales: tl.tensor) -> None:
    feature = own_feature(features)
    bags, active = block_of(tl.load(feature + NUM_BAGS))
    starts, lengths = tl.load(feature + FIRST_ID) + bags, active.to(tl.int64)
    if tl.load(feature + OFFSETS) != 0:
        starts, lengths = bag_ranges(feature, bags, active)
    longest = tl.max(lengths, axis=0)
    k, members = longest * 0, tl.zeros([LANES], tl.int32)
    while k < longest:
        tl.store(sources + starts + k, bag_vectors(feature, bags), mask=k < lengths)
        members += is_member(feature, ids, starts + k, k < lengths).to(tl.int32)
        k += 1
    if scales is not None:
        divisors = tl.where(tl.load(feature + MEAN) != 0, tl.maximum(members, 1), 1)
        shares = tl.div_rn(tl.full([LANES], 1.0, tl.float32), divisors.to(tl.float32))
        while k > 0:
            k -= 1
            weights = weights_at(feature, starts + k, k < lengths)
            tl.store(scales + starts + k, weights * shares, mask=k < lengths)


def weight_gradients(feature: np.ndarray, plan: Plan, addresses: Tensor, result: Tensor) -> None:
    device, tile = result.device, tile_for(feature["dim"])
    sources, _ = trace_bags(feature, plan.ids, scaled=False)
    launch(
        _weight_gradients,
        device,
        grid_for(len(result), tile["height"]),
        *(constant(feature, device), plan.ids, plan.inverse, addresses, sources, result),
        **tile,
        narrow=bool(feature["encoding"].any()),
    )


@kernel
def _weight_gradients(
    feature: tl.tensor,
    ids: tl.tensor,
    inverse: tl.tensor,
    addresses: tl.tensor,
    sources: tl.tensor,
    result: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    narrow: tl.constexpr,
) -> None:
    i, active = block_of(tl.load(feature + NUM_IDS), height)
    positions = tl.load(feature + FIRST_ID) + i
    counts = is_member(feature, ids, positions, active)
    numbers = tl.load(inverse + positions, mask=counts, other=0)
    rows = tl.load(addresses + numbers, mask=counts, other=0)
    mask = vectors.tile_mask(counts, tl.load(feature + DIM), width, 1)
    values = vectors.load_rows(rows, mask, tl.load(feature + ENCODING), 1, narrow)
    gradients = vectors.load(tl.load(sources + positions, mask=counts, other=0), mask, 1)
    tl.store(result + i, tl.sum(values * gradients, axis=1), mask=active)
