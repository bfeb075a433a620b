"""The tables of a lookup are served as one."""

import sys

import torch

import embedloom as el


def python_calls_in_a_step(num_tables):
    tables = el.EmbeddingCollection([f"c{n}" for n in range(num_tables)], 4)
    optimizer, calls = el.optim.Adam(tables), []
    tables(torch.arange(1000).expand(num_tables, -1).T)  # No table has to grow in the steps.
    for start in range(1000, 1012, 4):
        calls.clear()
        ids = torch.arange(start - 4, start + 4).expand(num_tables, -1).T
        sys.setprofile(lambda frame, event, _: calls.append(event))
        try:
            tables(ids).sum().backward()
            optimizer.step()
        finally:
            sys.setprofile(None)
    assert tables.num_keys == 1012 * num_tables
    return calls.count("call")


def test_a_step_makes_no_python_call_per_table():
    el.convert(torch.nn.Embedding(3, 4))  # From now on, every optimizer's step has hooks.
    assert python_calls_in_a_step(64) < python_calls_in_a_step(4) + 60
