"""Saves beside training. The oracle is the live job's state at the call."""

import contextlib
import resource
import threading

import pytest
import torch
import torch.distributed as dist

import embedloom as el
from embedloom import storage
from embedloom.checkpoint import History, read_state, verify
from embedloom.nn import tables_of
from embedloom.tables import snapshots
from tests import processes
from tests.checkpoint.crashes import files_up_to, on_disk
from tests.checkpoint.support import LIMITED, Job, stored_rows
from tests.serving.servers import wait_until
from tests.serving.support import click_log, train


def watch_every_table(patch, allowance=1 << 30):
    """Make a few hundred rows take the path that gigabytes take."""
    patch.setattr(snapshots, "_SMALL_BYTES", 0)
    patch.setattr(snapshots, "_LEAST_ALLOWANCE", allowance)


class SlowDisk:
    """Each file of a background save waits for a turn."""

    def __init__(self, patch):
        self._turns, write = threading.Semaphore(0), storage.write_file

        def slow(*arguments, **options):
            if threading.current_thread() is not threading.main_thread():
                assert self._turns.acquire(timeout=120)
            return write(*arguments, **options)

        patch.setattr(storage, "write_file", slow)

    def allow(self, files=10_000):
        self._turns.release(files)

    def stop(self):
        while self._turns.acquire(blocking=False):
            pass


@pytest.fixture
def disk(monkeypatch):
    yield (disk := SlowDisk(monkeypatch))
    disk.allow()


def start(job, path, **options):
    return el.async_save(path, job.model, job.optimizers, schedulers=job.schedulers, **options)


def loaded(path, **shape):
    job = Job(seed=5, **shape)
    job.load(path)
    return job.snapshot()


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("shape", [{}, LIMITED], ids=["growing", "evicting"])
def test_full_saves_and_deltas_hold_the_state_at_the_call(
    tmp_path, small_pieces, monkeypatch, disk, shape, is_large
):
    if is_large:
        watch_every_table(monkeypatch)
    job, expected = Job(**shape).train(3, batch=60), []
    for number in range(3):
        expected.append(job.snapshot())
        since = tmp_path / str(number - 1) if number else None
        save = start(job, tmp_path / str(number), since=since)
        job.train(2, batch=60)
        assert not save.done()
        while not save.done():
            disk.allow(8)
            job.train(1, batch=60)
        save.wait()
        disk.stop()
    assert [loaded(tmp_path / str(number), **shape) for number in range(3)] == expected


