"""`el.Ranker`, held against the command, scikit-learn's metrics, and real searches."""

import gc
import os
import pickle
import signal

import numpy as np
import optuna
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from sklearn.base import clone
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score

import embedloom as el
from embedloom import ranking

QUICK = {"train.epochs": 1, "train.batch_size": 40, "report.page": False}
RAW = [f"{key}={str(value).lower()}" for key, value in QUICK.items()]


def make_log(rows=800, seed=0):
    """The item decides the click, and the shelf the rating. The user and the price are noise."""
    random = np.random.default_rng(seed)
    item, shelf = random.integers(12, size=rows), random.integers(5, size=rows)
    columns = {
        "user_id": [f"u{n}" for n in random.integers(30, size=rows)],
        "item_id": item,
        "shelf": [f"s{n}" for n in shelf],
        "price": random.lognormal(size=rows).round(3),
        "click": (random.random(rows) < np.where(item % 3, 0.15, 0.8)).astype(int),
        "rating": (0.5 * shelf + 2 + random.normal(size=rows)).round(2),
    }
    return pd.DataFrame(columns)


BOTH, BOTH_TEST = make_log(), make_log(400, seed=1)
LOG, TEST = (rows.drop(columns="rating") for rows in (BOTH, BOTH_TEST))


def quick(label=None, **more):
    return el.Ranker(label, QUICK | more, verbose=False)


@pytest.fixture(scope="module")
def ranker():
    return quick().fit(LOG)


def test_every_kind_of_rows_gives_the_commands_model(ranker, tmp_path):
    LOG.to_parquet(tmp_path / "log.parquet")
    TEST.to_csv(tmp_path / "test.csv", index=False)
    ranking.train(str(tmp_path / "log.parquet"), None, tmp_path / "run", overrides=RAW)
    expected = el.Predictor(tmp_path / "run").predict(TEST)
    for rows in pl.from_pandas(LOG), pa.table(LOG), tmp_path / "log.parquet":
        np.testing.assert_allclose(quick().fit(rows).predict(TEST), expected, atol=1e-6)
    for rows in TEST, pl.from_pandas(TEST), pa.table(TEST), [str(tmp_path / "test.csv")]:
        np.testing.assert_allclose(ranker.predict(rows), expected, atol=1e-6)
    assert ranker.evaluate(TEST)["auc"] == pytest.approx(roc_auc_score(TEST.click, expected))
    assert ranker.score(TEST) > 0.75


def test_importance_is_what_shuffling_a_column_costs(ranker):
    found = ranker.importance(TEST)
    assert list(found) == sorted(found, key=found.get, reverse=True)
    assert found.keys() == {"user_id", "item_id", "shelf", "price"}
    order = np.random.RandomState(0).permutation(len(TEST))
    for column, loss in found.items():
        shuffled = ranker.predict(TEST.assign(**{column: TEST[column].to_numpy()[order]}))
        assert loss == pytest.approx(
            ranker.score(TEST) - roc_auc_score(TEST.click, shuffled), abs=1e-4
        )
    assert next(iter(ranker.importance(TEST.sort_values("click"), max_rows=150))) == "item_id"
    with pytest.raises(el.InputError, match="labels differ"):
        ranker.importance(TEST.assign(click=0))


def test_several_labels():
    ranker = quick(["rating", "click"]).fit(BOTH, BOTH_TEST)
    scores = ranker.predict(BOTH_TEST)
    assert list(scores) == ["score_rating", "score_click"]
    expected = r2_score(BOTH_TEST.rating, scores["score_rating"])
    assert ranker.score(BOTH_TEST) == pytest.approx(expected, abs=1e-5)
    assert ranker.metrics_["labels"].keys() == {"rating", "click"}
    tops = {label: next(iter(own)) for label, own in ranker.importance(BOTH_TEST).items()}
    assert tops == {"rating": "shelf", "click": "item_id"}


def test_a_saved_or_pickled_ranker_outlives_its_folder(tmp_path):
    ranker = quick(**{"report.page": True}).fit(LOG)
    expected, folder, page = ranker.predict(TEST), ranker.path_, ranker.report()
    assert "<iframe sandbox" in ranker._repr_html_()
    ranker.save(tmp_path / "model")
    pickled = pickle.dumps(ranker)
    del ranker
    gc.collect()
    assert not folder.exists()
    for other in pickle.loads(pickled), el.Ranker.load(tmp_path / "model"):
        np.testing.assert_allclose(other.predict(TEST), expected, atol=1e-6)
        assert other.score(TEST) == pytest.approx(roc_auc_score(TEST.click, expected))
    assert pickle.loads(pickled).report() == page


