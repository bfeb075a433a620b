"""Small operations on int64 arrays, for which NumPy would need several calls."""

import numpy as np

from embedloom.kernels.cpu.jit import kernel
from embedloom.kernels.cpu.pointers import int64s


@kernel
def segmented_arange(lines: np.ndarray, out: int) -> None:
    """`lines` has a column for each segment: its first value, its step and its size."""
    for segment in range(lines.shape[1]):
        first, step, size = lines[0, segment], lines[1, segment], lines[2, segment]
        for i in range(size):
            int64s(out)[i] = first + step * i
        out += 8 * size


@kernel
def counting_sort(size: int, labels: int, counts: np.ndarray, ends: np.ndarray, order: int) -> None:
    """Write the stable argsort of the labels, and add how often each occurs to `counts`."""
    for i in range(size):
        counts[int64s(labels)[i]] += 1
    start = 0
    for label in range(len(counts)):
        ends[label] = start
        start += counts[label]
    for i in range(size):
        label = int64s(labels)[i]
        int64s(order)[ends[label]] = i
        ends[label] += 1
