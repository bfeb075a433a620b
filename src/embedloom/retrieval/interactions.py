"""Users' histories, their split into training and held-out events, and batches of them."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np
import xxhash
from torch import Tensor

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

    @classmethod
    def of(cls, leaves: np.ndarray, bounds: np.ndarray, features: Batch | None) -> "Histories":
        """Make one history per pair of `bounds`, dropping unknown items, which are -1."""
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
        return replace(self, leaves=self.leaves[events], starts=bounds[:-1], stops=bounds[1:])


def concat_ranges(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of several ranges, joined, and the bounds between the ranges.

    >>> [part.tolist() for part in concat_ranges(np.array([7, 0, 3]), np.array([2, 0, 1]))]
    [[7, 8, 3], [0, 2, 2, 3]]
    """
    bounds = np.append(0, lengths.cumsum())
    return np.repeat(starts - bounds[:-1], lengths) + np.arange(bounds[-1]), bounds


@dataclass(frozen=True)
class NextItemBatch:
    """A batch for the training loop, in which a row is one event to predict."""

    histories: Histories
    targets: np.ndarray
    """The leaf to predict for each row. In evaluation, -1 for an item that the tree lacks."""
    global_rows: int
    seed: int = 0
    """Seeds the negatives. It is the same for every rank's share of a global batch."""

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: slice) -> "NextItemBatch":
        return replace(self, histories=self.histories[rows], targets=self.targets[rows])

    def clone(self) -> "NextItemBatch":
        return self  # Only integers, and features that are copied as they are looked up.

    def map(self, change: Callable[[Tensor], Tensor]) -> "NextItemBatch":
        return self  # Nodes are drawn on the host, and the model sends what it needs.


class _InteractionSource:
    skipped_rows = 0

    def __init__(self, users: Histories, rows: int, fingerprint: str) -> None:
        self.users, self._rows, self._fingerprint = users, rows, fingerprint

    def batches(
        self,
        batch_size: int,
        *,
        epoch: int = 0,
        seed: int = 0,
        start: int = 0,
        training: bool = False,
        share: Callable[[int], tuple[int, int]] = lambda rows: (0, rows),
    ) -> AbstractContextManager[Iterator[NextItemBatch]]:
        whole = self._global_batches(batch_size, epoch, seed, start)
        return contextlib.closing(batch[slice(*share(len(batch)))] for batch in whole)

    def estimate_rows(self, training: bool = False) -> int:
        return self._rows

    def fingerprint(self) -> str:
        return self._fingerprint

    def matches(self, fingerprint: str) -> bool:
        return fingerprint == self._fingerprint

    def _global_batches(
        self, size: int, epoch: int, seed: int, start: int
    ) -> Iterator[NextItemBatch]:
        raise NotImplementedError


class TrainingSet(_InteractionSource):
    """Every event is a target once per epoch, with up to `history` events before it.

    Sequences are cut into pieces of up to `piece` targets, at places that change with the epoch.
    The pieces are shuffled, laid end to end, and cut into batches.
    """

    def __init__(self, users: Histories, fingerprint: str, history: int, piece: int) -> None:
        super().__init__(users, len(users.leaves), fingerprint)
        self._piece, self._context = piece, history - piece + 1

    def _global_batches(
        self, size: int, epoch: int, seed: int, start: int
    ) -> Iterator[NextItemBatch]:
        owners, firsts, lengths = self._pieces(np.random.default_rng([seed, epoch]))
        beginnings = np.maximum(self.users.starts[owners], firsts - self._context)
        places = np.append(0, lengths.cumsum())
        for low in range(start * size, self._rows, size):
            high = min(low + size, self._rows)
            chosen = slice(places.searchsorted(low, "right") - 1, places.searchsorted(high))
            skipped = np.maximum(low - places[chosen], 0)
            counts = np.minimum(lengths[chosen], high - places[chosen]) - skipped
            yield self._batch(
                owners[chosen],
                beginnings[chosen],
                firsts[chosen] + skipped,
                counts,
                np.random.default_rng([seed, epoch, low + 1]),
            )

    def _pieces(self, random: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Each piece's user, first target and number of targets."""
        starts, stops, piece = self.users.starts, self.users.stops, self._piece
        shifts = random.integers(piece, size=len(starts)) * (stops - starts > piece)
        counts = -(-(stops - starts + shifts) // piece)
        owners = np.repeat(np.arange(len(starts)), counts)
        cuts = (starts - shifts)[owners] + piece * concat_ranges(0 * counts, counts)[0]
        firsts, ends = np.maximum(cuts, starts[owners]), np.minimum(cuts + piece, stops[owners])
        order = random.permutation(len(owners))
        return owners[order], firsts[order], (ends - firsts)[order]

    def _batch(
        self,
        owners: np.ndarray,
        beginnings: np.ndarray,
        firsts: np.ndarray,
        counts: np.ndarray,
        random: np.random.Generator,
    ) -> NextItemBatch:
        targets = concat_ranges(firsts, counts)[0]
        events, bounds = concat_ranges(beginnings, firsts + counts - 1 - beginnings)
        starts, features = np.repeat(bounds[:-1], counts), self.users.features
        histories = Histories(
            self.users.leaves[events],
            starts,
            starts + targets - np.repeat(beginnings, counts),
            None if features is None else features.take(np.repeat(owners, counts)),
            random.integers(2**62, size=len(events)),
        )
        seed = int(random.integers(2**62))
        return NextItemBatch(histories, self.users.leaves[targets], len(targets), seed)


class HeldOutSet(_InteractionSource):
    """For each user who has one, the first held-out event."""

    def __init__(self, users: Histories, targets: np.ndarray, fingerprint: str) -> None:
        super().__init__(users, len(targets), fingerprint)
        self.targets = targets

    def _global_batches(
        self, size: int, epoch: int, seed: int, start: int
    ) -> Iterator[NextItemBatch]:
        for low in range(start * size, self._rows, size):
            targets = self.targets[low : low + size]
            yield NextItemBatch(self.users[low : low + size], targets, len(targets))


def split(
    leaves: np.ndarray, bounds: np.ndarray, features: Batch | None, holdout: int
) -> tuple[Histories, Histories, np.ndarray]:
    """Hold out each user's last `holdout` events.

    Args:
        leaves: All events, user by user and oldest first, with -1 for an unknown item.
        bounds: Where each user's events start, and where the last user's end.
        features: A row per user, if there are user features.
        holdout: How many events to hold out per user.

    Returns:
        All users' events to train on, the histories of the users to evaluate, and their targets.
    """
    lengths = np.diff(bounds)
    events, kept_bounds = concat_ranges(bounds[:-1], np.maximum(lengths - holdout, 0))
    training = Histories.of(leaves[events], kept_bounds, features)
    tested = np.flatnonzero((lengths >= holdout) & (holdout > 0))
    held_out = Histories(
        training.leaves,
        training.starts[tested],
        training.stops[tested],
        None if features is None else features.take(tested),
    )
    return training, held_out, leaves[bounds[1:][tested] - holdout]


def fingerprint_of(keys: np.ndarray, users: Histories) -> str:
    """Hash the events by their items' keys, so that reclustering does not change the result."""
    digest = xxhash.xxh3_128(keys[users.leaves].tobytes())
    digest.update(users.stops.tobytes())
    return digest.hexdigest()
