"""The ranks' side of test_ranks.py. Each rank holds its result against a lone plain model."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import embedloom as el
from tests.nn.twins import NEW_KEY, adagrad, assert_alike, batches, train, twins


def tied_and_clipped(folder):
    rank = dist.get_rank()
    for tie in "weight", "shared":
        torch.manual_seed(0)
        plain, ours = twins(tie)
        ours.item.weight.data.mul_(1 + rank)  # The first rank's rows and scale must win.
        wrapped = el.parallelize(ours, find_unused_parameters=tie == "weight")
        for model, data in (plain, batches()), (wrapped, batches()[:, rank::2]):

            def clip(model=model):
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)

            train(model, adagrad(model), before_step=clip, data=data)
        assert_alike(ours, plain)
        assert ours.item(NEW_KEY + torch.arange(1, 201)[:, None] * 100).std() < 1.3
        el.save(folder / tie, wrapped)
        el.load(folder / tie, wrapped)
        assert_close(el.revert(wrapped)(NEW_KEY + 100), wrapped.eval()(NEW_KEY + 100))

    with pytest.raises(el.InputError, match=r"el\.parallelize"):
        nn.parallel.DistributedDataParallel(twins()[1])(batches()[0])