def test_side_tables_and_newer_ones():
    items = pd.DataFrame({"item_id": range(12), "kind": ["hit", "flop", "dud"] * 4})
    ranker = quick(**{"data.columns.item_id.kind": "ignore"}).fit(LOG, items=items)
    assert next(iter(ranker.importance(TEST))) == "kind"
    newer = pd.concat([items, pd.DataFrame({"item_id": [99], "kind": ["hit"]})])
    scores = ranker.predict(TEST[:1].assign(item_id=99), items=newer)
    assert scores == pytest.approx(ranker.predict(TEST[:1].assign(item_id=0)))


def test_it_shows_its_columns_and_progress_unless_it_is_told_not_to(capsys):
    el.Ranker(overrides=RAW).fit(LOG)
    shown = capsys.readouterr().err
    assert shown.count("Columns:") == 1
    assert "eval: AUC" in shown
    quick().fit(LOG)
    assert not capsys.readouterr().err


def test_mistakes_get_a_message_and_lose_no_model(ranker):
    with pytest.raises(el.InputError, match="no model yet"):
        quick().predict(TEST)
    with pytest.raises(el.InputError, match=r"did you mean tables\.dim"):
        quick().set_params(tables__dims=8).fit(LOG)
    before = ranker.predict(TEST)
    with pytest.raises(el.InputError):
        ranker.fit(LOG[:0])
    assert np.array_equal(ranker.predict(TEST), before)


class Interrupted(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.features, self.output = features, torch.nn.Linear(features.width, 1)

    def forward(self, batch):
        os.kill(os.getpid(), signal.SIGINT)
        return self.output(self.features.flat(batch))


def test_ctrl_c_is_no_error_that_a_search_would_skip():
    with pytest.raises(KeyboardInterrupt):
        quick(**{"model.name": f"{__name__}:Interrupted"}).fit(LOG)


def test_a_grid_search_over_config_keys(ranker):
    copy = clone(ranker)
    assert copy.get_params() == ranker.get_params()
    assert not hasattr(copy, "path_")
    grid = {"sparse.lr": np.array([0.0, 0.1]), "dense__lr": [0.0001], "model.name": ["dlrm"]}
    search = GridSearchCV(quick(), grid, cv=2, error_score="raise").fit(LOG)
    assert search.best_params_["sparse.lr"] == 0.1
    assert "lr = 0.0001" in (search.best_estimator_.path_ / "config.toml").read_text()
    assert search.score(TEST) == pytest.approx(roc_auc_score(TEST.click, search.predict(TEST)))


@pytest.mark.parametrize(
    ("labels", "scoring", "least"),
    [
        (BOTH.click, "roc_auc", 0.7),
        (2 * BOTH.click.to_numpy() - 1, "neg_log_loss", -0.65),
        (BOTH.rating, "r2", 0.1),
        (BOTH.click.tolist(), None, 0.7),
    ],
)
def test_scikit_learns_scorers_take_x_and_y(labels, scoring, least):
    features = BOTH.drop(columns=["click", "rating"])
    split = [next(KFold(4).split(features))]
    (score,) = cross_val_score(
        quick(), features, labels, scoring=scoring, cv=split, error_score="raise"
    )
    assert score > least


def test_a_study_with_optuna_on_two_threads():
    def objective(trial):
        rate = trial.suggest_categorical("lr", [0.0, 0.1])
        return quick(**{"model.name": "dlrm", "sparse.lr": rate}).fit(LOG, TEST).metrics_["auc"]

    sampler = optuna.samplers.GridSampler({"lr": [0.0, 0.1]})
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for rate in 0.0, 0.1:
        study.enqueue_trial({"lr": rate})
    study.optimize(objective, n_trials=2, n_jobs=2)
    assert study.best_params == {"lr": 0.1}
    assert study.best_value > 0.75


def test_arrays_frames_of_labels_and_lists_of_dicts_are_rows_too(ranker):
    inputs, test = LOG.drop(columns="click"), TEST.drop(columns="click")
    wanted = ranker.predict(TEST)
    assert np.array_equal(ranker.predict(test.to_dict("records")), wanted)
    assert np.array_equal(ranker.predict(test.to_numpy()), wanted)
    assert np.array_equal(quick().fit(inputs, LOG[["click"]]).predict(test), wanted)
    both = quick().fit(inputs, BOTH[["click", "rating"]])
    assert both.schema_.labels == ("click", "rating")
    assert both.score(test, BOTH_TEST[["rating", "click"]]) > 0.7

    x = np.random.default_rng(0).normal(size=(800, 3))
    y = (x[:, 1] + x[:, 2] > 0).astype(int)
    plain = quick().fit(x[:600], y[:600])
    assert plain.score(x[600:], y[600:]) == pytest.approx(
        roc_auc_score(y[600:], plain.predict(x[600:])), abs=0.01
    )
    assert plain.score(x[600:], y[600:]) > 0.8
    with pytest.raises(el.InputError, match="has 2 column"):
        plain.predict(x[:, :2])