CHANGES = {
    "assign": lambda job, keys: job.model.item.assign(keys, torch.ones(len(keys), 5)),
    "remove": lambda job, keys: job.model.item.remove(keys[::3]),
    "clear": lambda job, keys: tables_of(job.model)["item"].clear(),
    "load": lambda job, keys: job.load("other"),
    "state_dict": lambda job, keys: job.model.load_state_dict(Job().train(2).model.state_dict()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_no_later_change_gets_into_the_checkpoint(tmp_path, monkeypatch, disk, name):
    watch_every_table(monkeypatch)
    monkeypatch.chdir(tmp_path)
    Job(seed=2).train(2).save("other")
    job, state = Job().train(3), {"seen": torch.zeros(2)}
    expected, save = job.snapshot(), start(job, "own", state=state)
    CHANGES[name](job, job.model.item.keys())
    job.train(2)
    state["seen"] += 1
    monkeypatch.chdir("/")
    disk.allow()
    save.wait()
    assert loaded(tmp_path / "own") == expected
    assert not read_state(tmp_path / "own")["seen"].any()


def test_training_waits_once_the_copies_fill_their_memory(
    tmp_path, small_pieces, monkeypatch, disk
):
    watch_every_table(monkeypatch, allowance=1)
    job = Job().train(3)
    expected, save = job.snapshot(), start(job, tmp_path)
    (training := threading.Thread(target=job.train, args=(3,))).start()
    training.join(0.3)
    assert training.is_alive()
    disk.allow()
    training.join()
    save.wait()
    assert loaded(tmp_path) == expected


@pytest.mark.parametrize("allowance", [1, 1 << 30])
def test_a_table_on_disk_is_copied_or_written_at_once(tmp_path, monkeypatch, disk, allowance):
    watch_every_table(monkeypatch, allowance)
    job = on_disk(tmp_path).train(4, batch=10)
    expected, save = job.snapshot(), start(job, tmp_path / "saved")
    job.model.item.remove(job.model.item.keys())
    disk.allow()
    save.wait()
    assert loaded(tmp_path / "saved", dim=64, user={"fallback": True}) == expected


def test_pruning_spares_a_save_and_its_base_and_a_read_waits(tmp_path, disk):
    job, history = Job().train(1), History(tmp_path)
    for step in 1, 2, 3:
        job.train(1).save(history.path(step))
    start(job, history.path(4), state={"step": 4}, since=history.path(1))
    history.prune(keep_last=1)
    assert history.steps() == [1, 3]
    threading.Timer(0.1, disk.allow).start()
    assert read_state(tmp_path) == {"step": 4}
    assert verify(tmp_path) == []


def test_a_cancelled_save_leaves_the_previous_checkpoint(tmp_path, disk):
    job = Job().train(1).save(tmp_path, state={"step": 1})
    save = start(job, tmp_path, state={"step": 2})
    threading.Timer(0.1, disk.allow).start()
    save.cancel()
    assert read_state(tmp_path) == {"step": 1}
    assert len(list(tmp_path.iterdir())) == 2


def fail_in_every_way(folder):
    watch_every_table(pytest.MonkeyPatch(), allowance=1)
    job = Job().train(5).save(folder / "a").save(folder / "b", since=folder / "a")
    for notice in [
        lambda save: save.wait(),
        lambda save: job.save(folder / "next"),
        lambda save: start(job, folder / "next"),
        lambda save: job.load(folder / "a"),
    ]:
        with files_up_to(5000):
            save = start(job.train(1), folder / "a")
            job.train(2)  # It is not left waiting for the writer.
            with pytest.raises(el.InputError, match=r"cannot save .*a: File too large"):
                notice(save)
    job.save(folder / "c", since=folder / "b")
    assert loaded(folder / "c") == job.snapshot()


def test_an_error_is_raised_by_whatever_comes_next(tmp_path):
    processes.alone(fail_in_every_way, tmp_path)


def end_without_waiting(folder, most_bytes):
    disk = SlowDisk(pytest.MonkeyPatch())
    job = Job().train(5)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
    start(job, folder, state={"step": 5})
    (timer := threading.Timer(0.2, disk.allow)).daemon = True
    timer.start()


def test_the_end_of_a_program_waits_and_reports_an_error(tmp_path):
    processes.alone(end_without_waiting, tmp_path / "a", 1 << 30)
    assert read_state(tmp_path / "a") == {"step": 5}
    ended = processes.on_ranks(1, end_without_waiting, tmp_path / "b", 10_000)
    assert ended.statuses == [1]
    assert "File too large" in ended.err


def train_through_saves(folder):
    patch, rank = pytest.MonkeyPatch(), dist.get_rank()
    watch_every_table(patch)
    job, disk = Job(parallel=True, **LIMITED), SlowDisk(patch)
    torch.manual_seed(rank)
    expected = job.train(3).snapshot()
    save = start(job, folder / "0")
    for step in range(8):  # One rank's writer is done, and waits for the other's, for some steps.
        job.train(1)
        disk.allow(10_000 if step == 4 * rank else 1)
    save.wait()
    with files_up_to(100) if rank else contextlib.nullcontext():
        save = start(job, folder / "0")
        job.train(2)
        with pytest.raises(el.InputError, match="File too large"):
            save.wait()
    job.load(folder / "0")
    assert job.snapshot()["stores"] == expected["stores"]
    assert job.snapshot()["rest"] == expected["rest"]


def in_a_group_without_pings(*call):
    """The limit on a file's size would hit the watchdog's store too."""
    pytest.MonkeyPatch().setattr("embedloom.distributed.job.PING_SECONDS", 600)
    processes.in_a_group(*call)


def test_ranks_train_on_while_they_save_and_all_hear_of_an_error(tmp_path):
    processes.on_ranks(2, in_a_group_without_pings, train_through_saves, tmp_path).succeeded()


def test_a_run_trains_on_while_it_saves(tmp_path, disk):
    (log := tmp_path / "log.csv").write_text(click_log(1000).to_csv(index=False))
    run, settings = tmp_path / "run", ["model.name=dlrm", "report.page=false", "train.log_every=1"]
    train(tmp_path / "short", log, *settings, "train.steps=8")

    def let_it_save_at_step_16():
        metrics = run / "metrics.jsonl"
        wait_until(lambda: metrics.exists() and '"step": 16' in metrics.read_text())
        saved_by_then.extend(History(run / "checkpoints").steps())
        disk.allow()

    saved_by_then = []
    threading.Thread(target=let_it_save_at_step_16).start()
    train(run, log, *settings, "train.checkpoint_every=8", "train.keep_last=3")
    assert saved_by_then == []
    assert History(run / "checkpoints").steps() == [8, 16, 20]
    own, expected = (folder / "checkpoints/step-00000008" for folder in (run, tmp_path / "short"))
    assert stored_rows(own, "item_id") == stored_rows(expected, "item_id")
