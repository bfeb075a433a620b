"""A run never loses its good model, and nothing in it changes a score unseen."""

import os
import shutil
import signal
import threading

import numpy as np
import pyarrow.csv
import pytest
import torch

import embedloom as el
from tests.cli.runs import OWN_MODEL, saved_steps, train_arguments, weights, write_log
from tests.processes import commands, on_ranks

RESUME, NEW_DATA = ["--resume"], ["--resume", "--new-data"]


@pytest.fixture
def scores(logs):
    rows = pyarrow.csv.read_csv(logs / "test.csv")
    return lambda model: el.Predictor(model).predict(rows).tolist()


def day(path, seed, relabel=lambda label, random: label):
    header, *rows = write_log(path, rows=3000, seed=seed).read_text().splitlines(True)
    random = np.random.default_rng(seed)
    path.write_text(header + "".join(f"{relabel(int(row[0]), random)}{row[1:]}" for row in rows))
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def daily(command, tmp_path):
    """Trains `run` on a day's file, evaluating on another day's or on its own end."""
    later = day(tmp_path / "later.csv", seed=99)

    def run(data, *settings, flags=NEW_DATA, status=0, held_out=False):
        arguments = train_arguments(tmp_path, tmp_path / "run", *settings, train=data)
        at = arguments.index("--eval")
        arguments[at : at + 2] = [] if held_out else ["--eval", later]
        return command(*arguments, *flags, status=status)

    return run


BAD_DAYS = {
    "no clicks": (lambda label, random: 0, "one class"),
    "only clicks": (lambda label, random: 1, "one class"),
    "most clicks lost": (
        lambda label, random: int(label and random.random() < 0.03),
        "calibration",
    ),
    "labels swapped": (lambda label, random: 1 - label, "base rate"),
}


@pytest.mark.parametrize(
    ("bad", "settings"),
    [
        *((bad, []) for bad in BAD_DAYS),
        ("labels swapped", ["eval.every=2", "train.checkpoint_every=3"]),
    ],
)
def test_bad_days_leave_the_good_model_in_use(daily, scores, tmp_path, bad, settings):
    (relabel, cause), run = BAD_DAYS[bad], tmp_path / "run"
    daily(day(tmp_path / "monday.csv", 1), "train.keep_last=1", *settings)
    before = scores(run)
    shutil.copytree(run, tmp_path / "spared")
    for seed in (2, 3):
        assert cause in daily(day(tmp_path / "bad.csv", seed, relabel), status=2).splitlines()[-1]
        assert scores(run) == before

    friday = day(tmp_path / "friday.csv", 4)
    daily(friday)
    run.rename(tmp_path / "recovered")
    (tmp_path / "spared").rename(run)
    daily(friday)
    assert scores(tmp_path / "recovered") == scores(run) != before


def test_bad_days_are_caught_on_their_own_held_out_rows(daily, scores, tmp_path):
    daily(day(tmp_path / "monday.csv", 1), held_out=True)
    before = scores(tmp_path / "run")
    for relabel, cause in [
        (lambda label, random: 0, "one class"),
        (lambda label, random: 1 - label, "swapped"),
        (lambda label, random: int(label and random.random() < 0.35), "rate of label moved"),
        (lambda label, random: int(random.random() < 0.37), "no longer belonged"),
    ]:
        bad = day(tmp_path / "bad.csv", 2, relabel)
        assert cause in daily(bad, held_out=True, status=2).splitlines()[-1]
        assert scores(tmp_path / "run") == before
    daily(bad, held_out=True, flags=[*NEW_DATA, "--accept-worse"])
    assert scores(tmp_path / "run") != before


@pytest.mark.parametrize("rate", ["dense.lr=1e30", "sparse.lr=1e30"])
def test_a_last_update_that_nothing_evaluates_is_checked(daily, scores, logs, tmp_path, rate):
    daily(logs / "train.csv", "data.holdout=0", held_out=True)
    before = scores(tmp_path / "run")
    one_step = write_log(tmp_path / "short.csv", rows=60, seed=2)
    assert "update of step 7" in daily(one_step, rate, held_out=True, status=2)
    assert scores(tmp_path / "run") == before


