"""Planted faults. Those between ranks are in test_ranks.py."""

import math

import pytest
import torch

import embedloom as el
from embedloom.compare import assert_same, compare
from tests.compare.runs import EVERY_BATCH, IDS, Model, Run, batch_of, place_of

STRANGER = -(2**63)


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    return Run().record(tmp_path_factory.mktemp("golden"))


def change(name, index, value):
    def plant(run):
        run.batch[name][index] = value(run.batch[name][index]) if callable(value) else value

    return plant


def set_element(value):
    def plant(run):
        row = run.row(EVERY_BATCH)
        row[0, 2] = value(row[0, 2])
        run.model.item.assign([EVERY_BATCH], row)

    return plant


def set_rate(run):
    run.sparse.param_groups[0]["lr"] *= 1.01


def withhold_update(run):
    (gradient,) = run.model.item.table.pending
    gradient.rows[gradient.keys == EVERY_BATCH] = -1


def at(step, plant, moment="before"):
    return lambda: Run(faults={(step, moment): plant})


one_ulp = set_element(lambda value: torch.nextafter(value, value + 1))
REPLACED = int(batch_of(3)["items"][5])
FAULTS = {
    "an id": (at(3, change("items", 5, STRANGER)), (3, "input", "item"), {STRANGER, REPLACED}),
    "an id, for a known one": (
        at(3, change("items", 5, EVERY_BATCH)),
        (3, "input", "item"),
        {EVERY_BATCH, REPLACED},
    ),
    "a number": (at(2, change("numbers", (4, 1), 9.0)), (2, "input", "numbers"), set()),
    "a label": (at(5, change("labels", 3, lambda y: 1 - y)), (5, "loss", "loss"), set()),
    "the seed": (lambda: Run(Model(seed=1)), (1, "start", "top.0.weight"), set()),
    "a table's initializer": (
        lambda: Run(Model(init=el.init.Normal(std=0.011))),
        (1, "lookup", "item"),
        None,
    ),
    "the sparse rate": (lambda: Run(sparse_lr=0.06), (1, "update", "item"), None),
    "the sparse rate, later": (at(7, set_rate), (7, "update", "item"), None),
    "a NaN": (at(4, set_element(lambda _: math.nan)), (4, "lookup", "item"), {EVERY_BATCH}),
    "a lost key": (
        at(6, lambda run: run.model.item.remove([EVERY_BATCH])),
        (6, "lookup", "item"),
        {EVERY_BATCH},
    ),
    "a key without gradient": (
        at(2, withhold_update, "after"),
        (2, "gradient", "item"),
        {EVERY_BATCH},
    ),
}


@pytest.mark.parametrize(("make", "place", "keys"), FAULTS.values(), ids=FAULTS)
def test_planted_fault(golden, tmp_path, make, place, keys):
    result = compare(make().record(tmp_path), golden)
    assert place_of(result) == place
    assert result.first_difference["verdict"] == "jump"
    found = set(result.first_difference["keys"])
    assert found == keys if keys is not None else found and found <= set(range(IDS))


def test_one_ulp_is_found_only_by_an_exact_comparison(golden, tmp_path):
    test = at(4, one_ulp)().record(tmp_path)
    assert_same(test, golden)
    result = compare(test, golden, exact=True)
    assert place_of(result) == (4, "lookup", "item")
    assert result.first_difference["keys"] == [EVERY_BATCH]
    assert result.first_difference["verdict"] == "drift"
    assert (result.first.errors.unequal, result.first.errors.ulp) == (1, 1)


@pytest.mark.parametrize(
    ("kept", "name", "part"),
    [("dense", "item", "slot.sum"), ("sparse", "top.0.weight", "slot.step")],
)
def test_a_slot_lost_on_resume(golden, tmp_path, kept, name, part):
    first = Run()
    path = first.record(tmp_path / "recording", range(1, 6))
    saved = first.save(tmp_path / "checkpoint")

    whole = Run()
    el.load(saved, whole.model, whole.optimizers)
    assert_same(whole.record(path, range(6, 11)), golden, exact=True)

    resumed = Run()
    el.load(saved, resumed.model, [getattr(resumed, kept)])
    result = compare(resumed.record(path, range(6, 11)), golden)
    assert place_of(result) == (6, "update", name)
    assert result.first_difference["part"] == part


