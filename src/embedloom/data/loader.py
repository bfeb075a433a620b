"""`Dataset`: a source under a schema, as repeatable epochs of shuffled batches.

The order of an epoch depends only on the data, the config, the batch size, the seed and the epoch.
It does not depend on threads or ranks. Resuming a saved run relies on that.
"""

import contextlib
import copy
import functools
import itertools
import logging
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TypeVar

import numpy as np

from embedloom.data import batching, selection
from embedloom.data.batch import Batch, tensor_bytes
from embedloom.data.chunks import Chunk
from embedloom.data.columns import Columns, WrongTypeError
from embedloom.data.config import DataConfig
from embedloom.data.encoding import Encoder
from embedloom.data.formats import ChunkReader, Hints
from embedloom.data.id_texts import IdTextWriter
from embedloom.data.order import Epoch, Share
from embedloom.data.parts import own_part
from embedloom.data.pieces import Index
from embedloom.data.prefetch import ReadAhead, Workers, default_threads
from embedloom.data.schema import Schema
from embedloom.data.selection import Counts, Cut, Downsampling, Survey
from embedloom.data.sides import SideTables
from embedloom.data.sources import Data, open_source
from embedloom.data.sources.base import Converted
from embedloom.distributed.collectives import Group
from embedloom.errors import InputError

log = logging.getLogger("embedloom.data")

Item = TypeVar("Item")

