"""A small model, and a loop in which faults can be planted."""

import contextlib
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

import embedloom as el

ROWS, IDS, DIM = 48, 40, 6
EVERY_BATCH = 7
"""An item that the first row of each batch has."""


class Model(nn.Module):
    def __init__(self, seed=0, plain=False, sparse=False, **item_options):
        super().__init__()
        torch.manual_seed(seed)
        self.top = nn.Sequential(nn.Linear(2 * DIM + 3, 9), nn.Tanh(), nn.Linear(9, 1))
        if plain:
            self.item = nn.Embedding(IDS, DIM, sparse=sparse, padding_idx=0)
            self.tags = nn.EmbeddingBag(IDS, DIM, sparse=sparse)
        else:
            self.item = el.Embedding(DIM, **{"name": "item", "seed": seed} | item_options)
            self.tags = el.EmbeddingBag(DIM, name="tags", seed=seed)

    def forward(self, items, tags, offsets, numbers):
        return self.top(torch.cat([self.item(items), self.tags(tags, offsets), numbers], 1))[:, 0]


def batch_of(step):
    random = torch.Generator().manual_seed(step)
    items = torch.randint(IDS, (ROWS,), generator=random)
    items[0] = EVERY_BATCH
    return {
        "items": items,
        "tags": torch.randint(IDS, (ROWS, 2), generator=random),
        "numbers": torch.randn(ROWS, 3, generator=random),
        "labels": torch.randint(2, (ROWS,), generator=random).float(),
    }


def loss_of(model, batch, rows=slice(None)):
    items, tags, numbers, labels = (values[rows] for values in batch.values())
    logits = model(items, tags.flatten(), torch.arange(len(tags)) * 2, numbers)
    return binary_cross_entropy_with_logits(logits.float(), labels)


@dataclass
class Run:
    model: nn.Module = field(default_factory=Model)
    sparse_class: type = el.optim.Adagrad
    sparse_lr: float = 0.05
    rows: slice = field(default_factory=lambda: slice(None))
    faults: dict = field(default_factory=dict)
    """By (step, moment), a function of the run. The moments are `before` and `after` backward."""

    def __post_init__(self):
        tables = [
            self.model.get_submodule(n) for n, _ in self.model.named_modules() if _is_table(n)
        ]
        plain = not isinstance(tables[0], el.nn.TableModule)
        dense = [p for name, p in self.model.named_parameters() if "top." in name]
        self.dense = torch.optim.Adam(dense, lr=0.01)
        trained = [table.weight for table in tables] if plain else tables
        self.sparse = self.sparse_class(trained, lr=self.sparse_lr)
        self.optimizers = [self.dense, self.sparse]

    def train(self, steps):
        for step in steps:
            self.batch = batch_of(step)
            self.faults.get((step, "before"), id)(self)
            loss_of(self.model, self.batch, self.rows).backward()
            self.faults.get((step, "after"), id)(self)
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return self

    def record(self, path, steps=range(1, 11), **options):
        with self.recording(path, steps=steps, first_step=steps[0], **options):
            self.train(steps)
        return path

    def recording(self, path, **options):
        if path is None:
            return contextlib.nullcontext()
        return el.record(path, self.model, self.optimizers, **options)

    def save(self, path, **options):
        el.save(path, self.model, self.optimizers, **options)
        return path

    def row(self, key):
        return self.model.item(torch.tensor([key]), read_only=True).detach().clone()


def _is_table(path):
    return path.rpartition(".")[2] in ("item", "tags")


def place_of(result):
    first = result.first_difference
    return first["step"], first["stage"], first["name"]
