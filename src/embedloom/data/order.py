"""Which rows each global batch holds, and which of them a rank needs. No data is read here.

Rows are numbered in the order of the files, and stored in pieces that can be read one by one.

To shuffle, the rows are cut into 64 consecutive lanes, and every batch takes a fixed part of its
rows from each lane. So a batch is an even sample of all the data however that is sorted, and a
rank's share of every batch comes from the same few lanes. A lane goes through its pieces in a
scattered order, a window at a time, and each window's rows are permuted.

Changing a constant here changes what a resumed run reads.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

Share = Callable[[int], tuple[int, int]]
"""Maps the size of a global batch to the start and stop of the rows that a rank takes."""

_LANES = 64
_WINDOWS_PER_ROUND = 128
_GOLDEN = (5**0.5 - 1) / 2
_PURPOSES = ("stretches", "pieces", "rows", "negatives")


class Window(NamedTuple):
    """What a rank needs for some consecutive batches."""

    batches: range
    spans: np.ndarray
    """Rows of (piece, first row within it, number of rows)."""
    order: Callable[[], np.ndarray]
    """Returns the positions, among the spans' rows, of the rank's shares one after the other."""


class Epoch:
    """The global batches of one pass, as one rank sees them.

    Args:
        counts: The rows that each piece contributes.
        batch_size: The rows in a global batch. The last may have fewer.
        share: The rank's part of a batch. By default, all of it.
    """

    def __init__(self, counts: np.ndarray, batch_size: int, share: Share | None) -> None:
        self.bounds = np.append(0, counts.cumsum())
        self._size = batch_size
        self._full, self._rest = divmod(int(self.bounds[-1]), batch_size)
        self.batches = self._full + bool(self._rest)
        share = share or (lambda rows: (0, rows))
        self._share, self._last_share = share(batch_size), share(self._rest)

    def sizes(self, batch: int) -> tuple[int, int]:
        """Returns the rows in a global batch, and in the rank's share of it."""
        low, high = self._share if batch < self._full else self._last_share
        return self._size if batch < self._full else self._rest, high - low

    def own_before(self, rows: np.ndarray, start: int, any_order: bool) -> np.ndarray:
        """Without shuffling: counts the rank's rows before each row, from batch `start` on.

        With `any_order` a rank's rows are consecutive. Otherwise each batch's are.
        """
        (low, high), (last_low, last_high) = self._share, self._last_share
        if any_order:
            own = rows - (self._full * low + last_low)
        else:
            batch, slot = np.divmod(rows, self._size)
            within = np.where(batch < self._full, (slot - low).clip(0, high - low), 0)
            last = np.where(batch < self._full, 0, (slot - last_low).clip(0))
            own = batch * (high - low) + within + last
        total = self._full * (high - low) + last_high - last_low
        return own.clip(start * (high - low) if start < self.batches else total, total)

    def rounds(
        self, window_rows: int, seed: int, epoch: int, start: int, stop: int | None
    ) -> Iterator[list[Window]]:
        """With shuffling: yields the windows of the batches from `start` to `stop`, in rounds.

        In a round each lane keeps to one stretch of consecutive rows. That bounds what must be
        copied out of files that cannot seek.
        """
        if start >= self.batches:
            return
        count = -(-self.batches // max(1, window_rows // self._size))
        edges = self.batches * np.arange(count + 1) // count
        rounds = -(-count // _WINDOWS_PER_ROUND)
        firsts = count * np.arange(rounds + 1) // rounds
        slots, last_slots = self._slots()
        # taken[w, l] is how many rows lane l has given before window w.
        taken = np.outer(np.minimum(edges, self._full), np.diff(slots))
        taken += np.outer(edges > self._full, np.diff(last_slots))
        lengths = np.diff(taken[firsts], axis=0)
        starts = _stretch_starts(lengths, random_state(seed, epoch, "stretches"))
        for number, (first, end) in enumerate(itertools.pairwise(firsts)):
            if edges[end] <= start:
                continue
            turns = random_state(seed, epoch, "pieces", number).random_sample(len(slots) - 1)
            cuts = taken[first : end + 1] - taken[first]
            lanes = {
                lane: self._scattered(starts[number, lane], cuts[:, lane], turns[lane])
                for lane in np.flatnonzero(self._own_lanes()).tolist()
            }
            yield [
                self._window(
                    range(edges[w], edges[w + 1]),
                    {lane: spans[w - first] for lane, spans in lanes.items()},
                    (seed, epoch, w),
                    start,
                )
                for w in range(first, end)
                if edges[w + 1] > start and (stop is None or edges[w] < stop)
            ]

    def _slots(self) -> tuple[np.ndarray, np.ndarray]:
        """The bounds of each lane's rows within a full batch, and within the last."""
        lanes = np.arange(min(_LANES, self._size) + 1)
        return self._size * lanes // lanes[-1], self._rest * lanes // lanes[-1]

    def _own_lanes(self) -> np.ndarray:
        slots, last_slots = self._slots()
        in_full = np.diff(slots.clip(*self._share)) * self._full
        return in_full + np.diff(last_slots.clip(*self._last_share)) > 0

    def _scattered(self, start: int, cuts: np.ndarray, turn: float) -> list[np.ndarray]:
        """Returns each window's spans of the stretch that begins at row `start`."""
        stop = start + cuts[-1]
        first = self.bounds.searchsorted(start, "right") - 1
        bounds = self.bounds[first : self.bounds.searchsorted(stop) + 1].clip(start, stop)
        filled = np.flatnonzero(np.diff(bounds))
        # Multiples of the golden ratio spread any run of pieces evenly over the windows.
        chosen = filled[np.argsort((np.arange(len(filled)) * _GOLDEN + turn) % 1, kind="stable")]
        sizes = np.diff(bounds)[chosen]
        begins = sizes.cumsum() - sizes
        edges = np.union1d(begins, cuts)
        index = begins.searchsorted(edges[:-1], "right") - 1
        pieces = first + chosen[index]
        within = bounds[chosen[index]] - self.bounds[pieces] + edges[:-1] - begins[index]
        spans = np.stack([pieces, within, np.diff(edges)], axis=1)
        # Sorted, so that data which fits in one window is shuffled alike whatever its pieces are.
        parts = np.split(spans, edges.searchsorted(cuts[1:-1]))
        return [part[np.argsort(part[:, 0], kind="stable")] for part in parts]

    def _window(
        self, batches: range, spans: dict[int, np.ndarray], key: tuple[int, int, int], start: int
    ) -> Window:
        def order() -> np.ndarray:
            slots, last_slots = self._slots()
            full = min(batches.stop, self._full) - batches.start
            has_last = batches.stop > self._full
            lanes = list(spans) or [0]
            (low, high), (last_low, last_high) = self._share, self._last_share
            left = slots[lanes[0]]
            grid = np.empty((full, slots[lanes[-1] + 1] - left), np.int64)
            last, first = np.empty(last_slots[-1], np.int64), 0
            random = np.random.RandomState(0)
            for lane, own in spans.items():
                random.seed(_seeds(key[0], key[1], "rows", key[2], lane))
                rows = first + random.permutation(int(own[:, 2].sum()))
                width = slots[lane + 1] - slots[lane]
                columns = slice(slots[lane] - left, slots[lane + 1] - left)
                grid[:, columns] = rows[: full * width].reshape(full, width)
                if has_last:
                    last[last_slots[lane] : last_slots[lane + 1]] = rows[full * width :]
                first += len(rows)
            shares = grid[max(start - batches.start, 0) :, low - left : high - left]
            return np.append(shares, last[last_low : last_high if has_last else 0])

        every = np.concatenate([np.empty((0, 3), np.int64), *spans.values()])
        return Window(range(max(batches.start, start), batches.stop), every, order)


def random_state(seed: int, epoch: int, purpose: str, *more: int) -> np.random.RandomState:
    """NumPy guarantees that the output of `RandomState` never changes, unlike `Generator`'s."""
    return np.random.RandomState(_seeds(seed, epoch, purpose, *more))


def _seeds(seed: int, epoch: int, purpose: str, *more: int) -> list[int]:
    return [*divmod(seed % 2**64, 2**32), epoch, _PURPOSES.index(purpose), *more]


def _stretch_starts(lengths: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Lays each lane's stretches out in an order of its own. Both arrays are [rounds, lanes]."""
    order = np.argsort(random.random_sample(lengths.shape), axis=0, kind="stable")
    laid_out = np.take_along_axis(lengths, order, axis=0)
    firsts = laid_out.T.cumsum().reshape(laid_out.T.shape).T - laid_out
    starts = np.empty_like(lengths)
    np.put_along_axis(starts, order, firsts, axis=0)
    return starts
