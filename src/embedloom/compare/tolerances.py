"""The default tolerances for recordings: their scales, and what rounding can explain."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from embedloom.compare.arrays import KEY, largest
from embedloom.compare.recording.format import first_of_each
from embedloom.compare.recording.merge import Address, MergedStep, Parts
from embedloom.errors import listed

_NOISE = 1e-4
"""The share of the largest gradient that rounding error can reach in a sum that cancels."""
_DRIFTED = 1e-5
"""The relative error of the weights from which gradients are no longer held to the defaults."""
_MOST_ERROR = 0.5
"""A relative error of the gradients that rounding never explains."""
_ANY = torch.finfo(torch.float32).max

Pair = tuple[Parts, Parts]
"""An item in the test run and in the golden run."""


class Scales:
    """The scales that the default `atol` follows, taken from the golden run step by step.

    Dense weights share a scale, since one whose true gradient is zero holds only rounding error.
    Updated weights are scaled by the largest move of a step so far: their own size would hide a
    wrong learning rate, and errors remain after the rate has fallen.
    """

    def __init__(self) -> None:
        self._dense: dict[str, dict[str, float]] = {}
        self._weights: dict[str, Tensor] = {}
        self._moves: dict[str | None, float] = defaultdict(float)
        """By table, and under None for the dense weights."""

    def advance(self, step: MergedStep) -> None:
        """Take in the golden run's next step."""
        self._dense = defaultdict(lambda: defaultdict(float))
        for (stage, kind, name), joined in step.items.items():
            if (stage, kind) == ("start", "dense"):
                self._weights[name] = joined[None]["weight"]
        for (stage, kind, name), joined in step.items.items():
            parts = joined[None]
            if kind == "dense":
                self._add_dense(stage, name, parts)
            elif stage == "update" and (before := step.items.get(("lookup", kind, name))):
                self._moves[name] = max(self._moves[name], _move(before[None], parts))

    def of(self, address: Address) -> dict[str, float]:
        """The scale of each of an item's parts, unless that is its own largest value."""
        stage, kind, name = address
        scales = dict(self._dense[stage]) if kind == "dense" else {}
        if stage == "update" and (move := self._moves[name if kind == "table" else None]):
            scales["weight"] = move
        return scales

    def _add_dense(self, stage: str, name: str, parts: Parts) -> None:
        for part, values in parts.items():
            if values.is_floating_point():
                self._dense[stage][part] = max(self._dense[stage][part], largest(values))
        if stage == "update" and (after := parts["weight"]).is_floating_point():
            before, self._weights[name] = self._weights.get(name, after), after
            if before.shape == after.shape:
                self._moves[None] = max(self._moves[None], largest(after.float() - before.float()))


def _move(before: Parts, after: Parts) -> float:
    """The largest change of a weight. Both sets of rows are in order of key."""
    rows = torch.searchsorted(before[KEY], after[KEY]).clamp_(max=len(before[KEY]) - 1)
    moves = after["weight"].float() - before["weight"][rows].float()
    return largest(moves[before[KEY][rows] == after[KEY]])


