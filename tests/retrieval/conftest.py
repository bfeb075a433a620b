import shutil

import pytest

from embedloom import retrieval
from tests.cli.conftest import command as command
from tests.retrieval.support import SMALL, write_items, write_log, write_users


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    """A folder with log.csv, items.csv and users.csv."""
    folder = tmp_path_factory.mktemp("world")
    write_log(folder / "log.csv")
    write_items(folder / "items.csv")
    write_users(folder / "users.csv")
    return folder


@pytest.fixture(scope="session")
def fitted(world):
    """A run with item attributes, which no test may change."""
    settings = [*SMALL, "train.steps=120"]
    retrieval.fit(world / "log.csv", world / "run", items=world / "items.csv", overrides=settings)
    return world / "run"


@pytest.fixture
def own_run(fitted, tmp_path):
    return shutil.copytree(fitted, tmp_path / "run")
