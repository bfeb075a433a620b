"""A reader's memory is bounded in bytes, however large the rows are."""

import contextlib
import time
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedloom.data import Column, DataConfig, Dataset, Schema, infer_schema, open_source

MIB = 1 << 20
pytestmark = pytest.mark.usefixtures("traceable")

ROWS, IDS = 120_000, 1000  # 915 MiB of keys
SCHEMA = Schema(
    columns=[
        Column(name="label", kind="label"),
        Column(name="row", kind="id"),
        Column(name="history", kind="list"),
    ]
)


@pytest.fixture(scope="module")
def long_lists(tmp_path_factory):
    path, step = tmp_path_factory.mktemp("lists") / "log.parquet", 10_000
    history = pa.ListArray.from_arrays(np.arange(step + 1) * IDS, np.ones(step * IDS, np.int64))
    parts = [
        pa.table({"label": rows % 2, "row": rows, "history": history})
        for rows in np.arange(ROWS).reshape(-1, step)
    ]
    pq.write_table(pa.concat_tables(parts), path)
    return path


@contextlib.contextmanager
def allocates_under(limit):
    """Counts NumPy's arrays, which is what batches are made of."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def test_a_shuffle_window_holds_at_most_128_mib_of_the_file(long_lists):
    dataset = Dataset(long_lists, SCHEMA)
    with allocates_under(500 * MIB):
        rows = [row for b in dataset.batches(1000, training=True) for row in b.ids[:, 0].tolist()]
    assert sorted(rows) == list(range(ROWS))
    assert max(rows[:1000]) - min(rows[:1000]) > 0.95 * ROWS


def test_reading_ahead_of_a_slow_loop(long_lists):
    dataset = Dataset(long_lists, SCHEMA, DataConfig(keep_negatives=0.5))
    with allocates_under(200 * MIB):
        with dataset.batches(1024, threads=2, share=lambda n: (0, 1)) as batches:
            next(batches)
            held = 0
            while held != (held := tracemalloc.get_traced_memory()[0] // MIB):
                time.sleep(0.3)
        assert dataset.estimate_rows(training=True) == 0.75 * ROWS


def test_inference_samples_fewer_long_rows(long_lists):
    before, pool = pa.default_memory_pool(), pa.proxy_memory_pool(pa.default_memory_pool())
    pa.set_memory_pool(pool)
    try:
        assert infer_schema(long_lists).list_features[0].name == "history"
    finally:
        pa.set_memory_pool(before)
    assert 0 < pool.max_memory() < 300 * MIB


def test_long_texts_that_parquet_stores_once_come_in_small_batches(tmp_path):
    texts = pa.DictionaryArray.from_arrays(np.zeros(20_000, np.int32), ["x" * 5000])
    pq.write_table(pa.table({"text": texts}), tmp_path / "a", store_schema=False)
    batches = [(len(batch), batch.nbytes) for batch in open_source(tmp_path / "a")]
    assert sum(rows for rows, _ in batches) == 20_000
    assert max(size for _, size in batches[1:]) <= 8 * MIB
