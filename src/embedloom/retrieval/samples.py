"""A log as the training loop's batches, in which a row is one event to predict."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np
import xxhash
from torch import Tensor

from embedloom.data import Batch
from embedloom.data.batch import take
from embedloom.retrieval.histories import Histories, ranges


@dataclass(frozen=True)
class Samples:
    histories: Histories
    targets: np.ndarray
    """Leaves. In evaluation, -1 for an item that the tree lacks."""
    global_rows: int
    seed: int = 0
    """The same for every share of a global batch."""

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: slice) -> "Samples":
        return replace(self, histories=self.histories[rows], targets=self.targets[rows])

    def clone(self) -> "Samples":
        return self  # Only integers, and features that are copied as they are looked up.

    def map(self, change: Callable[[Tensor], Tensor]) -> "Samples":
        return self  # Nodes are drawn on the host, and the model sends what it needs.


class _Source:
    skipped_rows = 0

    def __init__(self, users: Histories, rows: int, identity: str) -> None:
        self.users, self._rows, self._identity = users, rows, identity

    def batches(
        self,
        batch_size: int,
        *,
        epoch: int = 0,
        seed: int = 0,
        start: int = 0,
        training: bool = False,
        share: Callable[[int], tuple[int, int]] = lambda rows: (0, rows),
    ) -> AbstractContextManager[Iterator[Samples]]:
        whole = self._whole_batches(batch_size, epoch, seed, start)
        return contextlib.closing(batch[slice(*share(len(batch)))] for batch in whole)

    def estimate_rows(self, training: bool = False) -> int:
        return self._rows

    def fingerprint(self) -> str:
        return self._identity

    def _whole_batches(self, size: int, epoch: int, seed: int, start: int) -> Iterator[Samples]:
        raise NotImplementedError


class TrainingSamples(_Source):
    """Every event is a target once per epoch, with up to `history` events before it.

    Sequences are cut into pieces of up to `piece` targets, at places that change with the epoch.
    The pieces are shuffled, laid end to end, and cut into batches.
    """

    def __init__(self, users: Histories, identity: str, history: int, piece: int) -> None:
        super().__init__(users, len(users.leaves), identity)
        self._piece, self._context = piece, history - piece + 1

    def _whole_batches(self, size: int, epoch: int, seed: int, start: int) -> Iterator[Samples]:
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
        cuts = (starts - shifts)[owners] + piece * ranges(0 * counts, counts)[0]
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
    ) -> Samples:
        targets = ranges(firsts, counts)[0]
        events, bounds = ranges(beginnings, firsts + counts - 1 - beginnings)
        starts, features = np.repeat(bounds[:-1], counts), self.users.features
        histories = Histories(
            self.users.leaves[events],
            starts,
            starts + targets - np.repeat(beginnings, counts),
            None if features is None else take(features, np.repeat(owners, counts)),
            random.integers(2**62, size=len(events)),
        )
        seed = int(random.integers(2**62))
        return Samples(histories, self.users.leaves[targets], len(targets), seed)


class HeldOutSamples(_Source):
    """For each user who has one, the first held-out event."""

    def __init__(self, users: Histories, targets: np.ndarray, identity: str) -> None:
        super().__init__(users, len(targets), identity)
        self.targets = targets

    def _whole_batches(self, size: int, epoch: int, seed: int, start: int) -> Iterator[Samples]:
        for low in range(start * size, self._rows, size):
            targets = self.targets[low : low + size]
            yield Samples(self.users[low : low + size], targets, len(targets))


def split(
    leaves: np.ndarray, bounds: np.ndarray, features: Batch | None, holdout: int
) -> tuple[Histories, Histories, np.ndarray]:
    """All users' events to train on; those of the users to evaluate; and their targets."""
    lengths = np.diff(bounds)
    events, kept_bounds = ranges(bounds[:-1], np.maximum(lengths - holdout, 0))
    training = Histories.of(leaves[events], kept_bounds, features)
    tested = np.flatnonzero((lengths >= holdout) & (holdout > 0))
    held_out = Histories(
        training.leaves,
        training.starts[tested],
        training.stops[tested],
        None if features is None else take(features, tested),
    )
    return training, held_out, leaves[bounds[1:][tested] - holdout]


def identity_of(keys: np.ndarray, users: Histories) -> str:
    """The same for the same events, whatever the order of the leaves."""
    digest = xxhash.xxh3_128(keys[users.leaves].tobytes())
    digest.update(users.stops.tobytes())
    return digest.hexdigest()
