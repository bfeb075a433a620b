"""Scoring from Python."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn.metrics import log_loss

import embedloom as el
from embedloom import ranking
from embedloom.serving import export as exporting
from tests.serving.support import click_log, train

FORMS = {
    "DataFrame": lambda rows: rows,
    "Arrow": pa.Table.from_pandas,
    "dict of lists": lambda rows: rows.to_dict("list"),
    "dict of arrays": lambda rows: {name: rows[name].to_numpy() for name in rows},
    "native lists": lambda rows: rows.assign(tags=[t.split("|") if t else [] for t in rows.tags]),
    "text": lambda rows: rows.astype(str).drop(columns="label").iloc[:, ::-1],
}


@pytest.fixture(scope="module")
def predictor(export):
    return el.Predictor(str(export))


@pytest.mark.parametrize("form", FORMS)
def test_rows_in_memory_score_as_their_file(predictor, scores, run, rows, rows_file, form):
    found = predictor.predict(FORMS[form](rows))
    assert found.dtype == np.float32
    np.testing.assert_array_equal(found, scores(run, rows_file))


def test_a_run_serves_too_and_scores_are_those_that_eval_measures(run, rows, rows_file):
    found = el.Predictor(run).predict(rows)
    expected = ranking.evaluate(run, str(rows_file))["logloss"]
    assert log_loss(rows.label, found) == pytest.approx(expected, abs=1e-6)


def test_one_row_and_none(predictor, rows):
    singles = [predictor.predict(row).item() for row in rows[:9].to_dict("records")]
    np.testing.assert_allclose(singles, predictor.predict(rows[:9]), atol=1e-6)
    assert predictor.predict(rows[:0]).shape == (0,)


def test_bad_rows_are_named(predictor, rows):
    with pytest.raises(el.InputError, match="lacks 'price'"):
        predictor.predict(rows.drop(columns="price"))
    with pytest.raises(el.InputError, match=r"row 1.*'price'"):
        predictor.predict(rows[:2].assign(price=["1.5", "cheap"]))


def test_threads_share_a_predictor(export, predictor, rows):
    parts = [rows[start : start + 100] for start in range(0, 2000, 100)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(el.Predictor(export).predict, parts))
    np.testing.assert_allclose(np.concatenate(found), predictor.predict(rows[:2000]), atol=1e-6)


def test_loading_leaves_the_callers_random_numbers_alone(export):
    torch.manual_seed(123)
    before = torch.get_rng_state()
    el.Predictor(export)
    assert torch.equal(torch.get_rng_state(), before)


def test_scores_are_corrected_for_dropped_negatives(rows, tmp_path):
    click_log(8000).to_csv(tmp_path / "log.csv", index=False)
    run = train(tmp_path / "run", tmp_path / "log.csv", "data.keep_negatives=0.2", "dense.lr=0.05")
    exporting.export(run, tmp_path / "export")
    # Three rows in ten are clicks, but seven in ten of those that training saw.
    assert el.Predictor(tmp_path / "export").predict(rows).mean() == pytest.approx(0.3, abs=0.04)


def test_serving_loads_no_trainer_and_nothing_for_a_terminal(run, export):
    program = (
        "import sys, embedloom as el\n"
        "row = {'user_id': 'u1', 'item_id': 3, 'price': 1.0, 'tags': 'a'}\n"
        "assert all(len(el.Predictor(path).predict(row)) == 1 for path in sys.argv[1:])\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output(
        [sys.executable, "-c", program, run, export], text=True
    ).split()
    assert "embedloom.models.dlrm" in loaded
    trainer = [f"embedloom.training.{name}" for name in ("trainer", "step", "optimizers")]
    assert not {"rich", "typer", *trainer} & set(loaded)
