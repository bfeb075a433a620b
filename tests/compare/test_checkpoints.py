import math
import shutil

import pytest
import torch

import embedloom as el
from embedloom.checkpoint import shards
from embedloom.compare import assert_same, checkpoints, compare
from tests.compare.runs import EVERY_BATCH, Model, Run
from tests.oracle import EXTREME_KEYS


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(checkpoints, "PIECE_BYTES", 2000)
    monkeypatch.setattr(checkpoints, "_PIECE", 50)


def trained(**options):
    return Run(Model(**options)).train([1, 2, 3])


def test_the_order_of_rows_and_the_cut_of_files_do_not_count(tmp_path, monkeypatch):
    keys, rows = torch.tensor([*EXTREME_KEYS, *range(5, 500)]), torch.randn(505, 3)

    def save(name, order, part_bytes):
        monkeypatch.setattr(shards, "SHARD_BYTES", part_bytes)
        table = el.Embedding(3, name="item")
        for chunk in order.split(20):
            table.assign(keys[chunk], rows[chunk])
        el.save(tmp_path / name, table)
        return tmp_path / name

    golden = save("golden", torch.arange(505), 3000)
    result = compare(save("same", torch.randperm(505), 7000), golden, exact=True)
    assert result.equal
    assert result.cells[0].errors.values == 505 * (3 + 2)

    rows[3, 1], rows[4, 0] = rows[3, 1] + 1, math.nan
    result = compare(save("other", 2 + torch.randperm(503), 7000), golden)
    assert result.first_difference["keys"] == [*sorted(keys[:2].tolist()), keys[4], keys[3]]
    assert result.first_difference["problem"] == "2 keys only in GOLDEN"


def move_dense(run):
    run.model.top[0].weight.data[8, 3] += 0.01


def lose_dense_slot(run):
    run.dense.state[run.model.top[0].bias]["exp_avg_sq"].zero_()


def lose_slots(run):
    run.optimizers[1] = el.optim.Adagrad(run.model, lr=0.05)


@pytest.mark.parametrize(
    ("plant", "name", "part"),
    [
        (move_dense, "top.0.weight", "weight"),
        (lose_dense_slot, "dense optimizer", "slot.exp_avg_sq[1]"),
        (lose_slots, "item", "slot.sum"),
        (lambda run: run.optimizers.pop(), "item", "slot.sum"),
        (lambda run: run.model.tags.remove([EVERY_BATCH]), "tags", "key"),
        (lambda run: run.model.item(torch.tensor([EVERY_BATCH])), "item", "count"),
        (lambda run: run.model.add_module("x", el.Embedding(1, name="x")), "x", None),
        (lambda run: run.model.top.double(), "top.0.weight", "weight"),
    ],
)
def test_planted_fault(tmp_path, plant, name, part):
    run = trained()
    golden = run.save(tmp_path / "golden")
    plant(run)
    first = compare(run.save(tmp_path / "test"), golden).first_difference
    assert (first["stage"], first["name"], first["part"]) == ("checkpoint", name, part)


def test_the_place_of_a_dense_value_counts_from_the_start_of_its_array(tmp_path):
    run = trained()
    golden = run.save(tmp_path / "golden")
    move_dense(run)
    (worst,) = compare(run.save(tmp_path / "test"), golden).first.errors.worst
    assert worst.index == 8 * 15 + 3
    assert_same(tmp_path / "test", golden, tables=["item"], exact=True)


def test_keys_that_wait_for_admission_are_compared(tmp_path):
    run = trained(admit_after=3)
    golden = run.save(tmp_path / "golden")
    run.model.item(torch.tensor([-5]))
    first = compare(run.save(tmp_path / "test"), golden).first_difference
    assert (first["part"], first["keys"]) == ("waiting.key", [-5])


def test_a_delta_compares_as_the_whole_state(tmp_path):
    run = trained()
    base = run.save(tmp_path / "base")
    run.train([4]).model.item.remove([EVERY_BATCH])
    delta = run.save(tmp_path / "delta", since=base)
    run.optimizers.reverse()
    assert_same(delta, run.save(tmp_path / "whole"), exact=True)
    assert not compare(delta, base).equal


@pytest.mark.parametrize("pattern", ["dense*", "table0*rows*", "table1*slots*"])
def test_a_damaged_file_is_refused_by_name(command, tmp_path, pattern):
    golden = trained().save(tmp_path / "golden")
    (path,) = shutil.copytree(golden, tmp_path / "test").rglob(pattern)
    data = path.read_bytes()
    for damaged in data[:-1] + bytes([data[-1] ^ 1]), data[:-1], b"":
        path.write_bytes(damaged)
        assert str(path) in command("compare", tmp_path / "test", golden, status=2)
