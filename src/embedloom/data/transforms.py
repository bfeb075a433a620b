"""From raw numbers to what the model sees. Saved runs depend on these staying as they are."""

from collections.abc import Sequence

import numpy as np
from numpy import float32, int32, uint64

from embedloom.data.schema import Column
from embedloom.kernels.cpu.jit import helper, kernel
from embedloom.keys import MISSING_KEY

_MOST_DEVIATIONS = float32(10)
_MOST_ROBUST = float32(4)
_MOST_WEIGHT = 16.0
_ZERO, _ONE, _LN_2 = float32(0), float32(1), float32(0.6931471805599453)
_LEAST_NORMAL, _HUGE = float32(2.0**-126), float32(1e38)
_ROOT_OF_HALF = float32(0.5**0.5).view(int32)
_OUTSIDE = 1 << 20
"""The keys of buckets beyond a column's span start here."""
_EXACT = 1 << 24
_FRACTIONS = 1 << 62
"""The keys of fractions lie around this."""

_NONE, _LOG, _SHIFTED_LOG, _STANDARDIZE, _ROBUST = range(5)
_CODES = {"none": _NONE, "log": _LOG, "standardize": _STANDARDIZE, "robust": _ROBUST}


class NumberTransforms:
    """The transforms and buckets of some number columns, applied to all of them at once."""

    def __init__(self, columns: Sequence[Column]) -> None:
        dense = [(i, c) for i, c in enumerate(columns) if c.transform != "bucket"]
        codes = [_CODES[c.transform] if c.offset is None else _SHIFTED_LOG for _, c in dense]
        shifts = [c.mean if c.offset is None else c.offset for _, c in dense]
        self.dense_columns = [column for _, column in dense]
        self._dense = (
            np.array([i for i, _ in dense], np.int64),
            np.array(codes, np.int64),
            np.array(shifts, float32),
            np.array([c.deviation for _, c in dense], float32),
        )
        # One logarithm for all columns, as in Criteo's layout, is a loop that vectorizes.
        alike = len(dense) == len(columns) and len(set(zip(codes, shifts, strict=True))) == 1
        self._one_code = codes[0] if alike else None

        bucketed = [(i, c) for i, c in enumerate(columns) if c.buckets]
        bounds = [c.buckets if isinstance(c.buckets, list) else [] for _, c in bucketed]
        self.num_buckets = len(bucketed)
        self._buckets = (
            np.array([i for i, _ in bucketed], np.int64),
            np.cumsum([0, *map(len, bounds)], dtype=np.int64),
            np.array([bound for own in bounds for bound in own], float32),
            np.array([c.span or (-np.inf, np.inf) for _, c in bucketed], float32).reshape(-1, 2),
        )

    def dense(self, raw: np.ndarray) -> np.ndarray:
        """Transforms float32 [rows, columns]. Missing gives 0, and an undefined logarithm -inf."""
        out = np.empty((len(raw), len(self.dense_columns)), float32)
        if self._one_code == _LOG:
            _signed_logs(raw.reshape(-1), out.reshape(-1))
        elif self._one_code == _SHIFTED_LOG:
            _shifted_logs(raw.reshape(-1), self._dense[2][0], out.reshape(-1))
        elif self.dense_columns:
            _transform(raw, *self._dense, out)
        return out

    def buckets(self, raw: np.ndarray, out: np.ndarray, first: int) -> None:
        """Writes the keys of the buckets to the columns of `out` from `first` on."""
        if self.num_buckets == raw.shape[1] and not len(self._buckets[2]):
            _half_octaves(raw, out, first)
        elif self.num_buckets:
            _buckets(raw, *self._buckets, out, first)


def standardized(vectors: np.ndarray, means: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    """Standardizes each place of float32 vectors, within 10 deviations. Missing gives 0."""
    with np.errstate(over="ignore"):
        values = (vectors - means) / deviations
    values.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS, out=values)
    values[np.isnan(values)] = 0
    return values


def bounded_weights(weights: np.ndarray) -> np.ndarray:
    """Keeps the weights of list items within ±1, and takes 1 + ln of others. Missing gives 1."""
    weights[np.isnan(weights)] = 1
    if len(large := np.flatnonzero(np.abs(weights) > 1)):
        sizes = np.minimum(1 + np.log(np.abs(weights[large]), dtype=np.float64), _MOST_WEIGHT)
        weights[large] = np.copysign(sizes, weights[large])
    return weights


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


