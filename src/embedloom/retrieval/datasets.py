"""A log's split into training and held-out events, and batches of both."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import xxhash
from torch import Tensor

from embedloom.data import Batch
from embedloom.retrieval.catalogue import KeyIndex
from embedloom.retrieval.histories import Histories, concat_ranges
from embedloom.retrieval.sequences import Records, Sequences

_EVENT = np.dtype([("leaf", "i8"), ("times", "f8", 2)])
_HIDDEN_TIMES = 0.1


class Targets(NamedTuple):
    """For some users, the leaf that follows their events up to `stops`. An unknown item is -1."""

    users: np.ndarray
    stops: np.ndarray
    leaves: np.ndarray


@dataclass(frozen=True)
class TrainingEvents(Sequences):
    """Each event has its `leaf`, and `times` as in `Histories`."""

    features: Batch | None
    """A row per user, if there are user features."""
    timed: bool
    counts: np.ndarray
    """The number of events of each leaf."""
    fingerprint: str
    """A hash of the events by their items' keys, so that reclustering does not change it."""

    def histories(self, users: np.ndarray, stops: np.ndarray, most: np.ndarray | int) -> Histories:
        """Read at most `most` events of each user, up to `stops`."""
        starts = np.maximum(self.bounds[users], stops - most)
        events, bounds = self.records.read(starts, stops), np.append(0, (stops - starts).cumsum())
        features = None if self.features is None else self.features.take(users)
        times = events["times"] if self.timed else None
        return Histories(events["leaf"].copy(), bounds[:-1], bounds[1:], features, times=times)

    def __iter__(self) -> Iterator[Histories]:
        """Yield all users' leaves, a block at a time."""
        for _, events, bounds in self.blocks():
            yield Histories(events["leaf"].copy(), bounds[:-1], bounds[1:])

    def last_events(self, most: int, seed: int) -> Targets:
        """Take the last event of up to `most` users who have several."""
        users = np.flatnonzero(np.diff(self.bounds) > 1)
        users = np.sort(np.random.default_rng(seed).permutation(users)[:most])
        stops = self.bounds[users + 1] - 1
        return Targets(users, stops, self.records.read(stops, stops + 1)["leaf"])

    def without(self, last: Targets) -> "TrainingEvents":
        """Return a copy without some of `last_events`. It keeps the fingerprint."""
        records, is_shorter = Records(_EVENT), np.zeros(len(self.bounds) - 1, bool)
        is_shorter[last.users] = True
        for users, events, bounds in self.blocks():
            records.append(np.delete(events, bounds[1:][is_shorter[users]] - 1))
        bounds = self.bounds - np.append(0, is_shorter.cumsum())
        counts = self.counts - np.bincount(last.leaves, minlength=len(self.counts))
        return replace(self, records=records, bounds=bounds, counts=counts)


