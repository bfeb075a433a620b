"""However the work is shared out, each key's gradient is its terms added in order."""

import numpy as np
import pytest
import torch

import embedloom as el


@pytest.fixture(params=[1, 3, 7])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def assert_sums(table, ids, terms):
    (gradient,) = table.pending
    places = {key: place for place, key in enumerate(gradient.keys.tolist())}
    expected = np.full((len(places), table.dim), -0.0, np.float32)
    np.add.at(expected, [places[key] for key in ids.tolist()], terms.numpy())
    assert gradient.values.numpy().tobytes() == expected.tobytes()


@pytest.mark.parametrize(("rows", "columns", "dim"), [(50, 3, 16), (50, 1, 70), (2100, 15, 72)])
def test_columns_of_a_matrix(threads, rows, columns, dim):
    torch.manual_seed(0)
    tables = el.EmbeddingCollection([f"c{number}" for number in range(columns)], dim)
    _optimizer = el.optim.SGD(tables)
    ids, gradient = torch.randint(rows // 2, (rows, columns)), torch.randn(rows, columns, dim)
    gradient[..., 0] = -0.0
    tables(ids).backward(gradient)
    for column, table in enumerate(tables.tables.values()):
        assert_sums(table, ids[:, column], gradient[:, column])


@pytest.mark.parametrize("dim", [5, 16, 40, 128])
def test_features_that_share_a_table(threads, dim):
    torch.manual_seed(0)
    tables = el.EmbeddingCollection(["a", "b", "c"], dim, tables={"b": "a", "c": "a"})
    _optimizer = el.optim.SGD(tables)
    lengths, single = torch.randint(6, (40,)), torch.randint(30, (40,))
    ids, weights = torch.randint(30, (lengths.sum(),)), torch.randn(lengths.sum())
    empty = ids[:0], torch.zeros(40, dtype=torch.int64)
    outputs = tables({"a": (ids, lengths.cumsum(0) - lengths, weights), "b": single, "c": empty})
    gradients = torch.randn(3, 40, dim)
    torch.autograd.backward(list(outputs.values()), list(gradients))
    terms = gradients[0].repeat_interleave(lengths, 0) * weights[:, None]
    assert_sums(tables["a"], torch.cat([ids, single]), torch.cat([terms, gradients[1]]))


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("dim", [64, 84, 192])
def test_bags_of_long_vectors(threads, dim, mode):
    torch.manual_seed(0)
    bags = el.EmbeddingBag(dim, mode=mode, name="t")
    _optimizer = el.optim.SGD(bags)
    lengths = torch.randint(9, (60,))
    ids, gradient = torch.randint(90, (lengths.sum(),)), torch.randn(60, dim)
    gradient[:, 0] = -0.0
    output = bags(ids, lengths.cumsum(0) - lengths)
    output.backward(gradient)

    members = lengths.clamp(min=1)[:, None] if mode == "mean" else torch.ones(60, 1)
    expected, rows = np.zeros((60, dim), np.float32), el.Embedding(dim, name="t")(ids).detach()
    np.add.at(expected, np.arange(60).repeat(lengths.numpy()), rows.numpy())
    assert torch.equal(output, torch.from_numpy(expected) / members)
    assert_sums(bags.table, ids, (gradient * (1 / members)).repeat_interleave(lengths, 0))


def test_more_distinct_ids_than_the_first_hash_set_holds():
    torch.manual_seed(0)
    table, ids = el.Embedding(1, name="t"), torch.randint(60_000, (150_000,)) << 40
    _optimizer, gradient = el.optim.SGD(table), torch.randn(len(ids), 1)
    table(ids).backward(gradient)
    assert table.keys().tolist() == list(dict.fromkeys(ids.tolist()))
    assert_sums(table.table, ids, gradient)


def test_more_ids_than_the_cache_holds():
    torch.manual_seed(0)
    ids = torch.randint(1000, (1_100_000,)) << 52
    given = {"a": ids[1:4], "b": ids[3:], "c": ids[:5000:3], "d": ids[:70_001], "e": ids[5:7]}
    tables = el.EmbeddingCollection(list(given), 1, tables=dict.fromkeys(given, "t"))
    rows = el.Embedding(1, name="t")(torch.arange(1000) << 52)
    for name, vectors in tables(given).items():
        assert torch.equal(vectors, rows[given[name] >> 52])
