"""Each kind of head: its loss, its metrics, and when it finds fault with a model."""

import re

import numpy as np
import pytest
import torch
from sklearn import metrics as oracle

from embedloom.data import Batch, Column, DataConfig, Label, Schema
from embedloom.errors import InputError
from embedloom.models.heads import build_heads, priors, targets
from embedloom.ranking import RankingConfig
from embedloom.ranking.task import RankingTask

ROWS = 40_000
RANDOM = np.random.default_rng(0)
CLICK = RANDOM.random(ROWS) < 0.3
LABELS = {
    "click": CLICK,
    "buy": CLICK & (RANDOM.random(ROWS) < 0.3),
    "rating": np.where(RANDOM.random(ROWS) < 0.5, 2 * CLICK + RANDOM.integers(1, 4, ROWS), np.nan),
    "spend": CLICK * RANDOM.lognormal(8, 0.5, ROWS) * RANDOM.choice([1] * 19 + [-1], ROWS),
}
KINDS = {"click": "binary", "buy": "binary", "rating": "regression", "spend": "tweedie"}
WEIGHTS = RANDOM.uniform(0, 2, ROWS).astype(np.float32)


def schema_of(*names):
    def label(name):
        mean, deviation = np.nanmean(LABELS[name]), np.nanstd(LABELS[name])
        fields = {"position": names.index(name), "mean": mean, "deviation": deviation}
        return Label(kind=KINDS[name], empty="unknown", **fields)

    labels = [Column(name=name, kind="label", label=label(name)) for name in names]
    return Schema(columns=(*labels, Column(name="item", kind="id")))


def batch_of(schema, **columns):
    labels = np.stack([columns.get(name, LABELS[name]) for name in schema.labels], axis=1)
    return Batch(
        torch.empty(ROWS, 0),
        torch.zeros(ROWS, 1, dtype=torch.int64),
        labels=torch.tensor(labels, dtype=torch.float32).squeeze(1),
        weights=torch.tensor(WEIGHTS),
        names=schema.batch_names,
    )


def measure(head, output, batch, parts=1):
    total = head.new_metrics()
    for rows in np.array_split(np.arange(ROWS), parts):
        own = head.new_metrics()
        head.update_metrics(own, torch.tensor(output[rows], dtype=torch.float32), batch.take(rows))
        total.merge(own)
    return total.compute()


@pytest.mark.parametrize("kept", [1, 0.25])
@pytest.mark.parametrize("first", ["click", "buy", "spend"])
def test_each_loss_is_least_at_the_labels_mean_also_after_downsampling(first, kept):
    schema = schema_of(first, *(name for name in LABELS if name != first))
    chosen = (LABELS[first] != 0) | (np.random.default_rng(1).random(ROWS) < kept)
    batch = batch_of(schema).take(np.flatnonzero(chosen))
    for head in build_heads(schema, DataConfig(keep_negatives=kept)):
        output = torch.zeros(1, requires_grad=True)
        optimizer = torch.optim.Rprop([output], lr=0.3)
        for _ in range(40):
            optimizer.zero_grad()
            head.loss(output.expand(len(batch)), batch).backward()
            optimizer.step()
        known = ~np.isnan(LABELS[head.label])
        mean = np.average(LABELS[head.label][known], weights=WEIGHTS[known])
        assert head.predict(output.detach()) == pytest.approx(mean, rel=1e-3 if kept == 1 else 0.03)


def test_no_labels_gradient_swamps_another_and_weights_scale_them():
    schema = schema_of(*LABELS)
    batch, sizes = batch_of(schema), []
    for config in DataConfig(), DataConfig(labels={"SPEND": {"weight": 3}}):
        outputs = priors(schema.label_columns).repeat(ROWS, 1).requires_grad_()
        heads = build_heads(schema, config)
        sum(h.loss(own, batch) for h, own in zip(heads, outputs.T, strict=True)).backward()
        sizes.append(outputs.grad.std(0))
    assert sizes[0].max() < 3 * sizes[0].min()
    torch.testing.assert_close(sizes[1] / sizes[0], torch.tensor([1.0, 1, 1, 3]))
    assert not outputs.grad[np.isnan(LABELS["rating"]), 2].any()


def test_the_loss_of_an_amount_is_tweedies_deviance():
    schema, spend = schema_of("spend"), np.abs(LABELS["spend"])
    (head,), output = build_heads(schema, DataConfig()), torch.linspace(-2, 2, ROWS)
    mean, deviation = head.meaning.mean, head.meaning.deviation
    deviance = oracle.mean_tweedie_deviance(
        spend, head.predict(output), sample_weight=WEIGHTS, power=1.5
    )
    loss = head.loss(output, batch_of(schema, spend=spend)) / WEIGHTS.sum()
    assert loss.item() == pytest.approx(deviance / 2 / (deviation**2 / mean**1.5), rel=1e-4)


