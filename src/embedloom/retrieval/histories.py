"""Users' histories as flat arrays, which is how scorers and the search take them."""

from dataclasses import dataclass, replace

import numpy as np

from embedloom.data import Batch


@dataclass(frozen=True)
class Histories:
    """Users' histories, end to end. Row r has `leaves[starts[r]:stops[r]]`, oldest first.

    In training, consecutive rows share a start and differ by one event, so that a scorer can
    read a sequence once for all the targets in it.
    """

    leaves: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    features: Batch | None = None
    noise: np.ndarray | None = None
    """In training, a random number for each event, so that dropout is the same on any rank."""
    times: np.ndarray | None = None
    """float64 [events, 2]: each event's time, and that of the request after it. NaN if unknown."""

    @classmethod
    def of(
        cls,
        leaves: np.ndarray,
        bounds: np.ndarray,
        features: Batch | None,
        times: np.ndarray | None = None,
        now: np.ndarray | float = np.nan,
    ) -> "Histories":
        """Make one history per pair of `bounds`, dropping unknown items, which are -1.

        `times` has a time for each event, and `now` the time of each history's request.
        """
        known = leaves >= 0
        bounds = np.append(0, known.cumsum())[bounds]
        starts, stops = bounds[:-1], bounds[1:]
        if times is not None:
            times = np.column_stack([times[known], np.roll(times[known], -1)])
            times[stops[stops > starts] - 1, 1] = np.broadcast_to(now, len(stops))[stops > starts]
        return cls(leaves[known], starts, stops, features, times=times)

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
            None if self.times is None else self.times[events],
        )

    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and the leaf of every event of every row."""
        lengths = self.stops - self.starts
        leaves = self.leaves[concat_ranges(self.starts, lengths)[0]]
        return np.repeat(np.arange(len(self)), lengths), leaves

    def extended(self, leaves: np.ndarray) -> "Histories":
        """Put the same leaves at the end of every history."""
        own, lengths = self.pairs()[1], self.stops - self.starts
        joined = np.insert(
            own, np.repeat(lengths.cumsum(), len(leaves)), np.tile(leaves, len(self))
        )
        return Histories.of(joined, np.append(0, (lengths + len(leaves)).cumsum()), None)

    def latest(self, most: int) -> "Histories":
        """Keep at most the last `most` events of each history."""
        lengths = np.minimum(self.stops - self.starts, most)
        events, bounds = concat_ranges(self.stops - lengths, lengths)
        times = None if self.times is None else self.times[events]
        leaves, starts, stops = self.leaves[events], bounds[:-1], bounds[1:]
        return replace(self, leaves=leaves, starts=starts, stops=stops, times=times)


def concat_ranges(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of several ranges, joined, and the bounds between the ranges.

    >>> [part.tolist() for part in concat_ranges(np.array([7, 0, 3]), np.array([2, 0, 1]))]
    [[7, 8, 3], [0, 2, 2, 3]]
    """
    bounds = np.append(0, lengths.cumsum())
    return np.repeat(starts - bounds[:-1], lengths) + np.arange(bounds[-1]), bounds
