"""A seeded part of `make crashes`, and proof that the harness finds faults."""

from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.crashes import tracer
from tests.crashes.harness import Harness, Race, Reader, Writer
from tests.crashes.scenarios import RACES, READERS, STARTS, WRITERS, file

pytestmark = pytest.mark.skipif(not tracer.SUPPORTED, reason="needs Linux on x86-64 or AArch64")


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield Harness(tmp_path_factory.mktemp("crashes"), STARTS)
    torch.set_num_threads(threads)


def assert_no_faults(trial):
    assert trial.faults == []
    assert trial.count > 0


@pytest.mark.parametrize("name", WRITERS)
def test_a_kill_leaves_the_old_state_or_the_new_and_a_retry_finishes(harness, name):
    assert_no_faults(harness.kill(WRITERS[name], size=2, seed=name))


@pytest.mark.parametrize("name", RACES)
def test_a_race_ends_as_some_serial_order_does(harness, name):
    assert_no_faults(harness.race(RACES[name], size=1, seed=name))


@pytest.mark.parametrize("name", READERS)
def test_a_damaged_file_is_refused_by_name_or_changes_no_score(harness, name):
    assert_no_faults(harness.damage(READERS[name], size=10, seed=name))


def test_the_harness_sees_arrow_write_in_place(harness):
    write = partial(pq.write_table, pa.table({"a": [1]}), "a.parquet")
    count, faults = harness.kill(Writer("inputs", write, partial(file, "a.parquet")))
    assert len(faults) == count - 1 > 1  # Only a kill before the file is made is harmless.
    assert all("write a.parquet: neither the old state nor a new one" in fault for fault in faults)


def test_the_harness_sees_a_temporary_file_that_stays(harness):
    def write():
        draft = Path(f"draft-{len(list(Path().iterdir()))}")
        draft.write_text("new")
        draft.replace("out")

    faults = harness.kill(Writer("inputs", write, partial(file, "out"))).faults
    assert [fault.rpartition(", ")[2] for fault in faults] == ["left over: draft-0"] * 2


def test_the_harness_sees_a_lost_update(harness):
    def append(letter):
        Path("out").write_bytes((file("out") or b"") + letter)

    assert harness.race(Race("inputs", partial(append, b"a"), partial(append, b"b"))).faults


def test_the_harness_sees_a_file_that_is_not_verified(tmp_path):
    def write():
        Path("model").mkdir()
        Path("model/bias").write_text("4")

    def score():
        Path("scores.csv").write_text(Path("model/bias").read_text())

    harness = Harness(tmp_path, {"model": (None, write)})
    deleted, flipped = harness.damage(Reader("model", "model", score)).faults
    assert deleted.startswith("model/bias deleted: not refused by name")
    assert flipped == "byte 0 of model/bias flipped: the scores change"