@dataclass
class _GradientErrors:
    """The largest relative error that rounding has put in each element's gradient."""

    dense: dict[str, Tensor] = field(default_factory=dict)
    rows: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Sorted keys and their rows. Rows whose errors are negligible are left out."""

    def copy(self) -> "_GradientErrors":
        return _GradientErrors(dict(self.dense), dict(self.rows))

    def add_dense(self, name: str, shares: Tensor) -> None:
        self.dense[name] = shares.maximum(self.dense.get(name, shares))

    def add_rows(self, table: str, keys: Tensor, shares: Tensor) -> None:
        earlier = self.of_rows(table, keys)
        shares = shares if earlier is None else shares.maximum(earlier)
        worth_keeping = (shares > _DRIFTED).any(1)
        keys, shares = keys[worth_keeping], shares[worth_keeping]
        if table in self.rows:
            old_keys, old_shares = self.rows[table]
            keys, shares = torch.cat([keys, old_keys]), torch.cat([shares, old_shares])
        if len(keys):
            first = first_of_each(keys)
            self.rows[table] = keys[first], shares[first]

    def of_rows(self, table: str, keys: Tensor) -> Tensor | None:
        if table not in self.rows:
            return None
        known, shares = self.rows[table]
        rows = torch.searchsorted(known, keys).clamp_(max=len(known) - 1)
        return shares[rows] * (known[rows] == keys)[:, None]


class Rounding:
    """Traces differences back to rounding, so that two correct runs compare as equal.

    Rounding outgrows a fixed tolerance in three ways, and each is recognised by its evidence:

    - Adagrad and Adam divide by the gradient's size. An element whose gradient is mostly rounding
      error moves by a whole learning rate, in either direction. So each element is allowed the
      relative error that rounding has put in its gradient, times the distance it can have moved.
    - Rounding can put the input of a ReLU on the other side of zero. The error of that layer's
      gradient is then confined to one unit.
    - Once these have moved weights that matter, gradients differ by about the square root of the
      weights' relative error, since that share of the ReLUs flips.
    """

    def __init__(self, scales: Scales) -> None:
        self._scales = scales
        self._first_step: int | None = None
        self._steps = 0
        self._errors = self._earlier_errors = _GradientErrors()
        """With this step's gradients, and without: those cannot explain what came before them."""
        self._weights: dict[str, Pair] = {}
        """The dense weights of both runs after the last step."""
        self._drift = 0.0
        """The largest relative error so far that rounding explains in weights that matter."""
        self._largest_error = 0.0
        """The largest absolute error that rounding explains in a dense weight."""
        self._gradient_limit = self._loss_limit = 0.0
        self._gradients_agree = False
        self._cause = ""
        self._drift_note = ""
        self._magnified: dict[str, None] = {}

    def advance(self, number: int, test: MergedStep, golden: MergedStep, epsilon: float) -> None:
        """Take in the next step. `epsilon` is that of an autocast type that both runs use."""
        self._first_step = self._first_step or number
        self._steps = number - self._first_step + 1
        dense, rows = (dict(_pairs(test, golden, "gradient", kind)) for kind in ("dense", "table"))
        noise = _NOISE * self._scales.of(("gradient", "dense", "")).get("weight", 0.0)
        self._weights |= _pairs(test, golden, "start", "dense")
        self._measure_drift(dict(_pairs(test, golden, "lookup", "table")), dense, noise)

        drifted = self._drift if self._drift > _DRIFTED else 0.0
        self._loss_limit = max(drifted, epsilon)
        self._gradient_limit = min(_MOST_ERROR, 10 * max(math.sqrt(drifted), epsilon))
        error = max(_relative_error(pairs.values()) for pairs in (dense, rows))
        unexplained = max(self._gradient_limit, _DRIFTED) <= error <= _MOST_ERROR
        flipped = _flipped_unit(dense, rows) if unexplained else None
        self._gradients_agree = error < self._gradient_limit or flipped is not None
        if flipped is not None and not self._cause:
            self._cause = (
                f"In step {number} the error of the gradient of {flipped!r} is confined to single "
                "units, as when rounding puts the input of a ReLU on the other side of zero. "
            )

        self._earlier_errors, self._errors = self._errors, self._errors.copy()
        for name, pair in dense.items():
            self._errors.add_dense(name, _shares(pair, _ANY if self._gradients_agree else noise))
        for name, pair in rows.items():
            most = _ANY if self._gradients_agree else _NOISE * largest(pair[1]["weight"])
            self._errors.add_rows(name, pair[1][KEY], _shares(pair, most))
        self._weights |= _pairs(test, golden, "update", "dense")
        for name, pair in self._weights.items():
            explained = self._explained("dense", name, pair)
            self._largest_error = max(self._largest_error, largest(explained))

    def slack(self, address: Address, part: str, golden: Parts) -> Tensor | float:
        """The error that rounding explains in each value of one of an item's arrays."""
        stage, kind, name = address
        values = golden[part]
        if stage == "gradient":
            return _ANY if self._gradients_agree else 0.0
        if stage == "loss":
            return self._loss_limit * largest(values)
        errors = self._errors if stage == "update" else self._earlier_errors
        shares = errors.dense.get(name) if kind == "dense" else errors.of_rows(name, golden[KEY])
        if shares is None and kind == "dense":
            # A buffer. The running mean of a batch norm follows the bias before it.
            follows = self._largest_error if "mean" in name else 0.0
            return follows + self._gradient_limit * largest(values)
        if shares is None or not values.dim():
            return 0.0
        if shares.shape != values.shape:  # A slot with one value for each row.
            if shares.shape[:1] != values.shape or not shares.numel():
                return 0.0
            shares = shares.flatten(1).amax(1)
        scales = self._scales.of(("update", kind, name))
        if part != "weight":
            return 4 * shares * scales.get(part, largest(values))
        return 2 * shares * scales.get("weight", 0.0) * self._steps

    def report(self, step: int | None, address: Address) -> None:
        """Remember that slack was needed for this item, so that `notes` can tell the user."""
        if self._cause or self._gradient_limit:
            self._drift_note = self._drift_note or (
                f"{self._cause}From step {step} on, rounding has moved the runs apart, so only "
                "gross errors can be found there. Train with deterministic = true and compare "
                "with --exact to find small ones."
            )
        else:
            self._magnified[address[2]] = None

    @property
    def notes(self) -> list[str]:
        """What was put down to rounding."""
        magnified = (
            f"Values of {listed(self._magnified, 5)} differ, but only as far as the optimizer can "
            "magnify the rounding error in gradients that are nearly zero."
        )
        return [note for note in (magnified if self._magnified else None, self._drift_note) if note]

    def _measure_drift(
        self, rows: dict[str, Pair], gradients: dict[str, Pair], noise: float
    ) -> None:
        """A dense weight without a gradient above the noise does not affect the loss."""
        dense = [
            (self._explained("dense", name, pair) * (gradient.abs() > noise), pair[1]["weight"])
            for name, pair in self._weights.items()
            if name in gradients
            and (gradient := gradients[name][1]["weight"]).shape == pair[1]["weight"].shape
        ]
        tables = [
            (self._explained("table", n, pair), pair[1]["weight"]) for n, pair in rows.items()
        ]
        self._drift = max(self._drift, _norm_ratio(dense), _norm_ratio(tables))

    def _explained(self, kind: str, name: str, pair: Pair) -> Tensor:
        """The errors of weights, as far as rounding explains them. A buffer has none."""
        error = _error(pair)
        if kind == "dense" and name not in self._errors.dense:
            return torch.zeros_like(error)
        return error.minimum(torch.as_tensor(self.slack(("update", kind, name), "weight", pair[1])))


