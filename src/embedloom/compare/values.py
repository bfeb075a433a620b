"""How far two arrays of one shape are apart."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from embedloom.compare import kernels
from embedloom.compare.options import Options

MOST_WORST = 10
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Worst:
    """The value that is furthest off in a key's row, or one value of an array without keys."""

    key: int | None
    index: int
    """Its place in the flattened row or array."""
    test: float
    golden: float
    error: float
    """Infinite where only one side is finite."""
    beyond: bool

    @property
    def order(self) -> tuple[bool, float, int, int]:
        return not self.beyond, -self.error, self.key or 0, self.index


@dataclass
class Errors:
    """Add them with `+=` to cover several arrays, or several pieces of one."""

    values: int = 0
    unequal: int = 0
    beyond: int = 0
    """Values that are out of tolerance."""
    not_finite: int = 0
    """Those of them that are NaN or infinite on one side."""
    shared_not_finite: int = 0
    absolute: float = 0.0
    relative: float = 0.0
    ulp: int = 0
    error_squares: float = 0.0
    golden_squares: float = 0.0
    epsilon: float = 0.0
    """Of the coarsest floating-point type."""
    worst: list[Worst] = field(default_factory=list)

    def __iadd__(self, other: "Errors") -> "Errors":
        self.values += other.values
        self.unequal += other.unequal
        self.beyond += other.beyond
        self.not_finite += other.not_finite
        self.shared_not_finite += other.shared_not_finite
        self.absolute = max(self.absolute, other.absolute)
        self.relative = max(self.relative, other.relative)
        self.ulp = max(self.ulp, other.ulp)
        self.error_squares += other.error_squares
        self.golden_squares += other.golden_squares
        self.epsilon = max(self.epsilon, other.epsilon)
        self.worst = sorted(self.worst + other.worst, key=lambda worst: worst.order)[:MOST_WORST]
        return self

    @property
    def norm(self) -> float:
        """The norm of the error over that of the golden values, and 1 at most."""
        if self.error_squares >= self.golden_squares:
            return float(self.error_squares > 0)
        return math.sqrt(self.error_squares / self.golden_squares)


