"""Run on each rank. Each case trains on its rank's share, and alone on the whole, and compares."""

import copy
import json
import tempfile
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import embedloom as el
from embedloom.nn import prefetching, tables_of
from tests.oracle import RULES, contents, some_ids

ROWS = 12


class Everything(nn.Module):
    def __init__(self, dense=True, **options):
        super().__init__()
        self.one = el.Embedding(5, name="one", padding_idx=0, **options)
        self.bag = el.EmbeddingBag(5, name="bag", mode="sum", **options)
        self.columns = el.EmbeddingCollection(["a", "b", "c", "d"], 5, **options)
        self.named = el.EmbeddingCollection(["x", "y"], {"x": 5, "y": 9}, mode="mean", **options)
        self.top = nn.Linear(5, 5) if dense else nn.Identity()

    def forward(self, ids):
        named = self.named({"x": (ids, None), "y": ids[:, 0]})
        bags = self.bag(ids, per_sample_weights=(ids % 5).float())
        total = self.one(ids).sum(1) + self.one(ids[:, 0]) + self.columns(ids).sum(1) + named["x"]
        return (self.top(total + bags).sum(1) + named["y"].sum(1) - 1).square().sum()


class Picky(Everything):
    def forward(self, ids):
        """The first row of the global batch alone uses `one`, so other ranks skip that table."""
        loss = self.top(self.columns(ids)).square().sum()
        return loss + self.one(ids[ids[:, 0] == 777]).sum() if (ids == 777).any() else loss


def assert_shard_of(sharded, whole):
    for name, table in tables_of(sharded).items():
        keys, rows = contents(tables_of(whole)[name])
        own = table.owns(keys)
        assert_close(contents(table), (keys[own], rows[own]), rtol=1e-3, atol=2e-4)
    assert_close(sharded.top.state_dict(), whole.top.state_dict(), rtol=1e-3, atol=2e-4)


def twins(kind=Everything, **options):
    torch.manual_seed(0)
    whole = kind(**options)
    return el.parallelize(copy.deepcopy(whole)), whole


def rising_times(rows, step):
    return torch.arange(rows) + 10 * step


def shuffled_times(rows, step):
    """One row of each batch has a stray date."""
    times = (torch.arange(rows) * 17 + 5 * step) % 31
    return times.index_fill(0, torch.tensor(step), 4_000_000_000)


def train_both(
    sharded,
    whole,
    rule="Adagrad",
    rows=ROWS,
    run=lambda m, ids: m(ids),
    clip=None,
    times=rising_times,
):
    batches = some_ids(6, rows, 4)
    batches[:, 0, 0] = 777
    for model, share in (sharded, slice(RANK, None, WORLD)), (whole, slice(None)):
        optimizers = [
            getattr(el.optim, rule)(model, 0.01),
            torch.optim.SGD(model.parameters(), 0.01),
        ]
        for step, ids in enumerate(batches):
            el.set_time(model, times(rows, step)[share])
            (run(model, ids[share]) * (WORLD if model is sharded else 1) / rows).backward()
            if clip:
                assert el.clip_grad_norm_(model, clip) > clip
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()
    assert_shard_of(sharded, whole)
    unseen = some_ids(5, 4, among=60)
    assert_close(sharded.eval()(unseen), whole.eval()(unseen), rtol=1e-3, atol=1e-3)


def train_with(options, **how):
    train_both(*twins(**options), **how)


def recomputed(model, ids):
    return checkpoint(model, ids, use_reentrant=False)


def prefetched(model, ids):
    """`one` and `bag` get the same ids, but not the same route."""
    with mock.patch.multiple(prefetching, usable_cores=lambda: 1000, _FEWEST_IDS=0):
        loader = el.prefetch([ids], model, lambda b: {"columns": b, "one": b, "bag": b})
        return sum(model(batch) for batch in loader)


