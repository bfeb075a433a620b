"""What every kind of table must do, against the oracle."""

import pytest
import torch
from torch.testing import assert_close

import embedloom as el
from tests.oracle import EXTREME_KEYS, RULES, Oracle, assert_holds, new_row, sgd, some_ids

pytestmark = pytest.mark.filterwarnings("ignore:one step touches more rows")


@pytest.fixture(params=["memory", "disk"])
def place(request, tmp_path):
    return {} if request.param == "memory" else {"disk_folder": tmp_path, "memory_budget": 1}


@pytest.fixture
def steps():
    """Triton's interpreter is slow, and takes fewer."""
    return range


def backward_both(ours, theirs):
    assert_close(ours, theirs)
    gradient = torch.randn_like(theirs)
    ours.backward(gradient)
    theirs.backward(gradient)


def test_every_int64_is_a_key_with_a_row_of_its_own(place):
    table = el.Embedding(8, name="t", **place)
    rows = table(torch.tensor(EXTREME_KEYS))
    assert torch.equal(rows, torch.stack([new_row("t", key, 8) for key in EXTREME_KEYS]))
    assert len(rows.unique(dim=0)) == table.num_keys == len(EXTREME_KEYS)


@pytest.mark.parametrize("dim", [1, 7, 8, 33])
@pytest.mark.parametrize("rule", RULES)
def test_training(place, steps, rule, dim):
    table, oracle = el.Embedding(dim, name="t", **place), Oracle(dim, "t")
    optimizer = getattr(el.optim, rule)(table, lr=0.1)
    for _ in steps(6):
        for shape in (3, 4), (9,):  # Two lookups, one update.
            ids = some_ids(*shape, among=60)
            backward_both(table(ids), oracle(ids))
        optimizer.step()
        oracle.step(RULES[rule], 0.1)
    assert_holds(table, oracle)


@pytest.mark.parametrize("padding_idx", [None, -1])
@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_bags(place, steps, mode, weighted, padding_idx):
    table = el.EmbeddingBag(11, name="t", mode=mode, padding_idx=padding_idx, **place)
    oracle, optimizer = Oracle(11, "t", padding_idx), el.optim.SGD(table, lr=0.5)
    offsets = torch.tensor([0, 0, 1, 9, 9, 30, 30])
    for _ in steps(3):
        ids, values = some_ids(30, among=12), torch.rand(30)
        ours, theirs = (values.clone().requires_grad_() if weighted else None for _ in range(2))
        backward_both(table(ids, offsets, ours), oracle.pool(ids, offsets, theirs, mode))
        if weighted:
            assert_close(ours.grad, theirs.grad)
        optimizer.step()
        oracle.step(sgd, 0.5)
    assert_holds(table, oracle)


@pytest.mark.parametrize("shared", [{}, {"c3": "c0", "c7": "c0"}])
def test_a_matrix_of_ids(place, steps, shared):
    features = [f"c{n}" for n in range(9)]
    tables = el.EmbeddingCollection(features, 12, tables=shared, **place)
    oracles = {name: Oracle(12, name) for name in tables.tables}
    optimizer = el.optim.Adagrad(tables, lr=0.1)
    for _ in steps(3):
        ids = some_ids(9, 17).t()
        columns = [oracles[shared.get(f, f)](ids[:, n]) for n, f in enumerate(features)]
        backward_both(tables(ids), torch.stack(columns, 1))
        optimizer.step()
        for oracle in oracles.values():
            oracle.step(RULES["Adagrad"], 0.1)
    for name, oracle in oracles.items():
        assert_holds(tables[name], oracle)


def test_features_by_name(place):
    dims, modes = {"a": 3, "b": 16, "c": 3}, {"a": "sum", "b": "sum", "c": "mean"}
    tables = el.EmbeddingCollection(list(dims), dims, tables={"c": "a"}, mode=modes, **place)
    a, b, optimizer = Oracle(3, "a"), Oracle(16, "b"), el.optim.SGD(tables, lr=1)
    ids, offsets, weights = some_ids(3, 10), torch.tensor([0, 4, 4]), torch.rand(10)
    found = tables(
        {"c": (ids[0], offsets), "b": (ids[1], offsets, weights), "a": ids[2].view(2, 5)}
    )
    assert list(found) == ["c", "b", "a"]
    expected = a.pool(ids[0], offsets, mode="mean"), b.pool(ids[1], offsets, weights), a(ids[2])
    backward_both(*(torch.cat([v.flatten() for v in both]) for both in (found.values(), expected)))
    optimizer.step()
    for oracle in a, b:
        oracle.step(sgd, 1)
        assert_holds(tables[oracle.name], oracle)


def test_a_table_whose_output_is_unused_takes_no_update(place):
    tables = el.EmbeddingCollection(["a", "b", "c"], 3, tables={"c": "b"}, **place)
    optimizer, ids = el.optim.AdamW(tables, lr=0.5, weight_decay=1), torch.tensor([4])
    tables({"a": ids, "b": ids, "c": ids})["c"].sum().backward()
    optimizer.step()
    after = tables({"a": ids, "b": ids})
    assert torch.equal(after["a"][0], new_row("a", 4, 3))
    assert_close(after["b"][0], new_row("b", 4, 3) / 2 - 0.5)


@pytest.mark.parametrize("read_only", [False, True])
def test_evaluation_changes_nothing(place, read_only):
    table = el.Embedding(4, name="t", **place)
    known = table(torch.tensor([5]))[0]
    before = table.state_dict()
    rows = table.train(read_only)(torch.tensor([6, 5]), read_only=read_only)
    assert torch.equal(rows, torch.stack([torch.zeros(4), known]))
    assert not rows.requires_grad
    assert_close(table.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "limits",
    [
        {"admit_after": 3},
        {"admit_after": 2, "fallback": True, "padding_idx": 0},
        {"ttl_steps": 2},
        {"max_keys": 15},
        {"max_keys": 15, "when_full": "lfu"},
        {"max_keys": 9, "when_full": "lfu", "ttl_steps": 4, "admit_after": 2, "fallback": True},
    ],
    ids=str,
)
def test_limits(place, steps, limits):
    table, oracle = el.Embedding(5, name="t", **limits, **place), Oracle(5, "t", **limits)
    optimizer = el.optim.Adam(table, lr=0.1)
    for _ in steps(25):
        ids = some_ids(12, among=50)
        backward_both(table(ids), oracle(ids))
        optimizer.step()
        oracle.step(RULES["Adam"], 0.1)
        assert_holds(table, oracle)
    unknown = torch.tensor([12345, 0])
    assert_close(table.eval()(unknown), oracle(unknown, training=False))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (2, 1, 2)])
def test_ids_of_any_shape_and_integer_type(place, shape):
    table = el.Embedding(3, name="t", **place)
    optimizer, ids = el.optim.SGD(table), torch.randint(100, shape)
    rows = table(ids.int())
    assert torch.equal(rows, Oracle(3, "t")(ids))
    rows.sum().backward()
    optimizer.step()


def test_assign_contains_and_remove(place):
    table = el.Embedding(2, name="t", **place)
    table.assign([3, -3, 3], [[1.0, 1.0], [2.0, 2.0], [4.0, 4.0]])
    assert table(torch.tensor([3, -3])).tolist() == [[4, 4], [2, 2]]
    table.remove([3, 99])
    assert table.contains([[3, -3]]).tolist() == [[False, True]]
    assert torch.equal(table(torch.tensor(3)), new_row("t", 3, 2))
