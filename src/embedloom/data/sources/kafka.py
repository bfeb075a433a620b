"""A Kafka topic as a stream, with JSON or Arrow in its messages.

The stream reads every partition itself and joins no group. Its offsets are in the checkpoint only,
since offsets that a broker kept could not change in one step with the model.
"""

import collections
import json
import logging
import os
import re
import time
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from embedloom.data.chunks import Chunk, arrow_chunk
from embedloom.data.formats import Hints
from embedloom.data.formats.jsonl import decode_json_lines
from embedloom.data.sources.stream import SAMPLE_ROWS, BadEvent, Events, Stream, log
from embedloom.errors import InputError

SCHEME = "kafka://"
SETTINGS_VARIABLE = "EMBEDLOOM_KAFKA_CONFIG"

_ADDRESS = r"(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::\d+)?"
_URL = re.compile(rf"{SCHEME}(?P<brokers>{_ADDRESS}(?:,{_ADDRESS})*)/(?P<topic>[\w.-]+)/?")
_ARROW_STREAM, _ARROW_FILE = b"\xff\xff\xff\xff", b"ARROW1"
_POLLED_BYTES = 8 << 20
_MAX_MESSAGE_ROWS = 1 << 20
_REQUEST_SECONDS = 2.0
_SECONDS_BETWEEN_LISTINGS = 5.0
_SECONDS_TO_CONNECT = 30.0

# The client would write a line at each failed connection. Its errors come by callback too.
_client_log = logging.Logger("librdkafka", logging.CRITICAL + 1)


class _Message(NamedTuple):
    partition: int
    offset: int
    value: bytes
    rows: list[bytes] | pa.Table | str
    """Lines of JSON, a table, or why it is neither."""

    @property
    def place(self) -> str:
        return f"partition {self.partition}, offset {self.offset}"

    @property
    def kind(self) -> object:
        """Messages of one kind can be decoded together."""
        return self.rows.schema if isinstance(self.rows, pa.Table) else type(self.rows)


