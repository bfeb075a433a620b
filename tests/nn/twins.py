"""A plain torch model and its converted twin, with optimizers that must give the same updates."""

import copy

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import embedloom as el

SIZE, DIM = 12, 4
NEW_KEY = torch.tensor([[10**15, 3]])


class NextItem(nn.Module):
    """`tie` says how the output layer gets the item rows: by `weight`, by sharing, or not."""

    def __init__(self, tie=None):
        super().__init__()
        self.item, self.top = nn.Embedding(SIZE, DIM, padding_idx=0), nn.Linear(DIM, DIM)
        self.out, self.tie = nn.Linear(DIM, SIZE), tie
        if tie == "shared":
            self.out.weight = self.item.weight

    def scores(self, ids):
        state = self.top(self.item(ids).mean(1)).tanh()
        return (
            state @ self.item.weight.T + self.out.bias if self.tie == "weight" else self.out(state)
        )

    def forward(self, ids):
        return cross_entropy(self.scores(ids).float(), ids.sum(1) % SIZE)


def batches(count=4):
    """They leave the last rows alone."""
    return torch.randint(SIZE - 2, (count, 6, 3), generator=torch.Generator().manual_seed(1))


def twins(tie=None, **options):
    plain = NextItem(tie)
    return plain, el.convert(copy.deepcopy(plain), **options)


def with_native_table(plain):
    """The twin of a model, with a table that has no `weight`."""
    ours = copy.deepcopy(plain)
    ours.item = el.Embedding(DIM, name="item", padding_idx=0)
    ours.item.assign(torch.arange(SIZE), plain.item.weight)
    return ours


def is_converted(model):
    return any(isinstance(module, el.Embedding | el.EmbeddingBag) for module in model.modules())


def adagrad(model):
    """One optimizer for the whole model. Adagrad is the same whether it is lazy or not."""
    dense = torch.optim.Adagrad(model.parameters(), 0.1, eps=1e-3)
    if not is_converted(model):
        return dense
    return el.optim.combine(dense, el.optim.Adagrad(model, 0.1, eps=1e-3))


def train(model, optimizer, loss=None, before_step=None, data=None):
    for ids in batches() if data is None else data:
        optimizer.zero_grad()
        (model if loss is None else loss)(ids).backward()
        if before_step:
            before_step()
        optimizer.step()


def assert_alike(ours, plain, **tolerances):
    """The parameters are the same, and lookups read them."""
    values = [{name: p.detach().clone() for name, p in m.named_parameters()} for m in (ours, plain)]
    assert_close(*values, **tolerances)
    for name, module in ours.named_modules():
        if isinstance(module, el.Embedding):
            rows = module(torch.arange(module.num_embeddings), read_only=True)
            assert_close(rows, plain.get_submodule(name).weight.detach(), **tolerances)


def assert_same_outcome(use, tie=None, **tolerances):
    """Do the same to both twins. They must end alike, and `use` must return the same."""
    plain, ours = twins(tie)
    results = []
    for model in ours, plain:
        torch.manual_seed(2)
        results.append(use(model))
    assert_alike(ours, plain, **tolerances)
    assert_close(*results, **tolerances)
    return ours
