import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

from embedloom.errors import InputError
from embedloom.models.metrics import BinaryMetrics


def sample(rows, centre=0.0, spread=1.0, seed=0):
    random = np.random.default_rng(seed)
    signal = random.normal(size=rows)
    labels = (random.logistic(size=rows) < signal - 1).astype(np.float32)
    return (centre + spread * signal).astype(np.float32), labels


def measured(*columns, piece=10_000, grouped=False):
    metrics = BinaryMetrics(grouped=grouped)
    for start in range(0, len(columns[0]), piece):
        metrics.add(*(column[start : start + piece] for column in columns))
    return metrics


def test_weighted_metrics_match_scikit_learn():
    logits, labels = sample(5000)
    weights = np.random.default_rng(1).random(5000).astype(np.float32)
    result = measured(logits, labels, weights, piece=777).compute()

    scores, weights = 1 / (1 + np.exp(-logits.astype(float))), weights.astype(float)
    rate = np.average(labels, weights=weights)
    loss = log_loss(labels, scores, sample_weight=weights)
    assert result == pytest.approx(
        {
            "auc": roc_auc_score(labels, logits, sample_weight=weights),
            "rows": 5000,
            "base_rate": np.average(labels, weights=weights),
            "logloss": loss,
            "calibration": np.average(scores, weights=weights) / rate,
            "normalized_entropy": loss
            / log_loss(labels, np.full(5000, rate), sample_weight=weights),
        }
    )


@given(
    st.lists(st.tuples(st.floats(width=32, allow_nan=False, allow_infinity=False), st.booleans()))
)
def test_auc_is_exact_for_any_scores(rows):
    logits, labels = np.array([*rows, (0.0, True), (-0.0, False)], np.float32).T
    ranks = np.unique(logits, return_inverse=True)[1]
    assert measured(logits, labels, piece=3).compute()["auc"] == pytest.approx(
        roc_auc_score(labels, ranks)
    )


@pytest.mark.parametrize(("centre", "spread"), [(0, 3), (-7, 1e-3)])
def test_auc_stays_close_in_bounded_memory(centre, spread):
    logits, labels = sample(2_000_000, centre, spread)
    metrics = measured(logits, labels)
    assert metrics.compute()["auc"] == pytest.approx(roc_auc_score(labels, logits), abs=1e-6)
    assert len(pickle.dumps(metrics)) < 11e6  # the rows would take 40e6


def test_merged_parts_give_the_same_bits_as_the_whole(monkeypatch):
    monkeypatch.setattr("embedloom.models.metrics._MAX_BINS", 500)
    monkeypatch.setattr("embedloom.models.metrics._MAX_GROUPED_ROWS", 1000)
    columns = (*sample(9000), np.ones(9000), np.arange(9000) % 301)
    merged = BinaryMetrics(grouped=True)
    for start, stop in [(8900, 9000), (0, 0), (0, 8000), (8000, 8900)]:
        merged.merge(measured(*(c[start:stop] for c in columns), piece=100, grouped=True))
    assert merged.compute() == measured(*columns, piece=100, grouped=True).compute()


def test_grouped_auc_is_the_mean_over_groups_with_both_labels(monkeypatch):
    logits, labels = sample(3000)
    logits = logits.round(1)
    groups = np.random.default_rng(2).zipf(1.2, 3000) % 400 - 200
    masks = [groups == group for group in np.unique(groups)]
    masks = [mask for mask in masks if 0 < labels[mask].mean() < 1]
    expected = np.average(
        [roc_auc_score(labels[mask], logits[mask]) for mask in masks],
        weights=[mask.sum() for mask in masks],
    )
    columns = (logits, labels, np.ones(3000), groups)
    assert measured(*columns, grouped=True).compute()["grouped_auc"] == pytest.approx(expected)

    monkeypatch.setattr("embedloom.models.metrics._MAX_GROUPED_ROWS", 2000)
    sampled = measured(*columns, grouped=True).compute()["grouped_auc"]
    assert 0 < abs(sampled - expected) < 0.05


def test_what_the_rows_do_not_define_is_none():
    result = measured(np.zeros(3, np.float32), np.zeros(3, np.float32)).compute()
    assert result == {
        "base_rate": 0,
        "auc": None,
        "logloss": pytest.approx(np.log(2)),
        "calibration": None,
        "normalized_entropy": None,
        "rows": 3,
    }


def test_a_score_that_is_not_finite_is_refused():
    with pytest.raises(InputError, match="not finite"):
        measured(np.array([np.nan], np.float32), np.zeros(1))
