"""Runs whose checkpoints are copied, restored, linked or pruned by hand."""

import os
import shutil

import pyarrow.csv
import pytest

import embedloom as el
from embedloom.checkpoint import History
from embedloom.checkpoint.history import RunIndex
from tests.cli.runs import write_log

NEW_DATA = ["--resume", "--new-data"]


@pytest.fixture
def scores(logs):
    rows = pyarrow.csv.read_csv(logs / "test.csv")
    return lambda model: el.Predictor(model).predict(rows).tolist()


@pytest.fixture
def day_without_clicks(tmp_path):
    header, *rows = write_log(tmp_path / "bad.csv", rows=900).read_text().splitlines(True)
    (tmp_path / "bad.csv").write_text(header + "".join(f"0{row[1:]}" for row in rows))
    return tmp_path / "bad.csv"


def test_a_copy_follows_a_run_that_went_back(train, scores, day_without_clicks, tmp_path):
    run, copy = tmp_path / "run", tmp_path / "copy"
    train(run)
    shutil.copytree(run, copy)
    train(run, data=day_without_clicks, flags=NEW_DATA, status=2)
    shutil.copytree(run / "checkpoints", copy / "checkpoints", dirs_exist_ok=True)
    before = scores(copy)
    train(run, data=write_log(tmp_path / "short.csv", seed=5), flags=NEW_DATA)
    shutil.copytree(run / "checkpoints", copy / "checkpoints", dirs_exist_ok=True)
    assert scores(copy) == scores(run) != before


def test_a_checkpoint_from_a_backup_can_be_resumed(train, scores, tmp_path):
    run, backup = tmp_path / "run", tmp_path / "backup"
    train(run, "train.keep_last=1", "train.keep_best=false")
    shutil.copytree(run, backup)
    train(run, "train.epochs=3", flags=["--resume"])
    latest = scores(run)
    shutil.copytree(backup / "checkpoints/step-00000006", run / "checkpoints/step-00000006")
    assert scores(run) == latest
    train(run, "train.epochs=1", flags=["--resume-from", 6])
    assert scores(run) == scores(backup) != latest


def test_pruning_by_hand_keeps_the_good_model(train, scores, day_without_clicks, tmp_path):
    run = tmp_path / "run"
    train(run)
    before = scores(run)
    train(run, data=day_without_clicks, flags=NEW_DATA, status=2)
    History(run / "checkpoints").prune(keep_last=1)
    assert scores(run) == before


def test_resuming_writes_no_config_outside_the_run(train, tmp_path):
    run, outside = tmp_path / "run", tmp_path / "outside.toml"
    train(run)
    index = RunIndex.read(run)
    index.texts["../outside.toml"] = "seed = 1"
    index.write()
    assert "run.json" in train(run, flags=["--resume"], status=2)
    assert not outside.exists()


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_resuming_writes_through_no_link(train, scores, tmp_path, link):
    run, outside = tmp_path / "run", tmp_path / "outside"
    train(run)
    outside.mkdir()
    for name in ("config.toml", "run.json", "metrics.jsonl"):
        link((run / name).rename(outside / name), run / name)
    before = {path: path.read_bytes() for path in outside.iterdir()}
    assert train(run, "train.epochs=2", flags=["--resume"])["steps"] == 12
    assert {path: path.read_bytes() for path in outside.iterdir()} == before
    assert "epochs = 2" in (run / "config.toml").read_text()
