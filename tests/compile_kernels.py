"""Fills the kernel cache, so that the tests' many processes do not each compile the same code."""

import torch

import embedloom as el

if __name__ == "__main__":
    ids = torch.arange(800).view(100, 8)
    tables = el.EmbeddingCollection(list("abcdefgh"), 4, admit_after=2, max_keys=50)
    for rule in el.optim.SGD, el.optim.Adagrad, el.optim.RowWiseAdagrad, el.optim.Adam:
        optimizer = rule(tables)
        (tables(ids).sum() + tables({"a": ids})["a"].sum()).backward()
        el.clip_grad_norm_(tables, 1.0)
        optimizer.step()
    tables.state_dict()
