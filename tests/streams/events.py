"""Events with an id each, the places that they are sent to, and what a run has made of them."""

import contextlib
import json

import numpy as np

import embedloom as el

COLUMNS = "label", "event", "user_id", "item_id", "price"
SETTINGS = ["data.columns.event.kind=id", "tables.dim=4", "model.top=[8]", "model.max_crosses=1"]
SETTINGS += ["report.page=false"]


def events(start, stop, relabel=lambda label: label):
    random = np.random.default_rng(start)
    users, items = random.integers(30, size=stop - start), random.integers(12, size=stop - start)
    labels = random.random(stop - start) < np.where(items % 3, 0.15, 0.8)
    return [
        dict(zip(COLUMNS, (relabel(int(y)), n, f"u{u}", f"i{i}", n % 7 + 0.5), strict=True))
        for y, n, u, i in zip(labels, range(start, stop), users, items, strict=True)
    ]


def as_csv(rows, header=True):
    lines = [COLUMNS] * header + [row.values() for row in rows]
    return "".join(",".join(map(str, line)) + "\n" for line in lines)


def follow_arguments(source, run, *settings, flags=()):
    sets = [word for setting in [*SETTINGS, *settings] for word in ("--set", setting)]
    line = ["train", "--json", "--follow", "--resume", "--train", source, "--out", run]
    return list(map(str, [*line, *sets, *flags]))


def times_learned(model):
    """By event, as the model's own count of its labels has it."""
    keys, rows = el.read_table(model, "event.counts")
    return dict(zip(keys.tolist(), rows[:, 0].tolist(), strict=True))


def once(*numbers):
    return dict.fromkeys(range(*numbers), 1)


def set_aside(run):
    path = run / "set-aside.jsonl"
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


class Topic:
    """A topic of four partitions in librdkafka's mock cluster, which speaks the wire protocol."""

    def __init__(self, producer, name="clicks"):
        self.producer, self.name = producer, name
        (broker,) = producer.list_topics(name, 10).brokers.values()
        self.url = f"kafka://{broker.host}:{broker.port}/{name}"

    def send(self, messages, partitions=(0, 1, 2)):
        for i, message in enumerate(messages):
            value = json.dumps(message) if isinstance(message, dict | list) else message
            self.producer.produce(self.name, value, partition=partitions[i % len(partitions)])
        assert self.producer.flush(10) == 0


@contextlib.contextmanager
def mock_topic():
    from confluent_kafka import Producer

    with Producer({"test.mock.num.brokers": 1, "log_level": 0}) as producer:
        yield Topic(producer)