@helper
def _signed_log(x: float32) -> float32:
    size = abs(x)
    rounded = _ONE + size
    value = _log(rounded) + (size - (rounded - _ONE)) / rounded
    return -value if x < 0 else value


@helper
def _shifted_log(x: float32, offset: float32) -> float32:
    return _log(x + offset) if x + offset >= _LEAST_NORMAL else float32(-np.inf)


@helper
def _within(x: float32, most: float32) -> float32:
    return most if x > most else -most if x < -most else x


@kernel
def _signed_logs(raw: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(raw)):
        value = _signed_log(raw[i])
        out[i] = value if raw[i] == raw[i] else _ZERO


@kernel
def _shifted_logs(raw: np.ndarray, offset: float32, out: np.ndarray) -> None:
    for i in range(len(raw)):
        value = _shifted_log(raw[i], offset)
        out[i] = value if raw[i] == raw[i] else _ZERO


@kernel
def _transform(
    raw: np.ndarray,
    sources: np.ndarray,
    codes: np.ndarray,
    shifts: np.ndarray,
    scales: np.ndarray,
    out: np.ndarray,
) -> None:
    for row in range(len(raw)):
        for i in range(len(sources)):
            value = x = raw[row, uint64(sources[i])]
            if codes[i] == _ROBUST:
                value = _signed_log(_within((x - shifts[i]) / scales[i], _HUGE))
                value /= np.sqrt(_ONE + value * value / (_MOST_ROBUST * _MOST_ROBUST))
            elif codes[i] == _STANDARDIZE:
                value = _within((x - shifts[i]) / scales[i], _MOST_DEVIATIONS)
            elif codes[i] == _LOG:
                value = _signed_log(x)
            elif codes[i] == _SHIFTED_LOG:
                value = _shifted_log(x, shifts[i])
            out[row, i] = value if x == x else _ZERO


@kernel
def keys_by_value(
    raw: np.ndarray, sources: np.ndarray, targets: np.ndarray, ids: np.ndarray
) -> None:
    """Gives the ids that are numbers too one key for all spellings, such as `1,200` and `1200`."""
    for row in range(len(raw)):
        for i in range(len(sources)):
            x, target = raw[row, uint64(sources[i])], uint64(targets[i])
            # Larger whole numbers have lost digits as floats, so they keep the key of their text.
            if abs(x) < _EXACT or (abs(x) < 2.0**62 and ids[row, target] == MISSING_KEY):
                fraction = _FRACTIONS + float32(x).view(int32)
                ids[row, target] = np.int64(x) if x == np.floor(x) else fraction


@helper
def _half_octave(x: float32) -> int:
    """A float's sign, exponent and first bit of fraction: 0, 1, 2, 3, 4-5, 6-7, 8-11, ..."""
    bits = float32(x).view(int32)
    size = (bits & 0x7FFFFFFF) >> 22
    return size if bits >= 0 else -size  # type: ignore[return-value]


@kernel
def _half_octaves(raw: np.ndarray, out: np.ndarray, first: int) -> None:
    for row in range(len(raw)):
        for i in range(raw.shape[1]):
            x = raw[row, i]
            key = _half_octave(x)
            out[row, uint64(first + i)] = key if x == x else MISSING_KEY


@kernel
def _buckets(
    raw: np.ndarray,
    sources: np.ndarray,
    offsets: np.ndarray,
    bounds: np.ndarray,
    spans: np.ndarray,
    out: np.ndarray,
    first: int,
) -> None:
    for row in range(len(raw)):
        for i in range(len(sources)):
            x, at, count = raw[row, uint64(sources[i])], offsets[i], offsets[i + 1] - offsets[i]
            if not count:
                key = _half_octave(x)
            elif x < spans[i, 0]:
                key = _half_octave(x - spans[i, 0]) - _OUTSIDE
            elif x > spans[i, 1]:
                key = _half_octave(x - spans[i, 1]) + _OUTSIDE
            else:
                while count > 1:
                    half = count >> 1
                    at += half * (bounds[uint64(at + half)] <= x)
                    count -= half
                key = at - offsets[i] + (bounds[uint64(at)] <= x)
            out[row, uint64(first + i)] = key if x == x else MISSING_KEY
