"""`embedloom predict`."""

import csv
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import embedloom as el
from embedloom.serving import export as exporting
from embedloom.serving.batch import predict
from tests import processes
from tests.serving.support import OWN_CLASS, train

READERS = {
    "parquet": pd.read_parquet,
    "csv": pd.read_csv,
    "tsv.gz": lambda path: pd.read_csv(path, sep="\t"),
    "jsonl": lambda path: pd.read_json(path, lines=True),
}


@pytest.mark.parametrize("suffix", READERS)
def test_order_and_kept_columns_without_a_label(command, export, rows, tmp_path, suffix):
    numbered = rows.drop(columns="label").assign(request=range(len(rows)))
    (tmp_path / "in").mkdir()
    for part, start in enumerate(range(0, len(rows), 450)):
        numbered[start : start + 450].to_parquet(tmp_path / f"in/part-{part}.parquet")
    out, keep = tmp_path / f"out.{suffix}", ["--keep", "request, item_id", "--keep", "user_id"]
    result = command("predict", export, "--data", tmp_path / "in", "--out", out, *keep, "--json")
    found = READERS[suffix](out)
    assert result["rows"] == len(rows)
    assert [*found] == ["request", "item_id", "user_id", "score"]
    for name in found.columns[:3]:
        assert found[name].tolist() == numbered[name].tolist()
    np.testing.assert_allclose(found.score, el.Predictor(export).predict(rows), rtol=1e-6)


def test_a_label_is_not_read(scores, export, rows, tmp_path):
    rows[:20].assign(label="?").to_csv(tmp_path / "in.csv", index=False)
    assert len(scores(export, tmp_path / "in.csv")) == 20


def test_text_never_becomes_a_formula(command, export, rows, tmp_path):
    texts = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", "a=b", "-5"]
    rows[:7].assign(**{"=note": texts}).to_parquet(tmp_path / "in.parquet")
    out = tmp_path / "out.csv"
    command("predict", export, "--data", tmp_path / "in.parquet", "--out", out, "--keep", "=note")
    with out.open(newline="") as file:
        cells = [row[0] for row in csv.reader(file)]
    assert cells == [*(f"'{text}" for text in ["=note", *texts[:5]]), "a=b", "-5"]


def test_no_rows_give_a_header(command, export, rows, tmp_path):
    rows[:0].to_parquet(tmp_path / "in.parquet")
    for out in tmp_path / "out.csv", tmp_path / "out.parquet":
        command(
            "predict", export, "--data", tmp_path / "in.parquet", "--out", out, "--keep", "tags"
        )
        assert READERS[out.suffix[1:]](out).to_dict("list") == {"tags": [], "score": []}


def test_a_bad_row_stops_it_though_training_skipped_some(command, train_file, rows, tmp_path):
    run = train(tmp_path / "run", train_file, "data.skip_bad_rows=true")
    data, out = tmp_path / "in.csv", tmp_path / "out/scores.csv"
    rows.assign(price=[*rows.price[:-1], "cheap"]).to_csv(data, index=False)
    out.parent.mkdir()
    out.write_text("yesterday's")
    arguments = "predict", run, "--data", data, "--out", out
    assert "line 5002" in command(*arguments, status=2)
    assert [path.read_text() for path in out.parent.iterdir()] == ["yesterday's"]
    assert "5,000 rows scored, 1 bad" in command(*arguments, "--set", "data.skip_bad_rows=true")


def test_a_signal_leaves_no_file(command, own_run, rows_file, tmp_path, monkeypatch):
    monkeypatch.setenv("STOP_AT", "1")
    files = "--data", rows_file, "--out", tmp_path / "out.csv"
    command("predict", own_run, *files, "--set", f"model.name={OWN_CLASS}", status=143)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--out", "o.csv", "--keep", "userid,prize"], "did you mean 'price'"),
        (["--out", "o.csv", "--keep", "Score"], "score cannot be kept"),
        (["--out", "o.xlsx"], "must end in"),
        (["--out", "./in.csv"], "among the input files"),
    ],
)
def test_usage_errors(command, export, rows, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    rows[:9].to_csv("in.csv", index=False)
    assert cause in command("predict", export, "--data", tmp_path, *flags, status=2)
    assert [len(pd.read_csv(path)) for path in tmp_path.iterdir()] == [9]


def test_two_ranks_write_what_one_does(command, run, export, train_file, rows, tmp_path):
    exact = tmp_path / "exact"
    exporting.export(train(tmp_path / "run", train_file, "deterministic=true"), exact)
    data = tmp_path / "in.csv"
    rows[:4097].to_csv(data, index=False)  # the last batch has fewer rows than there are ranks
    commands = [
        [*words, model, "--data", data, "--json"]
        for model in (run, export, exact)
        for words in (
            ["predict", "--out", tmp_path / f"{model.name}.parquet", "--keep", "user_id"],
            ["eval"],
        )
    ]
    evaluations = processes.on_ranks(2, processes.commands, *commands).succeeded().results()[1::2]

    tolerances = {run: 1e-6, export: 1e-6, exact: 0}
    for (model, tolerance), measured in zip(tolerances.items(), evaluations, strict=True):
        found = pd.read_parquet(tmp_path / f"{model.name}.parquet")
        predict(model, data, tmp_path / "alone.parquet", keep=["user_id"])
        alone = pd.read_parquet(tmp_path / "alone.parquet")
        assert found.user_id.tolist() == rows.user_id[:4097].tolist()
        np.testing.assert_allclose(found.score, alone.score, rtol=0, atol=tolerance)
        expected = command("eval", model, "--data", data, "--json")
        for name in "rows", "logloss", "unknown_id_share":
            assert measured[name] == pytest.approx(expected[name])


def test_ranks_that_meet_a_bad_row_leave_one_message_and_no_file(export, rows, tmp_path):
    data = tmp_path / "in.csv"
    rows.assign(price=[*rows.price[:-1], "cheap"]).to_csv(data, index=False)
    files = "--data", data, "--out", tmp_path / "out.csv"
    program = [sys.executable, "-m", "embedloom", "predict", export, *files, "--ranks", "2"]
    job = subprocess.run(program, capture_output=True, text=True, timeout=150)
    assert (job.returncode, job.stdout, job.stderr.count("line 5002")) == (2, "", 1)
    assert [*tmp_path.iterdir()] == [data]
