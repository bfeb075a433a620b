"""What scorers take: users' histories, laid end to end."""

from dataclasses import dataclass, replace

import numpy as np

from embedloom.data import Batch


@dataclass(frozen=True)
class Histories:
    """Row r has the history `leaves[starts[r]:stops[r]]`, oldest first.

    In training, consecutive rows share a start and differ by one event, so that a scorer can
    read a sequence once for all the targets in it.
    """

    leaves: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    features: Batch | None = None
    noise: np.ndarray | None = None
    """In training, a random number for each event, so that dropout is the same on any rank."""

    @classmethod
    def of(cls, leaves: np.ndarray, bounds: np.ndarray, features: Batch | None) -> "Histories":
        """One history per row, without its unknown items, which are -1."""
        known = leaves >= 0
        bounds = np.append(0, known.cumsum())[bounds]
        return cls(leaves[known], bounds[:-1], bounds[1:], features)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: slice) -> "Histories":
        starts, stops = self.starts[rows], self.stops[rows]
        events = slice(starts[0], stops[-1]) if len(starts) else slice(0, 0)
        return Histories(
            self.leaves[events],
            starts - events.start,
            stops - events.start,
            None if self.features is None else self.features[rows],
            None if self.noise is None else self.noise[events],
        )

    def latest(self, most: int) -> "Histories":
        lengths = np.minimum(self.stops - self.starts, most)
        events, bounds = ranges(self.stops - lengths, lengths)
        return replace(self, leaves=self.leaves[events], starts=bounds[:-1], stops=bounds[1:])


def ranges(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of several ranges, joined, and the bounds between the ranges.

    >>> [part.tolist() for part in ranges(np.array([7, 0, 3]), np.array([2, 0, 1]))]
    [[7, 8, 3], [0, 2, 2, 3]]
    """
    bounds = np.append(0, lengths.cumsum())
    return np.repeat(starts - bounds[:-1], lengths) + np.arange(bounds[-1]), bounds
