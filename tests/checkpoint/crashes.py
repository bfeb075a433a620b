"""Scenarios in which a process runs out of room. test_crashes.py runs them."""

import contextlib
import resource
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import embedloom as el
from embedloom.checkpoint import read_state
from embedloom.errors import InputError
from tests.checkpoint.support import Job, assert_refused, contents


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


def on_disk(folder, **options):
    """A job whose memory holds a few dozen rows."""
    item = {"disk_folder": folder, "memory_budget": 60_000}
    return Job(dim=64, item=item, user={"fallback": True}, **options)


@contextlib.contextmanager
def files_up_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def load_outgrows_the_disk(folder):
    saved = Job(dim=64, user={"fallback": True}).train(6).save(folder / "large")
    twin = on_disk(folder, seed=1).train(8, batch=10)
    job = on_disk(folder, seed=1).train(7, batch=10).save(folder / "0")
    job.save(folder / "1", since=folder / "0").train(1, batch=10)
    assert job.model.item.tables["item"].disk_bytes

    with files_up_to(200_000):
        assert_refused(job, folder / "large", "File too large")
        with pytest.raises(InputError, match="File too large"):
            el.warm_start(folder / "large", job.model, job.optimizers, dense=True)
    for each in job, twin:
        torch.manual_seed(2)
        each.train(2, batch=10)
    assert job.snapshot() == twin.snapshot()
    job.save(folder / "2", since=folder / "1")  # Changes from before the failure are in it.
    twin.load(folder / "2")
    assert twin.snapshot() == job.snapshot()
    job.load(folder / "large")
    assert job.snapshot() == saved.snapshot()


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
        empty = build()
        with pytest.raises(InputError, match="No space left on device"):
            el.load(other_disk, empty)
        assert empty.num_keys == 0


if __name__ == "__main__":
    full_disk(Path(sys.argv[1]))
