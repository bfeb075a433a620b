"""`Feed`: a stream under a schema, as encoded rows. `Dataset` is the same for files."""

import base64
import json
import logging
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa

from embedloom import storage
from embedloom.data.batch import Batch, concatenate
from embedloom.data.chunks import Chunk
from embedloom.data.columns import Columns, WrongTypeError
from embedloom.data.config import DataConfig
from embedloom.data.encoding import Encoder
from embedloom.data.formats import Hints, InputFile
from embedloom.data.id_texts import IdTextWriter
from embedloom.data.names import listing
from embedloom.data.schema import INPUTS
from embedloom.data.sides import SideTables
from embedloom.data.sources import Paths, kafka
from embedloom.data.sources.folder import FolderStream
from embedloom.data.sources.stream import BadEvent, Events, Stream
from embedloom.errors import InputError, printable

log = logging.getLogger("embedloom.data")

_WAIT_SECONDS = 0.1
_SECONDS_BETWEEN_WARNINGS = 10.0
_MOST_WARNINGS = 100

Rows = TypeVar("Rows", Batch, pa.Table)


def is_topic(paths: object) -> bool:
    """Returns whether a path, or any in a list, names a Kafka topic."""
    listed = paths if isinstance(paths, list | tuple) else [paths]
    return any(isinstance(path, str) and path.startswith(kafka.SCHEME) for path in listed)


def open_stream(
    paths: Paths,
    hints: Hints,
    since: datetime | None = None,
    learned: Callable[[InputFile], int] | None = None,
) -> Stream:
    """Returns the stream of a topic, or of folders. `FolderStream` explains the arguments.

    Raises:
        InputError: There is no such folder, or a topic is not named properly and alone.
    """
    if not is_topic(paths):
        return FolderStream(paths, hints, since, learned)
    topic, *others = [paths] if isinstance(paths, str) or not isinstance(paths, Sequence) else paths
    if others:
        raise InputError("a run follows one topic, and nothing beside it")
    return kafka.KafkaStream(str(topic), hints, since)


