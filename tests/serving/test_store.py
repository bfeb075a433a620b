"""The store of versions, with no run around it. The oracle is the live model's own rows."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist

import embedloom as el
from embedloom import checkpoint, storage
from embedloom.checkpoint.export import Checkpoint, Export, Store, changes, layers, write_export
from embedloom.checkpoint.export.live import Publisher
from embedloom.checkpoint.export.publishing import Contents, publish_weights
from tests import processes
from tests.serving.support import flip_a_bit
from tests.serving.test_tables import DTYPES, assert_as_stored

CONTENTS = Contents("test", {"about.txt": "a test"})
KEYS = torch.arange(-50, 3000)


def new_model(size=1000):
    tables = {"item": el.Embedding(6, name="item"), "n": el.Embedding(2, name="item.counts")}
    model = torch.nn.ModuleDict(tables | {"top": torch.nn.Linear(2, 1)})
    for table in tables.values():
        table.assign(torch.arange(size), torch.randn(size, table.dim))
    return model


def change(model, random, most=60):
    for table in model["item"], model["n"]:
        table.remove(random.integers(1200, size=random.integers(most)))
        keys = random.integers(1200, size=random.integers(most))
        table.assign(keys, torch.randn(len(keys), table.dim))
    model["top"].reset_parameters()


def publish(model, store, scratch, since=None, **options):
    el.save(scratch, model, since=since)
    return publish_weights(Store(store), Checkpoint(scratch), CONTENTS, **options)


def assert_serves(export, model, dtype="fp32"):
    for table, stored_as in (model["item"], dtype), (model["n"], "fp32"):
        rows = table(KEYS, read_only=True)
        assert_as_stored(export.tables.lookup(table.name, KEYS), rows, stored_as)
        assert torch.equal(export.tables.contains(table.name, KEYS), table.contains(KEYS))
        keys, rows = map(torch.cat, zip(*export.sources[table.name].batches(), strict=True))
        assert sorted(keys.tolist()) == sorted(table.keys().tolist())
        assert export.sources[table.name].num_keys == len(keys)
        assert_as_stored(rows, table(keys, read_only=True), stored_as)
    assert torch.equal(export.dense()["top.weight"], model["top"].weight)
    assert (export.root / "about.txt").read_text() == "a test"


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("way", "dtype"),
    [*zip(["live", "full saves", "delta saves"], DTYPES, strict=True), ("live", "int8")],
)
def test_every_version_has_the_models_rows(tmp_path, monkeypatch, way, dtype):
    monkeypatch.setattr(layers, "_BATCH_BYTES", 8000)
    monkeypatch.setattr(changes, "_BYTES_IN_MEMORY", 500)
    model, random, store = new_model(), np.random.default_rng(0), tmp_path / "store"
    live, kinds, depths = Publisher(store, model, CONTENTS, tmp_path, dtype=dtype), [], []
    for number in range(1, 27):
        if way == "live":
            result = live.publish()
        else:
            since = tmp_path / f"{number - 1}" if way == "delta saves" and number > 1 else None
            result = publish(model, store, tmp_path / f"{number}", since, dtype=dtype)
        assert result["version"] == Export(store).version == number
        assert_serves(Export(store), model, dtype)
        kinds.append(result["delta"])
        depths.append(len(Store(store).version(number).deltas))
        change(model, random, most=70)
    assert kinds.count(False) == 2  # the first, and one compaction
    assert max(depths) == 8
    opened = Store(store)
    assert opened.index().versions == list(range(17, 27))
    needed = {store / file.path for n in range(17, 27) for file in opened.version(n).files}
    assert files_in(store / "data") == needed
    assert len(files_in(store / "versions")) == 10
    assert not checkpoint.verify(store)


def test_a_delta_holds_only_what_changed(tmp_path):
    model, store = new_model(50_000), tmp_path / "store"
    base = publish(model, store, tmp_path / "a")
    model["item"].assign([7, 60_000], torch.ones(2, 6))
    model["item"].remove([8, 9, 10])
    delta = publish(model, store, tmp_path / "b")
    assert (delta["delta"], delta["changed"], delta["removed"]) == (True, 2, 3)
    assert delta["bytes"] < 2000 < 2_000_000 < base["bytes"]
    assert Export(store).root == Export(store, 1).root
    assert publish(model, store, tmp_path / "b")["changed"] == 0
    assert not publish(model, store, tmp_path / "b", dtype="int8")["delta"]
    assert publish(model, store, tmp_path / "b")["delta"]
    assert not publish(model, store, tmp_path / "b", full=True)["delta"]
    write_export(
        tmp_path / "export", Export(store, 2), kind="t", dtype="fp32", texts=CONTENTS.texts
    )
    assert_serves(Export(tmp_path / "export"), model)


def test_delta_checkpoints_are_published_without_reading_their_base(tmp_path):
    model, store, random = new_model(), tmp_path / "store", np.random.default_rng(1)
    publish(model, store, tmp_path / "0")
    for number in 1, 2, 3:
        change(model, random)
        el.save(tmp_path / f"{number}", model, since=tmp_path / f"{number - 1}")
    for path in (tmp_path / "0").rglob("*-rows.safetensors"):
        path.unlink()
    assert publish_weights(Store(store), Checkpoint(tmp_path / "3"), CONTENTS)["delta"]
    assert_serves(Export(store), model)


def test_publishing_and_delta_checkpoints_keep_their_own_marks(tmp_path):
    model, random = new_model(), np.random.default_rng(2)
    live = Publisher(tmp_path / "store", model, CONTENTS, tmp_path)
    live.publish()
    el.save(tmp_path / "0", model)
    for number in 1, 2, 3:
        change(model, random)
        assert live.publish()["changed"] < 300
        change(model, random)
        el.save(tmp_path / f"{number}", model, since=tmp_path / f"{number - 1}")
    live.publish()
    el.load(tmp_path / "3", loaded := new_model(0))
    assert_serves(Export(tmp_path / "store"), loaded)


def test_a_live_model_is_right_after_a_rollback_a_load_and_a_failure(tmp_path):
    model, store, random = new_model(), tmp_path / "store", np.random.default_rng(3)
    live = Publisher(store, model, CONTENTS, tmp_path)
    el.save(tmp_path / "start", model)

    def fail():
        model["item"].assign([5], torch.full((1, 6), torch.nan))
        with pytest.raises(el.InputError, match="diverged"):
            live.publish()
        model["item"].remove([5])

    for mishap in Store(store).roll_back, lambda: el.load(tmp_path / "start", model), fail:
        live.publish()
        change(model, random)
        live.publish()
        change(model, random)
        mishap()
        live.publish()
        assert_serves(Export(store), model)


def test_a_damaged_version_is_named_and_not_built_on(tmp_path, caplog):
    model, store, random = new_model(), tmp_path / "store", np.random.default_rng(4)
    live = Publisher(store, model, CONTENTS, tmp_path)
    live.publish()
    for name in "delta.safetensors", "delta-removed.safetensors", "dense.safetensors", "0*.json":
        before = files_in(store)
        change(model, random)
        number = live.publish()["version"]
        (path,) = (path for path in files_in(store) - before if path.match(name))
        flip_a_bit(path, path.stat().st_size - 9)
        assert str(path) in "".join(checkpoint.verify(store))
        with pytest.raises(el.InputError, match=path.name):
            assert_serves(Export(store), model)
        assert not live.publish()["delta"]
        assert_serves(Export(store), model)
        assert f"Version {number} is damaged" in caplog.text
        with pytest.raises(el.InputError, match=f"version {number} is damaged"):
            Store(store).roll_back()


def test_a_lost_index_is_rebuilt_only_by_a_writer(tmp_path):
    model, store = new_model(), tmp_path / "store"
    publish(model, store, tmp_path / "a")
    (store / "store.json").unlink()
    with pytest.raises(el.InputError, match=r"store\.json is missing\. To repair it"):
        Export(store)
    assert publish(model, store, tmp_path / "a")["version"] == 2


def test_a_manifest_cannot_name_a_file_outside_the_store(tmp_path):
    publish(new_model(), store := tmp_path / "store", tmp_path / "a")
    fields = json.loads((path := store / "versions/00000001.json").read_text())
    fields["texts"][0]["path"] = "../a/manifest.json"
    del fields["xxh3"]
    path.write_bytes(storage.seal_fields("version", 1, fields))
    with pytest.raises(el.InputError, match="not a file of the store"):
        Export(store)


def test_publishers_take_turns(tmp_path):
    el.save(tmp_path / "a", model := new_model())

    def work(_):
        return publish_weights(Store(tmp_path / "store"), Checkpoint(tmp_path / "a"), CONTENTS)

    with ThreadPoolExecutor(4) as pool:
        assert sorted(result["version"] for result in pool.map(work, range(4))) == [1, 2, 3, 4]
    assert_serves(Export(tmp_path / "store"), model)


def killed_at(step, store, path):
    steps, real = iter(range(100)), os.fsync
    os.fsync = lambda file: (
        os.kill(os.getpid(), signal.SIGKILL) if next(steps) == step else real(file)
    )
    publish_weights(Store(store), Checkpoint(path), CONTENTS, keep=1)


def assert_kills_leave_a_whole_version(store, scratch, list_files, publish_until_killed):
    """`publish_until_killed(step, store, checkpoint)` runs in a new process for each step."""
    old, new, seen = new_model(), new_model(900), set()
    el.save(scratch / "new", new)
    for step in range(100):
        before = publish(old, store, scratch / "old", keep=1, full=True)["version"]
        assert len(list_files(store)) == 5
        with processes.started(publish_until_killed, step, store, scratch / "new") as process:
            process.join()
        is_new = Export(store).version > before
        assert_serves(Export(store), new if is_new else old)
        if not process.exitcode:
            break
        seen.add(is_new)
    assert seen == {False, True}


def test_a_kill_at_any_step_leaves_the_old_version_or_the_new(tmp_path):
    assert_kills_leave_a_whole_version(tmp_path / "store", tmp_path, files_in, killed_at)


def train_and_publish(folder):
    table = el.Embedding(4, name="item", ttl_steps=3)
    model = el.parallelize(torch.nn.Sequential(table, torch.nn.Linear(4, 1)))
    optimizer = el.optim.Adagrad(model, lr=0.1)
    live, removed = Publisher(folder / "store", model, CONTENTS, folder), 0
    for step in range(8):
        model(torch.arange(300 if step % 2 else 40) + 40 * step + dist.get_rank()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        removed += live.publish()["removed"]
        rows = table(KEYS, read_only=True)
        assert torch.equal(Export(folder / "store").tables.lookup("item", KEYS), rows)
        dist.barrier()
    assert removed


def test_ranks_publish_their_steps_and_evictions(tmp_path):
    processes.on_ranks(2, processes.in_a_group, train_and_publish, tmp_path).succeeded()


def test_the_stored_formats_still_open():
    """Keys 0 to 3 had rows of ones. Then 1 was removed, and 3 and 9 were set."""
    for name, version in ("store-1", 2), ("export-2", None):
        export = Export(path := processes.ROOT / "tests/release/formats" / name)
        assert (export.version, checkpoint.verify(path)) == (version, [])
        keys = [0, 1, 3, 9]
        assert export.tables.lookup("item", keys)[:, 0].tolist() == [1, 0, 127, 127]
        assert export.tables.lookup("item.counts", keys)[:, 1].tolist() == [1, 0, 0.25, 0.25]
