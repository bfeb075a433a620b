"""A daily run refuses rows that it has learned from, and takes rows that only look like them."""

import json

import numpy as np
import pandas as pd
import pytest

import embedloom as el
from embedloom import ranking
from embedloom.data import Dataset, infer_schema
from embedloom.ranking.learned_rows import with_new_rows
from tests.processes import commands, on_ranks

QUICK = ["tables.dim=4", "train.epochs=1", "train.batch_size=200", "report.page=false"]


def day(number, rows=1000, users=300, items=40, clock=None):
    random = np.random.default_rng(number)
    user, item = random.integers(users, size=rows), random.integers(items, size=rows)
    click = random.random(rows) < np.where(item % 3, 0.15, 0.8)
    log = pd.DataFrame({"user_id": user, "item_id": item, "click": click.astype(int)})
    if clock is not None:
        log["timestamp"] = 1_700_006_400 + clock(number, random.integers(86_400, size=rows))
    return log


def seconds(number, within):
    return 86_400 * number + within


def learn(*days):
    schema, record = infer_schema(days[0]), {}
    for step, rows in enumerate(days):
        record = with_new_rows(record, Dataset(rows, schema), step)


def test_overlap_is_refused_in_any_format_and_on_any_ranks(command, tmp_path):
    days = [day(number, clock=seconds) for number in range(3)]
    days[0].to_csv(tmp_path / "0.csv.gz", index=False)
    sets = [word for one in QUICK for word in ("--set", one)]
    daily = ["train", "--json", *sets, "--resume", "--new-data", "--train"]
    run, other = tmp_path / "run", tmp_path / "other"
    command(*daily, tmp_path / "0.csv.gz", "--out", other)
    on_ranks(2, commands, [*daily, tmp_path / "0.csv.gz", "--out", run]).succeeded()
    one, two = (json.loads((own / "files.json").read_text())["rows"] for own in (other, run))
    assert one == two

    more = {"resume": True, "new_data": True}
    ranking.train(days[1], None, run, **more)
    ranking.train(days[1], None, run, **more)  # as after a crash
    window = pd.concat([days[0][:500], days[2]]).sample(frac=1, random_state=0)
    window.assign(colour=window.item_id % 2).to_parquet(tmp_path / "window.parquet", index=False)
    assert "repeats about 50%" in command(
        *daily, tmp_path / "window.parquet", "--out", run, status=2
    )
    with pytest.raises(el.InputError, match="overlaps"):
        ranking.train(pd.concat(days[1:]), None, run, **more)
    ranking.train(days[2], None, run, **more)


@pytest.mark.parametrize("users", [2, 30, 300, 3000, 100_000])
@pytest.mark.parametrize("clock", [None, lambda number, within: 86_400 * (number // 4)])
def test_rows_that_repeat_by_chance_are_new(users, clock):
    sizes = [3000, 100, 20_000, 3000, 500, 8000]
    days = [day(number, rows, users, clock=clock) for number, rows in enumerate(sizes)]
    learn(*days)
    learn(*(rows.drop_duplicates(["user_id", "item_id"]) for rows in days))


def test_overlap_is_found_without_a_clock_and_in_more_rows_than_are_sampled():
    first, second = day(0), day(1)
    with pytest.raises(el.InputError, match="overlaps"):
        learn(first, pd.concat([second, first[500:]]))
    first, second = (day(number, 600_000, users=10**6) for number in range(2))
    with pytest.raises(el.InputError, match="overlaps"):
        learn(first, pd.concat([second, first[-60_000:]]))
