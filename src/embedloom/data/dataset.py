"""Files under a schema, as a repeatable stream of batches."""

import contextlib
import copy
import functools
import itertools
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from embedloom.data import checks, counting, order
from embedloom.data.batch import Batch, take
from embedloom.data.cells import Chunk
from embedloom.data.config import DataConfig
from embedloom.data.encode import Encoder
from embedloom.data.files import Paths, find_files, fingerprint
from embedloom.data.formats import Decode, Hints, Reader, open_reader
from embedloom.data.schema import Schema
from embedloom.data.threads import ReadAhead, StoppedError, in_order
from embedloom.data.values import WrongTypeError
from embedloom.errors import InputError

Share = Callable[[int], tuple[int, int]]

_MOST_THREADS = 4
_ROWS_AHEAD = 65_536
_SKIPS_SHOWN = 5


class _Piece(NamedTuple):
    batch: Batch
    faults: list[str]
    notices: list[str]


class Dataset:
    """Global batch t of an epoch depends only on the files, the config, the seed and t."""

    def __init__(
        self,
        paths: Paths,
        schema: Schema,
        config: DataConfig | None = None,
        *,
        labels: bool = True,
        keep: Sequence[str] = (),
    ) -> None:
        """Refuses a path without data, or a first file without the schema's columns.

        Without `labels`, no label, weight, group or time is read. Columns in `keep` are passed on.
        """
        self.schema = schema
        self.config = config or DataConfig()
        self.skipped_rows = 0
        """The bad rows that the latest pass has skipped so far."""
        self._encoder = Encoder(schema, labels, keep)
        self._hints = Hints(self.config, tuple(c.name for c in schema.columns), schema.label)
        self._notices = checks.Notices()
        self._skips_shown: set[str] = set()
        self._parts = [counting.Part(file) for file in find_files(paths)]
        self._open(self._parts[0])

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
        """One epoch, from global batch `start` on, read ahead by threads that end with it.

        `training` shuffles and thins negatives as the config says; otherwise every row comes, in
        order. `share` maps the size of a global batch to the range of its rows to yield.
        """
        if batch_size < 1:
            raise InputError(f"the batch size must be at least 1, not {batch_size}")
        workers = threads or min(torch.get_num_threads(), _MOST_THREADS)

        def produce(stop: threading.Event) -> Generator[Batch, None, None]:
            self.skipped_rows = 0
            with contextlib.ExitStack() as stack:
                pool = ThreadPoolExecutor(workers, "embedloom-decode") if workers > 1 else None
                if pool:
                    stack.callback(pool.shutdown, cancel_futures=True)
                read = functools.partial(self._read, pool=pool, ahead=workers, stop=stop)
                pieces = self._ordered(read, seed, epoch, training)
                for batch in itertools.islice(order.rebatch(pieces, batch_size), start, None):
                    batch.global_rows = len(batch)
                    yield batch[slice(*share(len(batch)))] if share else batch

        return ReadAhead(produce, depth=min(64, _ROWS_AHEAD // batch_size))

    def hold_out(self) -> tuple["Dataset", "Dataset"]:
        """All but the last `config.holdout` of the rows, and those last rows."""
        halves = copy.copy(self), copy.copy(self)
        halves[0]._parts, halves[1]._parts = counting.split(
            self._parts, self._open, self.config.holdout
        )
        return halves

    def estimate_rows(self, training: bool = False) -> int:
        """The rows in an epoch, bad ones included: exact for up to 64 MB of files, unthinned."""
        rows = counting.estimate(self._parts, self._open)
        if not training or self.config.keep_negatives == 1:
            return rows
        with copy.copy(self).batches(_ROWS_AHEAD) as batches:
            first = next(batches, None)
        positive = 0.0 if first is None or first.labels is None else float(first.labels.mean())
        return round(rows * (positive + (1 - positive) * self.config.keep_negatives))

    def fingerprint(self) -> str:
        """Changes when the files do, but not when they are moved."""
        digest = fingerprint([part.file for part in self._parts])
        first, last = self._parts[0], self._parts[-1]
        return digest if last.stop is None else f"{digest}:{first.start}-{last.stop}"

    def matches(self, stored: str) -> bool:
        """Returns whether a fingerprint that a run has stored is of this data."""
        return stored == self.fingerprint()

    def _ordered(
        self,
        read: Callable[[counting.Part], Iterator[Batch]],
        seed: int,
        epoch: int,
        training: bool,
    ) -> Iterator[Batch]:
        config, parts = self.config, self._parts
        random = functools.partial(order.random_source, seed, epoch)
        shuffled = training and config.shuffle
        if shuffled and len(parts) > 1:
            pieces = order.interleave(
                read(parts[i]) for i in random("files").permutation(len(parts))
            )
        else:
            pieces = itertools.chain.from_iterable(map(read, parts))
        if training and config.keep_negatives < 1 and self._encoder.label:
            pieces = order.thin_negatives(pieces, config.keep_negatives, random("negatives"))
        return order.shuffle(pieces, config.shuffle_rows, random("rows")) if shuffled else pieces

    def _open(self, part: counting.Part) -> Reader:
        reader, name = open_reader(part.file, self._hints), part.file.name
        if reader.names:
            lacking = checks.check_names(name, reader.names, self._encoder, reader.sparse)
            unknown = checks.unknown_columns(reader.names, self._encoder)
            for notice in [*reader.notices, *lacking, *unknown]:
                self._notices.tell(name, notice)
        return reader

    def _read(
        self, part: counting.Part, pool: Executor | None, ahead: int, stop: threading.Event
    ) -> Iterator[Batch]:
        reader = self._open(part)
        decoders = reader.decoders(set(self._encoder.spellings(reader.names).values()))
        tasks = (
            functools.partial(self._encode, reader, decode, rows, first=i == 0)
            for i, (decode, rows) in enumerate(counting.clip(decoders, part, stop))
        )
        with contextlib.closing(decoders):
            for piece in in_order(tasks, pool, ahead):
                if stop.is_set():
                    raise StoppedError
                for notice in piece.notices:
                    self._notices.tell(part.file.name, notice)
                self._skip(part.file.name, piece.faults)
                yield piece.batch

    def _encode(self, reader: Reader, decode: Decode, rows: slice, first: bool) -> _Piece:
        chunk: Chunk = decode()
        try:
            batch, faults = self._encoder.encode(chunk)
        except WrongTypeError as error:
            raise InputError(f"{reader.file.name}: {error}") from None
        notices = list(checks.check_values(chunk, self._encoder, reader.typed)) if first else []
        if reader.sparse and len(chunk.names) != len(reader.names):
            notices += checks.unknown_columns(chunk.names, self._encoder)
        wanted = range(chunk.rows)[rows]
        if bad := sorted(row for row in faults if row in wanted):
            batch = take(batch, np.setdiff1d(np.arange(wanted.start, wanted.stop), bad))
        elif len(wanted) < chunk.rows:
            batch = batch[rows]
        return _Piece(batch, [chunk.place(row) + faults[row] for row in bad], notices)

    def _skip(self, name: str, faults: list[str]) -> None:
        if faults and not self.config.skip_bad_rows:
            raise InputError(f"{name}, {faults[0]} (data.skip_bad_rows=true skips such rows)")
        self.skipped_rows += len(faults)
        for fault in faults[:_SKIPS_SHOWN]:
            message = f"{name}, {fault}"
            if len(self._skips_shown) < _SKIPS_SHOWN and message not in self._skips_shown:
                self._skips_shown.add(message)
                checks.logger.warning("skipped %s", message)
