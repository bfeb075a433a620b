import pytest

from embedloom import storage
from embedloom.checkpoint import shards, stores
from embedloom.cli import main
from embedloom.tables import columns


@pytest.fixture
def small_pieces(monkeypatch):
    """Make a few hundred rows take the paths that gigabytes take."""
    monkeypatch.setattr(shards, "SHARD_BYTES", 4000)
    monkeypatch.setattr(stores, "_SORT_ROWS", 150)
    monkeypatch.setattr(stores, "_SCAN_ROWS", 64)
    monkeypatch.setattr(columns, "_PAGE_BYTES", 1024)
    monkeypatch.setattr(storage.checksums, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(storage.uncached, "LARGE_BYTES", 3000)
    monkeypatch.setattr(storage.uncached, "_BLOCK_BYTES", 1024)
    monkeypatch.setattr(stores, "CHUNK_BYTES", 200)
    monkeypatch.setattr(shards, "_BATCH_BYTES", 500)


@pytest.fixture
def command(capsys):
    """Run `embedloom checkpoint ...` in this process, and return stdout and stderr."""

    def run(*args, status=0):
        with pytest.raises(SystemExit) as stop:
            main(["checkpoint", *map(str, args)])
        output = capsys.readouterr()
        assert stop.value.code == status, output
        return output

    return run
