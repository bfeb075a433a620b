import pytest

from embedloom.interop import conversion
from tests.checkpoint.conftest import command as command
from tests.checkpoint.conftest import small_pieces as small_pieces


@pytest.fixture(autouse=True)
def _in_many_pieces(small_pieces, monkeypatch):
    monkeypatch.setattr(conversion, "_BATCH_BYTES", 500)
    monkeypatch.setattr(conversion, "GROUP_BYTES", 2000)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
