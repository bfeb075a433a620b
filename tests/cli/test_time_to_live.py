"""`embedloom train` with `ttl_seconds`, default shuffling and a stray date."""

import pandas as pd
import pytest

import embedloom as el
from tests import processes
from tests.cli.runs import assert_same_bits
from tests.tables.test_time_to_live import TTL, YEAR_2100, make_log, recent

USERS, TIMES = make_log(rows=2000)
EXPECTED = set(el.to_keys(list(recent(USERS, TIMES))).tolist())


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    path = tmp_path_factory.mktemp("timed") / "log.csv"
    rows = pd.DataFrame({"label": TIMES % 2, "user_id": USERS, "at": TIMES})
    rows.loc[len(rows) - 20, "at"] = YEAR_2100
    rows.to_csv(path, index=False)

    def make(out, *settings):
        sets = ["data.time=at", f"tables.ttl_seconds={TTL}", *settings]
        files = ["--train", str(path), "--eval", str(path), "--out", str(out)]
        return ["train", *files, *(f"--set={setting}" for setting in sets)]

    return make


def users_in(run):
    return set(el.read_table(run, "user_id")[0].tolist())


@pytest.mark.parametrize("settings", [[], ["data.shuffle=false"]])
def test_only_recent_users_stay(command, arguments, tmp_path, settings):
    command(*arguments(tmp_path, *settings))
    assert users_in(tmp_path) == EXPECTED


def test_a_resumed_run_keeps_the_same_users(command, arguments, tmp_path):
    command(*arguments(tmp_path, "train.batch_size=256", "train.steps=3"))
    command(*arguments(tmp_path, "train.steps=8"), "--resume")
    assert users_in(tmp_path) == EXPECTED


def test_several_ranks_keep_the_same_users(command, arguments, tmp_path):
    exact = "deterministic=true", "train.slices=4"
    command(*arguments(tmp_path / "one", *exact))
    runs = arguments(tmp_path / "plain"), arguments(tmp_path / "exact", *exact)
    ended = processes.on_ranks(2, processes.commands, *runs)
    assert ended.statuses == [0, 0], ended.err
    assert users_in(tmp_path / "plain") == users_in(tmp_path / "exact") == EXPECTED
    assert_same_bits(tmp_path / "exact", tmp_path / "one")
