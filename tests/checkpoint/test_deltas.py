"""A base and its deltas are the same as a full save, whatever happened in between."""

import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import embedloom as el
from embedloom.checkpoint import History, merge, verify
from embedloom.checkpoint.loading import open_checkpoint
from embedloom.checkpoint.shards import TableReader
from embedloom.errors import InputError
from embedloom.nn import tables_of
from embedloom.tables import buckets_of
from tests.checkpoint.support import (
    LIMITED,
    Job,
    assert_refused,
    by_key,
    contents,
    manifest_of,
    rows_in,
    rows_of,
    stored_rows,
)


def save_chain(folder, length=4, seed=0):
    """Folders 0, 1, ... and the job's snapshot at each."""
    job = Job(seed=seed, **LIMITED).train(3, batch=80).save(folder / "0")
    snapshots = [job.snapshot()]
    for number in range(1, length):
        job.train(2, batch=40).save(folder / str(number), since=folder / str(number - 1))
        snapshots.append(job.snapshot())
    return job, snapshots


def loaded(path):
    job = Job(seed=5, **LIMITED).train(1, batch=10)
    job.load(path)
    return job


def test_a_job_resumed_from_a_delta_equals_the_unbroken_one(tmp_path, small_pieces):
    unbroken, snapshots = save_chain(tmp_path)
    assert all(snapshots[-1]["stats"][name]["evicted"] for name in ("item", "user/id"))
    unbroken.train(3)
    for number, snapshot in enumerate(snapshots):
        resumed = loaded(tmp_path / str(number))
        assert resumed.snapshot() == snapshot
    assert resumed.train(3).snapshot() == unbroken.snapshot()


def test_a_delta_holds_just_the_rows_that_changed_and_the_keys_that_left(tmp_path):
    _, snapshots = save_chain(tmp_path)
    for number in 1, 2, 3:
        folder = tmp_path / str(number)
        tables = manifest_of(folder)["tables"]
        stores = {"item": tables["item"], "user/id waiting": tables["user/id"]["waiting"]}
        for name, stored in stores.items():
            before, after = (snapshots[n]["stores"][name] for n in (number - 1, number))
            changed = {key: row for key, row in after.items() if before.get(key) != row}
            assert 0 < len(changed) < len(after)
            assert rows_in(folder, stored["parts"]) == changed
            removed = rows_in(folder, stored["delta"]["removed"])
            assert removed
            assert removed.keys() == before.keys() - after.keys()


def test_only_the_first_delta_reads_its_base(tmp_path):
    job, _ = save_chain(tmp_path, 2)
    job.train(1).save(tmp_path / "full")
    for path in tmp_path.glob("full/*/table0-*"):
        path.write_bytes(bytes(path.stat().st_size))
    job.train(1).save(tmp_path / "tracked", since=tmp_path / "full")
    with pytest.raises(InputError, match=r"table0.* was altered"):
        Job(**LIMITED).save(tmp_path / "compared", since=tmp_path / "full")

    untracked = Job().train(1).save(tmp_path / "alone")
    assert not any(table.store.changes for table in tables_of(untracked.model).values())


ACTIONS = "step look apply assign zero remove clear optimizer halve reload full delta delta back"


@settings(max_examples=20)
@given(
    st.lists(
        st.tuples(st.sampled_from(ACTIONS.split()), st.lists(st.integers(-9, 9), max_size=8)),
        min_size=8,
        max_size=25,
    )
)
def test_any_history(tmp_path_factory, actions):
    def build(dtype):
        table = el.Embedding(dim=2, name="t", admit_after=2, max_keys=6, ttl_steps=4, dtype=dtype)
        return table, el.optim.Adagrad(table, lr=0.5)

    def state(module, optimizer):
        table = module.tables["t"]
        return rows_of(table.store, optimizer.slots["t"]), rows_of(table.waiting), table.clock

    folder = tmp_path_factory.mktemp("chain")
    module, optimizer = build(torch.float32)
    table, saves = module.tables["t"], [folder / "0"]
    el.save(saves[0], module, [optimizer], rng=False)
    for action, keys in [*actions, ("delta", [])]:
        keys = torch.tensor(keys, dtype=torch.int64)
        if action in ("step", "look"):
            module(keys.repeat(1 + len(keys) % 2)).float().sum().backward()
        if action in ("step", "apply") and table.pending:
            optimizer.step()
        elif action in ("assign", "zero"):
            module.assign(keys, torch.full((len(keys), 2), 0.0 if action == "zero" else -0.0))
        elif action == "remove":
            module.remove(keys)
        elif action == "clear":
            table.clear()
        elif action == "optimizer":
            optimizer = el.optim.Adagrad(module, lr=0.5)
        elif action == "halve":
            module.to(torch.float16)
        elif action == "reload":
            el.load(saves[len(keys) % len(saves)], module, [optimizer])
        elif action in ("full", "delta", "back"):
            since = {"full": None, "delta": saves[-1], "back": saves[len(keys) % len(saves)]}
            saves.append(folder / str(len(saves)))
            el.save(saves[-1], module, [optimizer], rng=False, since=since[action])
            other, its_optimizer = build(table.dtype)
            el.load(saves[-1], other, [its_optimizer])
            assert state(other, its_optimizer) == state(module, optimizer)
    merge(saves[-1], folder / "merged")
    assert stored_rows(folder / "merged", "t") == state(module, optimizer)[0]


