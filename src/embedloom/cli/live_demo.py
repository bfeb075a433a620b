"""`embedloom demo --live`: an application that asks a server for scores, and logs what happens.

The trainer and the server are the real commands, each in a process of its own.
"""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from rich.filesize import decimal

from embedloom.data import open_writer
from embedloom.errors import InputError
from embedloom.models.metrics import StreamingAuc
from embedloom.ranking.synthetic import click_log
from embedloom.signals import Stopped, StopRequest

T = TypeVar("T")

TRAIN = "train --train log --follow --publish store --out run --set follow.publish_seconds=1"
SERVE = "serve store --port 0"

_USERS, _FIRST_EVENTS = 50_000, 60_000
_ROUNDS, _LAUNCH_ROUND, _EVENTS = 7, 3, 2000
_NEW_ITEMS = {"hit": (1, 0.8), "flop": (2, 0.05)}  # each with its id and its click rate
_NEW_SHARE = 0.05
_LINE = "{:>8}  {:>7}  {:>32}  {:>18}  {:>7}  {:>8}"


def run(folder: Path) -> dict[str, Any]:
    """Play the loop in an empty folder, and show each round on stderr.

    Returns:
        The last round's `events`, `version`, `auc`, `hit` and `flop`, and all the `rounds`.

    Raises:
        InputError: The trainer or the server failed.
        Stopped: On Ctrl-C or SIGTERM.
    """
    (folder / "log").mkdir()
    with StopRequest() as stop, contextlib.closing(_Commands(folder, stop)) as commands:
        commands.start(TRAIN)
        published = commands.learn(0, click_log(_FIRST_EVENTS, seed=0, users=_USERS))
        commands.start(SERVE)
        _say("")
        _say(
            _LINE.format(
                "events", "version", "published", "AUC on new events", "new hit", "new flop"
            )
        )
        rounds = []
        for number in range(1, _ROUNDS + 1):
            # The server scores each round's events before they are logged, as in production.
            events = _events(number)
            scores = commands.predict(events, published["version"])
            rounds.append(_outcome(published, events, scores))
            _show(published, rounds[-1])
            if number + 1 == _LAUNCH_ROUND:
                _say(
                    "-- Two new items appear. Users click the hit 80% of the time, and the flop 5%."
                )
            if number < _ROUNDS:
                published = commands.learn(number, events)
    return {**rounds[-1], "rounds": rounds}


def _events(number: int) -> pa.Table:
    log = click_log(_EVENTS, seed=number, users=_USERS).to_pydict()
    random, count = np.random.default_rng(number), round(_NEW_SHARE * _EVENTS)
    for place, (item, rate) in enumerate(_NEW_ITEMS.values()) if number >= _LAUNCH_ROUND else ():
        rows = slice(place * count, (place + 1) * count)
        log["item_id"][rows], log["price"][rows] = [item] * count, [20.0] * count
        log["click"][rows] = (random.random(count) < rate).astype(int).tolist()
    return pa.table(log).take(random.permutation(_EVENTS))


def _outcome(published: dict[str, Any], events: pa.Table, scores: np.ndarray) -> dict[str, Any]:
    auc = StreamingAuc()
    auc.add(scores, events["click"].to_numpy(), np.ones(len(scores)))
    outcome = {"events": published["events"], "version": published["version"], "auc": auc.value()}
    for name, (item, _) in _NEW_ITEMS.items():
        own = scores[events["item_id"].to_numpy() == item]
        outcome[name] = float(own.mean()) if len(own) else None
    return outcome


def _show(published: dict[str, Any], outcome: dict[str, Any]) -> None:
    kind, keys = ("delta", "changed") if published["delta"] else ("base", "keys")
    what = f"{kind} of {published[keys]:,} rows, {decimal(published['bytes']):>8}"
    new = ("" if outcome[name] is None else f"{outcome[name]:.2f}" for name in _NEW_ITEMS)
    _say(
        _LINE.format(
            f"{outcome['events']:,}", outcome["version"], what, f"{outcome['auc']:.3f}", *new
        )
    )


def _say(line: str) -> None:
    print(line.rstrip(), file=sys.stderr, flush=True)


class _Commands:
    """The commands that run beside the demo, and its dealings with them."""

    def __init__(self, folder: Path, stop: StopRequest) -> None:
        self._folder, self._stop, self._logged = folder, stop, 0
        self._running: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, line: str) -> None:
        _say(f"$ embedloom {line} &")
        environment = {"OMP_NUM_THREADS": "1", **os.environ}
        environment.pop("EMBEDLOOM_TOKEN", None)
        name, *_ = words = line.split()
        with (self._folder / f"{name}.txt").open("wb") as output:
            self._running[name] = subprocess.Popen(
                [sys.executable, "-P", "-m", "embedloom", *words],
                cwd=self._folder,
                env=environment,
                stdout=output,
                stderr=output,
            )

    def learn(self, number: int, events: pa.Table) -> dict[str, Any]:
        """Log the events, and return the trainer's record of the version that has them all."""
        with open_writer(self._folder / "log" / f"part-{number}.csv") as writer:
            writer.write(events)
        self._logged += len(events)

        def published() -> dict[str, Any] | None:
            records = map(json.loads, self._read("run/metrics.jsonl").split("\n")[:-1])
            versions = (record for record in records if record["kind"] == "publish")
            return next((own for own in versions if own["events"] == self._logged), None)

        return self._wait_for(published)

    def predict(self, events: pa.Table, version: int) -> np.ndarray:
        """Return the server's scores, once it has switched to that version."""
        port = int(
            self._wait_for(lambda: re.search(r"at http://\S+:(\d+)\n", self._read("serve.txt")))[1]
        )
        body = json.dumps(events.drop_columns("click").to_pydict())

        def answer() -> dict[str, Any] | None:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as server:
                server.request("POST", "/predict", body, {"Content-Type": "application/json"})
                reply = json.load(server.getresponse())
            if "score" not in reply:
                raise InputError(f"the server refused a request: {reply}")
            return reply if reply["version"] >= version else None

        return np.array(self._wait_for(answer)["score"])

    def close(self) -> None:
        for process in self._running.values():
            process.kill()  # Their folder is about to be removed, so they have nothing to save.
            process.wait()

    def _read(self, name: str) -> str:
        path = self._folder / name
        return path.read_text(errors="replace") if path.exists() else ""

    def _wait_for(self, result: Callable[[], T | None]) -> T:
        while True:
            if self._stop.signal:
                raise Stopped(self._stop.signal)
            for name, process in self._running.items():
                if process.poll() is not None:
                    last = self._read(f"{name}.txt").strip().rpartition("\n")[2]
                    raise InputError(f"embedloom {name} has ended: {last.removeprefix('error: ')}")
            with contextlib.suppress(ConnectionError):  # The checks above will name the cause.
                if (found := result()) is not None:
                    return found
            time.sleep(0.05)