def test_dense_weights_lost_on_resume_show_at_the_start(golden, tmp_path):
    run = Run().train(range(1, 6))
    run.model.top[2].reset_parameters()
    result = compare(run.record(tmp_path, range(6, 8)), golden, steps="6-7")
    assert place_of(result) == (6, "start", "top.2.weight")


def test_a_wrong_rate_does_not_hide_behind_large_rows(tmp_path):
    """Rows of size 1 move by about 1e-4 here, and the runs differ by a fifth of that."""
    runs = [Run(Model(plain=True), torch.optim.SGD, rate) for rate in (0.06, 0.05)]
    result = compare(*(run.record(tmp_path / str(run.sparse_lr), range(1, 2)) for run in runs))
    assert place_of(result) == (1, "update", "item")
    assert [(s.name, s.test, s.golden) for s in result.settings] == [
        ("optimizers[1].lr", 0.06, 0.05)
    ]


def test_lower_precision_is_drift_and_a_fault_within_it_a_jump(golden, tmp_path):
    run = at(5, change("items", 5, STRANGER))()
    with run.recording(tmp_path):
        for step in range(1, 11):
            with torch.autocast("cpu", torch.bfloat16):
                run.train([step])
    result = compare(tmp_path, golden)
    assert (result.first.step, result.first.verdict) == (1, "drift")
    assert (result.first_jump.step, result.first_jump.stage) == (5, "input")
    assert [(s.name, s.test) for s in result.settings] == [("autocast", "bfloat16")]


def test_a_step_on_one_side_only_is_a_difference(golden, tmp_path):
    short = Run().record(tmp_path, range(1, 10))
    assert compare(short, golden).first_difference["problem"] == "only in GOLDEN"
    assert compare(golden, short).first_difference["step"] == 10
    assert_same(short, golden, steps=range(1, 10))


def test_recordings_with_nothing_in_common_never_pass(golden, tmp_path):
    later = Run().record(tmp_path / "later", range(11, 13))
    assert not compare(later, golden).equal
    with pytest.raises(el.InputError, match="no values to compare"):
        compare(golden, golden, steps=[50])
    with pytest.warns(UserWarning, match="nothing was recorded"), Run().recording(tmp_path / "no"):
        pass
    assert not compare(tmp_path / "no", golden).equal
    with pytest.raises(el.InputError, match="no values to compare"):
        compare(tmp_path / "no", tmp_path / "no")


def test_an_unused_table_on_one_side_only_is_a_difference(golden, tmp_path):
    model = Model()
    model.spare = el.Embedding(2, name="spare")
    result = compare(Run(model).record(tmp_path), golden)
    assert place_of(result) == (1, "start", "spare")
    assert result.first_difference["problem"] == "only in TEST"


def test_dtypes_must_match_unless_allowed(golden, tmp_path):
    narrow = Run(Model(dtype=torch.bfloat16)).record(tmp_path, range(1, 2))
    options = {"steps": [1], "tables": ["item"], "stages": ["lookup"]}
    problem = compare(narrow, golden, **options).first_difference["problem"]
    assert problem == "dtype bfloat16 in TEST, float32 in GOLDEN"
    assert_same(narrow, golden, any_dtype=True, **options)
    assert not compare(narrow, golden, any_dtype=True, rtol=1e-5, atol=0, **options).equal


def test_the_order_of_a_batch_does_not_count(golden, tmp_path):
    def reverse(run):
        run.batch = {name: values.flip(0) for name, values in run.batch.items()}

    result = compare(at(2, reverse)().record(tmp_path), golden)
    assert result.equal
    assert "another order: 'items', 'tags', 'numbers'" in result.notes[0]
