"""The default model's settings follow its data, and the model that ships has seen every row."""

import itertools
import signal
import tomllib

import numpy as np
import pytest
from torch.nn.modules.module import register_module_forward_hook

import embedloom as el
from embedloom.models.loom import Loom
from tests.cli.runs import OWN_MODEL, assert_same_bits, records
from tests.streams.events import SETTINGS, as_csv, events, once, times_learned


@pytest.fixture
def fit(command, tmp_path):
    def run(rows, *settings, flags=(), out="run", status=0):
        (tmp_path / "log.csv").write_text(as_csv(rows))
        sets = [word for setting in settings for word in ("--set", setting)]
        files = ["--train", tmp_path / "log.csv", "--out", tmp_path / out]
        return command("train", "--json", *files, *sets, *flags, status=status)

    return run


def config(run):
    return tomllib.loads((run / "config.toml").read_text())


def test_a_few_hundred_rows_give_a_sharp_and_calibrated_model(fit, tmp_path):
    assert fit(events(0, 400), "report.page=false")["steps"] > 50
    test = events(1000, 3000)
    scores = el.Predictor(tmp_path / "run").predict({k: [r[k] for r in test] for k in test[0]})
    truth = np.array([0.15 if int(row["item_id"][1:]) % 3 else 0.8 for row in test])
    assert np.abs(scores - truth).mean() < 0.1


def test_every_row_is_counted_once_over_epochs_and_days(fit, tmp_path):
    run, daily = tmp_path / "run", ["--resume", "--new-data"]
    assert fit(events(0, 300), *SETTINGS, "train.epochs=2")["rows"] == 60
    assert times_learned(run) == once(300)
    fit(events(0, 300), "train.epochs=3", flags=["--resume"])
    assert times_learned(run) == once(300)
    fit(events(300, 500), "train.epochs=2", flags=daily)
    assert times_learned(run) == once(500)
    assert "already" in fit(events(0, 300), flags=daily, status=2)
    grown = events(300, 500) + events(500, 600)
    assert "later rows in a file of their own" in fit(grown, flags=daily, status=2)
    assert times_learned(run) == once(500)


def test_a_day_that_was_cut_short_is_finished_before_the_next(command, tmp_path):
    logs, run = tmp_path / "logs", tmp_path / "run"
    logs.mkdir()
    sets = [word for one in [*SETTINGS, "train.epochs=1"] for word in ("--set", one)]
    daily = ["train", "--json", "--train", logs, "--out", run, "--resume", "--new-data", *sets]
    (logs / "1.csv").write_text(as_csv(events(0, 200)))
    command(*daily, "--set", "train.steps=4")
    (logs / "2.csv").write_text(as_csv(events(200, 400)))
    command(*daily, "--set", "train.steps=")
    assert times_learned(run) == once(400)


def test_a_day_that_stopped_in_a_later_epoch_is_finished_too(command, tmp_path):
    logs, run = tmp_path / "logs", tmp_path / "run"
    logs.mkdir()
    settings = [*SETTINGS, "train.epochs=2", "train.batch_size=40"]
    sets = [word for one in settings for word in ("--set", one)]
    daily = ["train", "--json", "--train", logs, "--out", run, "--resume", "--new-data", *sets]
    (logs / "1.csv").write_text(as_csv(events(0, 200)))

    steps = itertools.count(1)

    def stop_at_step_6(module, *_):
        if isinstance(module, Loom) and module.training and next(steps) == 6:
            signal.raise_signal(signal.SIGTERM)

    with register_module_forward_hook(stop_at_step_6):
        command(*daily, status=128 + signal.SIGTERM)
    assert (run / "checkpoints" / "step-00000006").is_dir()
    (logs / "2.csv").write_text(as_csv(events(200, 400)))
    command(*daily)
    assert times_learned(run) == once(400)


def test_positives_that_are_all_held_out_are_said_to_be(fit):
    rows = [row | {"label": int(row["event"] > 340 and row["event"] % 2)} for row in events(0, 400)]
    quick = *SETTINGS, "train.epochs=1"
    assert "held out for validation. Train anew" in fit(rows, *quick, status=2)
    fit(rows, *quick, "data.holdout=0", out="whole")


def test_the_published_version_is_printed(command, tmp_path):
    (tmp_path / "log.csv").write_text(as_csv(events(0, 200)))
    sets = [word for one in [*SETTINGS, "train.epochs=1"] for word in ("--set", one)]
    places = {"--train": "log.csv", "--out": "run", "--publish": "store"}
    out = command("train", *sets, *(f"{flag}={tmp_path / name}" for flag, name in places.items()))
    assert out.endswith("published version 1\n")


def test_what_the_user_sets_stays_and_the_rest_follows_the_data(fit, tmp_path):
    run, daily = tmp_path / "run", ["--resume", "--new-data"]
    fit(events(0, 300), *SETTINGS, "sparse.lr=0.03", "train.epochs=1")
    small = config(run)["train"]["batch_size"]
    fit(events(300, 5300), flags=daily)
    assert config(run)["train"]["batch_size"] > small
    assert config(run)["sparse"]["lr"] == 0.03
    assert {rate for (rate,) in records(run, "train", "sparse_lr")} == {0.03}
    rates = [rate for (rate,) in records(run, "train", "dense_lr")]
    assert min(rates) < 0.0002 < 0.0013 < max(rates) <= 0.002

    fit(events(0, 300), "model.name=dcn", "report.page=false", out="dcn")
    named = config(tmp_path / "dcn")
    assert (named["train"]["batch_size"], named["dense"]["optimizer"]) == (256, "adagrad")


# An epoch is four forward calls and an evaluation. The eleventh call is on the held-out rows.
@pytest.mark.parametrize("call", [7, 11])
def test_a_stop_after_a_rewind_or_among_the_held_out_rows_changes_no_bit(
    fit, tmp_path, monkeypatch, call
):
    settings = [OWN_MODEL, "train.epochs=2", "train.batch_size=50", "data.holdout=0.5"]
    settings += ["train.rewind_tables=true", "dense.anneal=true", "report.page=false"]
    fit(events(0, 400), *settings, out="unbroken")
    monkeypatch.setenv("TRIP", f"0,{call},SIGTERM")
    fit(events(0, 400), *settings, status=128 + signal.SIGTERM)
    monkeypatch.delenv("TRIP")
    assert fit(events(0, 400), OWN_MODEL, flags=["--resume"])["steps"] == 12
    assert_same_bits(tmp_path / "run", tmp_path / "unbroken")


def test_a_first_batch_without_a_rare_label_is_no_standard_for_divergence(fit, tmp_path):
    rows = [row | {"label": int(row["event"] % 200 == 199)} for row in events(0, 2000)]
    fit(rows, *SETTINGS, "train.epochs=1", "train.log_every=1", "data.shuffle=false")
    losses = [loss for (loss,) in records(tmp_path / "run", "train", "loss")]
    assert np.mean(losses[-10:]) > 4 * losses[0]
