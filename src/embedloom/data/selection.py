"""Which rows a pass takes: those held out or the others, without bad rows or some negatives.

Ranks agree on the batches without talking to each other during a pass. For that they must know
how many rows each piece contributes, so whatever depends on the rows' values is surveyed first.
"""

import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import numpy as np

from embedloom.data.batch import Batch
from embedloom.data.order import random_state
from embedloom.data.parts import own_part
from embedloom.data.pieces import Index
from embedloom.distributed.collectives import Group

_FACTS = np.dtype([("time", np.int64), ("negative", bool), ("bad", bool)])
_BLOCK_ROWS = 1 << 16
_SURVEY_MEMORY = 4 << 20
_TIME_BINS = 4096
_SAMPLED_PIECES = 24
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

Read = Callable[[np.ndarray], Iterable[tuple[Batch, np.ndarray]]]
"""Takes rising pieces. Yields their rows with labels and times, and a mask of the bad ones."""


class Cut(NamedTuple):
    """Says which rows are held out: the last ones, the latest ones, or an even sample."""

    first_row: int = 0
    time: int | None = None
    """Later rows are held out."""
    share: float = 1.0
    """Of the rows at exactly `time`, or without a time of all rows from `first_row` on."""

    def holds_out(self, numbers: np.ndarray, times: np.ndarray | None) -> np.ndarray:
        """Returns a mask of rows, given their numbers among all rows and their times."""
        held = numbers >= self.first_row
        if self.share < 1:  # Multiples of the golden ratio are even, and follow no period.
            held &= numbers.astype(np.uint64) * _GOLDEN < np.uint64(self.share * 2**64)
        if self.time is None or times is None:
            return held
        return (times > self.time) | ((times == self.time) & held)

    def describe(self, clock: str | None) -> str:
        """Returns which rows these are, for a message."""
        if self.time is not None:
            return f"the latest by {clock!r}, from {_EPOCH + timedelta(seconds=self.time):%F %T} on"
        if self.share < 1:
            return "an even sample, since the rows have no time and are sorted by their label"
        return "the last ones"


class Counts(NamedTuple):
    """What each piece has for one side of a cut."""

    rows: np.ndarray
    """The good rows."""
    negatives: np.ndarray
    bad: int
    """The bad rows of all pieces."""


