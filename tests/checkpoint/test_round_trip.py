import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import embedloom as el
from embedloom.checkpoint import read_state, warm_start
from embedloom.errors import InputError
from tests.checkpoint.support import EXTREME_KEYS, Job, by_key, contents, plain

SPARSE = ["SGD", "Adagrad", "RowWiseAdagrad", "Adam", "AdamW", "FTRL"]


@pytest.mark.parametrize("name", SPARSE)
def test_a_resumed_job_equals_the_unbroken_one(tmp_path, small_pieces, name):
    sparse = getattr(el.optim, name)
    unbroken = Job(sparse).train(3).save(tmp_path, state={"step": 3})
    at_save = unbroken.snapshot()
    assert at_save["stores"]["user/id waiting"]
    unbroken.train(3)

    resumed = Job(sparse, seed=1).train(5)
    assert resumed.load(tmp_path) == {"step": 3}
    assert resumed.snapshot() == at_save
    assert resumed.train(3).snapshot() == unbroken.snapshot()


@given(
    keys=st.sets(st.integers(-(2**63), 2**63 - 1) | st.sampled_from(EXTREME_KEYS), max_size=40),
    dim=st.integers(1, 70),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_any_keys_dim_and_dtype(tmp_path_factory, keys, dim, dtype):
    path = tmp_path_factory.mktemp("checkpoint")
    keys = torch.tensor(list(keys), dtype=torch.int64)
    rows = torch.randn(len(keys), dim).to(dtype)
    table, other = (el.Embedding(dim=dim, name="t", dtype=dtype) for _ in range(2))
    table.assign(keys, rows)
    el.save(path, table, rng=False)
    el.load(path, other)
    assert other.num_keys == len(keys)
    assert torch.equal(other.eval()(keys).to(dtype), rows)
    read_keys, read_rows = el.read_table(path, "t")
    assert read_rows.shape == rows.shape
    assert by_key({"key": read_keys, "w": read_rows}) == by_key({"key": keys, "w": rows})


def test_the_datas_own_clock_is_kept_or_replaced_by_the_tables(tmp_path):
    def table(**limits):
        module = el.Embedding(dim=1, name="t", **limits)
        return module, module.tables["t"]

    module, source = table(ttl_seconds=60)
    source.clock, source.now = 3, 1_000_000
    module(torch.tensor([5]))
    el.save(tmp_path, module)
    for limits, last_seen in ({"ttl_seconds": 60}, 1_000_000), ({"ttl_steps": 60}, 3):
        module, loaded = table(**limits)
        el.load(tmp_path, module)
        assert (loaded.clock, loaded.now) == (3, 1_000_000)
        assert loaded.store.columns["last_seen"].read(0, 1).item() == last_seen


def test_gradients_from_before_a_load_are_dropped(tmp_path):
    job = Job().train(2).save(tmp_path)
    expected = job.snapshot()["stores"]
    job.model(torch.arange(1000)).sum().backward()
    job.load(tmp_path)
    job.sparse.step()
    assert job.snapshot()["stores"] == expected


def test_weights_load_without_the_optimizers_files(tmp_path):
    job = Job().train(2).save(tmp_path)
    for path in [*tmp_path.rglob("*-slots.*"), *tmp_path.rglob("optimizers.*")]:
        path.unlink()
    other = Job(seed=1)
    el.load(tmp_path, other.model)
    ids = torch.arange(-400, 400) << 40
    assert torch.equal(other.model.eval()(ids), job.model.eval()(ids))


def test_optimizers_match_by_sort_and_may_be_left_out(tmp_path):
    job, other = Job().train(2).save(tmp_path), Job(seed=1)
    el.load(tmp_path, other.model, [other.sparse])
    assert other.snapshot()["stores"] == job.snapshot()["stores"]
    assert not other.dense.state
    el.load(tmp_path, other.model, [other.sparse, other.dense])
    assert plain(other.dense.state_dict()) == plain(job.dense.state_dict())


def test_random_generators_come_back_only_for_training(tmp_path):
    def draw():
        return torch.rand(1).item(), np.random.normal(), random.gauss()

    job = Job()
    draw()
    job.save(tmp_path)
    expected = draw()
    el.load(tmp_path, job.model)
    assert all(a != b for a, b in zip(draw(), expected, strict=True))
    job.load(tmp_path)
    assert draw() == expected


def test_a_model_without_tables_with_tied_and_lazy_weights(tmp_path):
    def build():
        model = nn.Sequential(nn.LazyLinear(4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4))
        model[3].weight = model[2].weight
        return model

    model, other = build(), build()
    model(torch.randn(8, 3))
    scaler, other_scaler = (torch.amp.GradScaler("cpu", init_scale=s) for s in (8.0, 2.0))
    el.save(tmp_path, model, schedulers=[scaler])
    el.load(tmp_path, other, schedulers=[other_scaler])
    assert plain(other.state_dict()) == plain(model.state_dict())
    assert other_scaler.get_scale() == 8


def test_state_keeps_its_types(tmp_path):
    values = {
        "$float": [math.inf, -math.inf, 0.1, 2**80, None, True, "é\n"],
        "nested": {1: (2, 3), (4, 5): {6}, "b": b"\0\xff", "c": Counter({3: 2})},
    }
    tensors = {
        "a.b": torch.tensor(3),
        "a": {"b": torch.arange(6.0).reshape(2, 3).T},
        "strided": torch.arange(6)[::9],
        "__metadata__": torch.tensor([True]),
        "empty": torch.empty(0, 3, dtype=torch.bfloat16),
    }
    other = {"nan": np.float32("nan"), "array": np.arange(3, dtype=np.uint32)}
    el.save(tmp_path, nn.Identity(), state=values | tensors | other)
    state = read_state(tmp_path)
    assert repr({name: state[name] for name in values}) == repr(values)
    assert plain({name: state[name] for name in tensors}) == plain(tensors)
    assert math.isnan(state["nan"])
    assert repr(state["array"]) == repr(other["array"])


def test_what_would_need_pickle_is_refused(tmp_path):
    job = Job().train(1).save(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"state\['loader'\]\[0\], a range"):
        job.save(tmp_path, state={"loader": [range(3)]})
    assert contents(tmp_path) == before


def test_warm_start_takes_rows_and_slots_but_no_step(tmp_path):
    source = Job().train(3).save(tmp_path).snapshot()["stores"]["item"]
    job = Job(seed=1)
    before = job.snapshot()
    assert warm_start(tmp_path, job.model, job.optimizers, tables=["item"]) == ["item"]
    after = job.snapshot()
    assert after["rest"] == before["rest"]
    assert after["stores"]["user/id"] == {}
    assert after["stores"]["item"] == {k: v | {"last_seen": bytes(8)} for k, v in source.items()}


def test_warm_start_renames_converts_and_starts_other_slots_afresh(tmp_path, caplog):
    Job(el.optim.Adagrad).train(2).save(tmp_path)
    keys, rows = el.read_table(tmp_path, "item")
    table = el.Embedding(dim=5, name="product", dtype=torch.bfloat16)
    optimizer = el.optim.RowWiseAdagrad(table, lr=0.1)
    with pytest.raises(InputError, match=r"no table to take.*'item'.*'product'"):
        warm_start(tmp_path, table)
    warm_start(tmp_path, table, [optimizer], tables={"product": "item"})
    assert "'sum' will start afresh" in caplog.text
    assert torch.equal(table.eval()(keys).bfloat16(), rows.bfloat16())
    assert not optimizer.slots["product"]["sum"].read(0, len(keys)).any()


def test_warm_start_can_take_dense_weights(tmp_path):
    source, job = Job().train(2).save(tmp_path), Job(seed=1)
    assert warm_start(tmp_path, job.model, dense=True) == ["item", "user/id", "unused"]
    assert job.snapshot()["rest"]["dense"] == source.snapshot()["rest"]["dense"]
