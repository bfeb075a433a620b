"""`verify` of a run's folder covers every file that the run's models depend on."""

import json
import shutil

import pytest

from embedloom.checkpoint import History, verify
from embedloom.cli import main
from tests.checkpoint.support import Job
from tests.cli.runs import train_arguments, write_log
from tests.processes import ROOT


@pytest.fixture
def run(tmp_path):
    write_log(tmp_path / "train.csv")
    write_log(tmp_path / "test.csv", rows=103, seed=1)
    settings = "train.checkpoint_every=2", "train.checkpoint_deltas=1", "train.keep_last=3"
    with pytest.raises(SystemExit, match="0"):
        main(train_arguments(tmp_path, tmp_path / "run", "train.epochs=1", *settings))
    return tmp_path / "run"


def flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def test_a_flipped_byte_in_any_file_of_a_run_is_named(run):
    assert len(History(run / "checkpoints").steps()) == 3
    paths = [run / "schema.json", run / "config.toml", *run.glob("run.json")]
    paths += [path for path in run.glob("checkpoints/**/*") if path.is_file()]
    for path in paths:
        data = path.read_bytes()
        path.write_bytes(flipped(data))
        (problem,) = verify(run)
        assert str(path) in problem
        path.write_bytes(data)
    assert verify(run) == verify(run / "checkpoints") == []


def test_the_manifest_of_the_newest_checkpoint_or_of_a_base_is_missed(run):
    base, _, newest = sorted(run.glob("checkpoints/*/manifest.json"))
    for path in base, newest:
        away = path.rename(run / "away")
        assert any(str(path.parent) in problem for problem in verify(run))
        away.rename(path)


def test_a_history_of_ones_own_is_verified_to_its_oldest_step(tmp_path):
    history, job = History(tmp_path), Job()
    for step in 1, 2:
        job.train(1).save(history.path(step))
    (lost,) = history.path(1).rglob("dense.*")
    lost.unlink()
    assert verify(tmp_path) == [f"{lost} is missing"]


@pytest.mark.parametrize("name", ["tree.parquet", "export/vectors.npy", "export/export.json"])
def test_a_trees_run_includes_its_tree_and_its_export(tmp_path, command, name):
    shutil.unpack_archive(ROOT / "tests/release/0.1.0.zip", tmp_path)
    path = tmp_path / "tree" / name
    for damage in lambda: path.write_bytes(path.read_bytes()[:-1]), path.unlink:
        damage()
        result = json.loads(command("verify", tmp_path / "tree", "--json", status=1).out)
        (problem,) = result["problems"]
        assert str(path) in problem