def _pairs(
    test: MergedStep, golden: MergedStep, stage: str, kind: str
) -> Iterator[tuple[str, Pair]]:
    """By name, the items of a stage that have floats of one shape, and the same keys, in both."""
    for address, merged in golden.items.items():
        if address[:2] == (stage, kind) and address in test.items:
            ours, theirs = test.items[address][None], merged[None]
            alike = ours["weight"].shape == theirs["weight"].shape and (
                kind == "dense" or torch.equal(ours[KEY], theirs[KEY])
            )
            if alike and theirs["weight"].is_floating_point():
                yield address[2], (ours, theirs)


def _error(pair: Pair) -> Tensor:
    return (pair[0]["weight"] - pair[1]["weight"]).float().abs().nan_to_num(0, 0)


def _shares(gradients: Pair, most_error: float) -> Tensor:
    """The relative error of each element, counting no more than `most_error` of its error."""
    size = gradients[0]["weight"].abs().maximum(gradients[1]["weight"].abs())
    return (_error(gradients).clamp(max=most_error) / size.float()).nan_to_num(0, 0)


def _norm_ratio(errors_and_values: Iterable[tuple[Tensor, Tensor]]) -> float:
    errors = values = 0.0
    for error, value in errors_and_values:
        errors += float(error.double().square().sum())
        values += float(value.double().nan_to_num(0, 0, 0).square().sum())
    return math.sqrt(errors / values) if values else float(errors > 0)


def _relative_error(pairs: Iterable[Pair]) -> float:
    return _norm_ratio((_error(pair), pair[1]["weight"]) for pair in pairs)


def _flipped_unit(dense: dict[str, Pair], rows: dict[str, Pair]) -> str | None:
    """A dense weight that has a real share of the gradients' error, all in a few of its units.

    A flipped ReLU reaches a second array too: the layer's bias, or the layers below it. Without
    that, the gradient was changed after the backward pass.
    """
    norms = {name: float(_error(pair).norm()) for name, pair in (dense | rows).items()}
    least = 0.01 * max(norms.values())
    off = [name for name, norm in norms.items() if norm > least]
    for name in off if len(off) > 1 else ():
        if name in dense and (error := _error(dense[name])).dim() and len(error) >= 4:
            units = error.double().square().reshape(len(error), -1).sum(1)
            if units.topk(min(4, len(units) // 4)).values.sum() > 0.999 * units.sum():
                return name
    return None
