"""Global batch t depends on the rows, the seed, the epoch and t alone."""

import gc
import gzip
import os
import shutil
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from embedloom import InputError, to_keys
from embedloom.data import Column, DataConfig, Dataset, Schema
from embedloom.data.batch import concatenate
from tests.data.support import bytes_read, delimited, json_lines, tfrecords
from tests.data.test_formats import FORMATS, parquet

SCHEMA = Schema(
    columns=[
        Column(name="label", kind="label"),
        Column(name="row", kind="id"),
        Column(name="bag", kind="list", separator="|"),
    ]
)
SIZES = [130, 1, 47, 25]
ROWS = sum(SIZES)


@pytest.fixture
def folder(save):
    """Uneven files, whose rows each hold their own number."""

    def make(write=delimited, name="data"):
        first = 0
        for index, size in enumerate(SIZES):
            numbers = range(first, first := first + size)
            rows = [{"label": int(i % 4 == 0), "row": i, "bag": [i] * (i % 3)} for i in numbers]
            path = save(write(rows), f"{name}/part-{index * 5}")
        return path.parent

    return make


def order(dataset, size=16, **options):
    batches = []
    for batch in dataset.batches(size, **options):
        rows = batch.ids[:, 0]
        keys, offsets = batch.lists["bag"]
        assert keys.equal(rows.repeat_interleave(rows % 3))
        assert offsets.equal(torch.cumsum(rows % 3, 0) - rows % 3)
        assert batch.labels.equal((rows % 4 == 0).float())
        batches.append(rows.tolist())
    return batches


