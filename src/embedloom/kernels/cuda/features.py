"""Reads a `FEATURE` record from inside a kernel, and checks its offsets."""

import numpy as np
import torch
import triton
import triton.language as tl

from embedloom.kernels import layout
from embedloom.kernels.cuda.launching import constant, grid_for, kernel, launch
from embedloom.kernels.cuda.records import any_of, block_of, field, float32s, int64s, words_in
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
