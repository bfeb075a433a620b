"""`train --follow` on a folder."""

import os
import signal

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import log_loss

import embedloom as el
from tests.cli.runs import records
from tests.streams.events import (
    SETTINGS,
    as_csv,
    events,
    follow_arguments,
    once,
    set_aside,
    times_learned,
)
from tests.streams.kills import job, kill_and_count, wait_until


def scores(model, rows):
    return el.Predictor(model).predict(pa.Table.from_pylist(rows))


def test_events_are_scored_then_learned_and_published(follow, folder, run, tmp_path):
    flags = ["--publish", tmp_path / "store"]
    (folder / "0.csv").write_text(as_csv(events(0, 2000)))
    assert follow(folder, flags=flags)["auc"] > 0.7

    rows = events(2000, 2040)
    before = scores(tmp_path / "store", rows)
    (folder / "1.csv").write_text(as_csv(rows) + "maybe,7,u1,i1,0.5\n")
    result = follow(folder, flags=flags)
    assert result["logloss"] == pytest.approx(log_loss([r["label"] for r in rows], before), 1e-5)
    assert (result["rows"], result["events"], result["bad_events"]) == (40, 2040, 1)
    assert "1.csv, line 42" in set_aside(run)[0]["cause"]
    assert times_learned(run) == once(2040)
    np.testing.assert_array_equal(scores(tmp_path / "store", rows), scores(run, rows))
    assert (scores(run, rows) != before).any()


def test_files_and_a_stream_take_turns_on_one_folder(command, follow, folder, run, tmp_path):
    sets = [word for setting in [*SETTINGS, "train.epochs=1"] for word in ("--set", setting)]
    daily = ["train", "--json", "--train", folder, "--out", run, *sets, "--resume", "--new-data"]
    (folder / "0.csv").write_text(as_csv(events(0, 600)))
    assert command(*daily, "--publish", tmp_path / "store")["version"] == 1
    (folder / "1.csv").write_text(as_csv(events(600, 900)))
    assert follow(folder)["events"] == 300
    (folder / "2.csv").write_text(as_csv(events(900, 1500)))
    command(*daily)
    assert follow(folder)["rows"] == 0
    assert times_learned(run) == once(1500)
    (folder / "0.csv").write_text(as_csv([*events(0, 600), *events(1500, 1700)]))
    assert follow(folder)["rows"] == 200
    assert times_learned(run) == once(1700)


def test_a_broken_stream_stops_and_is_not_published(follow, folder, run, tmp_path):
    store, probe = tmp_path / "store", events(0, 30)
    flags = ["--publish", store]
    (folder / "0.csv").write_text(as_csv(events(0, 3000)))
    follow(folder, flags=flags)
    before = scores(store, probe).tolist()
    for relabel, cause in (lambda label: 1 - label, "swapped"), (lambda label: 0, "one class"):
        (folder / "1.csv").write_text(as_csv(events(3000, 5000, relabel)))
        assert cause in follow(folder, flags=flags, status=2).splitlines()[-1]
        assert scores(store, probe).tolist() == scores(run, probe).tolist() == before
    (folder / "1.csv").write_text(as_csv(events(3000, 3050)))
    assert "dense.lr" in follow(folder, "dense.lr=1e30", flags=flags, status=2)
    assert scores(store, probe).tolist() == before

    (folder / "1.csv").write_text(as_csv(events(3000, 5000, lambda label: 1 - label)))
    follow(folder, flags=[*flags, "--accept-worse"])
    assert times_learned(run) == once(5000)


def test_downsampling_leaves_the_scores_calibrated(follow, folder):
    (folder / "0.csv").write_text(as_csv(events(0, 4000)))
    result = follow(folder, "data.keep_negatives=0.25")
    assert (result["rows"], result["calibration"]) == (4000, pytest.approx(1, abs=0.15))


def test_a_trainer_waits_for_events_outlives_its_store_and_stops_cleanly(folder, run, tmp_path):
    store, log = tmp_path / "stores/live", tmp_path / "log"
    line = follow_arguments(folder, run, "follow.publish_seconds=0.1", flags=["--publish", store])

    def says(text):
        wait_until(lambda: log.exists() and text in log.read_text(), ranks, log)

    with job(line, log) as ranks:
        says("Waiting for")
        (folder / "0.csv").write_text(as_csv(events(0, 200)))
        wait_until(lambda: log.exists() and "is version" in log.read_text(), ranks, log)
        wait_until(lambda: records(run, "publish", "events")[-1] == (200,), ranks, log)
        store.parent.rename(tmp_path / "away")
        store.parent.write_text("not a folder")
        (folder / "1.csv").write_text(as_csv(events(200, 203)))
        says("Learning goes on")
        store.parent.unlink()
        (tmp_path / "away").rename(store.parent)
        wait_until(lambda: records(run, "publish", "events")[-1] == (203,), ranks, log)
        os.kill(ranks[0].pid, signal.SIGTERM)
        ranks[0].join(60)
        assert ranks[0].exitcode == 128 + signal.SIGTERM
    assert times_learned(run) == once(203)


def test_kills_and_other_ranks_count_each_event_once(tmp_path):
    kill_and_count(3, tmp_path, seed=5)


def test_a_limit_on_steps_ends_the_run(follow, folder):
    (folder / "0.csv").write_text(as_csv(events(0, 500)))
    result = follow(folder, "train.steps=3", "train.batch_size=20")
    assert (result["steps"], result["events"]) == (3, 60)
    assert "--eval" in follow(folder, flags=["--eval", folder], status=2)
