"""`ttl_seconds` keeps the keys that have a recent row, in any order and despite wrong dates."""

import numpy as np
import pytest
import torch

import embedloom as el
from tests.oracle import mix64

DAY, START, YEAR_2100 = 86_400, 1_700_000_000, 4_102_444_800
TTL, BATCH = 7 * DAY, 128


def make_log(rows=6000, days=60):
    """In order of time. Each user is active for about two days."""
    random = np.random.default_rng(0)
    times = np.sort(random.integers(days * DAY, size=rows))
    return times * 25 // DAY + random.integers(50, size=rows), START + times


def recent(users, times):
    return set(users[times > times.max() - TTL].tolist())


def train(table, users, times, one_time_per_batch=False):
    optimizer = el.optim.SGD(table)
    for ids, when in zip(*(torch.tensor(x).split(BATCH) for x in (users, times)), strict=True):
        el.set_time(table, int(when.max()) if one_time_per_batch else when)
        table(ids).sum().backward()
        optimizer.step()
    return set(table.keys().tolist())


def new_table(**options):
    return el.Embedding(2, name="user", ttl_seconds=TTL, **options)


ORDERS = {
    "in order": np.arange,
    "newest first": lambda rows: np.arange(rows)[::-1],
    "shuffled": lambda rows: np.random.default_rng(1).permutation(rows),
}


@pytest.mark.parametrize("order", ORDERS)
def test_the_same_keys_stay_in_any_order(order):
    users, times = make_log()
    places = ORDERS[order](len(users))
    assert train(new_table(), users[places], times[places]) == recent(users, times)


@pytest.mark.parametrize("place", [0, 3000, 5999])
@pytest.mark.parametrize("date", [YEAR_2100, START + 800 * DAY, START + 90 * DAY, 0])
@pytest.mark.parametrize("order", ["in order", "shuffled"])
def test_a_stray_date_affects_no_other_key(order, date, place):
    users, times = (column[ORDERS[order](6000)] for column in make_log())
    kept = train(new_table(), np.insert(users, place, -1), np.insert(times, place, date))
    assert kept - {-1} == recent(users, times)


def test_a_key_with_a_far_future_date_expires_with_its_neighbours():
    users, times = make_log()
    kept = train(new_table(), np.insert(users, 900, -1), np.insert(times, 900, YEAR_2100))
    assert kept == recent(users, times)


@pytest.mark.parametrize("date", [YEAR_2100, 0])
@pytest.mark.parametrize("first", [0, 44 * BATCH])
def test_whole_batches_of_wrong_dates_evict_nothing_and_stop_nothing(first, date):
    users, times = make_log()
    wrong = times.copy()
    wrong[first : first + 2 * BATCH] = date
    kept = train(new_table(), users, wrong)
    # The time that those batches took is not counted. Keys can be no older than the date 0.
    assert recent(users, times) <= kept <= set(users[times > times.max() - 2 * TTL].tolist())


def test_one_time_per_batch_survives_a_stray_date():
    users, times = make_log()
    expected = train(new_table(), users, times, one_time_per_batch=True)
    times[1000] = YEAR_2100
    assert train(new_table(), users, times, one_time_per_batch=True) == expected


def test_a_real_pause_in_the_data_is_time_that_passed():
    users, times = make_log()
    times[5757:] += 900 * DAY  # The pause ends three rows before a batch does.
    assert train(new_table(), users, times) == set(users[5757:].tolist())


def test_a_loaded_table_goes_on_as_the_saved_one(tmp_path):
    users, times = (c[np.random.default_rng(3).permutation(6000)] for c in make_log())
    first, second = new_table(), new_table()
    train(first, users[:2560], times[:2560])
    el.save(tmp_path, first)
    el.load(tmp_path, second)
    assert train(second, users[2560:], times[2560:]) == recent(users, times)


def last_seen(module, prefix=""):
    state = module.state_dict()
    keys, times = state[f"{prefix}key"].tolist(), state[f"{prefix}last_seen"].tolist()
    return dict(zip(keys, times, strict=True))


def test_a_key_is_as_old_as_its_own_latest_row():
    timed = {"ttl_seconds": 100}
    options = {"one": timed, "list": timed, "sampled": timed}
    tables = el.EmbeddingCollection([*options, "plain"], 2, table_options=options)
    for times in [50, 70, 60], [65, 40, 40]:
        el.set_time(tables, torch.tensor(times))
        ids, bags = torch.tensor([1, 2, 1]), (torch.tensor([1, 2, 2, 3]), torch.tensor([0, 2, 2]))
        tables({"one": ids, "list": bags, "sampled": ids[:2], "plain": ids})
    assert last_seen(tables, "one.") == {1: 65, 2: 70}
    assert last_seen(tables, "list.") == {1: 65, 2: 65, 3: 60}
    assert last_seen(tables, "sampled.") == {1: 70, 2: 70}
    assert last_seen(tables, "plain.") == {1: 0, 2: 0}


def test_a_waiting_key_keeps_its_latest_time():
    table = el.Embedding(2, name="t", ttl_seconds=100, admit_after=3, fallback=True)
    for time in 500, 520, 450:
        el.set_time(table, torch.tensor([time]))
        table(torch.tensor([7]))
    assert last_seen(table) == {7: 520}


@pytest.mark.parametrize("when_full", ["lru", "lfu"])
@pytest.mark.parametrize("max_keys", [None, 300, 25_000])
def test_eviction_in_a_shuffled_stream_agrees_with_a_dictionary(max_keys, when_full):
    table = el.Embedding(1, name="t", ttl_seconds=600, max_keys=max_keys, when_full=when_full)
    optimizer, random, held = el.optim.SGD(table), np.random.default_rng(4), {}
    for step, rows in enumerate([50_000, *[500] * 12]):
        ids, times = (
            random.integers(200_000, size=rows),
            random.integers(1000, size=rows) + 9 * step,
        )
        times[0] = now = 1000 + 9 * step
        el.set_time(table, torch.tensor(times))
        table(torch.tensor(ids)).sum().backward()
        optimizer.step()
        for key, time in zip(ids.tolist(), times.tolist(), strict=True):
            count, seen, hashed = held.get(key) or (0, 0, mix64(key))
            held[key] = count + (when_full == "lfu"), max(seen, time), hashed
        alive = sorted((score, key) for key, score in held.items() if score[1] > now - 600)
        held = {key: score for score, key in alive[-(max_keys or 0) :]}
        assert set(table.keys().tolist()) == held.keys()