def equal_shares(ranks):
    return [lambda n, r=r: (n * r // ranks, n * (r + 1) // ranks) for r in range(ranks)]


def numbered_rows(count):
    return [{"label": int(i % 4 == 0), "row": i, "bag": [i] * (i % 3)} for i in range(count)]


def flat(batches):
    return [row for batch in batches for row in batch]


def test_without_shuffling_rows_come_in_order(folder):
    batches = order(Dataset(folder(), SCHEMA))
    assert flat(batches) == list(range(ROWS))
    assert list(map(len, batches)) == [16] * 12 + [11]
    assert order(Dataset(folder(), SCHEMA, DataConfig(shuffle=False)), training=True) == batches


def test_each_seed_and_epoch_has_its_own_order_of_all_rows(folder):
    dataset = Dataset(folder(), SCHEMA, DataConfig(shuffle_rows=50))
    orders = [flat(order(dataset, training=True, seed=s, epoch=e)) for s in (0, -1) for e in (0, 1)]
    assert all(sorted(rows) == list(range(ROWS)) for rows in orders)
    assert len(set(map(tuple, orders))) == 4
    # Saved runs resume in this order. It must never change.
    assert orders[0][:6] == [0, 12, 26, 39, 50, 64]


WRITERS = {name: FORMATS[name] for name in ("csv gzip", "csv zstd", "parquet", "orc")} | {
    "jsonl with blank lines": lambda rows: json_lines(rows).replace("}\n", "}\r\n \n").strip(),
    "tfrecord": tfrecords,
    "tfrecord gzip": lambda rows: gzip.compress(tfrecords(rows)),
    "utf-16": lambda rows: delimited(rows).encode("utf-16"),
    "csv with a mark and CR": lambda rows: "\ufeff" + delimited(rows, lineterminator="\r").strip(),
    "csv with quoted breaks and blank rows": lambda rows: (
        "My log\n\n"
        + delimited(
            [{"note": ['a\n"b"\n1,2,3', "", " é"][row["row"] % 3]} | row for row in rows]
        ).replace("7\n", "7\n\n,,,\n \r\n")
    ),
}


@pytest.mark.parametrize("room", [1 << 30, 0], ids=["temporary files", "no room for them"])
@pytest.mark.parametrize("name", WRITERS)
def test_the_order_ignores_formats_threads_and_blocks(name, room, save, request, monkeypatch):
    rows, config = numbered_rows(700), DataConfig(shuffle_rows=200, keep_negatives=0.5)
    table = pa.Table.from_pylist(rows)
    expected = order(Dataset(table, SCHEMA, config), 3, training=True, threads=1)
    request.getfixturevalue("small_blocks")
    monkeypatch.setattr("embedloom.data.scratch._MOST_BYTES", room)
    dataset = Dataset(save(WRITERS[name](rows)), SCHEMA, config)
    assert order(dataset, 3, training=True, threads=3) == expected
    assert flat(order(dataset, start=30)) == list(range(480, 700))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("size", "ranks"), [(1, 2), (16, 3), (16, 13), (70, 2), (70, 5), (500, 3)])
def test_the_shares_of_all_ranks_make_up_each_batch_from_any_start(training, size, ranks, folder):
    dataset = Dataset(folder(), SCHEMA, DataConfig(shuffle_rows=1))
    whole = order(dataset, size, training=training)
    assert sorted(flat(whole)) == list(range(ROWS))
    for start in {0, len(whole) * 2 // 3, len(whole) - 1, len(whole)}:
        options = {"training": training, "start": start, "threads": 1}
        parts = [order(dataset, size, share=share, **options) for share in equal_shares(ranks)]
        assert [flat(step) for step in zip(*parts, strict=True)] == whole[start:]
    assert order(dataset, size, training=training, start=1, stop=3) == whole[1:3]
    own = dataset.batches(size, training=training, share=equal_shares(ranks)[0])
    assert [batch.global_rows for batch in own] == list(map(len, whole))


def test_shares_in_any_order_are_consecutive_rows(folder):
    dataset = Dataset(folder(), SCHEMA, any_order=True)
    parts = [order(dataset, share=share) for share in equal_shares(3)]
    assert flat(map(flat, parts)) == list(range(ROWS))
    assert [len(flat(step)) for step in zip(*parts, strict=True)] == [16] * 12 + [11]


@pytest.mark.parametrize("in_memory", [False, True])
def test_text_columns_of_every_arrow_layout_have_their_keys_when_shuffled(in_memory, tmp_path):
    few = [["a", None, "", "7", "é"][i % 5] for i in range(3003)]
    texts = {
        "few": pa.array(few),
        "many": pa.array([f"id{i}" if i % 7 else None for i in range(3003)]),
        "large": pa.array(few[::-1], pa.large_string()),
        "bytes": pa.array(few, pa.binary()),
        "late": pa.array([None] * 2500 + few[:503]),
        "none": pa.nulls(3003, pa.string()),
    }
    table = pa.table({"row": range(-3, 3000), **texts})[3:]
    pq.write_table(table, tmp_path / "log", row_group_size=700)
    schema = Schema(columns=[Column(name=name, kind="id") for name in table.column_names])
    source, config = table if in_memory else tmp_path / "log", DataConfig(shuffle_rows=500)
    data = Dataset(source, schema, config, labels=False, keep=["few"])
    batch = concatenate(list(data.batches(100, training=True)))
    rows = table.take(batch.id("row").numpy())
    assert (len(rows), batch.kept) == (3000, rows.select(["few"]))
    for name in texts:
        assert batch.id(name).equal(to_keys(rows[name].cast(pa.string()).to_pylist()))


def test_kept_columns_follow_their_rows_through_a_temporary_file(save):
    config = DataConfig(shuffle_rows=100)
    dataset = Dataset(save(parquet(numbered_rows(300))), SCHEMA, config, keep=["row"])
    kept = [batch.kept["row"].to_pylist() for batch in dataset.batches(16, training=True)]
    assert kept == order(dataset, training=True)


@pytest.mark.parametrize("write", [str.encode, lambda text: gzip.compress(text.encode(), 1)])
def test_every_batch_of_a_file_that_is_sorted_by_label_is_mixed(write, save):
    text = "label,row,bag\n" + "".join(f"{int(i >= 90_000)},{i},\n" for i in range(100_000))
    dataset = Dataset(save(write(text)), SCHEMA, DataConfig(shuffle_rows=16_384))
    batches = list(dataset.batches(1024, training=True))
    assert all(0.08 < batch.labels.mean() < 0.12 for batch in batches)
    rows = torch.cat([batch.ids[:, 0] for batch in batches]).numpy()
    assert np.array_equal(np.sort(rows), np.arange(100_000))
    assert abs(np.corrcoef(rows, np.arange(100_000))[0, 1]) < 0.02


def test_a_rank_and_a_resume_do_not_decode_the_rows_of_others(save):
    """Every row that they do not need, or that is not near one, is bad."""
    lines = [f"{i % 2},{i},\n" for i in range(40_000)]
    config, path = DataConfig(shuffle_rows=4096), save("label,row,bag\n" + "".join(lines))
    for options, most in ({"share": equal_shares(4)[1]}, 0.26), ({"start": 75}, 0.3):
        path.write_text("label,row,bag\n" + "".join(lines))
        options |= {"training": True}
        rows = torch.cat(
            [b.ids[:, 0] for b in Dataset(path, SCHEMA, config).batches(512, **options)]
        )
        near = set((rows // 64).tolist())
        assert len(near) * 64 < most * len(lines)
        spoiled = [line if i // 64 in near else "x" + line[1:] for i, line in enumerate(lines)]
        path.write_text("label,row,bag\n" + "".join(spoiled))
        again = Dataset(path, SCHEMA, config).batches(512, **options)
        assert torch.cat([batch.ids[:, 0] for batch in again]).equal(rows)


@pytest.mark.parametrize(
    ("write", "place"),
    [
        (delimited, "line 602"),
        (json_lines, "line 601"),
        (tfrecords, "record 601"),
        (parquet, "row 601"),
    ],
)
def test_a_bad_row_in_a_shuffled_pass_is_placed_or_skipped(write, place, save):
    rows = numbered_rows(700)
    rows[600]["label"] = 7
    path = save(write(rows))
    with pytest.raises(InputError, match=f"{place}, column 'label'"):
        order(Dataset(path, SCHEMA, DataConfig(shuffle_rows=200)), 2, training=True)
    dataset = Dataset(path, SCHEMA, DataConfig(shuffle_rows=200, skip_bad_rows=True))
    parts = [order(dataset, training=True, share=share) for share in equal_shares(2)]
    assert sorted(flat(map(flat, parts))) == [i for i in range(700) if i != 600]
    assert dataset.skipped_rows == 1


@pytest.mark.parametrize(
    ("write", "filler", "place"),
    [
        (delimited, "x", "line 1202"),
        (lambda rows: "\ufeff" + delimited(rows).replace("\n", "\r\n\r\n"), "x", "line 2403"),
        (delimited, "1,2,3," + "x" * 993 + "\n", "line 13202"),
        (json_lines, "x", "line 1201"),
        (tfrecords, "x", "record 1201"),
    ],
    ids=["csv", "blank lines", "rows within quotes", "json", "tfrecord"],
)
def test_a_large_file_that_is_scanned_in_parts_has_each_row_once(write, filler, place, save):
    rows = [row | {"note": filler * (10_000 // len(filler))} for row in numbered_rows(1300)]
    rows[1200]["label"] = 7
    path = save(write(rows))
    with pytest.raises(InputError, match=f"{place}, column 'label'"):
        order(Dataset(path, SCHEMA), training=True)
    dataset, before = Dataset(path, SCHEMA, DataConfig(skip_bad_rows=True)), bytes_read()
    assert dataset.count_rows() == 1300
    assert round((bytes_read() - before) / path.stat().st_size) == (1 if filler == "x" else 2)
    assert flat(order(dataset, start=1)) == [i for i in range(16, 1300) if i != 1200]


def test_a_file_that_is_cut_between_two_epochs_is_refused(save):
    path = save(delimited(numbered_rows(300)))
    order(dataset := Dataset(path, SCHEMA), training=True)
    path.write_text(delimited(numbered_rows(200)))
    with pytest.raises(InputError, match="has changed"):
        order(dataset, training=True, epoch=1)


def test_thinning_keeps_all_positives_and_only_applies_to_training(folder):
    dataset = Dataset(folder(), SCHEMA, DataConfig(keep_negatives=0.25))
    rows = flat(order(dataset, training=True))
    assert sorted(row for row in rows if row % 4 == 0) == list(range(0, ROWS, 4))
    assert sum(row % 4 != 0 for row in rows) == 38
    assert set(rows) != set(flat(order(dataset, training=True, epoch=1)))
    assert dataset.estimate_rows(training=True) == 51 + 38
    assert len(flat(order(dataset))) == dataset.estimate_rows() == ROWS


@pytest.mark.parametrize("write", [delimited, parquet])
@pytest.mark.parametrize(("share", "held"), [(0.2, 41), (25 / ROWS, 25), (0.9, 183), (1e-9, 1)])
def test_holding_out_the_end(write, share, held, folder, small_blocks):
    train, test = Dataset(folder(write), SCHEMA, DataConfig(holdout=share)).hold_out()
    assert sorted(flat(order(train, training=True))) == list(range(ROWS - held))
    assert flat(order(test)) == list(range(ROWS - held, ROWS))
    assert (train.estimate_rows(), test.estimate_rows()) == (ROWS - held, held)
    assert train.fingerprint() != test.fingerprint()


def test_the_fingerprint_follows_content_and_not_place(folder, tmp_path):
    before = Dataset(folder(), SCHEMA).fingerprint()
    moved = shutil.copytree(folder(), tmp_path / "moved", copy_function=shutil.copy)
    os.utime(moved / "part-0", (0, 0))
    assert Dataset(moved, SCHEMA).fingerprint() == before
    (moved / "part-0").write_text((moved / "part-0").read_text().replace("0,77,", "1,77,"))
    assert Dataset(moved, SCHEMA).fingerprint() != before


def test_one_changed_label_in_a_large_file_changes_the_fingerprint(tmp_path):
    path, row = tmp_path / "large.csv", b"0,1," + b"7" * 1019 + b"\n"
    header = b"label,row,bag\n"
    with path.open("wb") as file:
        file.writelines([header, *[row * 1024] * 257])
    before = Dataset(path, SCHEMA).fingerprint()
    # What run state 1 holds for this file: a hash of only 256 samples of it.
    sampled = "825c97434eb817af7c2a1e85ecaba196"
    assert Dataset(path, SCHEMA).matches(sampled)
    with path.open("r+b") as file:
        file.seek(len(header) + 500 * len(row))
        file.write(b"1")
    assert not Dataset(path, SCHEMA).matches(before)
    with path.open("r+b") as file:
        file.seek(len(header))
        file.write(b"1")
    assert not Dataset(path, SCHEMA).matches(sampled)
    path.unlink()


def test_a_forked_child_is_refused_the_batches_of_its_parent(folder):
    program = f"""
import os
from embedloom import InputError, to_keys
from embedloom.data import Dataset, infer_schema
path = {str(folder())!r}
batches = Dataset(path, infer_schema(path)).batches(1)
if os.fork() == 0:
    try:
        list(batches)
    except InputError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
print(len(list(batches)))
"""
    output = subprocess.check_output([sys.executable, "-c", program], timeout=100, text=True)
    assert "before a fork" in output
    assert output.endswith(f"\n{ROWS}\n")


def test_an_error_comes_after_the_rows_before_it(folder, save):
    path = folder()
    save("label,row,bag\n7,1,\n", "data/part-99")
    batches = Dataset(path, SCHEMA).batches(ROWS, threads=2)
    assert len(next(batches)) == ROWS
    with pytest.raises(InputError, match="part-99, line 2"):
        next(batches)


def test_threads_end_when_batches_are_closed_or_dropped(folder, small_blocks):
    before = set(threading.enumerate())
    dataset = Dataset(folder(), SCHEMA)
    with dataset.batches(1, threads=2) as batches:
        next(batches)
        assert set(threading.enumerate()) > before
    next(dataset.batches(1, threads=2))
    gc.collect()
    assert set(threading.enumerate()) <= before


def test_rows_that_were_read_are_not_held(save, monkeypatch, traceable):
    monkeypatch.setattr("embedloom.data.formats.streams.BLOCK_BYTES", 1 << 16)
    rows = 2_000_000
    path = save("label,row,bag\n" + "1,123456,7\n" * rows)
    dataset = Dataset(path, SCHEMA, DataConfig(shuffle_rows=40_000))
    next(dataset.batches(1))
    tracemalloc.start()
    try:
        assert sum(map(len, dataset.batches(4096, training=True, threads=2))) == rows
        assert tracemalloc.get_traced_memory()[1] < 28 * rows / 3
    finally:
        tracemalloc.stop()