@pytest.mark.parametrize("name", ["rating", "spend"])
def test_metrics_of_a_quantity_match_scikit_learns(name):
    schema, output = schema_of(name), CLICK - np.random.default_rng(2).random(ROWS)
    (head,), known = build_heads(schema, DataConfig()), ~np.isnan(LABELS[name])
    found = measure(head, output, batch_of(schema), parts=3)
    labels, scores = LABELS[name][known], head.predict(torch.tensor(output))[known]
    weights = WEIGHTS[known]
    expected = {
        "rmse": oracle.root_mean_squared_error(labels, scores, sample_weight=weights),
        "mae": oracle.mean_absolute_error(labels, scores, sample_weight=weights),
        "r2": oracle.r2_score(labels, scores, sample_weight=weights),
        "mean": np.average(labels, weights=weights),
        "deviation": np.cov(labels, aweights=weights, ddof=0) ** 0.5,
        "rows": known.sum(),
    }
    if name == "spend":

        def gini(by):
            order = np.argsort(-by)
            gains = np.cumsum((weights * labels.clip(min=0))[order], dtype=float)
            shares = np.cumsum(weights[order], dtype=float)
            return 2 * oracle.auc(shares / shares[-1], gains / gains[-1]) - 1

        expected["gini"] = gini(scores) / gini(labels)
        expected["calibration"] = weights @ scores.astype(float) / (weights @ labels)
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", LABELS)
def test_a_label_that_is_never_known_has_no_metrics_and_no_fault(name):
    schema, output = schema_of(name), np.zeros(ROWS)
    (head,) = build_heads(schema, DataConfig())
    usual = measure(head, output, batch_of(schema))
    found = measure(head, output, batch_of(schema, **{name: np.full(ROWS, np.nan)}))
    assert found == dict.fromkeys(usual) | {"rows": 0}
    for pair in (found, None), (found, usual), (usual, found):
        assert head.find_fault(*pair, same_rows=False) is None


GOOD = {"rating": (2 * CLICK - 0.6) / 1.23, "spend": np.where(CLICK, 1.2, -5.0)}


@pytest.mark.parametrize(
    ("name", "output", "labels", "has_earlier", "cause"),
    [
        ("rating", GOOD["rating"] * 0.9, None, True, None),
        ("rating", GOOD["rating"] + 50, None, False, "diverged"),
        ("rating", -GOOD["rating"], None, True, "above the .* of a constant"),
        ("rating", GOOD["rating"] * 0.1, None, True, "RMSE rose"),
        ("rating", GOOD["rating"], np.full(ROWS, 3), True, "rating is always 3"),
        ("spend", GOOD["spend"] - 0.1, None, True, None),
        ("spend", GOOD["spend"] + 5, None, False, "diverged"),
        ("spend", GOOD["spend"] - 1, LABELS["spend"], True, "calibration has collapsed"),
        ("spend", GOOD["spend"], np.zeros(ROWS), True, "spend is always 0"),
        ("click", np.full(ROWS, -3.1), CLICK & (np.arange(ROWS) % 7 == 0), True, "rate of click"),
    ],
)
def test_faults(name, output, labels, has_earlier, cause):
    schema = schema_of(name)
    (head,) = build_heads(schema, DataConfig())
    earlier = measure(head, GOOD.get(name, np.full(ROWS, -0.85)), batch_of(schema))
    found = measure(head, output, batch_of(schema, **({} if labels is None else {name: labels})))
    fault = head.find_fault(found, earlier if has_earlier else None, same_rows=labels is None)
    assert re.search(cause, fault) if cause else fault is None


def test_a_few_rows_without_a_spend_are_chance_and_many_are_a_fault():
    schema = schema_of("spend")
    (head,) = build_heads(schema, DataConfig())
    earlier = measure(head, GOOD["spend"], batch_of(schema))
    assert head.find_label_fault(10, 0.0, earlier) is None
    assert "always 0" in head.find_label_fault(1000, 0.0, earlier)


def test_targets_are_bounded_and_mask_unknown_labels():
    schema = schema_of("click", "rating", "spend")
    rating, spend = (column.label for column in schema.label_columns[1:])
    labels = [[1, np.nan, spend.mean], [0, rating.mean + rating.deviation, -5], [np.nan, 1e9, 1e30]]
    values, known = targets(schema.label_columns, torch.tensor(labels, dtype=torch.float32))
    np.testing.assert_allclose(values, [[1, 0, np.log(2)], [0, 1, 0], [0, 8, 8]], atol=1e-6)
    np.testing.assert_array_equal(known, ~np.isnan(labels))


def test_a_model_must_give_an_output_for_each_head():
    schema = schema_of("click", "spend")
    task = RankingTask(schema, RankingConfig())
    with pytest.raises(InputError, match=r"one logit per row and label, but gave \[4\] for 4"):
        task.loss(lambda batch: torch.zeros(len(batch)), batch_of(schema)[:4])