class KafkaStream(Stream):
    """Reads all of a topic's partitions, those added later too.

    A message holds a JSON object, an array of them or one on each line, or an Arrow IPC stream.

    Args:
        url: `kafka://HOST:PORT/TOPIC`, with several brokers separated by commas.
        hints: How to read the events.
        since: Pass over the messages from before this time.

    Raises:
        InputError: The URL or the client's settings are wrong, or the client is not installed.
    """

    def __init__(self, url: str, hints: Hints, since: datetime | None = None) -> None:
        if not (parts := _URL.fullmatch(url)):
            raise InputError(
                f"a topic is named as {SCHEME}HOST:PORT/TOPIC. Credentials and other settings of "
                f"the client go in a file that {SETTINGS_VARIABLE} names"
            )
        try:
            import confluent_kafka
        except ImportError:
            raise InputError("Kafka needs its client: pip install 'embedloom[kafka]'") from None
        super().__init__(url, hints, since)
        self._kafka, self._topic = confluent_kafka, parts["topic"]
        self._cluster: str | None = None
        self._offsets: dict[int, int] = {}
        self._assigned: set[int] = set()
        self._out_of_range: set[int] = set()
        self._received: collections.deque[_Message] = collections.deque()
        self._sampled: list[_Message] = []
        self._opened, self._next_listing = time.monotonic(), 0.0
        self._may_differ, self._one_by_one = False, 0
        settings = {
            "group.id": "embedloom",
            "client.id": "embedloom",
            "fetch.wait.max.ms": 100,
            "fetch.queue.backoff.ms": 50,
            **_own_settings(),
            "bootstrap.servers": parts["brokers"],
            "enable.auto.commit": False,
            "enable.partition.eof": False,
            "auto.offset.reset": "error",
            "error_cb": lambda error: self._warn(f"{self.name}: {error.str()}"),
            "logger": _client_log,
        }
        try:
            self._consumer: Any = confluent_kafka.Consumer(settings)
        except confluent_kafka.KafkaException as error:
            raise InputError(f"{SETTINGS_VARIABLE}: {error.args[0].str()}") from None

    def poll(self, rows: int, seconds: float) -> Events | BadEvent | None:
        if not (messages := self._take(1 if self._one_by_one else rows, seconds)):
            return None
        first, self._one_by_one = messages[0], max(self._one_by_one - 1, 0)
        result: Events | BadEvent
        try:
            chunk, sources = self._decode(messages)
            result = Events(self.name, chunk, range(chunk.rows), lambda row: sources[row].value)
        except InputError as error:
            if len(messages) > 1:  # One of them spoils it for all.
                self._received.extendleft(reversed(messages))
                self._one_by_one = len(messages)
                return self.poll(rows, seconds)
            result = BadEvent(f"{self.name}, {first.place}: {error}", first.value)
        self._offsets |= {message.partition: message.offset + 1 for message in messages}
        return result

    def sample(self, seconds: float) -> tuple[pa.Table | None, int]:
        deadline, rows = time.monotonic() + seconds, sum(len(m.rows) for m in self._sampled)
        while rows < SAMPLE_ROWS and (left := deadline - time.monotonic()) > 0:
            messages = [m for m in self._take(SAMPLE_ROWS - rows, left) if m.kind is not str]
            self._sampled += messages
            rows += sum(len(message.rows) for message in messages)
        if self._cluster is None and time.monotonic() - self._opened > _SECONDS_TO_CONNECT:
            raise InputError(f"{self.name}: no broker has answered")
        by_kind: dict[str, list[_Message]] = collections.defaultdict(list)
        for message in self._sampled:
            by_kind[str(message.kind)].append(message)
        usual = max(by_kind.values(), key=lambda own: sum(len(m.rows) for m in own), default=[])
        table = self._as_table(usual) if usual else None
        return (table, len(table)) if table else (None, 0)

    def state_dict(self) -> dict[str, Any]:
        offsets = {str(partition): offset for partition, offset in self._offsets.items()}
        return {"cluster": self._cluster, "topic": self._topic, "offsets": offsets}

    def load_state_dict(self, state: Mapping[str, Any], *, may_differ: bool = False) -> None:
        self._may_differ = may_differ
        if state.get("topic") != self._topic:
            self._start_over(f"the run followed {state.get('topic', 'a folder')}")
        else:
            self._cluster = state["cluster"]
            self._offsets = {int(key): offset for key, offset in state["offsets"].items()}

    def close(self) -> None:
        self._consumer.close()

    def _start_over(self, cause: str) -> None:
        if not self._may_differ:
            raise InputError(f"{self.name}: {cause}. To read from the beginning, add --new-data")

    def _take(self, rows: int, seconds: float) -> list[_Message]:
        """Returns the next messages that are of one kind. It does not move the position."""
        deadline, size = time.monotonic() + seconds, 0
        taken: list[_Message] = []
        if time.monotonic() >= self._next_listing:
            self._assign()
        while rows > 0 and size < _POLLED_BYTES:
            message = self._received.popleft() if self._received else None
            if not (message := message or self._receive(0 if taken else deadline)):
                break
            if taken and (message.kind is str or message.kind != taken[0].kind):
                self._received.appendleft(message)
                break
            taken.append(message)
            rows, size = rows - len(message.rows), size + len(message.value)
        return taken

    def _receive(self, deadline: float) -> _Message | None:
        while (message := self._consumer.poll(max(deadline - time.monotonic(), 0))) is not None:
            partition = message.partition()
            if (error := message.error()) is not None:
                self._note_error(error, partition)
            elif not self._since or not 0 <= message.timestamp()[1] < 1000 * self._since:
                value = message.value() or b""
                return _Message(partition, message.offset(), value, _rows_in(value))
            if time.monotonic() > deadline > 0:
                break
        return None

    def _note_error(self, error: Any, partition: int) -> None:
        if error.code() == self._kafka.KafkaError._AUTO_OFFSET_RESET:
            self._consumer.incremental_unassign([self._at(partition)])
            self._assigned.discard(partition)
            self._out_of_range.add(partition)
            self._next_listing = 0.0
        else:
            self._warn(f"{self.name}: {error.str()}")

    def _at(self, partition: int) -> Any:
        offset = self._offsets.get(partition, self._kafka.OFFSET_BEGINNING)
        return self._kafka.TopicPartition(self._topic, partition, offset)

    def _assign(self) -> None:
        """Starts to read the partitions that are not being read."""
        if self._received:  # A partition that is taken up again must not repeat those.
            return
        try:
            metadata = self._consumer.list_topics(self._topic, _REQUEST_SECONDS)
            cluster, topic = metadata.cluster_id or "", metadata.topics[self._topic]
            if self._cluster not in (None, cluster):
                self._start_over("the run followed this topic in another cluster")
                self._offsets = {}
            self._cluster = cluster
            if topic.error is not None:
                self._warn(f"{self.name}: {topic.error.str()}")
            for partition in sorted(topic.partitions.keys() - self._assigned):
                if partition in self._out_of_range:
                    self._move_into_range(partition)
                self._consumer.incremental_assign([self._at(partition)])
                self._assigned.add(partition)
        except self._kafka.KafkaException as error:
            self._warn(f"{self.name}: {error.args[0].str()}")
        self._next_listing = time.monotonic() + (_SECONDS_BETWEEN_LISTINGS if self._assigned else 1)

    def _move_into_range(self, partition: int) -> None:
        if not (
            ends := self._consumer.get_watermark_offsets(self._at(partition), _REQUEST_SECONDS)
        ):
            return
        (first, end), offset = ends, self._offsets.get(partition, ends[0])
        if offset > end:
            self._start_over(f"partition {partition} ends before the run's offset of {offset:,}")
        elif offset < first:
            self.lost += first - offset
            log.warning(
                "%s: the broker has deleted %s unread messages of partition %d",
                *(self.name, f"{first - offset:,}", partition),
            )
        self._offsets[partition] = offset if first <= offset <= end else first
        self._out_of_range.discard(partition)

    def _decode(self, messages: list[_Message]) -> tuple[Chunk, list[_Message]]:
        """Returns the messages' rows, and the message of each."""
        if isinstance(cause := messages[0].rows, str):
            raise InputError(cause)
        sources = [message for message in messages for _ in range(len(message.rows))]

        def place(row: int) -> str:
            return sources[row].place

        if messages[0].kind is list:
            lines: list[Any] = [line for message in messages for line in message.rows]
            return decode_json_lines("its JSON", lines, place), sources
        return arrow_chunk(pa.concat_tables(m.rows for m in messages), place), sources

    def _as_table(self, messages: list[_Message]) -> pa.Table:
        """Leaves out the messages that are unlike the others, which would add columns."""
        chunk, sources = self._decode(messages)
        if messages[0].kind is list:
            present = (array.is_valid().to_numpy(False) for array in chunk.arrays.values())
            usual = [mask for mask in present if 2 * mask.sum() > chunk.rows - len(chunk.faults)]
            is_odd = 2 * sum(usual, np.zeros(chunk.rows)) <= len(usual)
            odd = {sources[row][:2] for row in np.flatnonzero(is_odd)}
            if not (messages := [message for message in messages if message[:2] not in odd]):
                return pa.table({})
            chunk, _ = self._decode(messages)
        return pa.table(chunk.arrays)


