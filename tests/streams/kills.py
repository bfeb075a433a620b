"""Kills a following trainer again and again, and checks that every event was counted once.

Run `python -m tests.streams.kills 50` for that many kills on a folder, and as many on a topic.
"""

import contextlib
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import embedloom as el
from embedloom.distributed.launch import rank_environment
from tests import processes
from tests.cli.runs import records
from tests.streams.events import (
    as_csv,
    events,
    follow_arguments,
    mock_topic,
    once,
    set_aside,
    times_learned,
)

EVENTS_A_KILL = 400
BUSY = ["follow.publish_seconds=0.05", "train.checkpoint_every=5", "train.batch_size=16"]
BUSY += ["train.log_every=1", "train.checkpoint_deltas=3"]


def _rank(environment, line, log):
    os.environ.update(environment)
    torch.set_num_threads(1)
    sys.stdin = os.fdopen(os.pipe()[0])
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream.fileno())
    processes.commands(line)


@contextlib.contextmanager
def job(line, log, ranks=1):
    """Gives the ranks' processes, and kills them at the end."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        environments = (rank_environment(i, ranks, Path(folder, "store")) for i in range(ranks))
        started = [
            stack.enter_context(processes.started(_rank, e, line, log)) for e in environments
        ]
        yield started
    for process in started:
        process.join()


def wait_until(condition, ranks, log):
    deadline = time.monotonic() + 300
    while not condition():
        assert all(rank.is_alive() for rank in ranks), log.read_text()
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.01)


def kill_and_count(kills, folder, topic=None, seed=0, most_ranks=2):
    """Each job gets new events and a bad one, and is killed at a random time.

    That is soon after its first step for every third job, and after its first save for the others.
    """
    chance, run, store, log = random.Random(seed), *(folder / n for n in ("run", "store", "log"))
    (folder / "in").mkdir()
    saved = set()
    source, flags = topic.url if topic else folder / "in", ["--publish", store]

    def progress(kill):
        if kill % 3 == 2:
            return log.read_text().count(": loss ")
        with contextlib.suppress(OSError):  # Pruning may remove a folder while it is listed.
            saved.update(run.glob("checkpoints/*/manifest.json"))
        return len(saved)

    for kill in range(kills):
        rows = events(kill * EVENTS_A_KILL, (kill + 1) * EVENTS_A_KILL)
        if topic:
            topic.send([*rows[:200], "{cut off", *rows[200:]])
        else:  # Every file is appended to once.
            with (folder / f"in/{kill // 2}.csv").open("a") as file:
                file.write(as_csv(rows[:200], kill % 2 == 0) + "1,2\n" + as_csv(rows[200:], False))
        before, count = progress(kill), chance.randint(1, most_ranks)
        with job(follow_arguments(source, run, *BUSY, flags=flags), log, count) as ranks:
            wait_until(lambda: progress(kill) != before, ranks, log)  # noqa: B023
            time.sleep(chance.random() * 0.6)

    last = follow_arguments(source, run, *BUSY, "follow.idle_seconds=3", flags=flags)
    (result,) = processes.on_ranks(1, processes.commands, last).succeeded().results()
    total = kills * EVENTS_A_KILL
    assert times_learned(run) == once(total)
    assert (result["events"], result["bad_events"], len(set_aside(run))) == (total, kills, kills)
    assert sum(rows for (rows,) in records(run, "eval", "rows")) == total
    rows = {name: [row[name] for row in events(0, 50)] for name in events(0, 1)[0]}
    np.testing.assert_array_equal(*(el.Predictor(own).predict(rows) for own in (run, store)))
    resumes = log.read_text().count("Resuming from")
    assert resumes == kills - 1
    return resumes, result


def main(kills):
    with mock_topic() as topic:
        for name, source in {"folder": None, "topic": topic}.items():
            with tempfile.TemporaryDirectory() as folder:
                resumes, result = kill_and_count(kills, Path(folder), source)
            print(
                f"{name}: {kills} kills, {resumes} resumes from a checkpoint, each of "
                f"{result['events']:,} events counted once, {result['version']} versions"
            )


if __name__ == "__main__":
    from tests.streams import kills

    kills.main(int(sys.argv[1]))
