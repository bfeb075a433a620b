"""`Dataset`: a source under a schema, as repeatable epochs of shuffled batches.

The order of an epoch depends only on the rows, the config, the seed and the epoch. It does not
depend on formats, block sizes, threads or ranks. Resuming a saved run relies on that.
"""

import collections
import contextlib
import copy
import functools
import itertools
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np
import torch

from embedloom.data.batch import Batch, concatenate, row_bytes, tensor_bytes
from embedloom.data.chunks import Chunk
from embedloom.data.columns import Columns
from embedloom.data.config import DataConfig
from embedloom.data.encoding import Encoder
from embedloom.data.formats import ChunkReader, Hints
from embedloom.data.id_texts import IdTextWriter
from embedloom.data.limits import rows_per_chunk
from embedloom.data.prefetch import ReadAhead
from embedloom.data.schema import Schema
from embedloom.data.sides import SideTables
from embedloom.data.sources import Data, Split, open_source
from embedloom.data.sources.base import Converted
from embedloom.errors import InputError

Share = Callable[[int], tuple[int, int]]

_MAX_THREADS = 4
_ROWS_AHEAD = 65_536
_BATCHES_AHEAD = 64
_LABEL_SAMPLE_ROWS = 65_536

# These decide the order of an epoch, so changing one changes what a resumed run reads.
_OPEN_FILES = 4
_TURN_ROWS = 8192
_TURN_BYTES = 64 << 20
_WINDOW_BYTES = 256 << 20
_WINDOW_BYTES_PER_ROW = 1024
_PURPOSES = ("files", "rows", "negatives")


