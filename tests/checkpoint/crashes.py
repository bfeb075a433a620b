"""Scenarios that end or hobble their process. test_crashes.py runs them."""

import itertools
import os
import resource
import shutil
import signal
import sys
import threading
from pathlib import Path

import pytest

from embedloom.checkpoint import History, read_state, verify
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
    """Kill a save before each of its calls to the disk: over a checkpoint, and beside one."""
    jobs = {"old": Job().train(1, batch=20), "new": Job().train(3, batch=20)}
    expected = {name: job.snapshot() for name, job in jobs.items()}
    template, history, reader = folder / "template", History(folder / "checkpoints"), Job()
    jobs["old"].save(template, state={"name": "old"})

    def save(step):
        jobs["new"].save(history.path(step), state={"name": "new"})
        history.prune(keep_last=1)

    def killed_save(step, number):
        kill_at_disk_call(number)
        save(step)

    for step in 1, 2:
        found = []
        for number in itertools.count():
            shutil.rmtree(history.folder, ignore_errors=True)
            shutil.copytree(template, history.path(1))
            code = exit_code(fork(killed_save, step, number))
            assert all(verify(history.path(whole)) == [] for whole in history.steps())
            found.append(reader.load(folder)["name"])
            assert reader.snapshot() == expected[found[-1]]
            if code == 0:
                break
            assert code == -signal.SIGKILL
            if number % 10 == 0:
                save(step)
                assert len(list(history.folder.glob("*/*"))) == 2  # A manifest and its data.
        assert found == sorted(found, reverse=True)
        assert found.count("old") > 40
        assert found.count("new") > 10


def fails_and_changes_nothing(folder, make_room_scarce, message):
    Job().train(1, batch=20).save(folder / "step-00000001", state={"step": 1})
    job, before = Job().train(5), contents(folder)
    make_room_scarce()
    for name in "step-00000001", "step-00000002":
        with pytest.raises(InputError, match=f"cannot save .*{name}: {message}"):
            job.save(folder / name, state={"step": 2})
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


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
