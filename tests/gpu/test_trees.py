"""A tree that is trained and searched on the GPU is the CPU's."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from embedloom.retrieval import Retriever
from tests.cli.conftest import command as command
from tests.retrieval.support import SMALL_WINDOW, sequences, sets, write_log, write_users

TINY = ["train.steps=1", "train.batch_size=8", "loss.negatives=[4,2]", "tree.children=4"]
TINY += ["tree.rounds=1", "tables.dim=4", "model.feature_dim=2", "record.steps=1"]
TINY += ["dense.optimizer=sgd", "sparse.optimizer=sgd"]


@pytest.mark.parametrize("with_window", [False, True])
def test_fit_and_retrieve(command, tmp_path, device, with_window):
    data = ["--data", write_log(tmp_path / "log.csv", sequences(users=4))]
    data += [] if with_window else ["--users", write_users(tmp_path / "users.csv")]
    settings = [*SMALL_WINDOW, "loss.kind=binary"] if with_window else ["model.hidden=4"]
    found = {}
    for name in "cpu", device.type:
        run, out, where = tmp_path / name, tmp_path / f"{name}.parquet", sets(f"device={name}")
        fitted = command(
            "tree", "fit", *data, "--out", run, *sets(*settings, *TINY), *where, "--json"
        )
        command("tree", "retrieve", run, *data, "--out", out, "--top", 3, "--beam", 3, *where)
        found[name] = fitted["hit_rate"], *pq.read_table(out).to_pydict().values()
    assert command("compare", run, tmp_path / "cpu", "--json")["equal"]
    (*same, scores), (*expected, expected_scores) = found[device.type], found["cpu"]
    assert same == expected
    np.testing.assert_allclose(scores, expected_scores, atol=1e-4)

    features = None if with_window else {"city": "city1", "age": 21.5}
    on_gpu, on_cpu = (
        Retriever(run, device=where).retrieve(["g1-2"], features, top=3)
        for where in (device, "cpu")
    )
    assert on_gpu.ids == on_cpu.ids
    np.testing.assert_allclose(on_gpu.scores, on_cpu.scores, atol=1e-4)
