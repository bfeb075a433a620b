"""The same rows give the same batch from every format."""

import datetime
import decimal
import gzip
import io
import subprocess
import sys
import zlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from embedloom import InputError, to_keys
from embedloom.data import Column, Schema, infer_schema, to_batch
from tests.data.support import assert_same, delimited, json_lines, read, tfrecords


def columnar(write, table, **options):
    sink = io.BytesIO()
    write(table, sink, **options)
    return sink.getvalue()


def parquet(rows, **options):
    return columnar(pq.write_table, pa.Table.from_pylist(rows), **options)


FORMATS = {
    "tsv": lambda rows: delimited(rows, delimiter="\t"),
    "csv gzip": lambda rows: gzip.compress(delimited(rows).encode()),
    "csv gzip in two members": lambda rows: (
        gzip.compress(delimited(rows[:50]).encode())
        + gzip.compress(delimited(rows[50:], header=False).encode())
    ),
    "csv zstd": lambda rows: pa.compress(delimited(rows).encode(), "zstd", asbytes=True),
    "parquet": lambda rows: parquet(rows, row_group_size=50),
    "orc": lambda rows: columnar(pa.orc.write_table, pa.Table.from_pylist(rows)),
    "jsonl": json_lines,
    "jsonl gzip": lambda rows: gzip.compress(json_lines(rows).encode()),
    "jsonl without empty keys": lambda rows: json_lines(
        {k: v for k, v in row.items() if v not in (None, [])} for row in rows
    ),
    "jsonl of mixed types": lambda rows: json_lines(
        row | {"item": 260.0, "user_id": str(row["user_id"])} if row["item"] == "260" else row
        for row in rows
    ),
    "tfrecord": tfrecords,
    "tfrecord gzip": lambda rows: gzip.compress(tfrecords(rows)),
    "tfrecord zlib": lambda rows: zlib.compress(tfrecords(rows)),
    "tfrecord zlib, smallest window": lambda rows: zlib.compress(tfrecords(rows), wbits=9),
    "tfrecord zlib, 4 KB window": lambda rows: zlib.compress(tfrecords(rows), 1, wbits=12),
    "tfrecord with ids as text": lambda rows: tfrecords(
        row | {"user_id": str(row["user_id"] or "")} for row in rows
    ),
}


def test_the_clean_file_reads_as_its_rows(shop):
    rows, batch = shop.rows, shop.batch
    assert [f.name for f in shop.schema.id_features] == ["item", "user_id", "price", "views"]
    assert batch.labels.tolist() == [row["clicked"] for row in rows]
    assert batch.ids[:, :2].equal(to_keys([[row["item"], row["user_id"]] for row in rows]))
    keys, offsets = batch.lists["tags"]
    bags = [bag.tolist() for bag in keys.tensor_split(offsets[1:])]
    assert bags == [to_keys(row["tags"]).tolist() for row in rows]
    views = np.array([row["views"] for row in rows])
    column = shop.schema.columns[4]
    scaled = (views - column.mean) / column.deviation
    logs = np.sign(scaled) * np.log1p(np.abs(scaled))
    np.testing.assert_allclose(batch.numbers[:, 1], logs / np.hypot(1, logs / 4), atol=1e-6)


@pytest.mark.parametrize("name", FORMATS)
def test_with_its_own_inferred_schema(name, shop, save):
    assert_same(read(save(FORMATS[name](shop.rows))), shop.batch)


@pytest.mark.parametrize("name", FORMATS)
def test_in_small_blocks(name, shop, save, small_blocks):
    assert_same(read(save(FORMATS[name](shop.rows)), shop.schema), shop.batch)


@pytest.mark.parametrize("separator", "|;")
def test_lists_as_text_after_training_on_native_lists(separator, shop, save):
    schema = infer_schema(save(parquet(shop.rows)))
    assert_same(read(save(shop.text.replace("|", separator)), schema), shop.batch)


@pytest.mark.parametrize("name", ["HK", "XG", "hb", "x^", "8O"])
def test_text_that_begins_like_zlib_is_text(name, save):
    assert read(save(f"{name}_id,label\n7,1\n")).ids.tolist() == [[7]]


def test_binary_ids_are_not_split_into_lists(save):
    ids = [b"\xff|%d\x00" % (i % 5) for i in range(50)]
    batch = read(save(parquet([{"label": 1, "device": i} for i in ids])))
    assert batch.ids[:, 0].equal(to_keys(ids))