def rows_from_before_are_handed_over():
    torch.manual_seed(0)
    whole = Everything()
    whole.one.assign(torch.arange(1, 50), torch.randn(49, 5))
    sharded = el.parallelize(copy.deepcopy(whole))
    assert sharded.state_dict().keys() == whole.state_dict().keys()
    assert 0 < sharded.one.num_keys < 49
    train_both(sharded, whole)


def collective_methods():
    table = el.parallelize(el.Embedding(2, name="t"))
    table.assign([RANK, 100 + RANK], torch.full((2, 2), RANK))
    table.remove([100] if RANK else [])
    assert table.contains([0, WORLD - 1, WORLD, 100, 101]).tolist() == [1, 1, 0, 0, 1]
    assert table(torch.arange(WORLD))[:, 0].tolist() == list(range(WORLD))


def an_overflow_on_one_rank_leaves_all_rows_alone():
    table = el.parallelize(el.Embedding(2, name="t", init=el.init.Constant(0)))
    optimizer, scaler = el.optim.SGD(table, lr=1), torch.amp.GradScaler("cpu")
    for factor in 1e38 if RANK == 1 else 1, WORLD:
        scaler.scale(table(torch.tensor([RANK])).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**15
    assert (table(torch.arange(WORLD)) == -1).all()


def one_ranks_state_dict_is_not_taken_for_the_table():
    table, whole = el.parallelize(el.Embedding(2, name="t")), el.Embedding(2, name="t")
    table(torch.arange(100))
    whole.assign([-1], [[1.0, 2.0]])
    state = table.state_dict()
    with pytest.raises(RuntimeError, match=f"only the keys of rank {RANK} of {WORLD}"):
        whole.load_state_dict(state)
    assert whole.keys().tolist() == [-1]
    table.load_state_dict(state)
    assert table.contains(torch.arange(100)).all()


def different_tables_are_refused():
    try:
        el.parallelize(el.Embedding(2, name="t", seed=RANK))
    except el.InputError as error:
        assert "different tables" in str(error)  # noqa: PT017
    else:
        raise AssertionError("not refused")


LIMITS = {"admit_after": 3, "max_waiting": 16, "fallback": True, "max_keys": 12, "ttl_steps": 3}
CASES = {
    **{rule: partial(train_with, {}, rule=rule) for rule in RULES},
    "only tables": partial(train_with, {"dense": False}),
    "a rank with nothing": partial(train_with, {}, rows=1),
    "a rank that skips a table": partial(train_with, {"kind": Picky}, rule="Adam"),
    "clipping": partial(train_with, {}, rule="SGD", clip=0.1),
    "lru": partial(train_with, LIMITS, rule="Adam"),
    "lfu": partial(train_with, LIMITS | {"when_full": "lfu"}),
    "ttl_seconds": partial(train_with, {"ttl_seconds": 15}, rows=4),
    "rows' own times": partial(
        train_with, LIMITS | {"ttl_steps": None, "ttl_seconds": 15}, times=shuffled_times
    ),
    "disk": partial(train_with, {"disk_folder": tempfile.gettempdir(), "memory_budget": 1}),
    "activation checkpointing": partial(train_with, {"admit_after": 3}, run=recomputed),
    "prefetch": partial(train_with, {}, run=prefetched),
    "handover": rows_from_before_are_handed_over,
    "collective methods": collective_methods,
    "overflow": an_overflow_on_one_rank_leaves_all_rows_alone,
    "state_dict": one_ranks_state_dict_is_not_taken_for_the_table,
    "different tables": different_tables_are_refused,
}


def run_all(folder):
    global RANK, WORLD
    RANK, WORLD = dist.get_rank(), dist.get_world_size()
    results = {}
    for name, case in CASES.items():
        try:
            case()
            results[name] = "passed"
        except Exception:
            results[name] = traceback.format_exc()
            raise
        finally:
            Path(folder, f"{RANK}.json").write_text(json.dumps(results))
