"""The networks above the tables give on the device what they give on the CPU, without a wait."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from embedloom import optim
from embedloom.data import Batch
from embedloom.models.histories import attend
from embedloom.ranking import DLRM, DCNv2
from embedloom.retrieval.config import ScorerConfig
from embedloom.retrieval.scorers import Candidates, build_scorer
from embedloom.retrieval.scorers.recurrent_kernels import scan
from embedloom.training.devices import DevicePrefetcher
from tests.gpu.simulator import watch
from tests.models.test_histories import HISTORIES, ITEMS, batch_of, features_of, schema_of
from tests.retrieval.support import histories_of


class FixedFeatures(nn.Module):
    names, dim, num_numbers = ("a", "b", "c"), 8, 2
    width, num_outputs = 3 * 8 + 2, 1

    def __init__(self):
        super().__init__()
        self.rows = nn.Parameter(torch.randn(10, self.dim))

    def forward(self, batch):
        return self.rows.index_select(0, batch.ids.flatten()).unflatten(0, batch.ids.shape)

    def flat(self, batch):
        return torch.cat([batch.numbers, self(batch).flatten(1)], dim=1)


def output_and_gradients(model, output):
    return output, torch.autograd.grad(output.square().sum(), list(model.parameters()))


def assert_close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_device=False)


@pytest.mark.parametrize("kind", ["dlrm", "dcn"])
def test_click_models(device, kind):
    if kind == "dlrm":
        model = DLRM(FixedFeatures(), bottom=[6], top=[7, 5])
    else:
        model = DCNv2(FixedFeatures(), cross_layers=2, cross_rank=4, top=[7])
    batch = Batch(torch.randn(9, 2), torch.randint(10, (9, 3)))
    expected = output_and_gradients(model, model(batch))
    moved, send = copy.deepcopy(model).to(device), DevicePrefetcher(device)
    moved(batch.to(device))
    with watch() as traffic:
        found = output_and_gradients(moved, moved(send(batch).on_device()))
    assert_close(found, expected)
    assert not traffic.waits, traffic
    with torch.autocast(device.type, torch.bfloat16):
        rounded = moved(batch.to(device))
    output_and_gradients(moved, rounded)
    assert not torch.equal(rounded, found[0])
    assert_close(rounded, expected[0], 0.1)


@pytest.mark.parametrize("bounds", [[0], [0, 1], [0, 1, 6, 9], [0, 17, 19]])
def test_scan(device, bounds):
    inputs, pull = torch.rand(2, bounds[-1], 5, requires_grad=True), torch.randn(bounds[-1], 5)
    results = []
    for where in "cpu", device:
        states = scan(*inputs.to(where), np.array(bounds))
        results.append((states, torch.autograd.grad(states, inputs, pull.to(where))))
    assert_close(*results)


@pytest.mark.parametrize("kind", ["recurrent", "window"])
def test_scorers_in_training(device, kind):
    config = ScorerConfig(scorer=kind, hidden=6, windows=[1, 2], attention=4, top=[5, 3])
    scorer, histories = build_scorer(config, 4, 0, 2), histories_of([[3, 1, 4, 1], [], [2]])
    inputs = torch.randn(5, 4), torch.randn(3, 2), torch.randn(3, 1, 4), torch.randn(6, 4)

    def run(scorer, events, features, own, shared):
        level = Candidates(1, own, shared, own.new_ones(3, 7))
        (scores,) = scorer(events, histories, features, [level])
        return output_and_gradients(scorer, scores)

    moved = copy.deepcopy(scorer).to(device), *(tensor.to(device) for tensor in inputs)
    with watch() as traffic:
        found = run(*moved)
    assert_close(found, run(scorer, *inputs), 1e-3)
    assert not traffic.waits, traffic


def test_attention_to_a_history(device):
    batch, found = batch_of(ITEMS, HISTORIES, [0, 0, 0, 1]), []
    for where in "cpu", device:
        features = features_of(schema_of())[0].to(where)
        optimizer, moved = optim.SGD(features, lr=1.0), batch.to(where)
        with watch() as traffic:
            vectors, summary = attend(features, moved, 3.0)
            (vectors["seen"].sum() + summary.sum() + features.losses["seen"]).backward()
        optimizer.step()
        found.append((vectors, summary, features.eval()(moved)))
    assert_close(*found)
    assert traffic.waits <= 1, traffic  # for the lookup