@pytest.mark.parametrize("held_out", [False, True])
def test_each_ordinary_day_replaces_the_model(daily, scores, tmp_path, held_out):
    for seed in range(5):
        result = daily(day(tmp_path / "day.csv", seed), held_out=held_out)
        newest = tmp_path / f"run/checkpoints/step-{result['steps']:08}"
        assert scores(tmp_path / "run") == scores(newest)


def test_the_user_can_overrule_a_rejection_without_training_again(daily, scores, tmp_path):
    daily(day(tmp_path / "monday.csv", 1))
    bad = day(tmp_path / "bad.csv", 2, lambda label, random: 1 - label)
    assert "--accept-worse" in daily(bad, status=2)
    rejected = scores(tmp_path / "run/checkpoints/step-00000100")
    assert daily(bad, flags=[*NEW_DATA, "--accept-worse"])["rows_per_second"] == 0
    assert scores(tmp_path / "run") == rejected
    assert "one class" in daily(day(tmp_path / "bad.csv", 3, lambda *_: 0), status=2)


def test_a_first_run_that_diverges_fails_and_can_be_repeated(train, command, tmp_path):
    assert "log loss" in train(tmp_path / "run", "dense.lr=100", status=2).splitlines()[-1]
    assert "rejected" in command("export", tmp_path / "run", "--out", tmp_path / "out", status=2)
    train(tmp_path / "run")
    train(tmp_path / "clean")
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "clean"))


@pytest.mark.parametrize("rate", [100, 1e30])
@pytest.mark.parametrize("advice", [[], ["dense.lr=0.01"]])
def test_after_diverging_a_run_goes_on_from_its_last_good_step(
    train, command, scores, tmp_path, rate, advice
):
    run = tmp_path / "run"
    train(run, "train.keep_last=1")
    before, rows = scores(run), weights(run)
    ruin = [f"dense.lr={rate}", "train.checkpoint_every=1", "train.epochs=2"]
    assert "goes on from step 6" in train(run, *ruin, flags=RESUME, status=2)
    command("export", run, "--out", tmp_path / "export")
    assert scores(run) == scores(tmp_path / "export") == before
    torch.testing.assert_close(weights(run), rows, rtol=0, atol=0)

    train(run, *advice, flags=RESUME)
    train(tmp_path / "unbroken", "train.epochs=2")
    torch.testing.assert_close(weights(run), weights(tmp_path / "unbroken"), rtol=0, atol=0)


