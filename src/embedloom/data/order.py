"""The order of rows in an epoch. It depends on the rows, the seed and the epoch, and on nothing
else: not on formats, block sizes, threads or ranks. Resuming a saved run relies on that.
"""

import collections
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from embedloom.data.batch import Batch, concatenate, take

_OPEN_FILES = 4
_TURN_ROWS = 8192
_PURPOSES = ("files", "rows", "negatives")


def random_source(seed: int, epoch: int, purpose: str) -> np.random.RandomState:
    """NumPy promises never to change this generator's output, as it does not for the newer one."""
    high, low = divmod(seed % 2**64, 2**32)
    return np.random.RandomState([high, low, epoch, _PURPOSES.index(purpose)])


def rebatch(pieces: Iterable[Batch], rows: int) -> Iterator[Batch]:
    """Batches of exactly `rows` rows, and then what is left."""
    waiting: list[Batch] = []
    room = rows
    for piece in pieces:
        start = 0
        while len(piece) - start >= room:
            waiting.append(piece[start : start + room])
            batch, start, waiting, room = concatenate(waiting), start + room, [], rows
            yield batch
            del batch
        if start < len(piece):
            waiting.append(piece[start:])
            room -= len(piece) - start
    if waiting:
        batch, waiting = concatenate(waiting), []
        yield batch


def interleave(files: Iterable[Iterator[Batch]]) -> Iterator[Batch]:
    """Take turns among a few files, so that a window of shuffling sees more than one."""
    streams = (rebatch(file, _TURN_ROWS) for file in files)
    active = collections.deque(itertools.islice(streams, _OPEN_FILES))
    while active:
        stream = active.popleft()
        if (piece := next(stream, None)) is None:
            active.extend(itertools.islice(streams, 1))
        else:
            active.append(stream)
            yield piece


def shuffle(pieces: Iterable[Batch], rows: int, random: np.random.RandomState) -> Iterator[Batch]:
    """Permute each window of `rows` rows."""
    for window in rebatch(pieces, rows):
        order = random.permutation(len(window))
        for start in range(0, len(window), _TURN_ROWS):
            yield take(window, order[start : start + _TURN_ROWS])
        del window  # Before the next one is gathered.


def thin_negatives(
    pieces: Iterable[Batch], share: float, random: np.random.RandomState
) -> Iterator[Batch]:
    for piece in pieces:
        assert piece.labels is not None
        chosen = (random.random_sample(len(piece)) < share) | (piece.labels.numpy() == 1)
        yield take(piece, np.flatnonzero(chosen))
