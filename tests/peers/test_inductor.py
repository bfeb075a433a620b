"""`torch.compile` with its default backend, which needs a C++ compiler and is slow to start."""

import copy

import torch
from torch.testing import assert_close

from tests.nn.test_tracing import EveryKind, trained
from tests.nn.twins import adagrad, assert_same_outcome, train


def test_a_tied_model_in_one_graph():
    assert_same_outcome(lambda m: train(m, adagrad(m), torch.compile(m, fullgraph=True)), "weight")


def test_every_kind_of_lookup():
    eager = EveryKind()
    ours = copy.deepcopy(eager)
    trained(eager), trained(ours, torch.compile(ours, fullgraph=True, dynamic=True))
    assert_close(ours.state_dict(), eager.state_dict(), atol=1e-4, rtol=1e-4)
