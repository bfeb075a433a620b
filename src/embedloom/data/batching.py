"""From decoded pieces to a rank's batches, in the order that `order.Epoch` gives."""

import collections
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from embedloom.data import scratch
from embedloom.data.batch import Batch, concatenate, tensor_bytes
from embedloom.data.formats.base import numbered
from embedloom.data.limits import rows_per_chunk
from embedloom.data.order import Epoch, Window
from embedloom.data.pieces import Index
from embedloom.data.prefetch import Workers
from embedloom.errors import InputError
from embedloom.kernels.cpu import memory
from embedloom.kernels.cpu.jit import kernel
from embedloom.kernels.cpu.pointers import copy_bytes, prefetch, prefetch_bytes, rows_ahead

Item = TypeVar("Item")
Part = tuple[np.ndarray, Batch]
"""Some pieces, and the rows that they contribute."""


class ReadPieces(Protocol):
    """Decodes rising pieces, and yields in order what `use` makes of some and their rows."""

    def __call__(
        self, pieces: np.ndarray, use: Callable[[np.ndarray, Batch], Item]
    ) -> Iterator[Item]: ...


_CHANGED = "the data has changed while it was being read"
_GATHERED_ROWS = 65_536
_STORED_ROWS = 8192
_SPLIT_BATCHES = 128
_EXPANSION = 2
"""About how many times its bytes in a file a row may take once it is encoded."""


def in_order(epoch: Epoch, read: ReadPieces, start: int, any_order: bool) -> Iterator[Batch]:
    """Yields the rank's rows from batch `start` on, and reads only the pieces that have some."""
    bounds = epoch.bounds
    own = np.diff(epoch.own_before(bounds, start, any_order))
    for pieces, batch in read(np.flatnonzero(own), lambda *part: part):
        if own[pieces].sum() < len(batch):
            rows = numbered(bounds[pieces], bounds[pieces + 1] - bounds[pieces])
            before, after = (epoch.own_before(rows + i, start, any_order) for i in (0, 1))
            batch = batch.take(np.flatnonzero(after > before))
        yield batch


def shuffled(
    epoch: Epoch, rounds: Iterable[list[Window]], index: Index, read: ReadPieces, workers: Workers
) -> Iterator[Batch]:
    """Yields the rank's rows of each window, in their shuffled order."""
    counts = np.diff(epoch.bounds)
    for windows in rounds:
        needs = [np.unique(window.spans[:, 0]) for window in windows]
        reader = _LookAhead(index, read, workers, counts, needs)
        carried: dict[int, list[Part]] = collections.defaultdict(list)
        plans = zip(windows, needs, _next_uses(needs, len(counts)), strict=True)
        gatherings = workers.map(functools.partial(_Gathering, *plan, counts) for plan in plans)
        for number, (rows, pieces) in enumerate(zip(gatherings, needs, strict=True)):
            held = [own for own, batch in carried.pop(number, ()) if rows.add(own, batch)]
            new = np.setdiff1d(pieces, np.concatenate([pieces[:0], *held]))
            if not all(reader.read(number, new, rows.add)):
                raise InputError(_CHANGED)
            for later, part in rows.needed_later:
                carried[later].append(part)
            yield from rows.finish()


def _next_uses(needs: Sequence[np.ndarray], pieces: int) -> list[np.ndarray]:
    """Returns, for each piece of each window, the next window that needs it too, or else 0."""
    following, found = np.zeros(pieces, np.int32), []
    for number, own in reversed(list(enumerate(needs))):
        found.append(following[own])
        following[own] = number
    return found[::-1]


class _Gathering:
    """Puts the rows of a window in their places as they are decoded, so each is copied once.

    Lists and kept columns have no fixed place. They are joined, and put in order at the end.

    Args:
        window: The window.
        pieces: Those that have its rows.
        next_uses: For each of those, the next window that needs it too, or else 0.
        counts: The rows in each of all pieces.

    Attributes:
        needed_later: The pieces that later windows need, by the number of the next.
    """

    def __init__(
        self, window: Window, pieces: np.ndarray, next_uses: np.ndarray, counts: np.ndarray
    ) -> None:
        self._pieces, self._next_uses = pieces, next_uses
        self._bounds = bounds = np.append(0, counts[pieces].cumsum())
        piece, within, length = window.spans.T
        order = numbered(bounds[pieces.searchsorted(piece)] + within, length)[window.order()]
        # Where each row of the pieces goes. Those of other windows go nowhere.
        self._places, self._rows = np.full(bounds[-1], -1), len(order)
        self._places[order] = np.arange(len(order))
        self._arrays: dict[str, np.ndarray] = {}
        self._ragged: list[tuple[Batch, np.ndarray]] = []
        self._lock = threading.Lock()
        self.needed_later: list[tuple[int, Part]] = []

    def add(self, pieces: np.ndarray, batch: Batch) -> bool:
        """Takes some pieces' rows, on any thread. Returns whether they are as many as expected."""
        own = self._pieces.searchsorted(pieces)
        counts = self._bounds[own + 1] - self._bounds[own]
        places, tensors = self._places[numbered(self._bounds[own], counts)], batch.per_row()
        if len(places) != len(batch):
            return False
        with self._lock:
            self._names = batch.names
            for name in tensors.keys() - self._arrays.keys():
                values = tensors[name].numpy()
                shape = self._rows, *values.shape[1:]
                self._arrays[name] = memory.empty_array(*shape, dtype=values.dtype)
        for name, tensor in tensors.items():
            values, target = np.ascontiguousarray(tensor.numpy()), self._arrays[name]
            if values.size:
                _scatter(values.ctypes.data, values[0].nbytes, places, target.ctypes.data)
        if batch.lists or batch.kept is not None:
            none = torch.empty(len(batch), 0)
            ragged = Batch(
                none, none, batch.lists, kept=batch.kept, list_weights=batch.list_weights
            )
            self._ragged.append((ragged, places))
        uses = self._next_uses[own]
        for later in set(uses.tolist()) - {0}:
            rows = np.flatnonzero(np.repeat(uses == later, counts))
            self.needed_later.append((later, (pieces[uses == later], batch.take(rows))))
        return True

    def finish(self) -> Iterator[Batch]:
        """Yields the rows in order, some at a time."""
        step, ragged = _GATHERED_ROWS, None
        arrays, self._arrays, self.needed_later = self._arrays, {}, []
        if self._ragged:
            places = np.concatenate([own for _, own in self._ragged])
            ragged, self._ragged = concatenate([batch for batch, _ in self._ragged]), []
            step = min(step, rows_per_chunk(len(ragged), tensor_bytes(ragged)))
            sources = np.empty(self._rows + 1, np.int64)  # The last takes those of place -1.
            sources[places] = np.arange(len(ragged))
        for start in range(0, self._rows, step):
            rows = slice(start, min(start + step, self._rows))
            tensors: dict[str, Any] = {k: torch.from_numpy(v[rows]) for k, v in arrays.items()}
            if ragged is None:
                yield Batch(**tensors, names=self._names)
            else:
                taken = ragged.take(sources[rows])
                yield dataclasses.replace(taken, **tensors, names=self._names)