class StreamReader(ABC, Generic[Rows]):
    """Takes a stream's good rows as a subclass encodes them, and sets the bad ones aside.

    Args:
        stream: The events, on the rank that reads them.
        set_aside: The file that gets a line for each bad event.

    Attributes:
        read_events: How many this object has read, good or bad.
        bad_events: How many have been set aside, since the stream's beginning.
    """

    def __init__(self, stream: Stream | None, set_aside: Path) -> None:
        self._stream = stream
        self._set_aside = set_aside
        self.read_events = self.bad_events = self._bad_bytes = self._lost_before = 0
        self._pending: list[Rows] = []
        self._encoded: tuple[Chunk, Rows | None, Mapping[int, str]] | None = None
        self._next_warning = 0.0

    @abstractmethod
    def _encode(self, source: str, chunk: Chunk) -> tuple[Rows | None, Mapping[int, str]]:
        """Returns all of a chunk's rows, unless none is good, and the fault of each bad one."""

    @abstractmethod
    def _join(self, parts: list[Rows]) -> Rows:
        """Returns several sets of rows as one."""

    @property
    def lost_events(self) -> int:
        """How many were deleted before they could be read, where the stream can tell."""
        return self._lost_before + (self._stream.lost if self._stream else 0)

    def take(self, least: int, most: int) -> Rows | None:
        """Returns the next good rows if there are at least `least`, after a short wait at most.

        Raises:
            InputError: As `Stream.poll` does, or a bad event cannot be written down.
        """
        assert self._stream is not None
        deadline, rows = time.monotonic() + _WAIT_SECONDS, sum(map(len, self._pending))
        while rows < most and (left := deadline - time.monotonic()) > 0:
            if (events := self._stream.poll(most - rows, 0 if rows >= least else left)) is None:
                break
            self.read_events += 1 if isinstance(events, BadEvent) else len(events.rows)
            if isinstance(events, BadEvent):
                self._put_aside([events])
            elif (good := self._good_rows(events)) is not None:
                self._pending.append(good)
                rows += len(good)
        if rows < least:
            return None
        taken, self._pending = self._join(self._pending), []
        return taken

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the rows that were taken. None may be waiting for more."""
        assert self._stream is not None
        assert not self._pending
        if self._set_aside.exists():
            storage.sync(self._set_aside)
        counts = {"bad": self.bad_events, "bad_bytes": self._bad_bytes, "lost": self.lost_events}
        return {"stream": self._stream.state_dict(), **counts}

    def load_state_dict(self, state: Mapping[str, Any], *, may_differ: bool = False) -> None:
        """Moves to a position, as `Stream.load_state_dict` does."""
        assert self._stream is not None
        self._stream.load_state_dict(state["stream"], may_differ=may_differ)
        self.bad_events, self._lost_before = state["bad"], state["lost"]
        self._bad_bytes = state["bad_bytes"]

    def _good_rows(self, events: Events) -> Rows | None:
        if self._encoded is None or self._encoded[0] is not events.chunk:
            self._encoded = events.chunk, *self._encode(events.source, events.chunk)
        (chunk, batch, faults), rows = self._encoded, events.rows
        if bad := [row for row in rows if row in faults] if faults else []:
            causes = (f"{events.source}, {chunk.place(row)}{faults[row]}" for row in bad)
            self._put_aside(list(map(BadEvent, causes, map(events.message, bad))))
        if batch is None or len(bad) == len(rows):
            return None
        return batch.take(np.setdiff1d(rows, bad)) if bad else batch[rows.start : rows.stop]

    def _put_aside(self, events: Sequence[BadEvent]) -> None:
        """What follows the position in the file is from before a kill, and is met again."""
        path = self._set_aside
        with storage.explained(f"write {path}"), path.open("ab") as file:
            file.truncate(min(self._bad_bytes, file.seek(0, os.SEEK_END)))
            file.write("".join(f"{json.dumps(_record(event))}\n" for event in events).encode())
        self.bad_events, self._bad_bytes = self.bad_events + len(events), path.stat().st_size
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            cause, count = printable(events[0].cause), f"{self.bad_events:,}"
            log.warning("Set aside %s (%s so far, in %s)", cause, count, path)


class Feed(StreamReader[Batch]):
    """A stream's events as batches of a schema.

    Only one rank reads. The others have no stream, and use only `share` and `for_training`.

    Args:
        stream: The events, on the rank that reads them.
        sides: The schema, with its side tables.
        config: How to read the events.
        set_aside: The file that gets a line for each bad event.
        id_texts: Is given the text of each hashed id.
    """

    def __init__(
        self,
        stream: Stream | None,
        sides: SideTables,
        config: DataConfig,
        set_aside: Path,
        id_texts: IdTextWriter | None = None,
    ) -> None:
        super().__init__(stream, set_aside)
        self._sides, self._config = sides, config
        self._encoder = Encoder(sides.logged, True, (), config.time_format, id_texts)
        self._inputs = [column.name for column in sides.logged.of_kind(*INPUTS)]
        self._warned: set[str] = set()

    def _join(self, parts: list[Batch]) -> Batch:
        return concatenate(parts)

    def share(self, rows: Batch, share: Callable[[int], tuple[int, int]]) -> Batch:
        """Returns this rank's part of a global batch, with the side tables' columns."""
        own = rows[slice(*share(len(rows)))]
        own.global_rows = len(rows)
        return self._sides.join(own)

    def for_training(self, rows: Batch, seed: Sequence[int]) -> Batch:
        """Returns the rows that `data.keep_negatives` leaves."""
        if self._config.keep_negatives == 1:
            return rows
        chosen = np.random.default_rng(seed).random(len(rows)) < self._config.keep_negatives
        return rows.take(np.flatnonzero(chosen | (rows.label(rows.names.labels[0]).numpy() != 0)))

    def _encode(self, source: str, chunk: Chunk) -> tuple[Batch | None, Mapping[int, str]]:
        encoder = self._encoder
        columns = Columns(chunk, encoder.spellings(chunk.names))
        absent = [name for name in self._inputs if name not in columns.spellings]
        if not columns.spellings.keys() & set(encoder.labels):
            cause = f"it lacks {listing(encoder.labels)}"
        elif absent == self._inputs:
            cause = f"it lacks {listing(absent)}"
        else:
            try:
                batch = encoder.encode(columns)
            except WrongTypeError as error:
                cause = str(error)
            else:
                lacks = [f"no {listing(absent)}, which reads as missing"] if absent else []
                values = encoder.check_values(columns, typed=False, first=False)
                self._warn(source, [*lacks, *encoder.check_unknown(chunk.names), *values])
                return batch, columns.faults
        return None, dict.fromkeys(range(chunk.rows), f": {cause}") | dict(columns.faults)

    def _warn(self, source: str, warnings: Sequence[str]) -> None:
        for warning in warnings:
            if warning not in self._warned and len(self._warned) < _MOST_WARNINGS:
                self._warned.add(warning)
                log.warning("%s: %s", source, warning)


def _record(event: BadEvent) -> dict[str, str]:
    if event.message is None:
        return {"cause": event.cause}
    try:
        return {"cause": event.cause, "message": event.message.decode()}
    except UnicodeDecodeError:
        return {"cause": event.cause, "base64": base64.b64encode(event.message).decode()}
