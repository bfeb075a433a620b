"""Checks the offsets of bags before any other kernel trusts them."""

import numpy as np

from embedloom.kernels.cpu.jit import kernel
from embedloom.kernels.cpu.pointers import int64s


@kernel
def check(features: np.ndarray, faulty: np.ndarray) -> None:
    for number in range(len(features)):
        feature = features[number]
        offsets, size = int64s(feature.offsets), feature.num_bags + feature.closed
        faulty[number] = False
        if feature.offsets and size:
            last = offsets[size - 1]
            wrong = last != feature.num_ids if feature.closed else last > feature.num_ids
            for i in range(1, size):
                wrong |= offsets[i] < offsets[i - 1]
            faulty[number] = wrong or offsets[0] != 0
