"""Global batch t depends on the rows, the seed, the epoch and t alone."""

import gc
import os
import shutil
import subprocess
import sys
import threading
import tracemalloc

import pytest
import torch

from embedloom import InputError
from embedloom.data import Column, DataConfig, Dataset, Schema
from tests.data.support import delimited, tfrecords
from tests.data.test_formats import parquet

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
    assert orders[0][:6] == [13, 29, 41, 20, 45, 31]


def test_the_order_ignores_formats_threads_blocks_and_batch_size(folder, request):
    config = DataConfig(shuffle_rows=50, keep_negatives=0.5)
    expected = flat(order(Dataset(folder(), SCHEMA, config), training=True, threads=1))
    request.getfixturevalue("small_blocks")
    for write in (delimited, parquet, tfrecords):
        dataset = Dataset(folder(write, write.__name__), SCHEMA, config)
        assert flat(order(dataset, 7, training=True, threads=3)) == expected


def test_starting_at_a_later_batch(folder):
    dataset = Dataset(folder(), SCHEMA, DataConfig(shuffle_rows=50))
    whole = order(dataset, training=True)
    for start in (1, 12, 13):
        assert order(dataset, training=True, start=start) == whole[start:]


@pytest.mark.parametrize("ranks", [2, 3, 5, 13])
def test_the_shares_of_all_ranks_make_up_each_global_batch(ranks, folder):
    dataset = Dataset(folder(), SCHEMA)
    shares = [lambda n, r=r: (n * r // ranks, n * (r + 1) // ranks) for r in range(ranks)]
    parts = [order(dataset, training=True, share=share) for share in shares]
    assert [flat(step) for step in zip(*parts, strict=True)] == order(dataset, training=True)
    assert [batch.global_rows for batch in dataset.batches(16, share=shares[0])] == [16] * 12 + [11]


def test_thinning_keeps_all_positives_and_only_applies_to_training(folder):
    dataset = Dataset(folder(), SCHEMA, DataConfig(keep_negatives=0.25))
    rows = flat(order(dataset, training=True))
    assert sorted(row for row in rows if row % 4 == 0) == list(range(0, ROWS, 4))
    assert 20 < sum(row % 4 != 0 for row in rows) < 56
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
from embedloom import InputError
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


def test_rows_that_were_read_are_not_held(save, monkeypatch):
    monkeypatch.setattr("embedloom.data.formats.base.BLOCK_BYTES", 1 << 16)
    rows = 2_000_000
    path = save("label,row,bag\n" + "1,123456,7\n" * rows)
    dataset = Dataset(path, SCHEMA, DataConfig(shuffle_rows=10_000))
    next(dataset.batches(1))
    tracemalloc.start()
    try:
        assert sum(map(len, dataset.batches(4096, training=True, threads=2))) == rows
        assert tracemalloc.get_traced_memory()[1] < 28 * rows / 3
    finally:
        tracemalloc.stop()