@kernel
def _scatter(source: int, row_bytes: int, places: np.ndarray, target: int) -> None:
    """Copies each row at the address `source` to its place at `target`, unless that is -1."""
    ahead = rows_ahead(row_bytes)
    for i in range(len(places)):
        coming = target + places[min(i + ahead, len(places) - 1)] * row_bytes
        prefetch_bytes(coming, row_bytes)
        prefetch(coming + row_bytes - 1)
        if places[i] >= 0:
            copy_bytes(target + places[i] * row_bytes, source + i * row_bytes, row_bytes)


class _LookAhead:
    """Reads the pieces of a round's windows.

    A Parquet file cannot seek within a row group, nor can a compressed stream that was too large
    to unpack. Such pieces are read in one go for as many windows as there is room for on disk.
    """

    def __init__(
        self,
        index: Index,
        read: ReadPieces,
        workers: Workers,
        counts: np.ndarray,
        needs: Sequence[np.ndarray],
    ) -> None:
        self._index, self._read, self._counts, self._needs = index, read, counts, needs
        self._workers = workers
        self._store: scratch.BatchStore | None = None
        self._stored, self._until = np.empty(0, np.int64), 0

    def read(
        self, window: int, pieces: np.ndarray, use: Callable[[np.ndarray, Batch], Item]
    ) -> Iterator[Item]:
        if window >= self._until:
            self._store_ahead(window)
        stored = np.isin(pieces, self._stored, kind="sort")
        yield from self._read(pieces[~stored], use)
        if (store := self._store) is not None and stored.any():
            runs = self._index.runs(pieces[stored], _STORED_ROWS)
            tasks = (functools.partial(lambda r: use(r, store.get(r.tolist())), r) for r in runs)
            yield from self._workers.map(tasks)

    def _store_ahead(self, window: int) -> None:
        self._store, self._stored = None, self._stored[:0]
        slow = [self._index.cannot_seek(pieces) for pieces in self._needs[window:]]
        sizes = _EXPANSION * np.cumsum([self._index.sizes[pieces].sum() for pieces in slow])
        fitting = max(1, int(sizes.searchsorted(scratch.room(), "right")))
        self._until = window + fitting
        if fitting == 1 or not sizes[fitting - 1]:
            return
        self._store = store = scratch.BatchStore()
        self._stored = np.unique(np.concatenate(slow[:fitting]))

        def put(pieces: np.ndarray, batch: Batch) -> bool:
            if self._counts[pieces].sum() != len(batch):
                return False
            try:
                store.put(pieces.tolist(), self._counts[pieces], batch)
            except OSError as error:
                raise InputError(
                    f"cannot write the temporary file that shuffling needs ({error.strerror})."
                    " Set TMPDIR to a folder with more room"
                ) from None
            return True

        if not all(self._read(self._stored, put)):
            raise InputError(_CHANGED)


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
            raise InputError(_CHANGED)
        batch.global_rows = rows
        yield batch


def regroup(parts: Iterable[Batch], sizes: Iterable[int]) -> Iterator[Batch]:
    """Cuts rows into batches of the given sizes, none of which may be 0. The last may be short."""
    waiting: list[Batch] = []
    sizes = iter(sizes)
    missing = next(sizes, 1)
    for part in parts:
        while left := len(part):
            whole: list[int] = []
            while missing <= left and len(whole) < _SPLIT_BATCHES:
                whole.append(missing)
                left, missing = left - missing, next(sizes, 1)
            *batches, part = part.split([*whole, left])
            if batches:
                batches[0], waiting = concatenate([*waiting, batches[0]]), []
                yield from batches
            if 0 < left < missing:
                waiting.append(part)
                missing -= left
                break
    if waiting:
        yield concatenate(waiting)
