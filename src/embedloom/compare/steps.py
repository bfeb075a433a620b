"""Sets of steps or ranks, as people write them."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from numbers import Integral

from embedloom.errors import InputError

_ITEM = re.compile(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?")


@dataclass(frozen=True)
class IntRanges(Collection[int]):
    """A set of integers held as rising ranges, so that `1-1000000000` takes no memory."""

    ranges: tuple[range, ...]

    @classmethod
    def of(cls, numbers: Iterable[int] | str) -> "IntRanges":
        """From integers, or from text that `parse_steps` takes."""
        match numbers:
            case IntRanges():
                return numbers
            case str():
                return parse_steps(numbers)
            case range():
                rising = numbers if numbers.step > 0 else numbers[::-1]
                return cls((rising,) if rising else ())
        listed = list(numbers) if isinstance(numbers, Iterable) else None
        if listed is None or not all(isinstance(number, Integral) for number in listed):
            raise InputError(f"expected whole numbers, such as range(1, 11), not {numbers!r}")
        return cls._joined(range(number, number + 1) for number in listed)

    @classmethod
    def _joined(cls, ranges: Iterable[range]) -> "IntRanges":
        joined: list[range] = []
        for run in sorted(ranges, key=lambda run: run.start):
            if joined and run.start <= joined[-1].stop:
                joined[-1] = range(joined[-1].start, max(run.stop, joined[-1].stop))
            else:
                joined.append(run)
        return cls(tuple(joined))

    @property
    def last(self) -> int:
        return self.ranges[-1][-1]

    def __contains__(self, number: object) -> bool:
        return isinstance(number, int) and any(number in run for run in self.ranges)

    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(self.ranges)

    def __len__(self) -> int:
        return sum(map(len, self.ranges))

    def __str__(self) -> str:
        return ",".join(
            f"{run[0]}-{run[-1]}" if run.step == 1 and len(run) > 1 else ",".join(map(str, run))
            for run in self.ranges
        )


def parse_steps(text: str) -> IntRanges:
    """Parse a list of numbers and inclusive ranges. Other text raises `InputError`.

    >>> list(parse_steps("7, 1-3"))
    [1, 2, 3, 7]
    """
    ranges = []
    for item in text.split(","):
        match = _ITEM.fullmatch(item)
        if not match or not (run := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise InputError(f"{text!r} is not a list of numbers and rising ranges, as in 1-10,50")
        ranges.append(run)
    return IntRanges._joined(ranges)
