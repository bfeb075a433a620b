from types import SimpleNamespace

import pytest

from embedloom.data import infer_schema
from tests.data.support import delimited, read, shop_rows


@pytest.fixture
def save(tmp_path):
    """Writes text or bytes to a file whose name says nothing of its format."""

    def write(content, name="log"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    """A clean CSV file, its schema, and what it reads as."""
    path = tmp_path_factory.mktemp("shop") / "clean.csv"
    rows = shop_rows()
    path.write_bytes(delimited(rows).encode())
    schema = infer_schema(path)
    return SimpleNamespace(rows=rows, text=delimited(rows), schema=schema, batch=read(path, schema))


@pytest.fixture
def small_blocks(monkeypatch):
    """Puts the edges of blocks and chunks all over a small file."""
    for module in ("streams", "tfrecord"):
        monkeypatch.setattr(f"embedloom.data.formats.{module}.BLOCK_BYTES", 301)
    for module in ("csv", "columnar", "streams", "tfrecord"):
        monkeypatch.setattr(f"embedloom.data.formats.{module}.chunk_rows", lambda columns: 3)
    monkeypatch.setattr("embedloom.data.pieces.chunk_rows", lambda columns: 3)


@pytest.fixture
def traceable(monkeypatch):
    """Takes large buffers from NumPy, since tracemalloc does not see those that are recycled."""
    monkeypatch.setattr("embedloom.kernels.cpu.memory._SMALLEST_RECYCLED", 2**62)
