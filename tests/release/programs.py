"""Synthetic logs and calls that use only the documented surface, so that any release runs them."""

import contextlib
import csv
import io
import json
import math
import random
from pathlib import Path

import pyarrow.csv
import pytest

import embedloom as el
from embedloom.cli import main
from embedloom.retrieval import Retriever

HISTORIES = [[], ["i1"], ["i3", "i4", "i5"], ["i20", "unknown", "i21"], ["i9", "added"]]


def embedloom(line, *settings, status=0):
    """Run a command in this process, with each setting as a `--set`, and return its result."""
    arguments = [*line.split(), "--json", *(f"--set={setting}" for setting in settings)]
    with contextlib.redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit) as exit_:
        main(arguments)
    assert exit_.value.code == status, f"embedloom {line} exited with {exit_.value.code}"
    return None if status else json.loads(printed.getvalue())


def scores(model):
    """What a click model gives for the rows of test.csv."""
    return el.Predictor(model).predict(pyarrow.csv.read_csv("test.csv")).tolist()


def top_items(model, top=5):
    """What a tree gives for each of `HISTORIES`."""
    results = Retriever(model).retrieve_batch(HISTORIES, top=top)
    return {
        "ids": [[str(item) for item in ids] for ids, _ in results],
        "scores": [[float(score) for score in found] for _, found in results],
    }


def write_logs():
    """Write three days of clicks, and a log of events with its items, into the current folder."""
    draw = random.Random(0).random  # the one method that Python keeps the same in every version
    for day, (name, rows) in enumerate([("train", 400), ("next", 160), ("test", 60)]):
        times = (1_700_000_000 + 86_400 * (day + row / rows) for row in range(rows))
        header = ["label", "user_id", "item_id", "price", "tags", "shown_at"]
        _write(f"{name}.csv", header, [[*_click(draw), int(time)] for time in times])

    events = []
    for user in range(40):
        item = int(24 * draw())
        for time in range(8):
            item = (item + 1 + int(2 * draw())) % 24
            events.append([f"u{user}", f"i{item}", time])
    _write("events.csv", ["user_id", "item_id", "timestamp"], events)
    items = [[f"i{item}", f"kind{item // 6}", 1.5 + item] for item in range(24)]
    _write("items.csv", ["item_id", "category", "price"], items)


def _click(draw):
    user, item, price = int(60 * draw() ** 2), int(12 * draw()), round(20 * draw(), 2)
    tags = "|".join(f"t{int(6 * draw())}" for _ in range(1 + int(3 * draw())))
    logit = (2.5 if item % 2 else -2.5) + (10 - price) / 10
    return [int(draw() < 1 / (1 + math.exp(-logit))), f"u{user}", 10**12 + item, price, tags]


def _write(name, header, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])
