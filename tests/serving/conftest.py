import shutil

import pyarrow.parquet as pq
import pytest

from embedloom.serving import export as exporting
from tests.cli.conftest import command  # noqa: F401
from tests.serving.support import OWN_CLASS, click_log, train


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("serving")


@pytest.fixture(scope="package")
def train_file(folder):
    click_log(400).to_csv(folder / "train.csv", index=False)
    return folder / "train.csv"


@pytest.fixture(scope="package")
def rows():
    """More than one batch, with users that training has not seen."""
    return click_log(5001, seed=1, users=40)


@pytest.fixture(scope="package")
def rows_file(folder, rows):
    rows.to_csv(folder / "rows.csv", index=False)
    return folder / "rows.csv"


@pytest.fixture(scope="package")
def run(folder, train_file):
    return train(folder / "run", train_file)


@pytest.fixture(scope="package")
def own_run(folder, train_file):
    return train(folder / "own-run", train_file, f"model.name={OWN_CLASS}")


@pytest.fixture(scope="package")
def export(folder, run):
    exporting.export(run, folder / "export")
    return folder / "export"


@pytest.fixture
def copy(export, tmp_path):
    """An export that the test may spoil."""
    return shutil.copytree(export, tmp_path / "copy")


@pytest.fixture
def scores(command, tmp_path):  # noqa: F811
    def predict(model, data, *flags):
        command("predict", model, "--data", data, "--out", tmp_path / "scores.parquet", *flags)
        return pq.read_table(tmp_path / "scores.parquet")["score"].to_numpy()

    return predict
