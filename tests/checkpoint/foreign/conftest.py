import pytest


@pytest.fixture(autouse=True)
def _in_many_pieces(small_pieces):
    pass


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
