"""Runs of several real processes, held against the same run in one."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

from embedloom.cli import main
from embedloom.distributed import job
from tests import processes
from tests.cli import runs
from tests.cli.runs import (
    OWN_MODEL,
    assert_same_bits,
    records,
    saved_steps,
    table_figures,
    train_arguments,
    weights,
)

# 301 rows in batches of 60 end on a batch of one row, which leaves most ranks with nothing.
PLAIN = [
    "train.epochs=2",
    "train.log_every=1",
    "train.clip_norm=0.5",
    "sparse.eps=1e-4",
    "dense.eps=1e-4",
]
EXACT = [*PLAIN, "deterministic=true", "train.slices=7", OWN_MODEL, "model.options.width=67"]
LIMITS = [
    "tables.admit_after=4",
    "tables.click_weight=1",
    "tables.dtype=bf16",
    "tables.fallback=true",
    "tables.by_name.user_id.max_keys=20",
    "tables.by_name.price.ttl_steps=1",
    "train.checkpoint_deltas=1",
]
LEAN = [*PLAIN, *LIMITS, "deterministic=true", "train.slices=3", "train.precision=bf16"]


def with_a_quick_pulse(*commands):
    job.PING_SECONDS = 0.25
    processes.commands(*commands)


def on_ranks(count, *commands, trip=",,", wait_for=None):
    """The ranks' exit statuses, the JSON results of the commands, and all of stderr."""
    ended = processes.on_ranks(
        count, with_a_quick_pulse, *commands, variables={"TRIP": trip}, wait_for=wait_for
    )
    return ended.statuses, ended.results(), ended.err


@pytest.fixture(scope="module")
def one_rank(logs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one-rank")
    for name, settings in [("plain", PLAIN), ("exact", EXACT), ("lean", LEAN)]:
        with pytest.raises(SystemExit, match="0"):
            main(train_arguments(logs, folder / name, *settings))
    return folder


@pytest.mark.parametrize("count", [2, 3, 4])
def test_any_number_of_ranks_trains_as_one_does(one_rank, logs, tmp_path, count):
    statuses, results, errors = on_ranks(
        count,
        train_arguments(logs, tmp_path / "plain", *PLAIN),
        train_arguments(logs, tmp_path / "exact", *EXACT),
        train_arguments(logs, tmp_path / "lean", *LEAN),
        ["eval", str(one_rank / "plain"), "--data", str(logs / "test.csv"), "--json"],
    )
    assert statuses == [0] * count, errors
    assert_same_bits(tmp_path / "exact", one_rank / "exact")
    assert_same_bits(tmp_path / "lean", one_rank / "lean")
    for name in ("keys", "waiting", "admitted", "evicted", "ids"):
        assert table_figures(tmp_path / "lean", name) == table_figures(one_rank / "lean", name)
    torch.testing.assert_close(weights(tmp_path / "plain"), weights(one_rank / "plain"))
    losses = [records(folder / "plain", "train", "loss", "keys") for folder in (tmp_path, one_rank)]
    np.testing.assert_allclose(*losses, rtol=1e-5)
    names = ["rows", "auc", "grouped_auc", "logloss", "unknown_id_share"]
    evaluations = records(one_rank / "plain", "eval", *names)
    expected = max(evaluations, key=lambda row: row[names.index("auc")])  # the good model
    for result in (results[0], results[3]):
        assert tuple(result[name] for name in names) == pytest.approx(expected, rel=1e-5)


def test_slices_change_the_update_only_by_rounding(one_rank, train, tmp_path):
    train(tmp_path, *PLAIN, "deterministic=true")
    torch.testing.assert_close(weights(tmp_path), weights(one_rank / "plain"))


def test_a_stopped_run_goes_on_with_other_numbers_of_ranks(one_rank, train, logs, tmp_path):
    arguments = [*train_arguments(logs, tmp_path, *EXACT), "--resume"]
    assert on_ranks(3, arguments, trip="1,5,SIGTERM")[0] == [143] * 3
    assert saved_steps(tmp_path) == [3]
    assert on_ranks(2, arguments, trip="0,16,SIGINT")[0] == [130] * 2
    assert 6 <= saved_steps(tmp_path)[-1] < 12
    train(tmp_path, OWN_MODEL, flags=["--resume"])
    assert_same_bits(tmp_path, one_rank / "exact")


@pytest.mark.parametrize(
    ("mishap", "statuses", "message"),
    [
        ("shape", [2, 2], "error: rank 1: the model must return one logit per row"),
        ("crash", [1, 1], "ZeroDivisionError: a bug in the model"),
        ("SIGSTOP", [1, None], "error: rank 1 sent no heartbeat for 5 seconds"),
    ],
)
def test_one_ranks_mishap_ends_the_job_with_one_message(logs, tmp_path, mishap, statuses, message):
    arguments = train_arguments(logs, tmp_path, OWN_MODEL)
    ended, _, errors = on_ranks(
        2, arguments, trip=f"1,3,{mishap}", wait_for=1 if None in statuses else 2
    )
    assert ended == statuses
    assert message in errors
    assert errors.count("error:") == 1


@pytest.fixture
def start():
    """Starts `python ARGUMENTS`. Its pipes close only once all its descendants have gone too."""
    started = []

    def run(*arguments, trip=",,"):
        environment = os.environ | {"PYTHONPATH": str(runs.ROOT), "TRIP": trip}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "bufsize": 0}
        started.append(subprocess.Popen([sys.executable, *arguments], env=environment, **pipes))
        return started[-1]

    yield run
    for process in started:
        process.kill()


def wait_for_training(process):
    # Unbuffered bytes: `communicate` never sees what a buffer has read ahead.
    assert any(line.startswith(b"step") for line in process.stderr.buffer)


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_signal_to_the_launcher_reaches_its_ranks(start, logs, tmp_path, stop, status):
    arguments = train_arguments(logs, tmp_path, "train.epochs=9999", "train.keep_best=false")
    process = start("-m", "embedloom", *arguments, "--ranks", "2")
    wait_for_training(process)
    process.send_signal(stop)
    _, errors = process.communicate(timeout=30)
    assert process.returncode == status
    assert "Traceback" not in errors
    assert len(saved_steps(tmp_path)) == (stop == signal.SIGINT)


def test_a_killed_rank_is_named_and_leaves_no_process(start, logs, tmp_path):
    arguments = train_arguments(logs, tmp_path, OWN_MODEL, "train.log_every=1")
    process = start("-m", "embedloom", *arguments, "--ranks", "2", trip="1,3,SIGKILL")
    wait_for_training(process)
    _, errors = process.communicate(timeout=30)
    assert process.returncode == 137
    assert errors.splitlines()[-1] == "error: rank 1 was ended: Killed"


def test_torchrun(one_rank, start, logs, tmp_path):
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    process = start(*torchrun, "-m", "embedloom", *train_arguments(logs, tmp_path, *EXACT))
    out, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    assert json.loads(out)["steps"] == 12
    assert_same_bits(tmp_path, one_rank / "exact")
