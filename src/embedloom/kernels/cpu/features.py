"""What kernels read from a `FEATURE` record. Positions count among all ids of the lookup."""

from typing import Any

import numpy as np

from embedloom.kernels.cpu.jit import helper
from embedloom.kernels.cpu.pointers import float32s, int64s


@helper
def bag_range(feature: Any, bag: int) -> tuple[int, int]:
    offsets = int64s(feature.offsets)
    end = offsets[bag + 1] if bag + 1 < feature.num_bags else feature.num_ids
    return feature.first_id + offsets[bag], feature.first_id + end


@helper
def is_padding(feature: Any, key: int) -> bool:
    return feature.padded != 0 and key == feature.padding_key


@helper
def weight_at(feature: Any, position: int) -> Any:
    if feature.weights:
        return float32s(feature.weights)[position - feature.first_id]
    return np.float32(1)


@helper
def divisor(feature: Any, begin: int, end: int, ids: np.ndarray) -> int:
    """What the sum of a bag is divided by."""
    if not feature.mean:
        return 1
    members = end - begin
    if feature.padded:
        for i in range(begin, end):
            members -= ids[np.uint64(i)] == feature.padding_key
    return max(members, 1)


@helper
def share_of(feature: Any, begin: int, end: int, ids: np.ndarray) -> Any:
    """How much of a bag's gradient each of its ids gets, before any weight."""
    return np.float32(1 / divisor(feature, begin, end, ids)) if feature.mean else np.float32(1)
