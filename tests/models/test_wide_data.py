"""DLRM grows with the square of the number of columns. Under a memory cap it runs, or says so."""

import resource
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import embedloom as el
from embedloom import ranking
from tests.processes import alone

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def wide_log(columns, rows):
    ids = np.random.default_rng(0).integers(5, size=(rows, columns))
    return pd.DataFrame(ids).add_prefix("c").add_suffix("_id").assign(label=np.arange(rows) % 2)


def allow_only(spare_bytes):
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    limit = pages * resource.getpagesize() + spare_bytes
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def train(folder, columns, *settings):
    wide_log(columns, 20).to_csv(log := str(folder / "log.csv"), index=False)
    ranking.train(
        log, log, folder / "run", overrides=["model.name=dlrm", "report.page=false", *settings]
    )


def refused(folder, columns, settings, message):
    allow_only(3 << 30)
    with pytest.raises(el.InputError, match=message):
        train(folder, columns, *settings)
    assert not (folder / "run").exists()


def test_too_many_columns_are_refused_by_name(tmp_path):
    alone(refused, tmp_path, 2000, [], "every pair of the 2,000 id columns.*model.name=dcn")


def test_a_layer_that_does_not_fit_gives_a_message(tmp_path):
    alone(refused, tmp_path, 2, ["model.top=65536,65536"], "out of memory")


def test_a_batch_size_beyond_the_data_is_not_held_against_it(tmp_path):
    train(tmp_path, 200, f"train.batch_size={2**24}", "model.top=[2]")
    assert len(el.Predictor(tmp_path / "run").predict(wide_log(200, 3))) == 3


def scores_many_rows(folder):
    train(folder, 400, "model.top=[4]", "tables.dim=2", "dense.lr=1e-4")
    predictor, rows = el.Predictor(folder / "run"), wide_log(400, 4096)
    expected = predictor.predict(rows[::100])
    allow_only(900 << 20)  # The dot products of all these rows take 1.3 GB.
    np.testing.assert_allclose(predictor.predict(rows)[::100], expected, rtol=1e-5)
    assert expected.std() > 0


def test_a_wide_model_scores_in_bounded_memory(tmp_path):
    alone(scores_many_rows, tmp_path)
