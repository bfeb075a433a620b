"""Compares the tensors that a model was called with.

The order of a batch's rows does not count, since it depends on how ranks share them. But the values
of a row must stay together, within an argument and across arguments.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from embedloom.compare.arrays import Finding, Place, compare_arrays
from embedloom.compare.options import CompareOptions
from embedloom.compare.recording.merge import MergedStep


@dataclass
class InputFindings:
    """The outcome for one step's arguments."""

    findings: list[Finding] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """Arguments that could not be paired."""
    reordered: list[str] = field(default_factory=list)
    """Arguments that have the same rows in another order."""


class _Argument:
    """One argument in both runs, joined over ranks and calls."""

    def __init__(
        self, place: Place, test: list[Tensor], golden: list[Tensor], options: CompareOptions
    ) -> None:
        self.place, self.options = place, options
        self.test, self.golden = _joined(test), _joined(golden)
        self.same_split = len(test) == len(golden)
        self.is_offsets = all(map(_rises_from_zero, (*test, *golden)))
        self.by_position = self.compare(self.test, self.golden)
        self.by_column = self.by_position
        """With each column sorted by itself, if that agrees better."""
        if (
            self.by_position.differs
            and not self.by_position.mismatch
            and not self.golden.is_complex()
        ):
            by_column = self.compare(self.test.sort(0).values, self.golden.sort(0).values)
            self.by_column = min(self.by_position, by_column, key=lambda f: f.errors.beyond)

    def compare(self, test: Tensor, golden: Tensor) -> Finding:
        return compare_arrays(self.place, test, golden, self.options)


def compare_inputs(
    number: int, test: MergedStep, golden: MergedStep, options: CompareOptions
) -> InputFindings:
    """Compare the arguments of the model in step `number`."""
    result, arguments = InputFindings(), []
    for address in (a for a in {**golden.items, **test.items} if a[1] == "argument"):
        if address in test.items and address in golden.items:
            ours, theirs = (list(step.items[address][None].values()) for step in (test, golden))
            argument = _Argument(Place(number, "input", address[2]), ours, theirs, options)
            # Split differently, offsets and arguments that every rank gets whole must differ.
            comparable = argument.test.shape == argument.golden.shape and not argument.is_offsets
            if not argument.golden.is_floating_point():
                comparable &= not argument.by_column.differs
            if argument.same_split or comparable:
                arguments.append(argument)
                continue
        result.left_out.append(address[2])

    # The rest have the right values in each column, so only their order is in doubt.
    intact = [a for a in arguments if not a.by_column.differs and not a.is_offsets]
    lengths = Counter(len(argument.golden) for argument in intact if len(argument.golden) > 1)
    rows = max(lengths, key=lambda length: (lengths[length], -length), default=0)
    per_row = [argument for argument in intact if len(argument.golden) == rows]
    in_order = [argument for argument in per_row if not argument.by_position.differs]
    moved = [argument for argument in per_row if argument not in in_order]
    if misplaced := _misplaced(in_order, moved):
        # The first may be the one that has slipped. In a tie, it is unknown which: name both.
        other = _misplaced(in_order, moved[1:] + moved[:1])
        misplaced = (
            misplaced + other if len(other) == len(misplaced) else min(misplaced, other, key=len)
        )
    same_order = not moved and any(map(_varies, in_order))
    for argument in arguments:
        name, finding = str(argument.place.name), argument.by_column
        if argument in misplaced or (same_order and argument in intact):
            finding = argument.by_position
            if finding.differs:
                finding.mismatch = "its values are in other rows than the rest of the batch"
        elif argument.is_offsets and finding.differs and moved:
            result.left_out.append(name)
            continue
        elif argument.by_position.differs and not finding.differs:
            result.reordered.append(name)
        result.findings.append(finding)
    return result


def _misplaced(in_order: list[_Argument], others: list[_Argument]) -> list[_Argument]:
    """Those of `others` whose rows do not go with the rows of the arguments before them."""
    aligned, misplaced = list(in_order), list[_Argument]()
    for argument in others:
        group = [*aligned, argument]
        ours, theirs = _row_order(a.test for a in group), _row_order(a.golden for a in group)
        agrees = not any(a.compare(a.test[ours], a.golden[theirs]).differs for a in group)
        (aligned if agrees else misplaced).append(argument)
    return misplaced


def _row_order(arrays: Iterable[Tensor]) -> Tensor:
    """Sort rows by their integers first, since rounding can change the order of floats."""
    columns = [
        (array.double() if array.is_floating_point() else array).reshape(len(array), -1).numpy().T
        for array in sorted(arrays, key=Tensor.is_floating_point)
    ]
    return torch.from_numpy(np.lexsort([column for some in columns for column in some][::-1]))


def _varies(argument: _Argument) -> bool:
    return bool((argument.golden != argument.golden[:1]).any())


def _rises_from_zero(values: Tensor) -> bool:
    if values.dim() != 1 or values.dtype not in (torch.int32, torch.int64) or not len(values):
        return False
    return bool(values[0] == 0 and (values.diff() >= 0).all())


def _joined(pieces: list[Tensor]) -> Tensor:
    """Integers of any width count as the same, since ids may be int32 or int64."""
    pieces = [p if p.is_floating_point() or p.is_complex() else p.long() for p in pieces]
    if len({piece.shape[1:] for piece in pieces}) == 1:
        return torch.cat(list(map(torch.atleast_1d, pieces)))
    return torch.cat([piece.flatten() for piece in pieces])