def test_tables_that_the_base_lacks_or_holds_otherwise_are_stored_whole(tmp_path):
    job = Job().train(2)
    el.save(tmp_path / "0", job.model.item)
    job.save(tmp_path / "1", since=tmp_path / "0")
    assert not any(table["delta"] for table in manifest_of(tmp_path / "1")["tables"].values())
    other = Job(seed=1)
    job.train(1).save(tmp_path / "2", since=tmp_path / "1")
    other.load(tmp_path / "2")
    assert other.snapshot() == job.snapshot()


def test_readers_see_through_deltas(tmp_path, small_pieces, command):
    _, snapshots = save_chain(tmp_path)
    expected = {
        key: {"weight": row["weight"]} for key, row in snapshots[3]["stores"]["item"].items()
    }
    keys, rows = el.read_table(tmp_path / "3", "item")
    assert by_key({"key": keys, "weight": rows}) == expected

    root, manifest = open_checkpoint(tmp_path / "3")
    batches = list(TableReader(root, manifest.tables["item"], ["key"], range(300, 700)).batches())
    buckets = buckets_of(keys).sort().values
    wanted = buckets[(buckets >= 300) & (buckets < 700)]
    assert torch.equal(buckets_of(torch.cat([batch["key"] for batch in batches])), wanted)

    table = el.Embedding(dim=5, name="item")
    el.warm_start(tmp_path / "3", table)
    assert table.num_keys == len(keys)
    assert torch.equal(table.eval()(keys), rows.float())

    command("export", "--to", "mxrec", tmp_path / "3", "--out", tmp_path / "mx", "--table", "item")
    assert (tmp_path / "mx/item/key/slice.data").read_bytes() == keys.numpy().tobytes()


def test_a_chain_moves_as_a_whole_and_is_found_through_a_link(tmp_path):
    _, snapshots = save_chain(tmp_path / "here", 3)
    (tmp_path / "here").rename(tmp_path / "there")
    (tmp_path / "latest").symlink_to(tmp_path / "there" / "2")
    assert loaded(tmp_path / "latest").snapshot() == snapshots[2]


def lose(chain, other):
    shutil.rmtree(chain / "1")


def swap(chain, other):
    shutil.rmtree(chain / "1")
    shutil.copytree(other / "1", chain / "1")


def add(chain, other):
    shutil.rmtree(chain / "2")
    shutil.copytree(other / "2", chain / "2")


def save_over(chain, other):
    """While it is away from its deltas, so that nothing tells of them."""
    away = (chain / "0").rename(other / "away")
    loaded(away).save(away)
    away.rename(chain / "0")


def cut(chain, other):
    next(chain.glob("1/*/table0-removed-*")).write_bytes(b"")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lose, "2 is a delta on .*1, which is missing"),
        (swap, "2 is a delta on save .*1 holds another"),
        (add, "2 is a delta on save .*1 holds another"),
        (save_over, "1 is a delta on save .*0 holds another"),
        (cut, "1/data.*table0-removed.* is cut off"),
    ],
)
def test_a_missing_or_foreign_link_is_refused(tmp_path, command, damage, message):
    job, _ = save_chain(tmp_path / "chain", 3)
    save_chain(tmp_path / "other", 3)  # The same bits, but another run.
    damage(tmp_path / "chain", tmp_path / "other")
    last = tmp_path / "chain" / "2"
    assert_refused(job.train(1), last, message)
    for action in lambda out: merge(last, out), lambda out: job.save(out, since=last):
        with pytest.raises(InputError, match=message):
            action(tmp_path / "out")
        assert not (tmp_path / "out").exists()
    (problem,) = json.loads(command("verify", last, "--json", status=1).out)["problems"]
    assert problem in command("inspect", last).err


