"""The smoothed means of label counts. torch is slow to broadcast over their short dimensions."""

import numpy as np
from torch import Tensor

from embedloom.kernels.cpu import memory
from embedloom.kernels.cpu.pointers import float32s
from embedloom.kernels.cpu.threads import parallel


def smoothed_means(counts: Tensor, more_rows: Tensor, more_sums: Tensor) -> Tensor:
    """Return `(sums + more_sums) / (rows + more_rows)`, as [batch, counted, smoothings, labels].

    Args:
        counts: [batch, counted, 2, labels]: the rows and the sums. All tensors are float32.
        more_rows: [smoothings, labels].
        more_sums: [smoothings, labels].
    """
    counts, (batch, counted, _, _) = counts.contiguous(), counts.shape
    means = memory.empty(batch, counted, *more_rows.shape)
    _smooth(batch * counted, counts.data_ptr(), more_rows, more_sums, means.data_ptr())
    return means


@parallel(grain=1024)
def _smooth(
    _: int,
    start: int,
    stop: int,
    counts: int,
    more_rows: np.ndarray,
    more_sums: np.ndarray,
    means: int,
) -> None:
    smoothings, labels = more_rows.shape
    for smoothing in range(smoothings):
        for label in range(labels):
            rows, sums = float32s(counts + 4 * label), float32s(counts + 4 * (labels + label))
            out = float32s(means + 4 * (smoothing * labels + label))
            own_rows, own_sums = more_rows[smoothing, label], more_sums[smoothing, label]
            for i in range(start, stop):
                at = 2 * labels * i
                out[smoothings * labels * i] = (sums[at] + own_sums) / (rows[at] + own_rows)
