"""A daily run gains and loses columns, and keeps what it has learned."""

import numpy as np
import pandas as pd
import pytest

import embedloom as el
from tests.cli.runs import OWN_MODEL
from tests.processes import commands, on_ranks

FROZEN = "dense.lr=0", "sparse.lr=0"


def day(seed, rows=1500):
    """The item, the price and the colour matter. A history and noise sort among them by name."""
    random = np.random.default_rng(seed)
    item, colour, price = (
        random.integers(12, size=rows),
        random.integers(4, size=rows),
        random.normal(size=rows),
    )
    logits = np.where(item % 3, -1.0, 1.0) + price + np.where(colour % 2, -1.2, 1.2)
    return pd.DataFrame(
        {
            "label": (random.random(rows) < 1 / (1 + np.exp(-logits))).astype(int),
            "item_id": [f"i{i}" for i in item],
            "price": price.round(3),
            "colour": [f"c{i}" for i in colour],
            "age": random.normal(size=rows).round(3),
            "city": [f"t{i}" for i in random.integers(5, size=rows)],
            "seen": ["|".join(f"i{i}" for i in random.integers(12, size=3)) for _ in range(rows)],
        }
    )


@pytest.fixture
def line(tmp_path):
    def arguments(rows, *settings):
        rows.to_csv(tmp_path / "day.csv", index=False)
        sets = [
            word
            for own in ("tables.dim=4", "train.epochs=1", "report.page=false", *settings)
            for word in ("--set", own)
        ]
        files = ["--train", tmp_path / "day.csv", "--out", tmp_path / "run"]
        return ["train", "--json", *files, *sets, "--resume", "--new-data"]

    return arguments


def test_a_new_column_is_learned_and_a_lost_one_is_not_asked_for(command, line, tmp_path):
    base, crosses = ["label", "item_id", "price"], 'model.crosses=[["city", "item_id"]]'
    before = command(*line(day(0)[[*base, "city"]], crosses, "tables.by_name.city.max_keys=9"))
    (result,) = on_ranks(2, commands, line(day(1)[[*base, "colour"]])).succeeded().results()
    assert result["auc"] > before["auc"] + 0.03
    test = day(9)[["item_id", "price", "colour"]]
    scores = el.Predictor(tmp_path / "run").predict(test)
    assert command(*line(day(1)[[*base, "colour"]]))["rows_per_second"] == 0

    broken = day(2)[[*base, "age"]].assign(label=0)
    assert "one class" in command(*line(broken), status=2)
    np.testing.assert_array_equal(el.Predictor(tmp_path / "run").predict(test), scores)
    assert command(*line(day(3)[[*base, "colour", "city"]]))["auc"] > before["auc"] + 0.03
    command(*line(day(4)[[*base, "colour", "city"]], "data.columns.colour.kind=ignore"))
    assert el.Predictor(tmp_path / "run").predict(day(9)[["item_id", "price", "city"]]).std() > 0.1


@pytest.mark.parametrize("model", ["loom", "dlrm", "dcn", "ple"])
def test_each_weight_follows_its_column(command, line, tmp_path, model):
    """At a rate of 0 the scores stay, although the columns' places change."""
    settings = [f"model.name={model}", "train.checkpoint_deltas=2"]
    settings += ["model.cross_rank=4"] if model == "dcn" else []
    base, test = ["label", "item_id", "price", "colour"], day(9, 300)
    command(*line(day(0)[base], *settings))
    before = el.Predictor(tmp_path / "run").predict(test)
    assert before.std() > 0.1
    command(*line(day(1, 150), *FROZEN))
    assert "New columns" in command.stderr
    assert np.abs(el.Predictor(tmp_path / "run").predict(test) - before).mean() < 0.02
    command(*line(day(2, 150)[[*base, "age"]].rename(columns={"age": "weight_kg"})))
    test = test.rename(columns={"age": "weight_kg"})
    assert np.abs(el.Predictor(tmp_path / "run").predict(test) - before).mean() < 0.02


def test_a_class_of_ones_own_follows_too_and_kept_columns_keep_their_kind(command, line):
    base = ["label", "item_id", "price"]
    command(*line(day(0)[base], OWN_MODEL))
    changed = line(day(1)[[*base, "colour"]], OWN_MODEL, "data.columns.price.kind=id")
    assert "data.columns.price.kind cannot change" in command(*changed, status=2)
    command(*line(day(1)[[*base, "colour"]], OWN_MODEL))
    assert "afresh" not in command.stderr
    same_files = line(day(1)[[*base, "colour"]], OWN_MODEL, "data.columns.colour.kind=ignore")
    assert "together with its training files" in command(*same_files, status=2)
