"""A checkpoint from either device loads on the other."""

import pytest
import torch
from torch import nn

import embedloom as el
from embedloom.checkpoint import describe
from embedloom.compare import assert_same


class Job:
    def __init__(self, device, **options):
        self.table = el.Embedding(dim=3, name="item", admit_after=2, **options)
        self.model, self.device = nn.Sequential(self.table, nn.Linear(3, 1)).to(device), device
        fused = device == "cpu" or None  # as torch 2.11 has it
        self.dense = torch.optim.Adagrad(self.model.parameters(), fused=fused)
        self.optimizers = [self.dense, el.optim.Adam(self.model, lr=0.1)]

    def train(self, *ids):
        self.model(torch.tensor(ids, device=self.device)).square().sum().backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return self

    def save(self, path, **options):
        el.save(path, self.model, self.optimizers, **options)
        return path

    def load(self, path):
        el.load(path, self.model, self.optimizers)
        return self


IDS = [-(2**63), 0, 5, 2**63 - 1] * 2 + [5, 6, 7]


@pytest.fixture
def saved(tmp_path):
    return Job("cpu").train(*IDS).save(tmp_path / "cpu")


@pytest.mark.parametrize("options", [{}, {"gpu_budget": 120}])
def test_there_and_back_with_deltas(tmp_path, saved, device, options):
    job = Job(device, **options).load(saved)
    assert job.dense.param_groups[0]["fused"] is None
    assert_same(job.save(tmp_path / "copy"), saved, rtol=0, atol=0)

    # The first delta is found by reading its base, and the second by tracking.
    twin, since = Job("cpu").load(saved), saved
    for name, ids, gone in ("first", [5, 6, 8], 0), ("second", [7, 6], 5):
        for each in job, twin:
            each.train(*ids).table.remove([gone])
        since = job.save(tmp_path / name, since=since)
        assert describe(since)["tables"]["item"]["delta"]["removed"] == 1
    assert describe(since)["tables"]["item"]["delta"]["changed"] == 2
    assert_same(since, twin.save(tmp_path / "twin"))
    for where in "cpu", device:
        assert_same(Job(where).load(since).save(tmp_path / "again"), since, rtol=0, atol=0)


def test_a_warm_start_into_a_smaller_table_of_another_dtype(saved, device):
    jobs = [
        Job(where, max_keys=1, when_full="lfu", dtype=torch.bfloat16) for where in (device, "cpu")
    ]
    for job in jobs:
        el.warm_start(saved, job.model, job.optimizers)
        assert job.table.keys().tolist() == [5]
    rows = [job.table(job.table.keys(), read_only=True).cpu() for job in jobs]
    assert torch.equal(*rows)


def test_the_gpus_random_state(tmp_path, device):
    job = Job(device)
    job.save(tmp_path)
    expected = torch.rand(4, device=device)
    job.load(tmp_path)
    assert torch.equal(torch.rand(4, device=device), expected)
