import pytest
import torch

import embedloom as el
from tests.oracle import Oracle, assert_holds, mix64, sgd


def learn(table, optimizer, *keys):
    table(torch.tensor(keys)).sum().backward()
    optimizer.step()


def held(table):
    return sorted(table.keys().tolist())


def test_clicks_count_towards_admission():
    table = el.EmbeddingBag(2, name="t", admit_after=4, click_weight=2)
    table(torch.tensor([1, 2, 3, 1, 3, 3]), torch.tensor([0, 2]), clicks=torch.tensor([1.0, 0.0]))
    assert held(table) == [1]


def test_waiting_keys_are_bounded_and_never_falsely_admitted():
    table = el.Embedding(2, name="t", admit_after=2, max_waiting=100)
    optimizer = el.optim.SGD(table)
    for start in range(0, 3000, 60):
        learn(table, optimizer, *range(start, start + 60))
        assert len(table.table.waiting) <= 100
    learn(table, optimizer, 0, 2999)
    assert held(table) == [2999]


def test_ttl_on_the_datas_clock():
    table = el.Embedding(2, name="t", ttl_seconds=60)
    optimizer, noon = el.optim.SGD(table), 1_700_000_000
    table.assign([0], [[1.0, 1.0]])
    for key, seconds, expected in (
        (1, noon, [0, 1]),
        (2, torch.tensor([noon + 59, noon]), [0, 1, 2]),
        (3, noon - 500, [0, 1, 2, 3]),
        (1, noon + 60, [1, 2, 3]),
        (4, noon + 119, [1, 4]),
    ):
        el.set_time(table, seconds)
        learn(table, optimizer, key)
        assert held(table) == expected
    with pytest.raises(el.InputError, match="must be seconds"):
        el.set_time(table, noon * 1000)


def test_ttl_seconds_without_a_time_speaks_up():
    table = el.Embedding(2, name="t", ttl_seconds=60)
    optimizer = el.optim.SGD(table)
    with pytest.warns(UserWarning, match="set_time"):
        learn(table, optimizer, 1)
    table.load_state_dict(table.state_dict())
    el.set_time(table, 1_700_000_000)
    learn(table, optimizer, 2)
    assert held(table) == [1, 2]


def test_a_full_table_can_raise():
    table = el.Embedding(2, name="t", max_keys=2, when_full="error")
    optimizer = el.optim.SGD(table)
    learn(table, optimizer, 1, 2)
    with pytest.raises(el.InputError, match="'t' has 3 keys"):
        learn(table, optimizer, 3)
    assert held(table) == [1, 2, 3]


def test_a_key_whose_gradient_is_still_to_come_stays():
    table = el.Embedding(1, name="t", max_keys=2, init=el.init.Constant(0))
    optimizer = el.optim.SGD(table, lr=1)
    late = table(torch.tensor([9]))
    for key in range(3):
        learn(table, optimizer, key)
    assert held(table) == [2, 9]
    late.sum().backward()
    optimizer.step()
    assert table(torch.tensor(9)).item() == -1


@pytest.mark.parametrize("when_full", ["lru", "lfu"])
def test_victims_in_a_large_table(when_full):
    """Many victims are found by a scan, and few through a queue that is shorter than the table."""
    table = el.Embedding(1, name="t", max_keys=30_000, when_full=when_full)
    optimizer, scores = el.optim.SGD(table), {}
    for step, size in enumerate([9000] * 6 + [300, 9000, 200, 200, 40_000, 300, 900, 100]):
        ids = (torch.rand(size) ** 2 * 200_000).long()
        learn(table, optimizer, *ids.tolist())
        for key in ids.tolist():
            count = scores.get(key, (0,))[0] + (when_full == "lfu")
            scores[key] = count, step, mix64(key)
        scores = dict(sorted(scores.items(), key=lambda item: item[1])[-30_000:])
        assert held(table) == sorted(scores)


def test_a_scan_outlasts_a_misleading_sample():
    table = el.Embedding(1, name="t", max_keys=4096 - 100)
    optimizer, keys = el.optim.SGD(table), torch.arange(4096)
    table(keys)  # The rows that a scan samples will be the oldest, and there are too few of them.
    table.table.clock = 1
    table(keys[(keys % 16 != 0) | (keys >= 16 * 40)])
    learn(table, optimizer, 1)
    by_age = sorted(range(4096), key=lambda key: (key % 16 != 0 or key >= 16 * 40, mix64(key)))
    assert held(table) == sorted(by_age[100:])


def test_an_assigned_padding_key_is_never_evicted():
    table = el.Embedding(1, name="t", max_keys=2, padding_idx=7)
    optimizer = el.optim.SGD(table)
    table.assign(torch.tensor([7]), torch.ones(1, 1))
    for key in range(3):
        learn(table, optimizer, key)
    assert held(table) == [2, 7]


def test_statistics():
    table, oracle = el.Embedding(2, name="t", max_keys=2), Oracle(2, "t", max_keys=2)
    optimizer = el.optim.SGD(table, lr=1)
    for keys in (1, 1, 2), (2, 3):
        learn(table, optimizer, *keys)
        oracle(torch.tensor(keys)).sum().backward()
        oracle.step(sgd, 1)
    assert_holds(table, oracle)
    stats = table.table.stats
    assert (stats.admitted, stats.evicted, stats.hit_rate) == (3, 1, pytest.approx(1 / 5))
