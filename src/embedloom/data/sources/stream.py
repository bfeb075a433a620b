"""Streams: sources whose rows keep coming, and whose position a checkpoint can hold."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NamedTuple

import pyarrow as pa

from embedloom.data.chunks import Chunk
from embedloom.data.formats import Hints
from embedloom.data.sources.base import DataSource

log = logging.getLogger("embedloom.data")

SAMPLE_ROWS = 65_536
"""About the most events that `Stream.sample` holds."""

_SECONDS_BETWEEN_WARNINGS = 60.0


class Events(NamedTuple):
    """Consecutive rows of a stream. Several in a row may be parts of one chunk."""

    source: str
    """The file or the topic, for messages."""
    chunk: Chunk
    rows: range
    message: Callable[[int], bytes | None] = lambda row: None
    """Gives the message that a row came in. A file needs no such copy."""


class BadEvent(NamedTuple):
    """A row, a message or the rest of a file that cannot be read."""

    cause: str
    """It begins with the place."""
    message: bytes | None = None


class Stream(ABC):
    """Events as they arrive, each of them once. A stream knows no schema and no ranks.

    Args:
        name: For messages. It holds no credentials.
        hints: How to read the events.
        since: Pass over what was written before this time.

    Attributes:
        lost: The events that were deleted before they could be read, where that is known.
    """

    def __init__(self, name: str, hints: Hints, since: datetime | None = None) -> None:
        self.name, self.hints, self.lost = name, hints, 0
        self._since = since.timestamp() if since else None
        self._next_warning = 0.0

    @abstractmethod
    def poll(self, rows: int, seconds: float) -> Events | BadEvent | None:
        """Returns the next events and moves past them, or None if none came in time.

        A source that is out of reach is reported and tried again.

        Args:
            rows: The most events to return, unless one message holds more.
            seconds: How long to wait for the first.

        Raises:
            InputError: The position that was loaded is not one of this stream.
        """

    @abstractmethod
    def sample(self, seconds: float) -> tuple[DataSource | pa.Table | None, int]:
        """Returns the first events, from which to infer a schema, and their number.

        Each call adds what arrives in that time. A stream that was sampled is not to be polled.
        """

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the events that were polled. JSON can hold it."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any], *, may_differ: bool = False) -> None:
        """Moves to a position, before the first poll.

        Args:
            state: What `state_dict` gave.
            may_differ: If the position turns out to be of other data, start from the beginning.
        """

    @abstractmethod
    def close(self) -> None:
        """Lets go of files and connections."""

    def _warn(self, problem: object) -> None:
        """Reports a problem that may pass, but not at each try."""
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            log.warning("%s. Trying again", problem)
