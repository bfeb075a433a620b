"""The tables' options, deltas and recordings, as a run's config sets them."""

import pandas as pd
import pytest
import torch

import embedloom as el
from embedloom import checkpoint
from tests.cli.runs import ROWS, assert_same_bits, records, saved_steps, table_figures, write_log

IN_ORDER = "data.shuffle=false"


def users_with_rows(run):
    return set(el.read_table(run, "user_id")[0].tolist())


def keys_of(users):
    return set(el.to_keys(list(users)).tolist())


@pytest.fixture(scope="module")
def rows(logs):
    return pd.read_csv(logs / "train.csv")


def test_admission_counts_shows_and_clicks(train, rows, tmp_path):
    train(tmp_path, "tables.admit_after=16", "tables.click_weight=2")
    counts = (1 + 2 * rows.label).groupby(rows.user_id).sum()
    admitted = counts.index[counts >= 16]
    assert 0 < len(admitted) < len(counts)
    assert users_with_rows(tmp_path) == keys_of(admitted)
    assert table_figures(tmp_path, "admitted")["user_id"] == len(admitted)
    assert table_figures(tmp_path, "waiting")["user_id"] == len(counts) - len(admitted)


def test_a_limit_can_name_its_tables(train, rows, tmp_path):
    train(tmp_path, "tables.by_name.*_id.max_keys=9", "tables.by_name.item_id.max_keys=4")
    keys = table_figures(tmp_path, "keys")
    assert (keys["user_id"], keys["item_id"], keys["tags"]) == (9, 4, 6)
    admitted, evicted = (table_figures(tmp_path, name) for name in ("admitted", "evicted"))
    assert {name: admitted[name] - evicted[name] for name in keys} == keys


def test_statistics_follow_the_data_and_survive_a_resume(train, rows, tmp_path):
    train(tmp_path, IN_ORDER, "tables.ttl_steps=2", "train.steps=3")
    train(tmp_path, "train.steps=6", flags=["--resume"])
    batches = [rows.user_id[start : start + 60] for start in range(0, ROWS, 60)]
    hits = sum(
        batch.isin(pd.concat(batches[max(0, step - 2) : step])).sum()
        for step, batch in enumerate(batches)
        if step
    )
    assert table_figures(tmp_path, "hit_rate")["user_id"] == pytest.approx(hits / ROWS)
    assert users_with_rows(tmp_path) == keys_of(pd.concat(batches[-2:]))


def test_keys_expire_by_the_datas_own_clock(command, rows, tmp_path):
    timed = tmp_path / "timed.csv"
    rows.assign(at=pd.date_range("2024-03-01", periods=ROWS, freq="min")).to_csv(timed, index=False)
    settings = ["data.time=at", "tables.ttl_seconds=1800", "train.batch_size=7", IN_ORDER]
    sets = [f"--set={setting}" for setting in settings]
    command("train", "--train", timed, "--eval", timed, "--out", tmp_path / "run", *sets)
    assert users_with_rows(tmp_path / "run") == keys_of(rows.user_id[-30:])


def test_a_fallback_row_is_trained_and_is_no_key(train, tmp_path):
    result = train(tmp_path, "tables.admit_after=12", "tables.by_name.user_id.fallback=true")
    keys = table_figures(tmp_path, "keys")
    assert list(keys) == ["item_id", "user_id", "price", "tags"]
    assert result["keys"] == sum(keys.values())
    assert el.read_table(tmp_path, "user_id.fallback")[1].abs().min() > 0


def test_rows_on_disk_give_the_same_bits(train, tmp_path):
    data = write_log(tmp_path / "many.csv", rows=3000, users=2000)
    settings = ["tables.dim=64", "data.columns.user_id.kind=id"]
    train(tmp_path / "memory", *settings, data=data)
    settings += [f"tables.disk_folder={tmp_path / 'spill'}", "tables.memory_budget=200000"]
    train(tmp_path / "disk", *settings, data=data)
    assert table_figures(tmp_path / "disk", "disk_bytes")["user_id"] > 0
    assert_same_bits(tmp_path / "disk", tmp_path / "memory")


def test_limits_may_change_on_resume(train, tmp_path):
    train(tmp_path)
    changed = ["train.epochs=2", "tables.by_name.user_id.max_keys=5", "tables.dtype=fp16"]
    train(tmp_path, *changed, flags=["--resume"])
    keys, weights = el.read_table(tmp_path, "user_id")
    assert len(keys) == 5
    assert torch.equal(weights.float(), weights.half().float())


def test_a_full_table_can_stop_the_run(train, tmp_path):
    message = train(tmp_path, "tables.max_keys=20", "tables.when_full=error", status=2)
    assert "'user_id'" in message.splitlines()[-1]


def test_a_run_goes_on_from_a_delta(train, tmp_path):
    settings = ["tables.max_keys=20", "train.checkpoint_every=1", "train.log_every=1"]
    run, plain = tmp_path / "run", tmp_path / "plain"
    train(plain, *settings, "train.steps=5")
    train(plain, "train.steps=7", flags=["--resume"])
    train(run, *settings, "train.steps=5", "train.checkpoint_deltas=2", "train.keep_best=false")
    assert saved_steps(run) == [4, 5]
    train(run, "train.steps=7", flags=["--resume"])
    assert saved_steps(run) == [4, 5, 6, 7]  # 6 is kept, and needs the two before it
    checkpoint.verify(run / "checkpoints/step-00000006")
    assert_same_bits(run, plain)


def test_recorded_runs_can_be_compared(train, command, tmp_path):
    settings = ["tables.admit_after=2", "train.log_every=1"]
    train(tmp_path / "plain", *settings)
    train(tmp_path / "golden", *settings, "record.steps=2-3")
    assert_same_bits(tmp_path / "golden", tmp_path / "plain")
    train(tmp_path / "sliced", *settings, "record.steps=[2,3]", "deterministic=true")
    assert command("compare", tmp_path / "sliced", tmp_path / "golden", "--json")["equal"]
    assert records(tmp_path / "golden", "tables", "step") == [(6,)]