class Dataset:
    """Batches of encoded rows. Batch t of an epoch depends only on the data, config, seed and t.

    Args:
        paths: A file, folder, glob or URL, or a list of them; or a DataFrame, an Arrow table or a
            dict of columns.
        schema: What each column is, usually from `infer_schema`.
        config: How to read, shuffle and split the rows.
        labels: Whether to read labels, weights, groups and times.
        id_texts: Is given the text of each hashed id that is read.
        keep: Columns to pass on unchanged, in `Batch.kept`.
        sides: The schema's side tables. Without them, the rows must hold their columns too.

    Raises:
        InputError: There is no data, or the first file lacks some of the schema's columns.
    """

    def __init__(
        self,
        paths: Data,
        schema: Schema,
        config: DataConfig | None = None,
        *,
        labels: bool = True,
        id_texts: IdTextWriter | None = None,
        keep: Sequence[str] = (),
        sides: SideTables | None = None,
    ) -> None:
        self.schema, self._sides = schema, sides
        schema = sides.logged if sides else schema
        self.config = config or DataConfig()
        self._encoder = Encoder(schema, labels, keep, self.config.time_format, id_texts)
        hints = Hints(self.config, tuple(column.name for column in schema.columns), schema.label)
        self._source = open_source(paths).with_hints(hints)
        self._open(self._source.splits[0])

    @property
    def skipped_rows(self) -> int:
        """The bad rows that the latest pass has skipped so far."""
        return self._source.skipped_rows

    def batches(
        self,
        batch_size: int,
        *,
        epoch: int = 0,
        seed: int = 0,
        start: int = 0,
        training: bool = False,
        share: Share | None = None,
        threads: int | None = None,
    ) -> ReadAhead[Batch]:
        """Returns an iterator over one epoch. Threads read ahead until it is closed or dropped.

        Args:
            batch_size: The rows in a global batch. The last may have fewer.
            epoch: With `seed`, it decides the order.
            seed: The seed of shuffling and downsampling.
            start: The first global batch to yield.
            training: Shuffle and downsample negatives as the config says. Otherwise every row
                comes, in order.
            share: Maps the size of a global batch to the start and stop of the rows to yield.
            threads: How many threads decode. By default as many as torch uses, up to four.

        Raises:
            InputError: While iterating, if a file is damaged or a row is bad and not skipped.
        """
        if batch_size < 1:
            raise InputError(f"the batch size must be at least 1, not {batch_size}")
        workers = threads or min(torch.get_num_threads(), _MAX_THREADS)

        def produce(stop: threading.Event) -> Generator[Batch, None, None]:
            self._source.skipped_rows = 0
            with contextlib.ExitStack() as stack:
                pool = ThreadPoolExecutor(workers, "embedloom-decode") if workers > 1 else None
                if pool:
                    stack.callback(pool.shutdown, cancel_futures=True)
                read = functools.partial(self._read, pool=pool, ahead=workers, stop=stop)
                pieces = self._ordered(read, seed, epoch, training)
                for batch in itertools.islice(_rebatch(pieces, batch_size), start, None):
                    batch.global_rows = len(batch)
                    own = batch[slice(*share(len(batch)))] if share else batch
                    yield self._sides.join(own) if self._sides else own

        return ReadAhead(produce, min(_BATCHES_AHEAD, _ROWS_AHEAD // batch_size), _held_bytes)

    def hold_out(self) -> tuple["Dataset", "Dataset"]:
        """Returns all but the last `config.holdout` of the rows, and those last rows.

        Raises:
            InputError: There are fewer than two rows.
        """
        train, test = copy.copy(self), copy.copy(self)
        train._source, test._source = self._source.hold_out(self.config.holdout)
        return train, test

    def estimate_rows(self, training: bool = False) -> int:
        """Estimates the rows in an epoch, bad ones included.

        It is exact for up to 64 MB of files, unless negatives are downsampled.
        """
        rows, kept = self._source.estimate_rows(), self.config.keep_negatives
        if not training or kept == 1 or not self._encoder.labels:
            return rows
        positive = self._positive_share()
        return round(rows * (positive + (1 - positive) * kept))

    def fingerprint(self) -> str:
        """Returns a hash of every byte of the data. Moving or copying the files keeps it."""
        return self._source.fingerprint()

    def matches(self, stored: str) -> bool:
        """Returns whether a fingerprint that a run has stored, in any version, is of this data."""
        return self._source.matches(stored)

    def _positive_share(self) -> float:
        sample = copy.copy(self)  # so that `skipped_rows` stays as it is
        sample._source = open_source(self._source)
        labels, left = [], _LABEL_SAMPLE_ROWS
        for piece in itertools.chain.from_iterable(map(sample._read, sample._source.splits)):
            labels.append(_first_label(piece)[:left])
            if not (left := left - len(labels[-1])):
                break
        return float(np.concatenate(labels).mean()) if left < _LABEL_SAMPLE_ROWS else 0.0

    def _ordered(
        self, read: Callable[[Split], Iterator[Batch]], seed: int, epoch: int, training: bool
    ) -> Iterator[Batch]:
        config, splits = self.config, self._source.splits
        random = functools.partial(_random_state, seed, epoch)
        shuffled = training and config.shuffle
        if shuffled and len(splits) > 1:
            pieces = _interleave(read(splits[i]) for i in random("files").permutation(len(splits)))
        else:
            pieces = itertools.chain.from_iterable(map(read, splits))
        if training and config.keep_negatives < 1 and self._encoder.labels:
            pieces = _downsample_negatives(pieces, config.keep_negatives, random("negatives"))
        return _shuffle(pieces, config.shuffle_rows, random("rows")) if shuffled else pieces

    def _open(self, split: Split) -> ChunkReader:
        reader = self._source.open(split)
        if reader.names:
            absent = self._encoder.check_names(reader.name, reader.names, reader.sparse)
            unknown = self._encoder.check_unknown(reader.names)
            self._source.warn(reader.name, [*reader.warnings, *absent, *unknown])
        return reader

    def _read(
        self,
        split: Split,
        pool: Executor | None = None,
        ahead: int = 0,
        stop: threading.Event | None = None,
    ) -> Iterator[Batch]:
        reader, encoder = self._open(split), self._encoder

        def encode(chunk: Chunk, first: bool) -> Converted[Batch]:
            columns = Columns(chunk, encoder.spellings(chunk.names))
            batch = encoder.encode(columns)
            warnings = list(encoder.check_values(columns, reader.typed)) if first else []
            if reader.sparse and len(chunk.names) != len(reader.names):
                warnings += encoder.check_unknown(chunk.names)
            return Converted(batch, columns.faults, warnings)

        wanted = set(encoder.spellings(reader.names).values())
        yield from self._source.read(reader, split, wanted, encode, pool, ahead, stop)


def _held_bytes(batch: Batch) -> int:
    """A share is a view, which keeps its whole global batch in memory."""
    size = tensor_bytes(batch) + (0 if batch.kept is None else batch.kept.nbytes)
    return size * batch.global_rows // max(len(batch), 1)


def _first_label(batch: Batch) -> np.ndarray:
    return batch.label(batch.names.labels[0]).numpy()


def _random_state(seed: int, epoch: int, purpose: str) -> np.random.RandomState:
    """NumPy guarantees that the output of `RandomState` never changes, unlike `Generator`'s."""
    high, low = divmod(seed % 2**64, 2**32)
    return np.random.RandomState([high, low, epoch, _PURPOSES.index(purpose)])


def _rebatch(pieces: Iterable[Batch], rows: int, max_bytes: int = 0) -> Iterator[Batch]:
    """Regroups rows. A batch ends at `rows` rows, or with the row that reaches `max_bytes`."""
    waiting: list[Batch] = []
    rows_left, bytes_left = rows, max_bytes
    for piece in pieces:
        start, length = 0, len(piece)
        if max_bytes and length:
            offsets = np.append(0, row_bytes(piece).cumsum())
        while start < length:
            stop = min(start + rows_left, length)
            if max_bytes:
                stop = min(stop, int(offsets.searchsorted(offsets[start] + bytes_left)))
                bytes_left -= offsets[stop] - offsets[start]
            waiting.append(piece[start:stop])
            rows_left, start = rows_left - (stop - start), stop
            if not rows_left or (max_bytes and bytes_left <= 0):
                batch, waiting, rows_left, bytes_left = concatenate(waiting), [], rows, max_bytes
                yield batch
                del batch  # before the next one is gathered
    if waiting:
        batch, waiting = concatenate(waiting), []
        yield batch


def _interleave(files: Iterable[Iterator[Batch]]) -> Iterator[Batch]:
    """Takes turns among a few files, so that a shuffle window has rows of several."""
    streams = (_rebatch(file, _TURN_ROWS, _TURN_BYTES) for file in files)
    active = collections.deque(itertools.islice(streams, _OPEN_FILES))
    while active:
        stream = active.popleft()
        if (piece := next(stream, None)) is None:
            active.extend(itertools.islice(streams, 1))
        else:
            active.append(stream)
            yield piece


def _shuffle(pieces: Iterable[Batch], rows: int, random: np.random.RandomState) -> Iterator[Batch]:
    """Permutes each window of `rows` rows, or of fewer if the rows are large."""
    for window in _rebatch(pieces, rows, max(_WINDOW_BYTES, rows * _WINDOW_BYTES_PER_ROW)):
        order = random.permutation(len(window))
        step = min(_TURN_ROWS, rows_per_chunk(len(window), tensor_bytes(window)))
        for start in range(0, len(window), step):
            yield window.take(order[start : start + step])
        del window  # before the next one is gathered


def _downsample_negatives(
    pieces: Iterable[Batch], share: float, random: np.random.RandomState
) -> Iterator[Batch]:
    for piece in pieces:
        chosen = (random.random_sample(len(piece)) < share) | (_first_label(piece) == 1)
        yield piece.take(np.flatnonzero(chosen))