def measure(
    test: Tensor,
    golden: Tensor,
    options: Options,
    keys: np.ndarray | None = None,
    *,
    scale: float | None = None,
    precision: torch.dtype | None = None,
    first_index: int = 0,
) -> Errors:
    """Row `i` belongs to `keys[i]`. Tolerance and ULP follow `precision`, or the coarser dtype."""
    test, golden = _flat(test), _flat(golden)
    if not len(golden):
        return Errors()
    floats = [side.dtype for side in (test, golden) if side.is_floating_point()]
    if floats:
        precision = precision or max(floats, key=lambda dtype: torch.finfo(dtype).eps)
        pair: _Pair = _Floats(test, golden, precision, options, scale)
    else:
        pair = _Integers(test, golden)
    errors, places = pair.measure()
    if len(places):
        width = 1 if keys is None else len(golden) // len(keys)
        errors.worst = [
            Worst(None, first_index + place, *rest)
            if keys is None
            else Worst(int(keys[place // width]), place % width, *rest)
            for place, rest in _worst(pair, places, width)
        ]
    return errors


def largest(values: Tensor) -> float:
    """The largest finite magnitude."""
    flat = _flat(values)
    return kernels.largest_finite((flat if flat.dtype == torch.float64 else flat.float()).numpy())


def _flat(tensor: Tensor) -> Tensor:
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.contiguous().as_strided((real.numel(),), (1,))


class _Integers:
    """They are equal or they are not: no tolerance applies."""

    def __init__(self, test: Tensor, golden: Tensor) -> None:
        self.test, self.golden = test.long().numpy(), golden.long().numpy()

    def measure(self) -> tuple[Errors, np.ndarray]:
        places = np.flatnonzero(self.test != self.golden)
        errors = Errors(len(self.golden), len(places), len(places))
        if len(places):
            error, size = self.judge(places)[0], np.abs(self.golden.astype(np.float64))
            errors.absolute = float(error.max())
            errors.relative = float((error / np.where(size[places], size[places], error)).max())
            errors.error_squares = float(np.square(error).sum())
            errors.golden_squares = float(np.square(size).sum())
        return errors, places

    def judge(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        test, golden = self.test[places], self.golden[places]
        distance = (np.maximum(test, golden) - np.minimum(test, golden)).view(np.uint64)
        return distance.astype(np.float64), distance > 0


class _Floats:
    def __init__(
        self,
        test: Tensor,
        golden: Tensor,
        precision: torch.dtype,
        options: Options,
        scale: float | None,
    ) -> None:
        narrow = all(s.is_floating_point() and s.dtype != torch.float64 for s in (test, golden))
        wide = torch.float32 if narrow else torch.float64
        self.test, self.golden = test.to(wide).numpy(), golden.to(wide).numpy()
        self._precision = precision
        self._bits = [
            side.to(precision).view(_BITS[precision.itemsize]).to(_BITS[wide.itemsize]).numpy()
            for side in (test, golden)
        ]
        if scale is None:
            scale = kernels.largest_finite(self.golden)
        self._unit = min(max(scale, 1e-30), 1e30) if scale else 1.0
        tolerance = np.minimum(options.tolerance(precision, scale), torch.finfo(wide).max)
        self._rtol, self._atol = tolerance.astype(self.golden.dtype)

    def measure(self) -> tuple[Errors, np.ndarray]:
        """Also gives places among which the worst are."""
        tiles = np.empty(-(-len(self.golden) // kernels.TILE), kernels.TILE_ERRORS)
        test_bits, golden_bits = self._bits
        magnitude = test_bits.dtype.type(2 ** (8 * self._precision.itemsize - 1) - 1)
        settings = magnitude, self._rtol, self._atol, self.golden.dtype.type(1 / self._unit)
        kernels.measure_tiles(self.test, self.golden, test_bits, golden_bits, *settings, tiles)
        errors = Errors(
            values=len(self.golden),
            unequal=int(tiles["unequal"].sum()),
            beyond=int(tiles["beyond"].sum()),
            absolute=float(tiles["absolute"].max()),
            relative=min(float(tiles["relative"].max()), float(np.finfo(self.golden.dtype).max)),
            ulp=int(tiles["ulp"].max()),
            error_squares=float(tiles["error_squares"].sum()) * self._unit**2,
            golden_squares=float(tiles["golden_squares"].sum()) * self._unit**2,
            epsilon=torch.finfo(self._precision).eps,
        )
        places = self._in_worst_tiles(tiles, errors.beyond > 0)
        if not_finite := int(tiles["not_finite"].sum()):
            unmatched = np.flatnonzero(np.isinf(self.judge(slice(None))[0]))
            errors.not_finite = len(unmatched)
            errors.shared_not_finite = not_finite - len(unmatched)
            errors.unequal += len(unmatched)
            errors.beyond += len(unmatched)
            places = np.union1d(places, unmatched)
        return errors, places

    def _in_worst_tiles(self, tiles: np.ndarray, any_beyond: bool) -> np.ndarray:
        scores = tiles["absolute_beyond" if any_beyond else "absolute"]
        # Twice as many as rows are wanted, since a row may lie in two tiles.
        worst = np.argsort(-scores, kind="stable")[: 2 * MOST_WORST]
        worst = worst[scores[worst] > 0]
        if not len(worst):
            return worst
        least = scores[worst[-1]] if len(worst) == 2 * MOST_WORST else 0
        places = (kernels.TILE * np.sort(worst)[:, None] + np.arange(kernels.TILE)).ravel()
        places = places[: places.searchsorted(len(self.golden))]
        with np.errstate(all="ignore"):
            return places[np.abs(self.test[places] - self.golden[places]) >= least]

    def judge(self, places: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """Each place's absolute error, and whether that is out of tolerance."""
        test, golden = self.test[places], self.golden[places]
        with np.errstate(all="ignore"):
            error = np.abs(test - golden)
            error[np.isnan(error)] = np.inf
            error[(test == golden) | (np.isnan(test) & np.isnan(golden))] = 0
            return error, np.isinf(error) | (error > self._atol + self._rtol * np.abs(golden))


_Pair = _Integers | _Floats


def _worst(
    pair: _Pair, places: np.ndarray, width: int
) -> list[tuple[int, tuple[float, float, float, bool]]]:
    """The worst place in each of the worst rows. If any is out of tolerance, all of them are."""
    error, beyond = pair.judge(places)
    chosen = beyond if beyond.any() else error > 0
    places, error = places[chosen], error[chosen]
    rows = places // width
    found: list[tuple[int, tuple[float, float, float, bool]]] = []
    while len(found) < MOST_WORST and len(error) and error[best := error.argmax()] > 0:
        place = int(places[best])
        values = pair.test[place].item(), pair.golden[place].item()
        found.append((place, (*values, float(error[best]), bool(beyond.any()))))
        error[rows == rows[best]] = 0
    return found
