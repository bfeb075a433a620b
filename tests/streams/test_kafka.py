"""`train --follow` on a topic, over Kafka's wire protocol."""

import base64
import json
import os
import signal
import time

import pyarrow as pa
import pytest

from embedloom.data import DataConfig
from embedloom.data.feed import open_stream
from embedloom.data.formats import Hints
from embedloom.errors import InputError
from tests import processes
from tests.streams.events import Topic, events, mock_topic, once, set_aside, times_learned
from tests.streams.kills import kill_and_count

pytest.importorskip("confluent_kafka")


def arrow(rows, new_writer=pa.ipc.new_stream):
    table, sink = pa.Table.from_pylist(rows), pa.BufferOutputStream()
    with new_writer(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def read(stream, count):
    rows, deadline = 0, time.monotonic() + 60
    while rows < count and time.monotonic() < deadline:
        rows += len(found.rows) if (found := stream.poll(count - rows, 0.2)) else 0
    return rows


def test_every_kind_of_message_is_learned_or_set_aside(follow, topic, run):
    (one,) = events(0, 1)
    bad = ["{cut", b"\xfe\xff", None, {"ping": 1}, one | {"label": "x"}, one | {"item_id": [1, 2]}]
    bad += [arrow(events(0, 5))[:-40], arrow([{"ping": 1}])]
    topic.send([*events(0, 200), *bad[:4], *events(200, 300)])
    first = follow(topic.url)
    topic.send([*bad[4:], arrow(events(300, 400)), arrow(events(400, 410), pa.ipc.new_file)])
    lines = "\n".join(map(json.dumps, events(420, 430)))
    topic.send([events(410, 420), lines, json.dumps(events(430, 431)[0], indent=2)], [3])
    second = follow(topic.url)

    assert (first["events"], second["rows"], second["bad_events"]) == (300, 131, len(bad))
    assert times_learned(run) == once(431)
    assert "ping" not in (run / "schema.json").read_text()
    kept = {
        own["message"].encode() if "message" in own else base64.b64decode(own["base64"])
        for own in set_aside(run)
    }
    assert {b"{cut", b"\xfe\xff", bad[6]} <= kept
    assert all("offset" in own["cause"] for own in set_aside(run))
    other = Topic(topic.producer, "views")
    assert "--new-data" in follow(other.url, status=2)


def test_kills_count_each_event_once(topic, tmp_path):
    kill_and_count(2, tmp_path, topic, most_ranks=1)


def test_a_position_outside_the_topic_is_reported(topic, caplog):
    def at(offset, **changes):
        stream = open_stream(topic.url, Hints(DataConfig()))
        stream.load_state_dict(position | {"offsets": {"0": offset}} | changes)
        return stream

    topic.send(events(0, 1), [0])
    stream = open_stream(topic.url, Hints(DataConfig()))
    assert read(stream, 1) == 1
    position = stream.state_dict()
    for stream, cause in (at(9), "ends before"), (at(1, cluster="other"), "another cluster"):
        with pytest.raises(InputError, match=cause):
            read(stream, 1)
        stream.close()
    for number in range(8):  # The broker keeps about 5 MB.
        topic.send([{"event": number, "padding": "x" * 900_000}], [0])
    stream = at(1)
    assert read(stream, 1) == 1
    assert 0 < stream.lost == stream.state_dict()["offsets"]["0"] - 2
    assert "has deleted" in caplog.text


def serve_topic(folder):
    with mock_topic() as topic:
        topic.send(events(0, 10))
        (folder / "url.new").write_text(topic.url)
        (folder / "url.new").rename(folder / "url")
        while not (folder / "more").exists():
            time.sleep(0.05)
        topic.send(events(10, 15))
        signal.pause()


def test_a_broker_that_is_lost_and_comes_back(tmp_path, monkeypatch, caplog):
    (tmp_path / "client").write_text("# short\nsocket.timeout.ms = 300\nfetch.wait.max.ms=10\n")
    monkeypatch.setenv("EMBEDLOOM_KAFKA_CONFIG", str(tmp_path / "client"))
    with processes.started(serve_topic, tmp_path) as broker:
        while not (tmp_path / "url").exists():
            assert broker.is_alive()
            time.sleep(0.05)
        stream = open_stream((tmp_path / "url").read_text(), Hints(DataConfig()))
        assert read(stream, 10) == 10
        os.kill(broker.pid, signal.SIGSTOP)
        for _ in range(300):
            assert stream.poll(1, 0.1) is None
            if "Trying again" in caplog.text:
                break
        assert "Trying again" in caplog.text
        (tmp_path / "more").touch()
        os.kill(broker.pid, signal.SIGCONT)
        assert read(stream, 5) == 5
        assert sum(stream.state_dict()["offsets"].values()) == 15
        stream.close()


def test_a_url_holds_no_credentials(command, follow, run):
    message = follow("kafka://me:secret@127.0.0.1:1/clicks", status=2)
    assert "EMBEDLOOM_KAFKA_CONFIG" in message
    assert "secret" not in message
    assert "--follow" in command("train", "--train", "kafka://h:1/t", "--out", run, status=2)