_ROWS_AHEAD = 131_072
_BATCHES_AHEAD = 512
_LABEL_SAMPLE_ROWS = 65_536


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
        group: The ranks that read this data together. They divide the work of scanning it, so all
            of them must call `hold_out`, `count_rows`, `fingerprint` and `matches`, and `batches`
            for training or for a share.
        any_order: Outside of training, let a rank's shares be consecutive rows of the files, so
            that it reads less. The global batches then depend on the number of ranks.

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
        group: Group | None = None,
        any_order: bool = False,
    ) -> None:
        self.schema, self._sides = schema, sides
        schema = sides.logged if sides else schema
        self.config = config or DataConfig()
        self._encoder = Encoder(schema, labels, keep, self.config.time_format, id_texts)
        hints = Hints(self.config, tuple(column.name for column in schema.columns), schema.label)
        self._source = open_source(paths).with_hints(hints)
        self._group, self._any_order = group or Group(), any_order
        self._cut: Cut | None = None
        self._is_held_out = False
        self._counts: Counts | None = None
        self._skipped: int | None = None
        reader = self._source.open(self._source.splits[0])
        self._source.warn(reader.name, self._check(reader))

    @property
    def skipped_rows(self) -> int:
        """The bad rows that the latest pass skips. One that streams counts them as it goes."""
        return self._source.skipped_rows if self._skipped is None else self._skipped

    def batches(
        self,
        batch_size: int,
        *,
        epoch: int = 0,
        seed: int = 0,
        start: int = 0,
        stop: int | None = None,
        training: bool = False,
        share: Share | None = None,
        threads: int | None = None,
    ) -> ReadAhead[Batch]:
        """Returns an iterator over one epoch. Threads read ahead until it is closed or dropped.

        Args:
            batch_size: The rows in a global batch. The last may have fewer.
            epoch: With `seed`, it decides the order.
            seed: The seed of shuffling and downsampling.
            start: The first global batch to yield. Those before it are not read.
            stop: The batch to end before. By default, the end of the epoch.
            training: Shuffle and downsample negatives as the config says. Otherwise every row
                comes, in order.
            share: Maps the size of a global batch to the start and stop of the rows to yield.
                Only the pieces of the files that hold such rows are read.
            threads: How many threads decode. By default as many as torch uses, up to four.

        Raises:
            InputError: Now or while iterating, if a file is damaged or a bad row is not skipped.
        """
        if batch_size < 1:
            raise InputError(f"the batch size must be at least 1, not {batch_size}")
        config = self.config
        shuffle = training and config.shuffle
        thin = training and config.keep_negatives < 1 and bool(self._encoder.labels)
        is_whole = share is None or (self._group.size == 1 and share(batch_size) == (0, batch_size))
        shares: Callable[[Workers], Iterator[Batch]]
        if is_whole and not (shuffle or thin or start or self._cut):
            self._source.skipped_rows, self._skipped = 0, None
            shares = functools.partial(self._streamed, batch_size)
        else:
            counts = self._counted()
            self._skipped, rows, thinning = counts.bad, counts.rows, None
            if thin:
                thinning = Downsampling(counts.negatives, config.keep_negatives, seed, epoch)
                rows = rows - thinning.dropped
            plan = Epoch(rows, batch_size, share)

            def shares(workers: Workers) -> Iterator[Batch]:
                read = functools.partial(self._selected, workers, thinning)
                if shuffle:
                    rounds = plan.rounds(self._index.window_rows, seed, epoch, start, stop)
                    own = batching.shuffled(plan, rounds, self._index, read, workers)
                else:
                    own = batching.in_order(plan, read, start, self._any_order and not training)
                return batching.shares(own, plan, start, self._no_rows)

        def produce(closed: threading.Event) -> Generator[Batch, None, None]:
            with Workers(threads or default_threads(), closed) as workers:
                for batch in itertools.islice(shares(workers), stop and max(stop - start, 0)):
                    yield self._sides.join(batch) if self._sides else batch

        return ReadAhead(produce, min(_BATCHES_AHEAD, _ROWS_AHEAD // batch_size), _held_bytes)

    def hold_out(self) -> tuple["Dataset", "Dataset"]:
        """Sets `config.holdout` of the rows aside for validation, and logs which.

        With a clock they are the latest rows, wherever those are in the files. Without one they
        are the last rows, or an even sample if the rows are sorted by their label.

        Returns:
            The other rows, and those held out. Either can be trained on.

        Raises:
            InputError: There are fewer than two rows, a file is damaged or a row is bad.
        """
        share, total = self.config.holdout, int(self._index.starts[-1])
        if total < 2:
            raise InputError(f"{self._source.name}: {total} row(s) are too few to hold some out")
        timed = bool(self._encoder.schema.time and self._encoder.labels)
        survey = self._survey(timed)
        cut = survey.latest(share) if timed else None
        if not cut and self._encoder.labels:
            read = functools.partial(self._facts, self._roles_encoder)
            if selection.is_sorted_by_label(self._index, read, self._group):
                cut = Cut(share=share)
        if not cut or not all(c.rows.any() for c in survey.count(cut)):
            cut = Cut(first_row=total - selection.held_rows(total, share))
        left, held = copy.copy(self), copy.copy(self)
        left._cut = held._cut = cut
        left._counts, held._counts = survey.count(cut)
        held._is_held_out = True
        log.info(
            "%s of %s rows are held out for validation: %s",
            *(f"{held._counts.rows.sum():,}", f"{total:,}", cut.describe(self.schema.time)),
        )
        return left, held

    def count_rows(self) -> int:
        """Counts all rows, bad and held-out ones too, by the scan that shuffling needs anyway."""
        self._estimated_rows = int(self._index.starts[-1])
        return self._estimated_rows

    def estimate_rows(self, training: bool = False) -> int:
        """Estimates the rows in an epoch.

        It is exact after `hold_out`. Otherwise it counts bad rows too, and is exact after
        `count_rows` or for up to 64 MB of files, unless negatives are downsampled.
        """
        dropped = 1 - self.config.keep_negatives if training and self._encoder.labels else 0
        if self._cut and self._counts:
            return round(self._counts.rows.sum() - dropped * self._counts.negatives.sum())
        return round(self._estimated_rows * (1 - dropped * (dropped and self._negative_share)))

    @property
    def event_columns(self) -> list[str]:
        """The columns that tell one event of the log from another: ids, numbers and the clock."""
        schema = self._encoder.schema
        names = {column.name for column in schema.of_kind("id", "number")} | {schema.time}
        return [column.name for column in schema.columns if column.name in names]

    def scan(self, columns: Sequence[str], most_rows: int | None = None) -> Iterator[Batch]:
        """Returns this rank's part of the good rows, whether held out or not. This is collective.

        Args:
            columns: The columns to read beside the labels.
            most_rows: Of more rows, read about this many, in evenly spread pieces.

        Raises:
            InputError: Now or while iterating, if a file is damaged or a bad row is not skipped.
        """
        index, schema = self._index, self._encoder.schema
        chosen = tuple(c for c in schema.columns if c.kind == "label" or c.name in columns)
        narrow = Schema(columns=chosen, time=schema.time if schema.time in columns else None)
        stride = max(1, int(index.starts[-1]) // most_rows) if most_rows else 1
        pieces = np.arange(0, len(index.rows), stride)
        own = pieces[own_part(index.sizes[pieces], self._group)]
        parts = self._facts(Encoder(narrow, True, (), self.config.time_format), own)
        good = (batch.take(np.flatnonzero(~bad)) if bad.any() else batch for batch, bad in parts)
        return filter(len, good)

    def fingerprint(self) -> str:
        """Returns a hash of every byte of the data. Moving or copying the files keeps it."""
        side = "held out" if self._is_held_out else "without"
        whole = self._source.fingerprint(self._group)
        return f"{whole} {side} {tuple(self._cut)}" if self._cut else whole

    def matches(self, stored: str) -> bool:
        """Returns whether a fingerprint that a run has stored, in any version, is of this data."""
        if not self._cut:
            return self._source.matches(stored, self._group)
        digest, is_of_state_1, rows = stored.partition(":")
        if not is_of_state_1:
            return stored == self.fingerprint()
        # Such a run held out the last rows. It hashed the files of each side, and added its rows.
        index, total = self._index, int(self._index.starts[-1])
        cut = total - selection.held_rows(total, self.config.holdout)
        if self._is_held_out and self._cut != Cut(first_row=cut):
            return False
        start, stop = (cut, total) if self._is_held_out else (0, cut)
        files = np.unique(index.files[(index.starts[1:] > start) & (index.starts[:-1] < stop)])
        first, last = index.starts[index.files.searchsorted(files[[0, -1]])]
        source = open_source(self._source)
        source.splits = [source.splits[file] for file in files]
        return rows == f"{start - first}-{stop - last}" and source.matches(digest, self._group)

    @functools.cached_property
    def _index(self) -> Index:
        return Index(self._source, self.config.shuffle_rows, self._check, self._group)

    @functools.cached_property
    def _roles_encoder(self) -> Encoder:
        """Encodes only the labels and the clock."""
        schema = self._encoder.schema
        roles = tuple(c for c in schema.columns if c.kind == "label" or c.name == schema.time)
        return Encoder(Schema(columns=roles, time=schema.time), True, (), self.config.time_format)

    @functools.cached_property
    def _estimated_rows(self) -> int:
        return self._source.estimate_rows()

    @functools.cached_property
    def _negative_share(self) -> float:
        sample = copy.copy(self)  # so that `skipped_rows` stays as it is
        sample._source = open_source(self._source)
        masks, left = [], _LABEL_SAMPLE_ROWS
        for batch in sample._stream(Workers()):
            masks.append(selection.is_negative(batch)[:left])
            if not (left := left - len(masks[-1])):
                break
        return float(np.concatenate(masks).mean()) if left < _LABEL_SAMPLE_ROWS else 1.0

    def _survey(self, timed: bool) -> Survey:
        """Decodes no more than it takes to know which rows a pass will keep."""
        read = None
        if self.config.skip_bad_rows:
            read = functools.partial(self._facts, self._encoder)
        elif timed or (self.config.keep_negatives < 1 and self._encoder.labels):
            read = functools.partial(self._facts, self._roles_encoder)
        return Survey(self._index, read, self._group)

    def _counted(self) -> Counts:
        if self._counts is None:
            self._counts = self._survey(timed=False).count(None)[0]
        return self._counts

    def _check(self, reader: ChunkReader) -> list[str]:
        if not reader.names:
            return []
        absent = self._encoder.check_names(reader.name, reader.names, reader.sparse)
        return [*reader.warnings, *absent, *self._encoder.check_unknown(reader.names)]

    def _encode(
        self, encoder: Encoder, reader: ChunkReader, chunk: Chunk, first: bool
    ) -> Converted[Batch]:
        columns = Columns(chunk, encoder.spellings(chunk.names))
        batch = encoder.encode(columns)
        if encoder is not self._encoder:
            return Converted(batch, columns.faults)
        warnings = list(encoder.check_values(columns, reader.typed, first))
        if reader.sparse and len(chunk.names) != len(reader.names):
            warnings += encoder.check_unknown(chunk.names)
        return Converted(batch, columns.faults, warnings)

    def _stream(self, workers: Workers) -> Iterator[Batch]:
        """Reads the files from first row to last, which needs no index."""
        for split in self._source.splits:
            reader = self._source.open(split)
            self._source.warn(reader.name, self._check(reader))
            encode = functools.partial(self._encode, self._encoder, reader)
            wanted = set(self._encoder.spellings(reader.names).values())
            yield from self._source.read(reader, split, wanted, encode, workers)

    def _streamed(self, batch_size: int, workers: Workers) -> Iterator[Batch]:
        for batch in batching.regroup(self._stream(workers), itertools.repeat(batch_size)):
            batch.global_rows = len(batch)
            yield batch

    def _read(
        self,
        encoder: Encoder,
        pieces: np.ndarray,
        workers: Workers,
        finish: Callable[[np.ndarray, Batch, np.ndarray], Item],
    ) -> Iterator[Item]:
        """Encodes pieces. `finish` takes some of them, their rows, and a mask of the bad ones."""

        def convert(
            reader: ChunkReader, chunk: Chunk, run: np.ndarray
        ) -> tuple[Item, str, Sequence[str], list[str], int]:
            first = self._index.begins_file(run[0])
            try:
                batch, faults, warnings = self._encode(encoder, reader, chunk, first)
            except WrongTypeError as error:
                raise InputError(f"{reader.name}: {error}") from None
            bad = np.zeros(len(batch), bool)
            bad[list(faults)] = True
            places = [chunk.place(row) + faults[row] for row in sorted(faults)]
            return finish(run, batch, bad), reader.name, warnings, places, len(bad) - len(faults)

        def wanted(reader: ChunkReader) -> set[str]:
            return set(encoder.spellings(reader.names).values())

        with contextlib.closing(self._index.read(pieces, wanted, convert, workers)) as results:
            for item, name, warnings, places, good_rows in results:
                self._source.warn(name, warnings, own=True)
                self._source.skip(name, places, good_rows, own=True)
                yield item

    def _facts(self, encoder: Encoder, pieces: np.ndarray) -> Iterator[tuple[Batch, np.ndarray]]:
        with Workers(default_threads()) as workers:
            yield from self._read(encoder, pieces, workers, lambda _, batch, bad: (batch, bad))

    def _selected(
        self,
        workers: Workers,
        thinning: Downsampling | None,
        pieces: np.ndarray,
        use: Callable[[np.ndarray, Batch], Item],
    ) -> Iterator[Item]:
        """Reads the rows of some pieces that this pass takes. The decoding threads `use` them."""

        def select(run: np.ndarray, batch: Batch, bad: np.ndarray) -> Item:
            taken = ~bad
            if self._cut:
                times = None if batch.times is None else batch.times.numpy()
                held = self._cut.holds_out(self._index.row_numbers(run), times)
                taken &= held == self._is_held_out
            if thinning:
                thinning.apply(self._index, run, batch, taken)
            return use(run, batch if taken.all() else batch.take(np.flatnonzero(taken)))

        return self._read(self._encoder, pieces, workers, select)

    def _no_rows(self) -> Batch:
        ((batch, _),) = self._facts(self._encoder, np.zeros(1, np.int64))
        return batch.take(np.empty(0, np.int64))


def _held_bytes(batch: Batch) -> int:
    return tensor_bytes(batch) + (0 if batch.kept is None else batch.kept.nbytes)
