"""Files and tables in memory are sources alike."""

import itertools
import json

import pandas as pd
import pyarrow as pa
import pytest

from embedloom import InputError, to_keys
from embedloom.data import (
    Column,
    DataConfig,
    Dataset,
    ReadConfig,
    Schema,
    infer_schema,
    open_source,
)
from tests.data.support import assert_same, delimited, json_lines, read
from tests.data.test_formats import parquet


def rows_of(batches):
    return [row for batch in batches for row in batch.to_pylist()]


@pytest.mark.parametrize("write", [parquet, json_lines])
def test_a_source_yields_its_rows_as_arrow_batches(write, shop, save, small_blocks):
    batches = list(open_source(save(write(shop.rows))))
    assert all(isinstance(batch, pa.RecordBatch) for batch in batches)
    assert rows_of(batches) == shop.rows


def test_a_source_goes_on_from_any_saved_position(save, small_blocks):
    texts = ["a,b\n" + "".join(f"{i},x\n" for i in range(n, n + 7)) for n in (0, 7)]
    paths = [save(texts[0].replace("4,x\n", "4,x\nbad\n"), "one"), save(texts[1], "two")]
    config = ReadConfig(skip_bad_rows=True)
    for count in range(len(list(open_source(paths, config))) + 1):
        source, resumed = open_source(paths, config), open_source(paths, config)
        batches = list(itertools.islice(source, count))
        resumed.load_state_dict(json.loads(json.dumps(source.state_dict())))
        assert [int(row["a"]) for row in rows_of([*batches, *resumed])] == list(range(14))
        assert resumed.skipped_rows == 1


@pytest.mark.parametrize(
    "hold",
    [
        lambda table: table,
        pa.Table.to_pydict,
        lambda table: table.to_pandas(integer_object_nulls=True),
        lambda table: pa.concat_tables([table[:7], table[7:]]),
    ],
)
def test_a_table_in_memory_reads_as_its_file(hold, shop, save):
    table, path = hold(pa.Table.from_pylist(shop.rows)), save(parquet(shop.rows))
    assert infer_schema(table) == infer_schema(path)
    config = DataConfig(shuffle_rows=50, keep_negatives=0.5)
    halves = [Dataset(data, shop.schema, config).hold_out() for data in (table, path)]
    for pair in zip(*halves, strict=True):
        ours, theirs = (half.batches(16, training=True) for half in pair)
        for batch, expected in zip(ours, theirs, strict=True):
            assert_same(batch, expected)


def test_the_fingerprint_of_a_table_follows_its_values():
    table = pa.table({"a": range(100), "b": pa.array(["x", "y"] * 50).dictionary_encode()})
    before = open_source(table).fingerprint()
    assert open_source(pa.concat_tables([table[:7], table[7:]])).fingerprint() == before
    other = table.set_column(1, "b", pa.array(["x", "z"] * 50).dictionary_encode())
    assert open_source(other).fingerprint() != before


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (pd.DataFrame({"label": [0, 1] * 10_000 + [2], "uid": 1}), "row 20000, column 'label'"),
        (pd.DataFrame([[1, 2, 3]], columns=["label", "a", "a"]), "two columns are named 'a'"),
        (pd.DataFrame({"label": []}), "there are no rows"),
        ({"label": [1], "uid": [1, 2]}, "differ in length"),
        ({"label": [1], "uid": 1}, "'uid' is a single value"),
        ([{"label": 1}], "a list of paths, not of dict"),
        (7, "a DataFrame or an Arrow table, not int"),
    ],
)
def test_bad_tables_are_named(data, cause):
    with pytest.raises(InputError, match=cause):
        read(data)


def test_the_columns_of_a_batch_have_names():
    kinds = {"click": "label", "buy": "label", "uid": "id", "item": "id", "pay": "number"}
    schema = Schema(columns=[Column(name=name, kind=kind) for name, kind in kinds.items()])
    table = {"buy": [0, 0], "click": [0, 1], "uid": [5, 6], "item": ["a", "b"], "pay": [1.5, 2.5]}
    batch = read(table, schema)[1:].clone()
    assert (batch.label("click").tolist(), batch.label("buy").tolist()) == ([1], [0])
    assert (batch.id("uid").tolist(), batch.number("pay").tolist()) == ([6], [2.5])
    assert batch.id("item").equal(to_keys(["b"]))
    with pytest.raises(KeyError, match="no number 'uid'"):
        batch.number("uid")


@pytest.mark.parametrize(
    ("time", "time_format"),
    [
        ("31/01/2024 00:00", "%d/%m/%Y %H:%M"),
        ("2024/01/31 00:00:00", None),
        (20240131, "%Y%m%d"),
        (pd.Timestamp("2024-01-31T02:00:00.5+02:00"), None),
        (pd.Timestamp("2024-01-31").date(), None),
        (1706659200 * 10**9 + 7, None),
        (20240131, None),
        ("31/01/2024 00:00", None),
    ],
)
def test_times_become_seconds(time, time_format, save):
    rows = [{"label": 1, "uid": 1, "t": time}, {"label": 1, "uid": 1, "t": None}]
    for write in (parquet, delimited):
        batch = read(save(write(rows)), time="t", time_format=time_format)
        assert batch.times.tolist() == [1706659200, 0]


@pytest.mark.parametrize(
    ("time", "advice"),
    [
        (45322.25, "a spreadsheet's day numbers"),
        ("01/02/2024", "may start with the day or with the month; set data.time_format"),
    ],
)
def test_times_that_would_be_misread_are_refused(time, advice, save):
    with pytest.raises(InputError, match=advice) as caught:
        read(save(delimited([{"label": 1, "uid": 1, "t": time}] * 5)), time="t")
    assert "skip_bad_rows" not in str(caught.value)
