"""Attention to the candidate, held against loops over each row."""

import contextlib
import dataclasses
import math

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch.autograd import forward_ad
from torch.nn.functional import cosine_similarity, softplus

from embedloom import optim
from embedloom.data import Batch, Column, Schema
from embedloom.errors import InputError
from embedloom.models.config import TablesConfig
from embedloom.models.features import Features
from embedloom.models.histories import attend
from embedloom.ranking import RankingConfig
from embedloom.ranking.task import RankingTask
from embedloom.training.optimizers import Optimizers
from embedloom.training.settings import load_config

ITEMS, HISTORIES = [7, 8, 9, 5], [[7, 9, 7, 3], [], [4], [1, 2, 5]]


def schema_of(**settings):
    seen = Column(name="seen", kind="list", table="item", **{"candidate": "item"} | settings)
    return Schema(columns=(Column(name="y", kind="label"), Column(name="item", kind="id"), seen))


def batch_of(items, histories, labels=None, **fields):
    sizes = torch.tensor([len(history) for history in histories])
    keys = torch.tensor([key for history in histories for key in history], dtype=torch.int64)
    return Batch(
        torch.empty(len(items), 0),
        torch.tensor(items)[:, None],
        {"seen": (keys, sizes.cumsum(0) - sizes)},
        None if labels is None else torch.tensor(labels, dtype=torch.float32),
        names=schema_of().batch_names,
        **fields,
    )


def features_of(schema, dim=5, **settings):
    features = Features(schema, TablesConfig(dim=dim, **settings), 0)
    rows = torch.randn(10, dim, generator=torch.Generator().manual_seed(0))
    features.tables["item"].assign(torch.arange(10), rows)
    return features, rows.requires_grad_()


@pytest.fixture(params=["kernels", "torch"])
def operators(request):
    """Under forward-mode differentiation, layers use torch's operators as on a GPU."""
    with forward_ad.dual_level() if request.param == "torch" else contextlib.nullcontext():
        yield


@pytest.mark.usefixtures("operators")
@pytest.mark.parametrize(("weighted", "dim"), [(False, 16), (True, 5), (False, 37)])
def test_attention_its_loss_and_their_gradients_match_loops(weighted, dim):
    features, rows = features_of(schema_of(weight_separator=":" if weighted else None), dim)
    factors = torch.linspace(-1, 2, 8) if weighted else torch.ones(8)
    fields = {"list_weights": {"seen": factors}} if weighted else {}
    batch = batch_of(ITEMS, HISTORIES, [0, 0, 0, 1], weights=torch.full((4,), 0.5), **fields)
    vectors, summary = attend(features, batch, 3.0)
    found = torch.cat([vectors["seen"], summary], dim=1)

    expected = []
    for item, keys, w in zip(ITEMS, HISTORIES, factors.split([4, 0, 1, 3]), strict=True):
        own, size = rows[keys], len(keys)
        cosines = cosine_similarity(own, rows[item][None])
        attention, places = (4 * cosines).exp(), torch.arange(size, 0.0, -1)
        total, matches = 1 + attention.sum(), torch.tensor(keys) == item
        numbers = [
            matches.any().float(),
            w[matches].sum().asinh(),
            places[matches].rsqrt().sum().log1p(),
            (total / (1 + size)).log(),
            4 * (cosines * w).sum() / max(size, 1),
            (cosines / places).sum(),
            torch.tensor(2 * math.log1p(size) - 5),
        ]
        expected.append(torch.cat([(attention * w) @ own / total, torch.stack(numbers)]))
    torch.testing.assert_close(found, torch.stack(expected))

    own = rows[HISTORIES[0]]  # The only row with label 0 and two ids or more.
    rest = [cosine_similarity(own[torch.arange(4) != i], own[i][None]).mean() for i in range(4)]
    margins = torch.stack(rest) - cosine_similarity(own, rows[7][None]).mean()
    loss = 3 * 0.5 * softplus(-4 * margins).mean()
    torch.testing.assert_close(features.losses["seen"], loss)

    upstream, optimizer = torch.randn_like(found), optim.SGD(features, lr=1.0)
    ((found * upstream).sum() + features.losses["seen"]).backward()
    ((torch.stack(expected) * upstream).sum() + loss).backward()
    optimizer.step()
    after = features.tables({"item": torch.arange(10)})["item"]
    torch.testing.assert_close(after, rows - rows.grad, atol=1e-4, rtol=1e-4)


@pytest.mark.usefixtures("operators")
@pytest.mark.parametrize("history", [[], [7, 99, 9, 7]])
@pytest.mark.parametrize("name", ["din", "dlrm"])
def test_a_list_that_all_rows_share_is_looked_up_once_and_scores_the_same(name, history):
    config = load_config(RankingConfig, [], [f"model.name={name}"])
    model = RankingTask(schema_of(weight_separator=":"), config).model
    model.features.tables["item"].assign(torch.arange(10), torch.randn(10, 16))
    weights = {"seen": torch.rand(len(history)).repeat(3)}
    batch = batch_of([7, 8, 99], [history] * 3, list_weights=weights)
    stats, expected = model.features.tables["item"].stats, model.eval()(batch)
    before, shared = stats.eval_ids, dataclasses.replace(batch, shared=frozenset({"seen"}))
    torch.testing.assert_close(model(shared), expected)
    assert stats.eval_ids - before == 3 + len(history)
    torch.testing.assert_close(model(shared[1:]), expected[1:])
    assert not len(model(shared[:0]))


def test_a_click_counts_once_for_each_id():
    features = Features(schema_of(), TablesConfig(admit_after=3, click_weight=1), 0)
    attend(features, batch_of([1, 2], [[3, 3], [2, 4]], [0, 1]), 1.0)
    assert features.tables["item"].keys().tolist() == [2]


def test_histories_teach_which_items_are_alike():
    """Each user keeps to one of 20 tastes. No candidate is in the history."""
    random = np.random.default_rng(0)

    def rows(count):
        tastes, labels = random.integers(20, size=count), random.random(count) < 0.3
        items = 20 * np.argsort(random.random((count, 40)))[:, :11] + tastes[:, None]
        candidates = np.where(labels, items[:, 0], items[:, 0] + random.integers(1, 20, count))
        return batch_of((candidates % 800).tolist(), items[:, 1:].tolist(), labels)

    def auc(*settings):
        config = load_config(RankingConfig, [], ["model.name=din", "model.top=[16]", *settings])
        task = RankingTask(schema_of(), config)
        optimizers, test = Optimizers(task.model, config), rows(2000)
        for step in range(40):
            task.loss(task.model, rows(128)).backward()
            optimizers.step(step)
        with torch.no_grad():
            return roc_auc_score(test.labels, task.model.eval()(test))

    assert auc() > 0.99 > 0.95 > auc("model.history_loss=0")


def test_din_needs_a_history():
    with pytest.raises(InputError, match=r"data\.columns\.LIST\.candidate"):
        RankingTask(schema_of(candidate=None), load_config(RankingConfig, [], ["model.name=din"]))


def test_a_history_and_its_candidate_need_one_dim():
    seen = Column(name="seen", kind="list", candidate="item")
    schema = Schema(columns=(Column(name="item", kind="id"), seen))
    with pytest.raises(InputError, match="'seen' and its candidate 'item' differ in dim"):
        Features(schema, TablesConfig(by_name={"seen": {"dim": 4}}), 0)