def split(
    log: Sequences,
    keys: np.ndarray,
    holdout: int,
    features: Batch | None = None,
    *,
    timed: bool = False,
) -> tuple[TrainingEvents, Targets]:
    """Hold out each user's last `holdout` events, and drop the others whose item is unknown.

    Args:
        log: The events of `Interactions`.
        keys: Each leaf's key.
        holdout: How many events to hold out per user. The first of them is the target.
        features: A row per user, if there are user features.
        timed: Whether the model reads times. A target's time is that of its request.
    """
    records, index, digest = Records(_EVENT), KeyIndex(keys), xxhash.xxh3_128()
    counts, stops, targets = np.zeros(len(keys), np.int64), [], []
    is_tested = (np.diff(log.bounds) >= holdout) & (holdout > 0)
    for users, events, bounds in log.blocks():
        leaves, tested = index.find(events["key"]), is_tested[users]
        kept, kept_bounds = concat_ranges(bounds[:-1], np.maximum(np.diff(bounds) - holdout, 0))
        held_out, now = bounds[1:][tested] - holdout, np.full(len(tested), np.nan)
        now[tested] = events["seconds"][held_out]
        own = Histories.of(leaves[kept], kept_bounds, None, events["seconds"][kept], now)
        stops.append(own.stops + len(records))
        targets.append(leaves[held_out])
        np.add.at(counts, own.leaves, 1)
        digest.update(keys[own.leaves].tobytes())
        block = np.empty(len(own.leaves), _EVENT)
        block["leaf"], block["times"] = own.leaves, own.times
        records.append(block)
    bounds, chosen = np.concatenate([[0], *stops]), np.flatnonzero(is_tested)
    digest.update(bounds[1:].tobytes())
    training = TrainingEvents(records, bounds, features, timed, counts, digest.hexdigest())
    return training, Targets(chosen, bounds[chosen + 1], np.concatenate(targets))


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

    def __init__(self, events: TrainingEvents, rows: int, fingerprint: str) -> None:
        self._events, self._rows, self._fingerprint = events, rows, fingerprint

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
    """Every event is a target once per epoch.

    Sequences are cut into pieces, at places that change with the epoch. The pieces are shuffled,
    laid end to end, and cut into batches.

    Args:
        events: All users' events.
        history: The most events before a target that count.
        piece: The most targets in a piece.
        reordered: The share of pieces whose events are put in a random order.
    """

    def __init__(
        self, events: TrainingEvents, history: int, piece: int, reordered: float = 0.0
    ) -> None:
        super().__init__(events, len(events.records), events.fingerprint)
        self._piece, self._context, self._reordered = piece, history - piece + 1, reordered

    def _global_batches(
        self, size: int, epoch: int, seed: int, start: int
    ) -> Iterator[NextItemBatch]:
        owners, firsts, lengths = self._pieces(np.random.default_rng([seed, epoch]))
        places = np.append(0, lengths.cumsum())
        for low in range(start * size, self._rows, size):
            high = min(low + size, self._rows)
            chosen = slice(places.searchsorted(low, "right") - 1, places.searchsorted(high))
            skipped = np.maximum(low - places[chosen], 0)
            taken = np.minimum(lengths[chosen], high - places[chosen])
            users, stops = owners[chosen], firsts[chosen] + taken
            pieces = self._events.histories(users, stops, taken + self._context)
            random = np.random.default_rng([seed, epoch, low + 1])
            yield next_item_batch(pieces, taken - skipped, random, self._reordered)

    def _pieces(self, random: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Each piece's user, first target and number of targets."""
        starts, stops, piece = self._events.bounds[:-1], self._events.bounds[1:], self._piece
        shifts = random.integers(piece, size=len(starts)) * (stops - starts > piece)
        counts = -(-(stops - starts + shifts) // piece)
        owners = np.repeat(np.arange(len(starts)), counts)
        cuts = (starts - shifts)[owners] + piece * concat_ranges(0 * counts, counts)[0]
        firsts, ends = np.maximum(cuts, starts[owners]), np.minimum(cuts + piece, stops[owners])
        order = random.permutation(len(owners))
        return owners[order], firsts[order], (ends - firsts)[order]


class LatestEvents(_InteractionSource):
    """The events at the places `targets`, each a target once and in that order.

    `history` and `piece` are as for `TrainingSet`. A batch has at most `most_rows`. A place of -1
    is passed over, so that removing an item does not move the batches of a resumed round.
    """

    def __init__(
        self, events: TrainingEvents, targets: np.ndarray, history: int, piece: int, most_rows: int
    ) -> None:
        super().__init__(events, len(targets), events.fingerprint)
        self._targets, self._history, self._piece, self._most = targets, history, piece, most_rows

    def _global_batches(
        self, size: int, epoch: int, seed: int, start: int
    ) -> Iterator[NextItemBatch]:
        parts = np.array_split(self._targets, -(-self._rows // min(size, self._most)))
        for number, part in enumerate(parts[start:], start):
            if not len(targets := np.sort(part[part >= 0])):
                continue
            users = self._events.bounds.searchsorted(targets, "right") - 1
            places = np.arange(len(users)) - users.searchsorted(users)
            firsts = np.flatnonzero(places % self._piece == 0)
            counts = np.diff(firsts, append=len(users))
            stops = targets[firsts] + counts
            pieces = self._events.histories(users[firsts], stops, self._history + 1)
            random = np.random.default_rng([seed, int(self._fingerprint, 16), number])
            yield next_item_batch(pieces, counts, random, 0.0)


def next_item_batch(
    pieces: Histories, counts: np.ndarray, random: np.random.Generator, reordered: float
) -> NextItemBatch:
    """Make a row of each of the last `counts` events of each piece, with the events before it."""
    lengths, leaves, times = pieces.stops - pieces.starts, pieces.leaves, pieces.times
    events, bounds = concat_ranges(pieces.starts, lengths - 1)
    noise, seed = random.integers(2**62, size=len(events)), int(random.integers(2**62))
    owners, chance = np.repeat(np.arange(len(pieces)), lengths), random.random(len(pieces))
    if reordered:
        shifts = (chance < reordered)[owners] * random.random(len(owners))
        leaves = leaves[np.argsort(owners + shifts, kind="stable")]
    if times is not None:
        # A request may come without times, or without its own, so the model must know both cases.
        times = times[events]
        times[(chance < reordered + _HIDDEN_TIMES * (1 - reordered))[owners[events]]] = np.nan
        times[random.random(len(events)) < _HIDDEN_TIMES, 1] = np.nan
    targets = concat_ranges(pieces.stops - counts, counts)[0]
    rows = owners[targets]
    features = None if pieces.features is None else pieces.features.take(rows)
    histories = Histories(leaves[events], bounds[rows], targets - rows, features, noise, times)
    return NextItemBatch(histories, leaves[targets], len(targets), seed)


class HeldOutSet(_InteractionSource):
    """A row for each target, with the `history` events before it. `name` tells sets apart."""

    def __init__(
        self, events: TrainingEvents, targets: Targets, history: int, name: str = ""
    ) -> None:
        super().__init__(events, len(targets.users), events.fingerprint + name)
        self._targets, self._history = targets, history

    def _global_batches(
        self, size: int, epoch: int, seed: int, start: int
    ) -> Iterator[NextItemBatch]:
        for low in range(start * size, self._rows, size):
            users, stops, leaves = (part[low : low + size] for part in self._targets)
            histories = self._events.histories(users, stops, self._history)
            yield NextItemBatch(histories, leaves, len(leaves))
