"""Columns that give the label away are found from their values, whatever their names."""

import numpy as np
import pytest

from embedloom import InputError
from embedloom.data import DataConfig, infer_schema
from tests.data.support import delimited

N = 3000
RANDOM = np.random.default_rng(0)
USER, ITEM = RANDOM.integers(200, size=N), RANDOM.integers(300, size=N)
CLICK = (RANDOM.random(N) < 0.3).astype(int)
CHANCE = RANDOM.random(N)
RARE = (np.arange(N) % 200 == 7) * 1


def infer(label=CLICK, settings=None, **columns):
    rows = {"user_id": USER, "item_id": ITEM, "label": label, **columns}
    return {c.name: c for c in infer_schema(rows, DataConfig(columns=settings or {})).columns}


def where(mask, values, otherwise=None):
    return [value if chosen else otherwise for chosen, value in zip(mask, values, strict=True)]


def index_of_each_class():
    index = np.empty(N, int)
    for value in (0, 1):
        index[value == CLICK] = RANDOM.permutation((value == CLICK).sum())
    return index


LEAKS = {
    "the complement": 1 - CLICK,
    "a copy in words": np.where(CLICK, "tapped", "skipped").tolist(),
    "a later step": CLICK * (CHANCE < 0.2),
    "a spend": CLICK * (CHANCE < 0.1) * RANDOM.lognormal(3, 1, N),
    "a dwell time that is -1 without a click": np.where(CLICK, RANDOM.integers(9000, size=N), -1),
    "a time that only a skip has": where(1 - CLICK, RANDOM.random(N)),
    "an id that only a click has": where(CLICK, [f"page{i % 40}" for i in range(N)]),
    "a list that only a click has": where(CLICK, [[i % 7, 9] for i in range(N)], []),
    "a shuffled index": RANDOM.permutation(N),
    "an index for each class": index_of_each_class(),
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_is_left_out_and_its_line_says_how_to_bring_it_back(name):
    column = infer(x=LEAKS[name])["x"]
    assert column.kind == "ignore"
    kind = column.reason.partition("set data.columns.x.kind=")[2]
    assert infer(x=LEAKS[name], settings={"x": {"kind": kind}})["x"].kind == kind


UNCLEAR = {
    "a play time": (CLICK, RANDOM.lognormal(7 + 3 * CLICK, 1).round()),
    "a later step, with a few exceptions": (CLICK, (np.where(CLICK, 0.5, 0.01) > CHANCE) * 1),
    "a play time, with 15 positives": (RARE, CHANCE + 2 * RARE),
    "an earlier step": (CLICK * (CHANCE < 0.3), CLICK),
    "a rating's twin": (CHANCE * 4 + 1, CHANCE * 100 + RANDOM.random(N)),
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_an_unclear_column_stops_the_run_with_both_answers(name):
    label, values = UNCLEAR[name]
    with pytest.raises(InputError, match=r"'x' .*x\.kind=ignore.*x\.kind=number$") as caught:
        infer(label, x=values)
    assert "skip_bad_rows" not in str(caught.value)
    for kind in ("ignore", "number"):
        assert infer(label, x=values, settings={"x": {"kind": kind}})["x"].kind == kind


FAIR = {
    "an id that decides": (CLICK, [f"s{2 * (i % 9) + y}" for i, y in enumerate(CLICK)]),
    "codes that decide": (CLICK, 5000 + 2 * RANDOM.integers(15, size=N) + CLICK),
    "two padded ids that decide": (CLICK, [f"00{y + 1}" for y in CLICK]),
    "a strong feature": (CLICK, CLICK * 1.5 + RANDOM.normal(size=N)),
    "a strong feature, with 15 positives": (RARE, np.where(RARE, 0.94 + CHANCE / 20, CHANCE)),
    "a rare flag that goes with clicks": (CLICK, (np.where(CLICK, 0.08, 0.01) > CHANCE) * 1),
    "a flag that chance set only on clicks": (CLICK, CLICK * (CHANCE < 0.005)),
    "a price that is the item's own": ((ITEM < 90) * 1, ITEM * 1.5),
    "a place in a list of results": (CLICK, np.arange(N) % 30),
}


@pytest.mark.parametrize("name", FAIR)
def test_a_fair_column_stays(name):
    label, values = FAIR[name]
    assert infer(label, x=values)["x"].kind != "ignore"


def test_lesser_outcomes_stay_out_once_the_user_has_answered():
    play = RANDOM.lognormal(7 + 3 * CLICK, 1).round()
    columns = {"play": play, "like": (np.where(CLICK, 0.08, 0.01) > CHANCE) * 1}
    with pytest.raises(InputError, match="Also left out: 'like'"):
        infer(**columns)
    assert infer(**columns, settings={"play": {"kind": "ignore"}})["like"].kind == "ignore"


@pytest.mark.parametrize("negatives", [90_000, 1_200_000])
def test_a_leak_is_found_in_a_log_that_is_sorted_by_label(negatives, save):
    text = "label,item_id,x\n" + "0,1,0\n0,2,0\n" * (negatives // 2) + "1,1,0\n1,2,5\n" * 50_000
    label, item, leak = infer_schema(save(text)).columns
    assert (item.kind, leak.kind) == ("id", "ignore")
    assert label.label.mean == pytest.approx(100_000 / (100_000 + negatives), abs=0.02)


@pytest.mark.parametrize("header", ["", "Unnamed: 0", "__index_level_0__"])
def test_an_index_without_a_name_is_left_out_even_if_it_repeats(header, save):
    rows = [{header: i * 7 % 50, "label": CLICK[i], "item_id": ITEM[i]} for i in range(200)]
    assert infer_schema(save(delimited(rows))).columns[0].reason == "a row number"


def test_no_outcome_of_kuairand_is_a_feature(real_data):
    path = real_data / "kuairand/as-logged.parquet"
    with pytest.raises(InputError, match="'play_time_ms' nearly decides the label 'is_click'"):
        infer_schema(path, DataConfig(label="is_click"))
    config = DataConfig(label="is_click", columns={"play_time_ms": {"kind": "ignore"}})
    used = {c.name for c in infer_schema(path, config).of_kind("id", "number", "time")}
    assert used == {"user_id", "video_id", "time_ms", "hourmin", "duration_ms", "is_rand", "tab"}