def test_a_delta_never_replaces_what_it_rests_on(tmp_path):
    job, _ = save_chain(tmp_path, 3)
    before = contents(tmp_path)
    for name in "0", "2":
        with pytest.raises(InputError, match="which it would rest on"):
            job.save(tmp_path / name, since=tmp_path / "2")
    with pytest.raises(InputError, match="holds another checkpoint"):
        merge(tmp_path / "2", tmp_path / "0")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("replaced", [[1], [2], [1, 2, 1], [2, 1]])
def test_saving_over_a_base_leaves_its_deltas_as_they_were(tmp_path, replaced):
    history, job = History(tmp_path), Job(**LIMITED)
    for step in 1, 2, 3:
        job.train(1, batch=40).save(history.path(step), since=history.base_for(step, 9))
    shipped = job.snapshot()
    for step in replaced:
        job.train(1, batch=40).save(history.path(step))
        history.prune(keep_last=1)
        assert loaded(history.path(step)).snapshot() == job.snapshot()
        assert loaded(history.path(3)).snapshot() == shipped
        assert verify(tmp_path) == []

    for step in 3, 2, 1:  # Once no delta needs the old rows, the next save frees their space.
        job.save(history.path(step))
        assert len(list(history.path(step).iterdir())) == 2


def test_a_failed_save_loses_no_change(tmp_path):
    job, _ = save_chain(tmp_path, 2)
    with pytest.raises(InputError, match="holds no pickle"):
        job.train(1).save(tmp_path / "2", since=tmp_path / "1", state={"bad": range(1)})
    job.train(1, batch=10).save(tmp_path / "2", since=tmp_path / "1")
    assert loaded(tmp_path / "2").snapshot() == job.snapshot()


def test_merge(tmp_path, small_pieces, command):
    job, snapshots = save_chain(tmp_path / "chain")
    assert "changed  removed" in command("inspect", tmp_path / "chain" / "3").out
    summary = command("merge", tmp_path / "chain" / "3", "--out", tmp_path / "merged", "--json")
    assert json.loads(summary.out)["bases"] == []
    shutil.rmtree(tmp_path / "chain")
    assert verify(tmp_path / "merged") == []
    assert stored_rows(tmp_path / "merged", "item") == snapshots[3]["stores"]["item"]
    job.train(2)
    assert loaded(tmp_path / "merged").train(2).snapshot() == job.snapshot()


def test_a_merge_in_place_frees_the_bases_and_keeps_later_deltas_valid(tmp_path, command):
    job, snapshots = save_chain(tmp_path)
    command("merge", tmp_path / "2", "--out", tmp_path / "2")
    for name in "0", "1":
        shutil.rmtree(tmp_path / name)
    assert loaded(tmp_path / "3").snapshot() == snapshots[3]
    merge(tmp_path / "3", tmp_path / "3")
    shutil.rmtree(tmp_path / "2")
    job.train(1).save(tmp_path / "4", since=tmp_path / "3")
    assert loaded(tmp_path / "4").snapshot() == job.snapshot()


def test_a_history_spaces_full_saves_and_keeps_what_deltas_rest_on(tmp_path):
    history, job, kept = History(tmp_path), Job(**LIMITED), []
    for step in range(1, 9):
        job.train(1, batch=20).save(history.path(step), since=history.base_for(step, max_deltas=2))
        history.prune(keep_last=1, keep_steps=[2])
        kept.append(history.steps())
        assert all(verify(history.path(whole)) == [] for whole in history.steps())
    assert kept[2:] == [
        [1, 2, 3],
        [1, 2, 4],
        [1, 2, 4, 5],
        [1, 2, 4, 5, 6],
        [1, 2, 7],
        [1, 2, 7, 8],
    ]
    assert loaded(tmp_path).snapshot() == job.snapshot()

    assert history.base_for(9, max_deltas=2) == history.path(8)
    assert history.base_for(9, max_deltas=0) is None
    assert history.base_for(8, max_deltas=2) is None
    next(history.path(7).rglob("table0-*")).unlink()
    assert history.base_for(9, max_deltas=2) is None


@pytest.mark.parametrize("place", ["run/shipped", "elsewhere/shipped"])
def test_a_delta_outside_the_history_outlives_pruning_and_a_save_over_its_base(tmp_path, place):
    history, job, delta = History(tmp_path / "run"), Job(**LIMITED), tmp_path / place
    for step in 1, 2:
        job.train(1, batch=40).save(history.path(step), since=history.base_for(step, 9))
    job.train(1, batch=40).save(delta, since=history.path(2))
    shipped = job.snapshot()
    for step in 3, 2:
        job.train(1, batch=40).save(history.path(step))
        history.prune(keep_last=1)
        assert loaded(delta).snapshot() == shipped

    shutil.rmtree(delta)
    history.prune(keep_last=1)
    assert list(history.folder.iterdir()) == [history.path(3)]
