import csv
import gzip
import itertools

import numpy as np
import pyarrow.parquet as pq
import pytest

from embedloom import to_keys
from embedloom.data import infer_schema
from tests.data.support import Example, assert_same, delimited, read, tfrecords
from tests.data.test_formats import parquet

COUNTS, IDS = [f"I{i}" for i in range(1, 14)], [f"C{i}" for i in range(1, 27)]
NAMES = ["label", *COUNTS, *IDS]


@pytest.fixture(scope="module")
def criteo(real_data):
    return infer_schema(real_data / "criteo/train.tsv.gz")


def plain_rows(path, most=None):
    """The last 40 fields of each row, by the standard library."""
    if path.suffix == ".parquet":
        return [list(row.values()) for row in pq.read_table(path).to_pylist()]
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        lines = list(itertools.islice(file, most))
    if "," in lines[0]:
        return [row[-40:] for row in csv.reader(lines[1:])]
    rows = csv.reader(lines, delimiter="\t")
    return [(["0"] * (path.stem == "unlabelled") + row + [""] * 40)[:40] for row in rows]


def assert_holds(batch, rows):
    counts = np.array([[float(cell or 0) for cell in row[1:14]] for row in rows])
    np.testing.assert_allclose(batch.numbers, np.sign(counts) * np.log1p(abs(counts)), rtol=1e-6)
    assert batch.ids[:, :26].equal(to_keys([row[14:] for row in rows]))
    assert batch.labels is None or batch.labels.tolist() == [float(row[0]) for row in rows]


def test_the_criteo_sample(real_data, criteo):
    batch = read(real_data / "criteo/train.tsv.gz", criteo)
    assert (len(batch), batch.labels.sum()) == (110_000, 28_243)
    present = (column[column != to_keys(None)] for column in batch.ids[:, :26].T)
    assert sum(len(np.unique(column)) for column in present) == 266_724


def test_criteo_as_found(real_data, criteo, caplog):
    paths = sorted((real_data / "criteo-as-found").iterdir())
    assert len(paths) >= 8
    for path in paths:
        caplog.clear()
        labels = path.stem != "unlabelled"
        assert_holds(batch := read(path, criteo, labels=labels), plain_rows(path))
        assert ("spreadsheet" in caplog.text) == (path.stem == "saved_by_excel")
        own = infer_schema(path, require_label=labels)
        assert_same(read(path, own, labels=labels), batch)


def test_the_same_criteo_rows_from_each_format(real_data, criteo, save):
    cells = plain_rows(real_data / "criteo/test.tsv.gz", 500)
    rows = [
        {n: c if n in IDS else int(c) if c else None for n, c in zip(NAMES, row, strict=True)}
        for row in cells
    ]
    packed = [
        {
            "label": [row["label"] for row in pack],
            "dense_feature": [
                float(str(r[n]).replace("None", "nan")) for r in pack for n in COUNTS
            ],
            "sparse_feature": [row[name] for row in pack for name in IDS],
        }
        for pack in (rows[:256], rows[256:])
    ]
    expected = read(save(delimited(rows, header=False, delimiter="\t")), criteo)
    assert_holds(expected, cells)
    for content in (delimited(rows), parquet(rows), tfrecords(rows), tfrecords(packed)):
        assert_same(read(save(content), criteo), expected)


def test_recsdk_records(real_data):
    batch = read(real_data / "criteo-tfrecord/train", columns={"i*": {"transform": "none"}})
    assert (len(batch), batch.labels.sum()) == (20_480, 5_088)
    distinct = np.unique(batch.ids)
    assert len(distinct) == 76_551
    assert 25_208_126_310 in (distinct.sum(), batch.ids.sum())
    assert batch.numbers.double().sum() == 388_207_489


@pytest.mark.parametrize(
    "name", ["deepctr_criteo_sample.tr.tfrecords", "paddlerec_wd.tfrecord", "tfx_penguin_train.gz"]
)
def test_other_projects_records(name, real_data):
    path = real_data / "tfrecord" / name
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    expected = {}
    while content:
        size = int.from_bytes(content[:8], "little")
        for entry in Example.FromString(content[12 : 12 + size]).features.entry:
            values = getattr(entry.feature, entry.feature.WhichOneof("kind")).value
            spread = {b"dense_feature": COUNTS, b"sparse_feature": IDS}
            for column, value in zip(
                itertools.cycle(spread.get(entry.name, [entry.name.decode()])), values
            ):
                value = (value.decode() or None) if isinstance(value, bytes) else value
                expected.setdefault(column, []).append(value)
        content = content[16 + size :]
    schema = infer_schema(path, require_label=False)
    batch = read(path, schema, labels=bool(schema.label), keep=list(expected))
    for column, values in expected.items():
        found = batch.kept[column].to_pylist()
        assert [value[0] if isinstance(value, list) else value for value in found] == values


def test_movietweetings_needs_only_its_labels_name(real_data):
    batch = read(real_data / "movietweetings/liked.csv.gz", label="liked")
    assert (len(batch), batch.names.numbers) == (141_695, ("year",))
    assert {"movie_id", "user_id", "timestamp.hour", "timestamp.weekday"} < set(batch.names.ids)
    assert list(batch.lists) == ["genres"]