def test_divergence_in_a_first_epoch_costs_only_the_steps_since_a_sound_save(
    train, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRIP", "0,5,nan")
    settings = OWN_MODEL, "train.checkpoint_every=1", "train.keep_last=1"
    assert "goes on from step 3" in train(tmp_path, *settings, status=2)


def test_ranks_reject_together(logs, train, scores, tmp_path):
    train(tmp_path)
    before = scores(tmp_path)
    ruin = train_arguments(logs, tmp_path, "dense.lr=100", "train.epochs=2")
    ended = on_ranks(2, commands, [*ruin, *RESUME])
    assert ended.statuses == [2, 2]
    assert ended.err.count("unfit for use") == 1
    assert scores(tmp_path) == before


def test_after_early_stopping_every_command_takes_the_best_step(
    train, command, scores, logs, tmp_path
):
    run = tmp_path / "run"
    result = train(run, "train.epochs=100", "eval.patience=3")
    best = scores(run / f"checkpoints/step-{result['best_step']:08}")
    assert best != scores(run / f"checkpoints/step-{result['steps']:08}")
    command("export", run, "--out", tmp_path / "export")
    assert scores(run) == scores(tmp_path / "export") == best
    again = command("eval", run, "--data", logs / "test.csv", "--json")
    assert again["auc"] == result["auc"] == result["best_auc"]


def test_overfitting_is_no_failure(train, tmp_path):
    noise = day(tmp_path / "noise.csv", 1, lambda label, random: random.integers(2))
    noise.write_text("".join(noise.read_text().splitlines(True)[:121]))
    settings = "dense.optimizer=adam", "sparse.optimizer=adam", "train.epochs=40"
    result = train(tmp_path / "run", *settings, data=noise)
    assert result["best_step"] < result["steps"] == 80


def test_any_kept_step_can_be_resumed_and_no_checkpoint_changes(train, scores, tmp_path):
    run = tmp_path / "run"
    train(run, "train.epochs=2", "train.checkpoint_every=4", "train.keep_last=9")
    before = contents(run / "checkpoints")
    assert "but 4, 6, 8, 12" in train(run, flags=["--resume-from", 5], status=2)
    train(run, "dense.lr=0.02", flags=["--resume-from", 4])
    assert before.items() < contents(run / "checkpoints").items()

    other = tmp_path / "other"
    train(other, "train.steps=4", "train.keep_best=false")
    train(
        other,
        "train.steps=",
        "train.epochs=2",
        "train.keep_best=true",
        "dense.lr=0.02",
        flags=RESUME,
    )
    assert scores(run) == scores(other)


def test_a_shipped_delta_applies_to_an_earlier_copy_of_the_run(daily, scores, tmp_path):
    run, copy = tmp_path / "run", tmp_path / "copy"
    daily(day(tmp_path / "monday.csv", 1), "train.checkpoint_deltas=9", held_out=True)
    shutil.copytree(run, copy)
    daily(day(tmp_path / "tuesday.csv", 2), held_out=True)
    assert saved_steps(run) == [40, 50, 90, 100]
    for name in ("checkpoints/step-00000090", "checkpoints/step-00000100"):
        shutil.copytree(run / name, copy / name)
    assert scores(copy) == scores(run)


def test_a_stop_during_an_evaluation_rewrites_no_checkpoint(train, tmp_path, monkeypatch):
    monkeypatch.setenv("TRIP", "0,6,SIGTERM")
    train(tmp_path, OWN_MODEL, status=128 + signal.SIGTERM)
    before = contents(tmp_path / "checkpoints")
    monkeypatch.delenv("TRIP")
    assert train(tmp_path, OWN_MODEL, flags=RESUME)["best_step"] == 6
    assert before.items() < contents(tmp_path / "checkpoints").items()


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("schema.json", "price", "prize"),
        ("config.toml", "dim = 5", "dim = 6"),
        ("run.json", "12", "06"),
    ],
)
def test_an_altered_file_is_refused_by_name(train, command, logs, tmp_path, name, old, new):
    train(tmp_path, "train.epochs=2")
    (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new, 1))
    assert name in command("eval", tmp_path, "--data", logs / "test.csv", status=2)
    assert name in train(tmp_path, flags=RESUME, status=2)


def test_an_older_checkpoint_does_not_stand_in_for_a_lost_one(train, scores, tmp_path):
    train(tmp_path, "train.epochs=2")
    before = scores(tmp_path)
    (tmp_path / "checkpoints/step-00000012/manifest.json").unlink()
    with pytest.raises(el.InputError, match=r"step-00000012/manifest\.json is missing"):
        scores(tmp_path)
    assert "--resume-from" in train(tmp_path, flags=RESUME, status=2)
    train(tmp_path, flags=["--resume-from", 6])
    assert scores(tmp_path) == before


def test_a_job_holds_its_folder_before_it_reads_anything(train, logs, tmp_path):
    config = tmp_path / "slow.toml"
    os.mkfifo(config)
    line = [*train_arguments(logs, tmp_path / "run"), "--config", config]
    slow = threading.Thread(target=on_ranks, args=(1, commands, line))
    slow.start()
    with config.open("w"):  # The slow job has started, and waits for its input.
        try:
            assert "in use" in train(tmp_path / "run", "train.steps=1", status=2)
        finally:
            assert not (tmp_path / "run/checkpoints").exists()
    slow.join()
    assert saved_steps(tmp_path / "run") == [6]
