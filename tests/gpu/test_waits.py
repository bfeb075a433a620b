"""A lookup waits for the GPU once, and no row or key passes through the host."""

import pytest
import torch

import embedloom as el
from embedloom.nn import tables_of
from tests.gpu.simulator import watch
from tests.gpu.twins import Mixed
from tests.oracle import some_ids


def test_a_plain_step_waits_once_and_copies_a_few_numbers(device):
    tables = el.EmbeddingCollection(["a", "b"], 4, device=device)
    optimizer = el.optim.Adam(tables)
    for ids in torch.arange(2 * 120 * 2, device=device).view(2, 120, 2):
        with watch() as traffic:
            tables(ids).sum().backward()
            optimizer.step()
        assert traffic.waits <= 1, traffic
        assert traffic.to_host < 100
    assert tables.num_keys == 480


@pytest.mark.parametrize("training", [True, False])
def test_every_option_fits_into_the_one_wait(device, training):
    model = Mixed(admit_after=2, fallback=True, max_keys=8).to(device).train(training)
    for table in tables_of(model).values():
        table.store.track_changes("checkpoint", "a delta's base")
    for ids in some_ids(2, 12).to(device):
        with watch() as traffic, torch.no_grad():
            model(ids)
        assert traffic.waits <= 1, traffic


def test_the_rows_times_need_no_wait(device):
    table = el.Embedding(4, name="t", ttl_seconds=60, device=device)
    for ids in some_ids(2, 12).to(device):
        el.set_time(table, torch.arange(12))
        with watch() as traffic, torch.no_grad():
            table(ids)
        assert traffic.waits <= 1, traffic


def test_clicks_and_planning_ahead(device):
    bag = el.EmbeddingBag(4, name="t", admit_after=3, click_weight=2, device=device)
    batches, clicks = some_ids(2, 4, 3).to(device), torch.ones(4, device=device)
    for ids in el.prefetch(batches, bag, lambda ids: {"t": ids}, depth=2):
        with watch() as traffic, torch.no_grad():
            bag(ids, clicks=clicks)
    assert traffic.waits <= 1, traffic
    assert bag.num_keys == len(batches.unique())
