"""From decoded pieces to a rank's batches, in the order that `order.Epoch` gives."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from embedloom.data import scratch
from embedloom.data.batch import Batch, concatenate, tensor_bytes
from embedloom.data.formats.base import numbered
from embedloom.data.limits import rows_per_chunk
from embedloom.data.order import Epoch, Window
from embedloom.data.pieces import Index
from embedloom.errors import InputError

Part = tuple[np.ndarray, Batch]
"""Some pieces, and the rows that they contribute."""
ReadPieces = Callable[[np.ndarray], Iterable[Part]]

_GATHERED_ROWS = 8192
_EXPANSION = 2
"""About how many times its bytes in a file a row may take once it is encoded."""


def in_order(epoch: Epoch, read: ReadPieces, start: int, any_order: bool) -> Iterator[Batch]:
    """Yields the rank's rows from batch `start` on, and reads only the pieces that have some."""
    bounds = epoch.bounds
    own = np.diff(epoch.own_before(bounds, start, any_order))
    for pieces, batch in read(np.flatnonzero(own)):
        if own[pieces].sum() < len(batch):
            rows = numbered(bounds[pieces], bounds[pieces + 1] - bounds[pieces])
            before, after = (epoch.own_before(rows + i, start, any_order) for i in (0, 1))
            batch = batch.take(np.flatnonzero(after > before))
        yield batch


def shuffled(
    epoch: Epoch, rounds: Iterable[list[Window]], index: Index, read: ReadPieces
) -> Iterator[Batch]:
    """Yields the rank's rows of each window, in their shuffled order."""
    counts = np.diff(epoch.bounds)
    for windows in rounds:
        needs = [np.unique(window.spans[:, 0]) for window in windows]
        last_use = {piece: i for i, pieces in enumerate(needs) for piece in pieces.tolist()}
        reader = _LookAhead(index, read, counts, needs)
        carried: dict[int, Batch] = {}
        for i, (window, pieces) in enumerate(zip(windows, needs, strict=True)):
            if not len(pieces):
                continue
            parts = [(np.array([p]), carried.pop(p)) for p in pieces.tolist() if p in carried]
            parts += reader.read(i, np.setdiff1d(pieces, [own for own, _ in parts]))
            loaded = np.concatenate([own for own, _ in parts])
            rows = concatenate([batch for _, batch in parts])
            del parts
            firsts = (counts[loaded].cumsum() - counts[loaded])[np.argsort(loaded)]
            for piece, first in zip(pieces.tolist(), firsts.tolist(), strict=True):
                if last_use[piece] > i:
                    carried[piece] = rows.take(np.arange(first, first + counts[piece]))
            piece, within, length = window.spans.T
            order = numbered(firsts[pieces.searchsorted(piece)] + within, length)[window.order()]
            step = min(_GATHERED_ROWS, rows_per_chunk(len(rows), tensor_bytes(rows)))
            for start in range(0, len(order), step):
                yield rows.take(order[start : start + step])
            del rows  # before the next window is gathered


class _LookAhead:
    """Reads the pieces of a round's windows.

    A Parquet file cannot seek within a row group, nor can a compressed stream that was too large
    to unpack. Such pieces are read in one go for as many windows as there is room for on disk.
    """

    def __init__(
        self, index: Index, read: ReadPieces, counts: np.ndarray, needs: Sequence[np.ndarray]
    ) -> None:
        self._index, self._read, self._counts, self._needs = index, read, counts, needs
        self._store: scratch.BatchStore | None = None
        self._stored, self._until = np.empty(0, np.int64), 0

    def read(self, window: int, pieces: np.ndarray) -> Iterator[Part]:
        if window >= self._until:
            self._store_ahead(window)
        stored = np.isin(pieces, self._stored, kind="sort")
        yield from self._read(pieces[~stored])
        for piece in pieces[stored].tolist():
            assert self._store is not None
            yield np.array([piece]), self._store.get(piece)

    def _store_ahead(self, window: int) -> None:
        self._store, self._stored = None, self._stored[:0]
        slow = [self._index.cannot_seek(pieces) for pieces in self._needs[window:]]
        sizes = _EXPANSION * np.cumsum([self._index.sizes[pieces].sum() for pieces in slow])
        fitting = max(1, int(sizes.searchsorted(scratch.room(), "right")))
        self._until = window + fitting
        if fitting == 1 or not sizes[fitting - 1]:
            return
        self._store, self._stored = scratch.BatchStore(), np.unique(np.concatenate(slow[:fitting]))
        for pieces, batch in self._read(self._stored):
            bounds = itertools.pairwise([0, *self._counts[pieces].cumsum().tolist()])
            for piece, (start, stop) in zip(pieces.tolist(), bounds, strict=True):
                try:
                    self._store.put(piece, batch[start:stop])
                except OSError as error:
                    raise InputError(
                        f"cannot write the temporary file that shuffling needs ({error.strerror})."
                        " Set TMPDIR to a folder with more room"
                    ) from None


def shares(
    parts: Iterable[Batch], epoch: Epoch, start: int, no_rows: Callable[[], Batch]
) -> Iterator[Batch]:
    """Cuts a rank's rows into its shares of the batches from `start` on. A share may be empty."""
    batches = range(start, epoch.batches)
    filled = regroup(parts, (own for _, own in map(epoch.sizes, batches) if own))
    no_rows = functools.cache(no_rows)
    for rows, own in map(epoch.sizes, batches):
        batch = next(filled, None) if own else no_rows()[:]
        if batch is None or len(batch) != own:
            raise InputError("the data has changed while it was being read")
        batch.global_rows = rows
        yield batch


def regroup(parts: Iterable[Batch], sizes: Iterable[int]) -> Iterator[Batch]:
    """Cuts rows into batches of the given sizes, none of which may be 0. The last may be short."""
    waiting: list[Batch] = []
    sizes = iter(sizes)
    missing = next(sizes, 0)
    for part in parts:
        start = 0
        while start < len(part):
            stop = min(start + missing, len(part))
            waiting.append(part[start:stop])
            missing, start = missing - (stop - start), stop
            if not missing:
                batch, waiting, missing = concatenate(waiting), [], next(sizes, 1)
                yield batch
    if waiting:
        yield concatenate(waiting)
