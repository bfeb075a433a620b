"""Label counts, held against a dictionary of the samples so far."""

import math
from collections import defaultdict

import numpy as np
import pytest
import torch

import embedloom as el
from embedloom.distributed.collectives import world
from tests import processes

FEATURES = ["user", "item", "hour"]
COUNTED = ["item", ("user", "item"), ("hour", "user")]


def samples(step, rows=23):
    """Ids that repeat, a binary label, and a quantity that is sometimes unknown."""
    random = np.random.default_rng(step)
    ids = random.choice([0, 1, -1, 2**63 - 1, -(2**63)], (rows, 3))
    amounts = np.where(random.random(rows) < 0.3, math.nan, random.normal(size=rows))
    labels = np.stack([random.integers(2, size=rows), amounts], axis=1)
    return torch.from_numpy(ids), torch.from_numpy(labels).float()


class Oracle:
    def __init__(self):
        self.seen = defaultdict(lambda: np.zeros((2, 2), np.float32))

    def keys(self, row):
        user, item, hour = row.tolist()
        return ("item", item), ("user:item", user, item), ("hour:user", hour, user)

    def read(self, ids):
        return torch.tensor(np.array([[self.seen[key] for key in self.keys(row)] for row in ids]))

    def add(self, ids, labels):
        for row, own in zip(ids, labels.numpy(), strict=True):
            for key in self.keys(row):
                self.seen[key] += [~np.isnan(own), np.round(np.nan_to_num(own) * 64) / 64]


class Model(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.counts = el.LabelCounts(FEATURES, COUNTED, labels=2, **options)
        self.item = el.Embedding(3, name="item")
        self.output = torch.nn.Linear(15, 1)

    def forward(self, ids, labels=None):
        counts = self.counts(ids, labels)
        inputs = torch.cat([counts.flatten(1), self.item(ids[:, 1])], dim=1)
        return counts.detach(), self.output(inputs).square().sum()


def check_steps(model, optimizer, steps=range(4), oracle=None, share=slice(None), device="cpu"):
    """Each step must read exactly what the steps before it added."""
    oracle = oracle or Oracle()
    for step in steps:
        ids, labels = samples(step)
        counts, loss = model(ids[share].to(device), labels[share].to(device))
        assert torch.equal(counts.cpu(), oracle.read(ids)[share])
        optimizer.zero_grad()
        loss.backward()
        el.clip_grad_norm_(getattr(model, "module", model), 0.01)
        optimizer.step()
        oracle.add(ids, labels)
    return oracle


@pytest.mark.parametrize("rule", [el.optim.AdamW, el.optim.FTRL])
def test_a_step_reads_the_labels_before_it_whatever_the_optimizer(rule):
    model = Model()
    optimizer = rule(model, lr=0.3)
    check_steps(model, optimizer)
    assert not optimizer.slots["item.counts"]


def test_a_loss_scale_and_a_cast_leave_the_counts_exact():
    model = Model()
    model.counts.bfloat16()
    optimizer, scaler, oracle = el.optim.SGD(model), torch.amp.GradScaler("cpu"), Oracle()
    for step, unscale in enumerate([False, True]):
        ids, labels = samples(step, rows=3001)
        scaler.scale(model(ids, labels)[1]).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        oracle.add(ids, labels)
    assert torch.equal(model.counts(ids[:50]), oracle.read(ids[:50]))


def test_nothing_is_counted_in_eval_without_labels_or_when_frozen():
    model, (ids, labels) = Model(), samples(9)
    optimizer = el.optim.SGD(model)
    oracle = check_steps(model, optimizer, [0])
    model(ids)[1].backward()
    model.eval()(ids, labels)[1].backward()
    model.train().counts.requires_grad_(False)
    model(ids, labels)[1].backward()
    optimizer.step()
    assert torch.equal(model.counts(ids), oracle.read(ids))
    model.counts.clear()
    assert not model.counts(ids).any()


def test_counts_are_admitted_and_evicted_as_rows_are():
    counts = el.LabelCounts(["item"], admit_after=2, max_keys=2)
    optimizer = el.optim.SGD(counts)
    for items in [1, 2, 2], [1, 3, 3], [3]:
        counts(torch.tensor(items)[:, None], torch.ones(len(items))).sum().backward()
        optimizer.step()
    # Item 1 waited at first, and item 2 was the least recent of three.
    assert counts(torch.tensor([[1], [2], [3]]))[:, 0, 0, 0].tolist() == [1, 0, 3]


def on_each_rank(folder):
    job, model = world(), Model()
    share = slice(23 * job.rank // job.size, 23 * (job.rank + 1) // job.size)
    parallel, optimizer = el.parallelize(model), el.optim.Adam(model)
    oracle = check_steps(parallel, optimizer, range(3), share=share)
    el.save(folder / "base", model, [optimizer])
    check_steps(parallel, optimizer, range(3, 5), oracle, share)
    el.save(folder / "delta", model, [optimizer], since=folder / "base")


def test_three_ranks_count_the_same_bits_and_one_rank_goes_on_from_their_delta(tmp_path):
    processes.on_ranks(3, processes.in_a_group, on_each_rank, tmp_path).succeeded()
    model, oracle = Model(), Oracle()
    optimizer = el.optim.Adam(model)
    el.load(tmp_path / "delta", model, [optimizer])
    for step in range(5):
        oracle.add(*samples(step))
    check_steps(model, optimizer, range(5, 7), oracle)


@pytest.mark.parametrize(
    ("counted", "message"),
    [
        ([("user", "shop")], "cannot count 'shop'"),
        ([("user", "user")], "two different features"),
        ([("user", "item"), ("item", "user")], "item:user.counts would be counted twice"),
    ],
)
def test_a_wrong_pair_is_named(counted, message):
    with pytest.raises(el.InputError, match=message):
        el.LabelCounts(FEATURES, counted)


def test_a_huge_count_keeps_its_mean():
    counts = el.LabelCounts(["item"])
    optimizer, ids = el.optim.SGD(counts), torch.tensor([[1], [2]])
    counts.tables["item.counts"].assign(ids[:, 0], torch.tensor([[2.0**24, 5], [2**24 - 1, 5]]))
    counts(ids, torch.ones(2)).sum().backward()
    optimizer.step()
    assert counts.eval()(ids).flatten().tolist() == [2**24, 5, 2**24, 6]
