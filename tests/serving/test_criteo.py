"""A run trained with no config on real Criteo rows, and those rows as people have them."""

import gzip
import struct

import google_crc32c
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

import embedloom as el
from embedloom import ranking
from embedloom.checkpoint.export import Export
from embedloom.serving import export as exporting

COUNTS, IDS = [f"I{n}" for n in range(1, 14)], [f"C{n}" for n in range(1, 27)]
COLUMNS = ["label", *COUNTS, *IDS]
TYPES = dict.fromkeys(["label", *COUNTS], "Int64") | dict.fromkeys(IDS, str)


@pytest.fixture(scope="module")
def test_file(real_data):
    return real_data / "criteo/test.tsv.gz"


@pytest.fixture(scope="module")
def run(real_data, test_file, tmp_path_factory):
    out = tmp_path_factory.mktemp("criteo") / "run"
    ranking.train(str(real_data / "criteo/train.tsv.gz"), str(test_file), out)
    return out


@pytest.fixture(scope="module")
def export(run):
    exporting.export(run, run.with_name("fp32"))
    return run.with_name("fp32")


def read_raw(path, names=COLUMNS, **options):
    return pd.read_csv(path, sep="\t", names=names, dtype=TYPES, **options)


def test_fp32_loses_nothing_and_narrow_rows_next_to_nothing(
    scores, run, export, test_file, tmp_path
):
    labels, expected = read_raw(test_file, usecols=["label"]).label, scores(run, test_file)
    auc = roc_auc_score(labels, expected)
    assert auc > 0.75
    np.testing.assert_array_equal(scores(export, test_file), expected)
    whole = sum(path.stat().st_size for path in export.iterdir())
    tables = [own for name, own in Export(export).sources.items() if not name.endswith(".counts")]
    for dtype, saved in ("fp16", lambda dim: 2 * dim), ("int8", lambda dim: 3 * dim - 4):
        size = exporting.export(run, tmp_path / dtype, dtype=dtype)["bytes"]
        assert whole - size == pytest.approx(sum(t.num_keys * saved(t.dim) for t in tables), 0.01)
        assert roc_auc_score(labels, scores(tmp_path / dtype, test_file)) >= auc - 0.001


def as_pandas_reads_it(path):
    """The file's cells as text, in Criteo's order, by another reader than ours."""
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pandas().replace("", None).iloc[:, -39:]
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        first = file.readline()
    if "\t" not in first:
        return pd.read_csv(path, dtype=str, header=0 if "I1" in first.upper() else None).iloc[
            :, -39:
        ]
    names = COLUMNS[1:] if path.name == "unlabelled.txt" else COLUMNS
    return pd.read_csv(path, sep="\t", names=names, dtype=str).iloc[:, -39:]


def test_every_file_as_found_is_read_with_no_config(command, scores, run, real_data, tmp_path):
    paths = sorted((real_data / "criteo-as-found").iterdir())
    assert len(paths) >= 8
    for path in paths:
        cells = as_pandas_reads_it(path).set_axis(COLUMNS[1:], axis=1)
        cells.astype(dict.fromkeys(COUNTS, float)).to_parquet(tmp_path / "clean.parquet")
        found = scores(run, path)
        assert ("spreadsheet" in command.stderr) == (path.name == "saved_by_excel.csv")
        np.testing.assert_array_equal(found, scores(run, tmp_path / "clean.parquet"), path.name)
        if path.name != "unlabelled.txt":
            assert command("eval", run, "--data", path, "--json")["rows"] == len(cells)


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def write_tfrecord(path, rows):
    """One `tf.train.Example` for each row, with ids as bytes and no feature for a missing value."""

    def with_crc(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    def feature(name, value):
        kind, item = (1, value.encode()) if name in IDS else (3, varint(int(value)))
        return field(1, field(1, name.encode()) + field(2, field(kind, field(1, item))))

    with path.open("wb") as file:
        for row in rows.to_dict("records"):
            example = field(1, b"".join(feature(*c) for c in row.items() if not pd.isna(c[1])))
            file.write(with_crc(struct.pack("<Q", len(example))) + with_crc(example))


def test_the_same_rows_score_the_same_in_every_format(scores, export, test_file, tmp_path):
    rows = read_raw(test_file, nrows=4096)
    rows.to_csv(tmp_path / "rows.tsv", sep="\t", header=False, index=False)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    rows.to_parquet(tmp_path / "rows.parquet")
    write_tfrecord(tmp_path / "rows.tfrecord", rows)
    expected = scores(export, test_file)[: len(rows)]
    assert len(np.unique(expected)) > 4000
    for suffix in "tsv", "csv", "parquet", "tfrecord":
        np.testing.assert_array_equal(scores(export, tmp_path / f"rows.{suffix}"), expected, suffix)
    np.testing.assert_array_equal(el.Predictor(export).predict(rows), expected)