def _rows_in(value: bytes) -> list[bytes] | pa.Table | str:
    if value.startswith((_ARROW_STREAM, _ARROW_FILE)):
        try:
            is_file = value.startswith(_ARROW_FILE)
            table = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(value).read_all()
            table.validate(full=True)
        except (pa.ArrowException, OSError, ValueError) as error:
            return f"damaged Arrow data ({str(error).strip().splitlines()[0]})"
        too_many = f"it has more than the limit of {_MAX_MESSAGE_ROWS:,} rows"
        return table if len(table) <= _MAX_MESSAGE_ROWS else too_many
    text = value.strip()
    if not text.startswith((b"{", b"[")):
        return "it is neither a JSON object nor Arrow data" if text else "it is empty"
    if text.startswith(b"{") and b"\n" not in text:
        return [text + b"\n"]
    try:
        found = json.loads(text)
        objects = found if isinstance(found, list) else [found]
        return [json.dumps(own).encode() + b"\n" for own in objects]
    except (ValueError, RecursionError):
        return [line + b"\n" for line in text.split(b"\n") if line.strip()]


def _own_settings() -> dict[str, str]:
    """Reads the user's `KEY=VALUE` lines. They are not a run's config, which is stored."""
    if not (path := os.environ.get(SETTINGS_VARIABLE)):
        return {}
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError):
        raise InputError(f"{SETTINGS_VARIABLE}: {path} cannot be read as text") from None
    pairs = (line.partition("=") for line in lines if not line.lstrip().startswith("#"))
    return {key.strip(): value.strip() for key, equals, value in pairs if equals}
