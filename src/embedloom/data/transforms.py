"""From raw numbers to what the model sees. Saved runs depend on these staying as they are."""

import itertools
from collections.abc import Sequence

import numpy as np

from embedloom.data.schema import Column
from embedloom.kernels.cpu.jit import kernel
from embedloom.keys import MISSING_KEY

_MOST_DEVIATIONS = 10.0


def runs(columns: Sequence[Column]) -> list[tuple[Column, slice]]:
    """Neighbouring columns that are transformed alike, so that one call serves them all."""
    found, start = [], 0
    alike = itertools.groupby(
        columns, lambda c: (c.transform, c.offset, c.mean, c.deviation, c.buckets)
    )
    for _, group in alike:
        members = list(group)
        found.append((members[0], slice(start, start + len(members))))
        start += len(members)
    return found


def dense(raw: np.ndarray, column: Column) -> np.ndarray:
    """Missing numbers give 0. A logarithm that does not exist gives minus infinity."""
    with np.errstate(all="ignore"):
        if column.transform == "log" and column.offset is not None:
            values = raw + np.float32(column.offset)
            np.log(np.maximum(values, 0, out=values), out=values)
        elif column.transform == "log":
            values = np.abs(raw)
            np.copysign(np.log1p(values, out=values), raw, out=values)
        elif column.transform == "standardize":
            values = (raw - np.float32(column.mean)) / np.float32(column.deviation)
            values.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS, out=values)
        else:
            values = raw.copy()
    values = np.ascontiguousarray(values)
    _zero_gaps(values.reshape(-1))
    return values


def bucket(raw: np.ndarray, span: slice, column: Column, out: np.ndarray, first: int) -> None:
    """Write the bucket keys of `raw[:, span]` to the columns of `out` from `first` on."""
    if isinstance(column.buckets, list):
        values = raw[:, span]
        keys = np.searchsorted(np.array(column.buckets, np.float32), values, side="right")
        out[:, first : first + values.shape[1]] = np.where(np.isnan(values), MISSING_KEY, keys)
    else:
        _half_octaves(raw.view(np.int32), span.start, span.stop, out, first)


@kernel
def _zero_gaps(values: np.ndarray) -> None:
    for i in range(len(values)):
        values[i] = values[i] if values[i] == values[i] else 0


@kernel
def _half_octaves(bits: np.ndarray, start: int, stop: int, out: np.ndarray, first: int) -> None:
    """A float's sign, exponent and first bit of fraction: 0, 1, 2, 3, 4-5, 6-7, 8-11, ..."""
    for row in range(len(bits)):
        for i in range(stop - start):
            value = bits[row, np.uint64(start + i)]
            size = value & 0x7FFFFFFF
            key = size >> 22 if value >= 0 else -(size >> 22)
            out[row, np.uint64(first + i)] = MISSING_KEY if size > 0x7F800000 else key
