"""Measures how far two arrays are apart, by position or by key."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from embedloom.checkpoint.tensors import TensorSpec
from embedloom.compare import kernels
from embedloom.compare.options import CompareOptions

KEY = "key"
MOST_WORST = 10
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class WorstValue:
    """The value with the largest error in a key's row, or a value of an array without keys."""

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
class ErrorStats:
    """Counts and sizes of errors. `+=` combines those of several arrays, or pieces of one."""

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
    """The machine epsilon of the coarsest floating-point type."""
    worst: list[WorstValue] = field(default_factory=list)

    def __iadd__(self, other: "ErrorStats") -> "ErrorStats":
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
        """The norm of the error divided by the norm of the golden values, capped at 1."""
        if self.error_squares >= self.golden_squares:
            return float(self.error_squares > 0)
        return math.sqrt(self.error_squares / self.golden_squares)


def measure(
    test: Tensor,
    golden: Tensor,
    options: CompareOptions,
    keys: np.ndarray | None = None,
    *,
    scale: float | None = None,
    precision: torch.dtype | None = None,
    first_index: int = 0,
) -> ErrorStats:
    """Measure the errors between two arrays of one shape.

    Args:
        test: The values in doubt.
        golden: The reference values.
        options: The tolerances.
        keys: The key of each row, if rows have keys.
        scale: The magnitude that the default `atol` follows. By default, the largest golden value.
        precision: The dtype that tolerance and ULP follow. By default, the coarser of the two.
        first_index: The index of the first value, if the arrays are pieces of larger ones.
    """
    test, golden = _flat(test), _flat(golden)
    if not len(golden):
        return ErrorStats()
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
            WorstValue(None, first_index + place, *rest)
            if keys is None
            else WorstValue(int(keys[place // width]), place % width, *rest)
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
    """Two arrays of integers, to which no tolerance applies."""

    def __init__(self, test: Tensor, golden: Tensor) -> None:
        self.test, self.golden = test.long().numpy(), golden.long().numpy()

    def measure(self) -> tuple[ErrorStats, np.ndarray]:
        places = np.flatnonzero(self.test != self.golden)
        errors = ErrorStats(len(self.golden), len(places), len(places))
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
    """Two arrays of which at least one holds floats."""

    def __init__(
        self,
        test: Tensor,
        golden: Tensor,
        precision: torch.dtype,
        options: CompareOptions,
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

    def measure(self) -> tuple[ErrorStats, np.ndarray]:
        """The errors, and indices that include those of the worst values."""
        tiles = np.empty(-(-len(self.golden) // kernels.TILE), kernels.TILE_ERRORS)
        test_bits, golden_bits = self._bits
        magnitude = test_bits.dtype.type(2 ** (8 * self._precision.itemsize - 1) - 1)
        settings = magnitude, self._rtol, self._atol, self.golden.dtype.type(1 / self._unit)
        kernels.measure_tiles(self.test, self.golden, test_bits, golden_bits, *settings, tiles)
        errors = ErrorStats(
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


@dataclass(frozen=True)
class Place:
    """Where in a run an array belongs."""

    step: int | None
    stage: str
    name: str | None
    """A table, a dense weight, an argument of the model, or `loss`. None for a whole step."""
    part: str | None = None
    """Such as `key`, `weight` or `slot.exp_avg`."""
    rank: int | None = None

    def at(self, part: str) -> "Place":
        return dataclasses.replace(self, part=part)


@dataclass
class UnmatchedKeys:
    """Keys that only one side has."""

    count: int = 0
    lowest: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, keys: np.ndarray) -> "UnmatchedKeys":
        return cls(len(keys), np.sort(keys)[:MOST_WORST].tolist())

    def __add__(self, other: "UnmatchedKeys") -> "UnmatchedKeys":
        return UnmatchedKeys(
            self.count + other.count, sorted(self.lowest + other.lowest)[:MOST_WORST]
        )


@dataclass
class Finding:
    """The outcome of comparing one array."""

    place: Place
    errors: ErrorStats = field(default_factory=ErrorStats)
    mismatch: str | None = None
    """A difference that is not one of values, such as another shape."""
    only_test: UnmatchedKeys = field(default_factory=UnmatchedKeys)
    only_golden: UnmatchedKeys = field(default_factory=UnmatchedKeys)
    by_key: bool = False

    @property
    def unmatched(self) -> int:
        return self.only_test.count + self.only_golden.count

    @property
    def differs(self) -> bool:
        return bool(self.mismatch or self.unmatched or self.errors.beyond)

    @property
    def is_structural(self) -> bool:
        """Whether it differs in a way that rounding cannot cause."""
        integers_differ = self.errors.beyond and not self.errors.epsilon
        return bool(self.mismatch or self.unmatched or self.errors.not_finite or integers_differ)

    def merge(self, other: "Finding") -> None:
        """Add the finding for a further piece of the same array."""
        self.errors += other.errors
        self.only_test += other.only_test
        self.only_golden += other.only_golden


def one_sided(place: Place, *, in_test: bool) -> Finding:
    """The finding for something that only one of the runs has."""
    return Finding(place, mismatch=f"only in {'TEST' if in_test else 'GOLDEN'}")


def form_mismatch(test: TensorSpec, golden: TensorSpec, options: CompareOptions) -> str | None:
    """Describe how the shapes or dtypes differ, if they do."""
    if test.shape != golden.shape:
        return f"shape {[*test.shape]} in TEST, {[*golden.shape]} in GOLDEN"
    if test.dtype != golden.dtype and not options.any_dtype:
        names = (str(entry.dtype).removeprefix("torch.") for entry in (test, golden))
        return "dtype {} in TEST, {} in GOLDEN".format(*names)
    return None


def compare_arrays(
    place: Place,
    test: Tensor,
    golden: Tensor,
    options: CompareOptions,
    keys: np.ndarray | None = None,
    scale: float | None = None,
) -> Finding:
    """Compare shape, dtype and values. `keys` and `scale` are as for `measure`."""
    first_axis = 0 if keys is None else 1
    entries = [TensorSpec(side.dtype, tuple(side.shape[first_axis:])) for side in (test, golden)]
    finding = Finding(place, mismatch=form_mismatch(entries[0], entries[1], options))
    finding.by_key = keys is not None
    if test.shape == golden.shape:
        finding.errors = measure(test, golden, options, keys, scale=scale)
    return finding


def compare_parts(
    place: Place,
    test: Mapping[str, Tensor],
    golden: Mapping[str, Tensor],
    options: CompareOptions,
    scales: Mapping[str, float],
    keys: np.ndarray | None = None,
) -> list[Finding]:
    """Compare arrays by name. One that `scales` lacks is scaled by its own largest value."""
    return [
        compare_arrays(place.at(part), test[part], golden[part], options, keys, scales.get(part))
        if part in test and part in golden
        else one_sided(place.at(part), in_test=part in test)
        for part in {**golden, **test}
    ]


def compare_by_key(
    place: Place,
    test: Mapping[str, Tensor],
    golden: Mapping[str, Tensor],
    options: CompareOptions,
    scales: Mapping[str, float],
) -> list[Finding]:
    """A finding for the key sets, then one for each other column, over the keys that both have."""
    test_keys, keys = test[KEY].numpy(), golden[KEY].numpy()
    key_sets = Finding(place.at(KEY), by_key=True)
    test, golden = ({n: c for n, c in side.items() if n != KEY} for side in (test, golden))
    if not np.array_equal(test_keys, keys):
        rows = np.empty(len(keys), np.int64)
        slots = np.full(4 << len(test_keys).bit_length(), -1, np.int32)
        kernels.find_places(test_keys, keys, slots, rows)
        if not (shared := rows >= 0).all():
            key_sets.only_golden = UnmatchedKeys.of(keys[~shared])
            golden = {name: _take(column, shared.nonzero()[0]) for name, column in golden.items()}
            keys, rows = keys[shared], rows[shared]
        if len(rows) < len(test_keys):
            key_sets.only_test = UnmatchedKeys.of(np.delete(test_keys, rows))
        test = {name: _take(column, rows) for name, column in test.items()}
    return [key_sets, *compare_parts(place, test, golden, options, scales, keys)]


def _take(column: Tensor, rows: np.ndarray) -> Tensor:
    # Through NumPy, which starts no threads of its own: checkpoints are compared in several.
    same_width = {2: torch.int16, 4: torch.int32, 8: torch.int64}.get(column.itemsize, torch.int8)
    return torch.from_numpy(column.view(same_width).numpy().take(rows, 0)).view(column.dtype)
