"""From decoded pieces to a rank's batches, in the order that `order.Epoch` gives."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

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

_GATHERED_ROWS = 65_536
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
            # Where each row of these pieces goes. Those of other windows go to a spare last row.
            bounds = np.append(0, counts[pieces].cumsum())
            piece, within, length = window.spans.T
            order = numbered(bounds[pieces.searchsorted(piece)] + within, length)[window.order()]
            places = np.full(bounds[-1], len(order))
            places[order] = np.arange(len(order))
            rows = _Gathering(len(order))
            held = [(np.array([p]), carried.pop(p)) for p in pieces.tolist() if p in carried]
            new = reader.read(i, np.setdiff1d(pieces, [own for own, _ in held]))
            for own, batch in itertools.chain(held, new):
                rows.add(batch, places[numbered(bounds[pieces.searchsorted(own)], counts[own])])
                for number, end in zip(own.tolist(), counts[own].cumsum(), strict=True):
                    if last_use[number] > i:
                        carried[number] = batch.take(np.arange(end - counts[number], end))
            del held
            yield from rows.finish()


class _Gathering:
    """Puts the rows of a window in their places as they are decoded, so each is copied once.

    Lists and kept columns have no fixed place. They are joined, and put in order at the end.
    """

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._arrays: dict[str, np.ndarray] = {}
        self._ragged: list[Batch] = []
        self._places: list[np.ndarray] = []

    def add(self, batch: Batch, places: np.ndarray) -> None:
        self._names = batch.names
        for name, tensor in batch.per_row().items():
            values = np.ascontiguousarray(tensor.numpy())
            if name not in self._arrays:
                self._arrays[name] = np.empty((self._rows + 1, *values.shape[1:]), values.dtype)
            if values.size:
                _whole_rows(self._arrays[name])[places] = _whole_rows(values)
        if batch.lists or batch.kept is not None:
            none = torch.empty(len(batch), 0)
            ragged = Batch(
                none, none, batch.lists, kept=batch.kept, list_weights=batch.list_weights
            )
            self._ragged.append(ragged)
            self._places.append(places)

    def finish(self) -> Iterator[Batch]:
        """Yields the rows in order, some at a time."""
        step, ragged = _GATHERED_ROWS, None
        if self._ragged:
            ragged, self._ragged = concatenate(self._ragged), []
            step = min(step, rows_per_chunk(len(ragged), tensor_bytes(ragged)))
            sources = np.empty(self._rows + 1, np.int64)
            sources[np.concatenate(self._places)] = np.arange(len(ragged))
        for start in range(0, self._rows, step):
            rows = slice(start, min(start + step, self._rows))
            tensors: dict[str, Any] = {
                k: torch.from_numpy(v[rows]) for k, v in self._arrays.items()
            }
            if ragged is None:
                yield Batch(**tensors, names=self._names)
            else:
                taken = ragged.take(sources[rows])
                yield dataclasses.replace(taken, **tensors, names=self._names)


def _whole_rows(array: np.ndarray) -> np.ndarray:
    """NumPy moves rows much faster when each is one opaque value."""
    return array if array.ndim == 1 else array.view(f"V{array[0].nbytes}")[:, 0]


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
