import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from embedloom.checkpoint import read_state, shards, verify
from tests.checkpoint import crashes
from tests.checkpoint.support import Job
from tests.processes import ROOT, alone


def test_a_write_that_is_refused_changes_nothing(tmp_path):
    alone(crashes.file_size_limit, tmp_path)


def test_a_load_that_outgrows_a_tables_disk_changes_nothing(tmp_path):
    alone(crashes.load_outgrows_the_disk, tmp_path)


def test_a_full_disk_changes_nothing(tmp_path):
    script = 'mount -t tmpfs -o size=1m tmpfs "$0" && exec "$@"'
    private_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*private_disk, "true"]).returncode:
        pytest.skip("cannot mount a private file system here")
    program = [sys.executable, "-m", "tests.checkpoint.crashes", tmp_path]
    subprocess.run([*private_disk, *program], cwd=ROOT, check=True, timeout=200)


def test_an_interrupt_just_after_the_commit_keeps_the_new_checkpoint(tmp_path, monkeypatch):
    job, replace = Job().train(1).save(tmp_path), Path.replace

    def interrupted(source, target):
        replace(source, target)
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        job.save(tmp_path, state={"new": True})
    assert read_state(tmp_path) == {"new": True}
    assert verify(tmp_path) == []


def test_saving_over_more_parts_leaves_nothing_stale(tmp_path, monkeypatch):
    job = Job().train(3)
    (tmp_path / "notes.txt").write_text("mine")
    with monkeypatch.context() as patch:
        patch.setattr(shards, "SHARD_BYTES", 4000)
        job.save(tmp_path)
    assert len(list(tmp_path.rglob("table0-*"))) > 10
    job.save(tmp_path)
    assert len(list(tmp_path.rglob("table0-*"))) == 2
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_damaged_checkpoint_can_be_saved_over(tmp_path):
    job = Job().train(1).save(tmp_path)
    (tmp_path / "manifest.json").write_text("")
    job.save(tmp_path)
    assert verify(tmp_path) == []
    assert len(list(tmp_path.iterdir())) == 2
