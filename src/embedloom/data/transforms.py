"""From raw numbers to what the model sees. Saved runs depend on these staying as they are."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy import float32, int32

from embedloom.data.schema import Column
from embedloom.kernels.cpu.jit import helper, kernel
from embedloom.keys import MISSING_KEY

_MOST_DEVIATIONS = 10.0
_ONE, _LN_2, _LEAST_NORMAL = float32(1), float32(0.6931471805599453), float32(2.0**-126)
_ROOT_OF_HALF = float32(0.5**0.5).view(int32)


def runs(columns: Sequence[Column]) -> list[tuple[Column, slice]]:
    """Groups adjacent columns with the same transform, so that one call serves each group."""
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
    """Transforms numbers. A missing one gives 0, and an undefined logarithm gives -inf."""
    raw = np.ascontiguousarray(raw)
    values = np.empty_like(raw)
    if column.transform == "log" and column.offset is not None:
        _shifted_logs(raw.reshape(-1), float32(column.offset), values.reshape(-1))
    elif column.transform == "log":
        _signed_logs(raw.reshape(-1), values.reshape(-1))
    else:
        values[:] = raw
        if column.transform == "standardize":
            with np.errstate(over="ignore"):
                values = (raw - float32(column.mean)) / float32(column.deviation)
            values.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS, out=values)
        values[np.isnan(values)] = 0
    return values


def bucket(raw: np.ndarray, span: slice, column: Column, out: np.ndarray, first: int) -> None:
    """Write the bucket keys of `raw[:, span]` to the columns of `out` from `first` on."""
    if isinstance(column.buckets, list):
        values = raw[:, span]
        keys = np.searchsorted(np.array(column.buckets, float32), values, side="right")
        out[:, first : first + values.shape[1]] = np.where(np.isnan(values), MISSING_KEY, keys)
    else:
        _half_octaves(raw.view(int32), span.start, span.stop, out, first)


@helper
def _log(x: float32) -> float32:
    """ln(x) of a normal float, in plain arithmetic: it vectorizes, and all processors agree."""
    bits = float32(x).view(int32)
    exponent = int32(bits - _ROOT_OF_HALF) >> 23
    fraction = int32(bits - (exponent << 23)).view(float32)
    s = (fraction - _ONE) / (fraction + _ONE)
    series = float32(2 / 9)
    for term in (float32(2 / 7), float32(2 / 5), float32(2 / 3), float32(2)):
        series = series * (s * s) + term
    return float32(int32(exponent)) * _LN_2 + s * series


@kernel
def _signed_logs(raw: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(raw)):
        size = abs(raw[i])
        rounded = _ONE + size
        value = _log(rounded) + (size - (rounded - _ONE)) / rounded
        value = -value if raw[i] < 0 else value
        out[i] = value if size == size else float32(0)


@kernel
def _shifted_logs(raw: np.ndarray, offset: float32, out: np.ndarray) -> None:
    for i in range(len(raw)):
        shifted = raw[i] + offset
        value = _log(shifted) if shifted >= _LEAST_NORMAL else float32(-np.inf)
        out[i] = value if shifted == shifted else float32(0)


@kernel
def _half_octaves(bits: np.ndarray, start: int, stop: int, out: np.ndarray, first: int) -> None:
    """A float's sign, exponent and first bit of fraction: 0, 1, 2, 3, 4-5, 6-7, 8-11, ..."""
    for row in range(len(bits)):
        for i in range(stop - start):
            value = bits[row, np.uint64(start + i)]
            size = value & 0x7FFFFFFF
            key = size >> 22 if value >= 0 else -(size >> 22)
            out[row, np.uint64(first + i)] = MISSING_KEY if size > 0x7F800000 else key
