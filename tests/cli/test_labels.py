"""Labels, histories and vectors, from a file to its scores, against the rates that made them."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import embedloom as el
from embedloom import ranking
from embedloom.ranking.trained import read_schema
from embedloom.training.run_folder import RunFolder
from tests import processes
from tests.cli.runs import assert_same_bits

LABELS = ["click", "buy", "spend", "rating"]


def shop(rows, seed):
    """Return a log, and each label's expected value in each of its rows."""
    random = np.random.default_rng(seed)
    item = random.integers(12, size=rows)
    click_rate, buy_share, price = (
        0.2 + 0.3 * (item % 3),
        0.2 + 0.5 * (item % 2),
        20 + item // 6 * 80,
    )
    click = random.random(rows) < click_rate
    buy = click & (random.random(rows) < buy_share)
    stars = 2 + item / 6
    log = {
        "item_id": item,
        "click": click.astype(int),
        "buy": buy.astype(int),
        "spend": buy * price * random.gamma(4, 1 / 4, rows).round(2),
        "rating": np.where(random.random(rows) < 0.3, (stars + random.normal(size=rows)), np.nan),
        "share": random.integers(1, 4, rows),
    }
    rates = [click_rate, click_rate * buy_share, click_rate * buy_share * price, stars]
    return pd.DataFrame(log), pd.DataFrame(dict(zip(LABELS, rates, strict=True)))


@pytest.fixture(scope="module")
def shop_logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    shop(8000, 0)[0].to_csv(folder / "train.csv", index=False)
    shop(500, 1)[0].to_csv(folder / "test.csv", index=False)
    return folder


def arguments(logs, out, *settings):
    settings = [f"data.label={','.join(LABELS)}", "data.weight=share", *settings]
    files = ["--train", logs / "train.csv", "--eval", logs / "test.csv", "--out", out]
    return ["train", "--json", *map(str, files), *(f"--set={setting}" for setting in settings)]


@pytest.mark.parametrize("model", [None, "ple", "esmm"])
def test_one_model_scores_clicks_purchases_spends_and_ratings(command, shop_logs, tmp_path, model):
    run, data = tmp_path / "run", shop_logs / "test.csv"
    settings = [
        "train.epochs=1",
        "train.batch_size=64",
        *([f"model.name={model}"] if model else []),
    ]
    result = command(*arguments(shop_logs, run, *settings))
    command("export", run, "--out", tmp_path / "export")
    command("predict", tmp_path / "export", "--data", data, "--out", tmp_path / "scores.parquet")
    scores, (log, truth) = pd.read_parquet(tmp_path / "scores.parquet"), shop(500, 1)

    assert list(scores) == [f"score_{label}" for label in LABELS]
    assert list(result["labels"]) == LABELS
    assert result["auc"] == result["labels"]["click"]["auc"]
    for label, reported in result["labels"].items():
        own, known = scores[f"score_{label}"], log[label].notna()
        assert metrics.r2_score(truth[label], own) > 0.9, label
        assert reported["rows"] == known.sum()
        name = "auc" if label in ("click", "buy") else "rmse"
        oracle = metrics.roc_auc_score if name == "auc" else metrics.root_mean_squared_error
        expected = oracle(log[label][known], own[known], sample_weight=log.share[known])
        assert reported[name] == pytest.approx(expected, rel=1e-3)
    in_python = el.Predictor(tmp_path / "export").predict(log[["item_id"]])
    pd.testing.assert_frame_equal(pd.DataFrame(in_python), scores)


def viewings(rows, seed, items):
    """A click is likely if the item is among the last viewed, or its vector points one way."""
    random = np.random.default_rng(seed)
    vectors = np.random.default_rng(0).normal(size=(4000, 24)).astype(np.float32)
    seen = [random.choice(items, random.integers(6)) for _ in range(rows)]
    again = np.array([len(own) > 0 for own in seen]) & (random.random(rows) < 0.3)
    item = [own[-1] if a else random.choice(items) for own, a in zip(seen, again, strict=True)]
    logit = 3 * again + vectors[item, :4].sum(axis=1) - 1
    log = {"item_id": item, "viewed": seen, "title_embedding": list(vectors[item])}
    log |= {"click": random.logistic(size=rows) < logit, "stars": random.integers(1, 6, rows)}
    return pd.DataFrame(log), logit


def test_histories_and_vectors_are_found_and_score_items_that_were_never_seen(tmp_path):
    (train, _), (test, logit) = viewings(4000, 1, range(2000)), viewings(1000, 2, range(2000, 4000))
    overrides = ["data.label=click", "model.name=din", "train.epochs=1"]
    result = ranking.train(train, test, tmp_path / "run", overrides=overrides)
    assert result["auc"] > metrics.roc_auc_score(test.click, logit) - 0.03


def test_histories_and_labels_give_the_same_bits_on_any_number_of_ranks(command, tmp_path):
    viewings(301, 1, range(30))[0].to_parquet(log := tmp_path / "log.parquet")
    settings = ["data.label=click,stars", "model.name=mmoe", "train.epochs=1", "deterministic=true"]
    settings += ["train.batch_size=60"]  # The last batch leaves a rank with no row.
    start = ["train", f"--train={log}", f"--eval={log}", *(f"--set={own}" for own in settings)]
    command(*start, "--out", tmp_path / "one")
    processes.on_ranks(2, processes.commands, [*start, f"--out={tmp_path}/two"]).succeeded()
    assert read_schema(RunFolder(tmp_path / "two")).histories == {"viewed": "item_id"}
    assert_same_bits(tmp_path / "two", tmp_path / "one")
