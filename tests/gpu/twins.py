"""For running the same steps on the CPU and on the GPU."""

import torch
from torch import nn

import embedloom as el
from embedloom.nn import tables_of


class Mixed(nn.Module):
    """Every kind of lookup, with tables that differ in dim and dtype."""

    def __init__(self, **options):
        super().__init__()
        self.tables = el.EmbeddingCollection(
            ["one", "weighted", "mean"],
            {"one": 8, "weighted": 8, "mean": 5},
            tables={"weighted": "one"},
            mode={"one": "sum", "weighted": "sum", "mean": "mean"},
            table_options={"mean": {"dtype": torch.bfloat16, "padding_idx": 0, **options}},
            **options,
        )

    def forward(self, ids):
        offsets = torch.arange(0, len(ids), 3, device=ids.device)
        weights = (ids % 4).float().requires_grad_()
        found = self.tables(
            {"one": ids, "weighted": (ids, offsets, weights), "mean": (ids, offsets)},
        )
        return sum(vectors.sum() for vectors in found.values())


def by_key(model, optimizer=None):
    """All that the tables and the optimizer hold, sorted by key."""
    state = {}
    for name, table in tables_of(model).items():
        for number, store in enumerate(table.stores):
            columns = store.read()
            if optimizer is not None and store is table.store:
                columns |= {n: c.read(0, len(store)) for n, c in optimizer.slots[name].items()}
            order = columns["key"].argsort()
            state[name, number] = {column: values[order] for column, values in columns.items()}
    return state


def assert_same_bits(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
