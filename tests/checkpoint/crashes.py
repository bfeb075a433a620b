"""Scenarios that end or hobble their process. test_crashes.py runs them."""

import itertools
import os
import resource
import shutil
import signal
import sys
import tempfile
import threading
from pathlib import Path

import pytest
import torch

import embedloom as el
from embedloom.checkpoint import History, merge, read_state, verify
from embedloom.errors import InputError
from tests.checkpoint.support import Job, contents, exit_code, fork

DISK_CALLS = {"open", "write", "fsync", "mkdir", "replace", "unlink", "rmdir"}


def kill_at_disk_call(number):
    calls = itertools.count()

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in DISK_CALLS and next(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    threading.setprofile(watch)
    sys.setprofile(watch)


def kills(folder):
    """Kill each way of writing before its calls to the disk. A base and a delta were there."""
    template, history = History(folder / "template"), History(folder / "checkpoints")
    job, reader, expected = Job(), Job(), {}
    for step, name in (1, "older"), (2, "old"):
        job.train(1, batch=20)
        job.save(template.path(step), state={"name": name}, since=template.newest())
        expected[name] = job.snapshot()
    expected["new"] = job.train(1, batch=20).snapshot()

    merge(template.folder, folder / "warm-up")  # Or each child would load those kernels.

    def save(step, since=None):
        return lambda: job.save(history.path(step), state={"name": "new"}, since=since)

    def run(write, killed_at=None):
        if killed_at is not None:
            kill_at_disk_call(killed_at)
        write()
        history.prune(keep_last=1)

    for write, stride, outcomes in [
        (save(2), 2, ["old", "new"]),
        (save(3), 5, ["old", "new"]),
        (save(3, since=history.path(2)), 13, ["old", "new"]),
        (lambda: merge(history.path(2), history.path(2)), 13, ["old"]),
    ]:
        found = []
        for number in itertools.count(step=stride):
            shutil.rmtree(history.folder, ignore_errors=True)
            shutil.copytree(template.folder, history.folder)
            code = exit_code(fork(run, write, number))
            assert all(verify(history.path(whole)) == [] for whole in history.steps())
            found.append(reader.load(folder)["name"])
            assert reader.snapshot() == expected[found[-1]]
            if code == 0:
                break
            assert code == -signal.SIGKILL
            if len(found) % 10 == 0:
                run(write)
                # Nothing but a manifest and its data for each step.
                assert len(list(history.folder.glob("*/*"))) == 2 * len(history.steps())
        assert [name for name, _ in itertools.groupby(found)] == outcomes
        assert found.count("old") * stride > 40


def fails_and_changes_nothing(folder, make_room_scarce, message):
    Job().train(1, batch=20).save(folder / "step-00000001", state={"step": 1})
    job, before = Job().train(5), contents(folder)
    make_room_scarce()
    for name, since in ("step-00000001", None), ("step-00000002", None), ("step-00000002", folder):
        with pytest.raises(InputError, match=f"cannot save .*{name}: {message}"):
            job.save(folder / name, state={"step": 2}, since=since)
        assert contents(folder) == before
        assert read_state(folder) == {"step": 1}


def file_size_limit(folder):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    fails_and_changes_nothing(folder, limit, "File too large")


def full_disk(folder):
    """`folder` is a small file system of its own."""

    def fill():
        (folder.parent / "ballast").write_bytes(bytes(shutil.disk_usage(folder).free - 50_000))

    folder /= "checkpoints"
    fails_and_changes_nothing(folder, fill, "No space left on device")
    table_fills_the_disk(folder)


def table_fills_the_disk(folder):
    def build():
        return el.Embedding(dim=64, name="t", disk_folder=folder.parent, memory_budget=30_000)

    table, before, keys = build(), contents(folder), torch.arange(1000)
    with pytest.raises(InputError, match=r"cannot write a table's rows .*No space left"):
        list(map(table, keys.split(10)))
    with pytest.raises(InputError, match=r"cannot save .*No space left"):
        el.save(folder / "step-00000001", table)
    assert contents(folder) == before

    with tempfile.TemporaryDirectory() as other_disk:
        el.save(other_disk, table)
        saved_keys, rows = el.read_table(other_disk, "t")
        assert len(saved_keys) == table.num_keys > 100
        assert torch.equal(rows, el.Embedding(dim=64, name="t")(saved_keys))
        with pytest.raises(InputError, match=r"No space left on device. The model is left partly"):
            el.load(other_disk, build())


if __name__ == "__main__":
    full_disk(Path(sys.argv[1]))
