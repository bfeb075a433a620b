import csv
import gzip
import json
import signal
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedloom import InputError
from embedloom.data import open_writer

TABLE = pa.table({"id": [2**63 - 1, None], "name": ['a,"b"\nü', "007"], "score": [0.25, 0.5]})


def write(path, *tables):
    with open_writer(path) as writer:
        for table in tables:
            writer.write(table)
    return path


def test_formats(tmp_path, monkeypatch):
    monkeypatch.setattr("embedloom.data.writers._GROUP_ROWS", 3)
    tables, rows = [TABLE] * 3, TABLE.to_pylist() * 3
    assert pq.read_table(write(tmp_path / "new/a.parquet", *tables)).to_pylist() == rows
    with write(tmp_path / "a.jsonl", *tables).open(encoding="utf-8") as lines:
        assert list(map(json.loads, lines)) == rows
    with gzip.open(write(tmp_path / "a.tsv.gz", *tables), "rt", encoding="utf-8") as lines:
        texts = [{name: str(value or "") for name, value in row.items()} for row in rows]
        assert list(csv.DictReader(lines, delimiter="\t")) == texts


def test_text_never_becomes_a_formula(tmp_path):
    risky = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "\uff1d1"]
    safe = ["-5", "+1.5e3", "a=b"]
    texts = pa.array(risky + safe)
    table = pa.table({"=head": texts, "raw": texts.cast("binary"), "d": texts.dictionary_encode()})
    with write(tmp_path / "a.csv", table).open(encoding="utf-8") as lines:
        header, *rows = csv.reader(lines)
    assert header[0] == "'=head"
    assert rows == [[text] * 3 for text in ["'" + text for text in risky] + safe]


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_a_failure_leaves_the_old_file_and_nothing_else(name, tmp_path):
    path = tmp_path / name
    path.write_text("old")

    def interrupted():
        with open_writer(path) as writer:
            writer.write(pa.table({"a": range(200_000)}))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_what_killed_writers_leave_does_not_pile_up(tmp_path):
    program = f"""
import os, pyarrow as pa
from embedloom.data import open_writer
for kill in {int(signal.SIGKILL), int(signal.SIGTERM), int(signal.SIGKILL)}:
    if os.fork() == 0:
        with open_writer({str(tmp_path / "a.csv")!r}) as writer:
            writer.write(pa.table({{"a": range(200_000)}}))
            os.kill(os.getpid(), kill)
    assert os.WTERMSIG(os.wait()[1]) == kill
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=100)
    assert [path.name.startswith(".") for path in tmp_path.iterdir()] == [True]
    path = write(tmp_path / "a.csv", TABLE)
    assert list(tmp_path.iterdir()) == [path]


def test_places_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    for name, cause in [("a.xlsx", "must end in"), ("file/a.csv", "cannot be written")]:
        with pytest.raises(InputError, match=cause):
            write(tmp_path / name, TABLE)
