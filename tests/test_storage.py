import contextlib
import errno
import os
import signal
import threading
from pathlib import Path

import pytest

from embedloom import InputError, storage


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_text()
        for path in folder.rglob("*")
        if path.is_file()
    }


def test_a_write_that_fails_leaves_nothing(tmp_path):
    for atomic in (storage.atomic_file, storage.atomic_folder):
        with contextlib.suppress(KeyError), atomic(tmp_path / "a" / "b") as staged:
            (staged / "file" if staged.is_dir() else staged).write_text("half")
            raise KeyError
        assert not any(tmp_path.iterdir())


def test_the_next_write_clears_what_a_killed_one_left(tmp_path):
    path = tmp_path / "scores.csv"
    path.write_text("old")
    if not (child := os.fork()):
        with storage.atomic_file(path) as staged:
            staged.write_text("half")
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    assert path.read_text() == "old"
    storage.write_bytes(path, b"new")
    assert os.listdir(tmp_path) == ["scores.csv"]  # noqa: PTH208
    assert path.read_text() == "new"


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_replaced_folder_keeps_the_users_files(tmp_path, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr("ctypes.CDLL", lambda *_, **__: None)
    out = tmp_path / "out"
    (out / "notes").mkdir(parents=True)
    for name in ("model", "stale", "notes/mine"):
        (out / name).write_text("old")
    with storage.atomic_folder(out, replace=True, keep=lambda name: name != "stale") as staged:
        (staged / "model").write_text("new")
    assert contents(tmp_path) == {"out/model": "new", "out/notes/mine": "old"}


def test_a_kill_between_two_renames_gives_the_old_folder_back(tmp_path, monkeypatch):
    out = tmp_path / "out"
    out.mkdir()
    (out / "model").write_text("old")
    if not (child := os.fork()):
        monkeypatch.setattr("ctypes.CDLL", lambda *_, **__: None)
        Path.rename = lambda *paths: (os.rename(*paths), os._exit(0))  # noqa: PTH104
        with storage.atomic_folder(out, replace=True) as staged:
            (staged / "model").write_text("new")
    os.waitpid(child, 0)
    assert not out.exists()
    storage.recover_folder(out)
    assert contents(tmp_path) == {"out/model": "old"}


def test_a_held_folder_refuses_others(tmp_path):
    with storage.locked(tmp_path / "run"):
        with pytest.raises(InputError, match="another process"), storage.locked(tmp_path / "run"):
            pass
        assert (tmp_path / "run").is_dir()
    assert not any(tmp_path.iterdir())


def test_edits_that_wait_take_turns(tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    (out / "count").write_text("0")

    def add_ten():
        for _ in range(10):
            with storage.atomic_folder(out, replace=True, wait=True) as staged:
                (staged / "count").write_text(str(int((out / "count").read_text()) + 1))

    threads = [threading.Thread(target=add_ten) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert contents(tmp_path) == {"out/count": "40"}


def test_a_file_system_without_locks_can_be_written(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", unsupported)
    storage.write_bytes(tmp_path / "file", b"whole")
    assert contents(tmp_path) == {"file": "whole"}


def test_a_replaced_file_keeps_its_permissions(tmp_path):
    (path := tmp_path / "scores.csv").write_text("old")
    for mode in 0o600, 0o664, 0o400:
        path.chmod(mode)
        with storage.atomic_file(path) as staged:
            staged.write_text("new")
            assert staged.parent.stat().st_mode & 0o077 == 0
        assert (path.stat().st_mode & 0o777, path.read_text()) == (mode, "new")


def test_a_deleted_working_folder_is_refused(tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    for folder in ".", "run":
        with pytest.raises(InputError, match="cannot write to"), storage.locked(Path(folder)):
            pass
