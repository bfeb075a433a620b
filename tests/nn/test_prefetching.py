import threading

import pytest
import torch
from torch.testing import assert_close

import embedloom as el
from embedloom.nn import module, prefetching
from tests.oracle import some_ids

COLUMNS = [f"c{n}" for n in range(6)]


@pytest.fixture(autouse=True)
def a_core_to_spare_and_batches_worth_it(monkeypatch):
    monkeypatch.setattr(prefetching, "usable_cores", lambda: 1000)
    monkeypatch.setattr(prefetching, "_FEWEST_IDS", 20)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.one = el.Embedding(4, name="item", admit_after=2, max_keys=20)
        self.columns = el.EmbeddingCollection(COLUMNS, 4)

    def forward(self, ids):
        named = self.columns({"c1": (ids[:, 0], torch.tensor([0, 3])), "c0": ids[:, 1]})
        vectors = self.one(ids[:, 0]), self.one(ids[:, 1]), self.columns(ids), *named.values()
        return sum(part.sin().sum() for part in vectors)


def ids_of(ids):
    return {"item": [ids[:, 0], ids[:, 1]], "columns": ids, "c0": ids[:, 1], "c1": ids[:, 0]}


def run(wrap):
    torch.manual_seed(0)
    model, losses = Model(), []
    optimizer, train, test = el.optim.Adam(model, 0.1), some_ids(9, 8, 6), some_ids(3, 8, 6)
    for number, ids in enumerate(wrap(train, model)):
        if number == 4:
            ids.add_(1)  # After it was planned.
        model.train()(ids).backward()
        optimizer.step()
        for held_out in wrap(test, model):
            losses.append(model.eval()(held_out))
            if number % 2:
                break
    return losses, model.state_dict()


def test_results_are_the_same_to_the_bit():
    threads = threading.active_count()
    ahead = run(lambda loader, model: el.prefetch(loader, model, ids_of))
    assert_close(ahead, run(lambda loader, model: loader), rtol=0, atol=0)
    assert threading.active_count() == threads


def test_the_plans_are_used_and_nothing_is_inserted_early(monkeypatch):
    monkeypatch.setattr(module, "make_plan", None)
    model, batches = Model(), torch.arange(96).view(2, 8, 6)
    for number, ids in enumerate(el.prefetch(batches, model, ids_of)):
        assert model.columns["c5"].num_keys == 8 * number
        model(ids)


@pytest.mark.parametrize(("rows", "spare_cores", "threads"), [(8, 1, 1), (8, 0, 0), (1, 1, 0)])
def test_a_thread_plans_only_where_that_saves_time(monkeypatch, rows, spare_cores, threads):
    monkeypatch.setattr(prefetching, "usable_cores", lambda: torch.get_num_threads() + spare_cores)
    before = threading.active_count()
    for _ in el.prefetch(some_ids(4, rows, 6), Model(), ids_of):
        assert threading.active_count() == before + threads


def test_a_loaders_error_comes_after_its_batches():
    def loader():
        yield from some_ids(3, 8, 6)
        raise OSError("gone")

    threads, model, seen = threading.active_count(), Model(), []
    with pytest.raises(OSError, match="gone"):
        seen.extend(el.prefetch(loader(), model, ids_of))
    assert len(seen) == 3
    assert threading.active_count() == threads
    assert not model.one._prepared


def test_it_serves_every_epoch():
    loader = el.prefetch(some_ids(3, 8, 6), Model(), ids_of)
    assert len(loader) == len([*loader]) == len([*loader]) == 3


def test_an_unknown_name():
    with pytest.raises(el.InputError, match="'itme'"):
        list(el.prefetch([0], Model(), lambda batch: {"itme": batch}))
