"""The outcome of comparing one array, or one table by key."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from embedloom.checkpoint.tensors import Entry
from embedloom.compare import kernels
from embedloom.compare.options import Options
from embedloom.compare.values import MOST_WORST, Errors, measure

KEY = "key"


@dataclass(frozen=True)
class Place:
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
class Strays:
    """Keys that only one side has."""

    count: int = 0
    lowest: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, keys: np.ndarray) -> "Strays":
        return cls(len(keys), np.sort(keys)[:MOST_WORST].tolist())

    def __add__(self, other: "Strays") -> "Strays":
        return Strays(self.count + other.count, sorted(self.lowest + other.lowest)[:MOST_WORST])


@dataclass
class Finding:
    place: Place
    errors: Errors = field(default_factory=Errors)
    fault: str | None = None
    """A difference of form, such as a shape."""
    only_test: Strays = field(default_factory=Strays)
    only_golden: Strays = field(default_factory=Strays)
    by_key: bool = False

    @property
    def strays(self) -> int:
        return self.only_test.count + self.only_golden.count

    @property
    def differs(self) -> bool:
        return bool(self.fault or self.strays or self.errors.beyond)

    @property
    def is_unlike_rounding(self) -> bool:
        integers_differ = self.errors.beyond and not self.errors.epsilon
        return bool(self.fault or self.strays or self.errors.not_finite or integers_differ)

    def absorb(self, other: "Finding") -> None:
        """Add the finding for a further piece of the same array."""
        self.errors += other.errors
        self.only_test += other.only_test
        self.only_golden += other.only_golden


def one_sided(place: Place, *, in_test: bool) -> Finding:
    return Finding(place, fault=f"only in {'TEST' if in_test else 'GOLDEN'}")


def form_fault(test: Entry, golden: Entry, options: Options) -> str | None:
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
    options: Options,
    keys: np.ndarray | None = None,
    scale: float | None = None,
) -> Finding:
    first_axis = 0 if keys is None else 1
    entries = [Entry(side.dtype, tuple(side.shape[first_axis:])) for side in (test, golden)]
    finding = Finding(place, fault=form_fault(entries[0], entries[1], options))
    finding.by_key = keys is not None
    if test.shape == golden.shape:
        finding.errors = measure(test, golden, options, keys, scale=scale)
    return finding


def compare_parts(
    place: Place,
    test: Mapping[str, Tensor],
    golden: Mapping[str, Tensor],
    options: Options,
    scales: Mapping[str, float],
    keys: np.ndarray | None = None,
) -> list[Finding]:
    """A part that `scales` lacks is judged by its own largest value."""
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
    options: Options,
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
            key_sets.only_golden = Strays.of(keys[~shared])
            golden = {name: _take(column, shared.nonzero()[0]) for name, column in golden.items()}
            keys, rows = keys[shared], rows[shared]
        if len(rows) < len(test_keys):
            key_sets.only_test = Strays.of(np.delete(test_keys, rows))
        test = {name: _take(column, rows) for name, column in test.items()}
    return [key_sets, *compare_parts(place, test, golden, options, scales, keys)]


def _take(column: Tensor, rows: np.ndarray) -> Tensor:
    # Through NumPy, which starts no threads of its own: checkpoints are compared in several.
    same_width = {2: torch.int16, 4: torch.int32, 8: torch.int64}.get(column.itemsize, torch.int8)
    return torch.from_numpy(column.view(same_width).numpy().take(rows, 0)).view(column.dtype)