class Survey:
    """Each row's time, and whether it is a negative or bad. Each rank holds a part, on disk.

    Making one is collective, as are its methods.

    Args:
        index: The pieces.
        read: Decodes them. With None nothing is decoded, and all rows are good and without a time.
        group: The ranks.

    Raises:
        InputError: A row is bad and may not be skipped.
    """

    def __init__(self, index: Index, read: Read | None, group: Group) -> None:
        self._index, self._group, self._decoded = index, group, read is not None
        self._own = own_part(index.sizes, group)
        self._file = tempfile.SpooledTemporaryFile(_SURVEY_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        if read:
            group.run(lambda: self._note(read(self._own)))

    def _note(self, parts: Iterable[tuple[Batch, np.ndarray]]) -> None:
        for batch, bad in parts:
            facts = np.zeros(len(batch), _FACTS)
            facts["bad"], facts["negative"] = bad, is_negative(batch)
            if batch.times is not None:
                facts["time"] = batch.times.numpy()
            self._file.write(facts.tobytes())

    def _blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields this rank's pieces, some at a time, with the facts of their rows."""
        self._file.seek(0)
        rows = self._index.rows[self._own]
        blocks = np.split(self._own, np.flatnonzero(np.diff(rows.cumsum() // _BLOCK_ROWS)) + 1)
        for pieces in filter(len, blocks):
            size = int(self._index.rows[pieces].sum()) * _FACTS.itemsize
            data = self._file.read(size) if self._decoded else bytes(size)
            yield pieces, np.frombuffer(data, _FACTS)

    def count(self, cut: Cut | None) -> tuple[Counts, Counts]:
        """Returns the counts of the rows that a cut leaves, and of those that it holds out."""
        index, parts = self._index, [np.empty((2, 3, 0), np.int64)]
        for pieces, facts in self._blocks():
            held = np.zeros(len(facts), bool)
            if cut:
                held = cut.holds_out(index.row_numbers(pieces), facts["time"])
            kinds = np.array([~facts["bad"], ~facts["bad"] & facts["negative"], facts["bad"]])
            masks, firsts = np.array([kinds & ~held, kinds & held]), index.starts[pieces]
            parts.append(np.add.reduceat(masks, firsts - firsts[0], axis=2, dtype=np.int64))
        counts = np.concatenate(self._group.all_gather_object(np.concatenate(parts, 2)), 2)
        left, held_out = (
            Counts(rows, negatives, int(bad.sum())) for rows, negatives, bad in counts
        )
        return left, held_out

    def latest(self, share: float) -> Cut | None:
        """Returns the cut that holds out the latest rows, or None if all have the same time.

        Rows of the same second stay together, so the order of the files does not matter. Only if
        that would miss the share by half, as with a clock of whole days, are they divided.
        """

        def times() -> Iterator[np.ndarray]:
            return (facts["time"][~facts["bad"]] for _, facts in self._blocks())

        own = [(int(some.min()), int(some.max()), len(some)) for some in times() if len(some)]
        ranges = [one for part in self._group.all_gather_object(own) for one in part]
        lows, highs, lengths = zip(*ranges or [(0, 0, 0)], strict=True)
        low, high, total = min(lows), max(highs), sum(lengths)
        if low == high:
            return None
        wanted, later, tied = held_rows(total, share), 0, 0
        while low < high:  # Narrows in on the time of the earliest row that is wanted.
            width, bins = (high - low) // _TIME_BINS + 1, np.zeros(_TIME_BINS, np.int64)
            for some in times():
                within = some[(some >= low) & (some <= high)]
                bins += np.bincount((within - low) // width, minlength=_TIME_BINS)
            bins = np.sum(self._group.all_gather_object(bins), axis=0)
            chosen = int(np.flatnonzero(later + bins[::-1].cumsum()[::-1] >= wanted)[-1])
            later, tied = later + int(bins[chosen + 1 :].sum()), int(bins[chosen])
            low, high = low + chosen * width, min(high, low + (chosen + 1) * width - 1)
        miss, time = min((wanted - later, low + 1), (later + tied - wanted, low))
        if 2 * miss <= min(wanted, total - wanted):
            return Cut(time=time)
        return Cut(time=low, share=(wanted - later) / tied)


def held_rows(total: int, share: float) -> int:
    """Returns how many rows to hold out, so that neither side is empty."""
    return min(max(round(total * share), 1), total - 1)


def is_sorted_by_label(index: Index, read: Read, group: Group) -> bool:
    """Returns whether a label hardly changes from row to row, in a sample. This is collective."""
    pieces = np.unique(np.linspace(0, len(index.rows) - 1, _SAMPLED_PIECES).astype(np.int64))

    def sample() -> list[np.ndarray]:
        own = pieces[own_part(index.sizes[pieces], group)]
        found = ((batch.labels, bad) for batch, bad in read(own) if len(batch))
        return [y.numpy().reshape(len(y), -1)[~bad] for y, bad in found if y is not None and len(y)]

    labels = np.concatenate([rows for part in group.run_and_gather(sample) for rows in part])
    known = (column[~np.isnan(column)].astype(np.float64) for column in labels.T)
    # In mixed rows, the mean square of the steps is twice the variance.
    return any(len(y) > 1 and np.mean(np.diff(y) ** 2) < 0.2 * y.var() for y in known)


def is_negative(batch: Batch) -> np.ndarray:
    """Returns a mask of the rows that downsampling may drop."""
    if batch.labels is None:
        return np.zeros(len(batch), bool)
    return np.asarray(batch.label(batch.names.labels[0]).numpy() != 1)


class Downsampling:
    """Keeps a share of the negatives: a known number in each piece, chosen anew in each epoch.

    Attributes:
        dropped: How many rows each piece loses.
    """

    def __init__(self, negatives: np.ndarray, share: float, seed: int, epoch: int) -> None:
        turn = random_state(seed, epoch, "negatives").random_sample()
        kept = np.diff(np.floor(np.append(0, negatives.cumsum()) * share + turn))
        self.dropped = (negatives - kept.astype(np.int64)).clip(0)
        self._key = random_state(seed, epoch, "negatives", 1).randint(2**63, dtype=np.uint64)

    def apply(self, index: Index, pieces: np.ndarray, batch: Batch, taken: np.ndarray) -> None:
        """Clears the dropped rows in `taken`, a mask of the rows of some pieces."""
        rows = np.flatnonzero(taken & is_negative(batch))
        draws = index.row_numbers(pieces)[rows].astype(np.uint64) ^ self._key
        for _ in range(3):
            draws *= _GOLDEN
            draws ^= draws >> np.uint64(32)
        ends = rows.searchsorted(index.rows[pieces].cumsum())
        for start, stop, count in zip([0, *ends], ends, self.dropped[pieces], strict=False):
            if count:
                taken[rows[start + np.argpartition(draws[start:stop], count - 1)[:count]]] = False
