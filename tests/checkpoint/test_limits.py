"""Limits, statistics and 16-bit rows through a checkpoint, and into a table with other limits."""

import json

import numpy as np
import pytest
import torch

import embedloom as el
from embedloom.checkpoint import History
from embedloom.tables import HashTable
from tests.checkpoint.support import LIMITED, Job, assert_refused, best_keys, plain


def test_a_job_with_limits_resumes_with_its_statistics(tmp_path, small_pieces, command):
    unbroken = Job(**LIMITED).train(5).save(tmp_path)
    stats = unbroken.snapshot()["stats"]["item"]
    assert stats["evicted"]
    item = json.loads(command("inspect", tmp_path, "--json").out)["tables"]["item"]
    assert (item["stats"], item["limits"]["max_keys"], item["dtype"]) == (stats, 150, "bfloat16")
    unbroken.train(4)
    resumed = Job(seed=1, **LIMITED).train(1)
    resumed.load(tmp_path)
    assert resumed.train(4).snapshot() == unbroken.snapshot()


@pytest.mark.parametrize("start", [el.load, el.warm_start])
@pytest.mark.parametrize("policy", ["lru", "lfu"])
def test_a_smaller_table_keeps_its_best_keys_and_never_holds_all(
    tmp_path, small_pieces, caplog, monkeypatch, policy, start
):
    source = Job().train(2).save(tmp_path / "0")
    source.train(3).save(tmp_path / "1", since=tmp_path / "0")
    rows = source.snapshot()["stores"]["item"]
    job = Job(item={"max_keys": 100, "when_full": policy})
    sizes, store, append = [], job.model.item.tables["item"].store, HashTable.append

    def watched(self, keys):
        added = append(self, keys)
        sizes.append(len(store))
        return added

    monkeypatch.setattr(HashTable, "append", watched)
    start(tmp_path / "1", job.model, job.optimizers)
    restamped = {"last_seen": bytes(8)} if start is el.warm_start else {}
    snapshot = job.snapshot()
    assert snapshot["stores"]["item"] == {
        k: rows[k] | restamped for k in best_keys(rows, policy, 100)
    }
    assert snapshot["stats"]["item"]["evicted"] == len(rows) - 100
    assert f"keeps 100 of the {len(rows)} keys" in caplog.text
    assert max(sizes) < 150 < len(rows) / 3
    assert job.train(2).model.item.num_keys == 100


def test_a_table_that_raises_when_full_refuses_too_many_keys(tmp_path):
    Job().train(2).save(tmp_path)
    job = Job(item={"max_keys": 100, "when_full": "error"})
    assert_refused(job, tmp_path, r"table 'item' has \d+ keys in .*max_keys is 100")


def test_limits_can_be_lifted(tmp_path, caplog):
    stores = Job(**LIMITED).train(4).save(tmp_path).snapshot()["stores"]
    job = Job(item={"dtype": torch.bfloat16}, user={"admit_after": 1, "fallback": True})
    job.load(tmp_path)
    assert "no waiting key is loaded" in caplog.text
    del stores["user/id waiting"]
    assert job.snapshot()["stores"] == stores
    assert job.train(2).model.item.num_keys > 150


def test_admission_and_a_time_to_live_can_be_added(tmp_path):
    rows = Job().train(4).save(tmp_path).snapshot()["stores"]["item"]
    job = Job(item={"admit_after": 1000, "ttl_steps": 2})
    job.load(tmp_path)
    assert job.snapshot()["stores"]["item"] == rows
    job.train(1, batch=0)
    seen_last = {key for key, row in rows.items() if np.frombuffer(row["last_seen"], "i8") == 3}
    assert job.snapshot()["stores"]["item"].keys() == seen_last


@pytest.mark.parametrize(
    ("saved", "own"),
    [
        (torch.float32, torch.bfloat16),
        (torch.float16, torch.float32),
        (torch.bfloat16, torch.float16),
    ],
)
def test_rows_take_the_tables_dtype(tmp_path, small_pieces, caplog, saved, own):
    Job(item={"dtype": saved}).train(2).save(tmp_path)
    keys, rows = el.read_table(tmp_path, "item")
    job = Job(item={"dtype": own})
    job.load(tmp_path)
    assert torch.equal(job.model.item.eval()(keys).float(), rows.to(own).float())
    assert ("rounded" in caplog.text) == (own != torch.float32)


WITH_FALLBACK = {"user": {"fallback": True}}


def unknown_reads(module):
    return module(torch.tensor([12345]), read_only=True)


def test_a_fallback_row_survives_a_chain(tmp_path):
    unbroken = Job(**WITH_FALLBACK).train(2).save(tmp_path / "0")
    for number in 1, 2:
        unbroken.train(1).save(tmp_path / str(number), since=tmp_path / str(number - 1))
    row = unknown_reads(unbroken.model.user)
    assert row.all()
    unbroken.train(2)
    resumed = Job(seed=1, **WITH_FALLBACK)
    resumed.load(tmp_path / "2")
    assert resumed.train(2).snapshot() == unbroken.snapshot()

    table = el.Embedding(dim=2, name="person", fallback=True)
    assert el.warm_start(tmp_path / "2", table, tables={"person": "user/id"}) == ["person"]
    assert torch.equal(unknown_reads(table), row)


def test_a_fallback_row_can_be_added_and_dropped(tmp_path, caplog):
    def moments(job):
        return plain([job.dense.state[parameter] for parameter in job.model.top.parameters()])

    source, job = Job().train(2).save(tmp_path), Job(**WITH_FALLBACK).train(3)
    job.load(tmp_path)
    assert job.snapshot()["stores"] == source.snapshot()["stores"] | {"user/id.fallback": {}}
    assert moments(job) == moments(source)
    assert unknown_reads(job.train(1).model.user).all()

    source, job = job.save(tmp_path), Job()
    job.load(tmp_path)
    assert "'user/id.fallback' is not loaded" in caplog.text
    stores = source.snapshot()["stores"]
    del stores["user/id.fallback"]
    assert job.snapshot()["stores"] == stores
    assert moments(job) == moments(source)


@pytest.mark.parametrize("max_keys", [None, 400])
def test_a_checkpoint_moves_between_disk_and_memory(tmp_path, small_pieces, max_keys):
    def build(on_disk):
        tier = {"disk_folder": tmp_path / "rows", "memory_budget": 12_000} if on_disk else {}
        return Job(item={"max_keys": max_keys, **tier})

    expected = build(on_disk=False).train(24, batch=60).snapshot()
    history, job = History(tmp_path), build(on_disk=True)
    for step, on_disk in enumerate([True, False, True, True]):
        for half in 2 * step, 2 * step + 1:  # A delta that is compared, and one that is tracked.
            job.train(3, batch=60).save(history.path(half), since=history.newest())
        job = build(on_disk)
        job.load(tmp_path)
    assert job.snapshot() == expected
    table = job.model.item.tables["item"]
    assert table.nbytes - table.store.index_bytes <= 12_000 < table.disk_bytes


def test_a_table_on_disk_takes_a_lower_limit(tmp_path, small_pieces):
    rows = Job().train(4).save(tmp_path).snapshot()["stores"]["item"]
    job = Job(item={"max_keys": 300, "disk_folder": tmp_path, "memory_budget": 8000})
    job.load(tmp_path)
    assert job.snapshot()["stores"]["item"] == {k: rows[k] for k in best_keys(rows, "lru", 300)}