def test_packed_records_of_uneven_size(save):
    rows = [{"label": i % 2, "user": f"u{i % 5}", "pay": i / 2} for i in range(23)]
    packs = [rows[:10], rows[10:20], rows[20:22], rows[22:]]
    records = tfrecords({name: [row[name] for row in pack] for name in rows[0]} for pack in packs)
    assert_same(read(save(records)), read(save(delimited(rows), "csv")))


@pytest.mark.parametrize("write", [json_lines, tfrecords])
def test_a_feature_that_first_appears_late_is_read(write, save):
    columns = [Column(name="label", kind="label"), *(Column(name=n, kind="id") for n in "abc")]
    rows = [{"label": 0, "a": 1, "b": 2}] * 400 + [{"label": 1, "a": 1, "b": 2, "c": 3}]
    ids = read(save(write(rows)), Schema(columns=columns)).ids
    assert ids[-2:].equal(to_keys([[1, 2, None], [1, 2, 3]]))


@pytest.mark.parametrize(
    ("array", "ids"),
    [
        (pa.array([2**64 - 1, None], pa.uint64()), [-1, None]),
        (pa.array([-3, None], pa.int8()), [-3, None]),
        (pa.array([260.0, float("nan")], pa.float32()), [260, None]),
        (pa.array([decimal.Decimal(2**62 + 1), None], pa.decimal128(38, 2)), [2**62 + 1, None]),
        (pa.array([True, None]), [1, None]),
        (pa.array(["a", None]).dictionary_encode(), ["a", None]),
        (pa.array(["a", None], pa.string_view()), ["a", None]),
        (pa.array([b"\xff\x00", None], pa.binary(2)), [b"\xff\x00", None]),
        (pa.array([datetime.date(2024, 1, 31), None]), ["2024-01-31", None]),
        (pa.nulls(2), [None, None]),
    ],
)
def test_arrow_types_as_ids(array, ids, save):
    path = save(columnar(pq.write_table, pa.table({"a": array})))
    schema = Schema(columns=[Column(name="a", kind="id")])
    assert read(path, schema, labels=False).ids[:, 0].equal(to_keys(ids))


@pytest.mark.parametrize("write", [json_lines, parquet])
def test_fields_of_a_struct_are_columns(write, save):
    path = save(write([{"label": i % 2, "user": {"id": i % 3, "city": "x"}} for i in range(6)]))
    assert [f.name for f in infer_schema(path).id_features] == ["user.city", "user.id"]
    assert read(path).ids[:, 1].tolist() == [0, 1, 2] * 2


def test_json_integers_beside_floats_stay_exact(save):
    ids = [2**53 + 1, 7.0, 2**64 - 1]
    assert read(save(json_lines({"y": 1, "uid": i} for i in ids))).ids[:, 0].equal(to_keys(ids))


def test_reading_needs_no_pandas(shop, save):
    program = f"""
import sys
class NoPandas:
    def find_spec(name, *_):
        if name == "pandas":
            raise ImportError(name)
sys.meta_path.insert(0, NoPandas)
from embedloom.data import Dataset, infer_schema
path = {str(save(parquet(shop.rows)))!r}
print(len(next(Dataset(path, infer_schema(path)).batches(1000))))  # Left open at exit.
"""
    assert subprocess.check_output([sys.executable, "-c", program], timeout=100) == b"120\n"


@pytest.mark.parametrize(
    "hold",
    [
        lambda table: table,
        pa.Table.to_pydict,
        lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
        lambda table: table.to_pandas(integer_object_nulls=True),
    ],
)
def test_rows_in_memory(hold, shop):
    batch = to_batch(hold(pa.Table.from_pylist(shop.rows)), shop.schema)
    assert_same(batch, shop.batch, ("numbers", "ids", "lists"))


def test_a_few_rows_in_memory(shop):
    fields = "numbers", "ids", "lists"
    for i, row in enumerate(shop.rows[:12]):
        assert_same(to_batch(row, shop.schema), shop.batch[i : i + 1], fields)
    for count in (0, 12):
        columns = {name: [row[name] for row in shop.rows[:count]] for name in shop.rows[0]}
        assert_same(to_batch(columns, shop.schema), shop.batch[:count], fields)


def test_bad_rows_in_memory(shop):
    table = pa.Table.from_pylist(shop.rows)
    with pytest.raises(InputError, match=r"row 0, column 'user_id'.*too large to be exact"):
        to_batch(table.to_pandas(), shop.schema)
    with pytest.raises(InputError, match="lacks 'item'"):
        to_batch(table.drop_columns("item"), shop.schema)
    with pytest.raises(InputError, match="differ in length"):
        to_batch(table.to_pydict() | {"item": ["a"]}, shop.schema)
