"""Filters, vectors and scores, against plain Python on the items' file."""

import csv

import numpy as np
import pyarrow.parquet as pq
import pytest

from embedloom import InputError
from embedloom.retrieval import Retriever
from tests.retrieval.support import ITEMS, sequences

HISTORY = ["g1-2", "unknown", "g1-3", "g1-2"]


@pytest.fixture(scope="module")
def retriever(fitted):
    return Retriever(fitted)


@pytest.fixture(scope="module")
def items(world):
    with (world / "items.csv").open() as file:
        return {row["item_id"]: row for row in csv.DictReader(file)}


FILTERS = [
    ({"where": {"category": "g2"}}, lambda row: row["category"] == "g2"),
    ({"where": {"Category": ["g0", "g3", "none"]}}, lambda row: row["category"] in ("g0", "g3")),
    ({"where": {"tags": "new"}}, lambda row: "new" in row["tags"]),
    ({"where": {"tags": {"!=": ["new", "t0"]}}}, lambda row: row["tags"] in ("t1", "t2")),
    ({"where": {"price": {">": 0.5, "<=": 20.5}}}, lambda row: row["price"] in ("10.5", "20.5")),
    (
        {"where": {"price": 30.5, "tags": "t1"}},
        lambda r: r["price"] == "30.5" and "t1" in r["tags"],
    ),
    ({"where": {"category": "none"}}, lambda row: False),
    ({"allow": []}, lambda row: False),
    ({"allow": {"g3-1", "g0-7", "unknown"}}, lambda row: row["item_id"] in ("g3-1", "g0-7")),
    ({"exclude": [*ITEMS[10:19], "unknown"]}, lambda row: row["item_id"] not in ITEMS[10:19]),
    ({"exclude": ITEMS[10:19] * 200}, lambda row: row["item_id"] not in ITEMS[10:19]),
    (
        {"allow": ITEMS[5:25], "exclude": ["g1-4"], "where": {"tags": "t2"}},
        lambda row: row["item_id"] in set(ITEMS[5:25]) - {"g1-4"} and "t2" in row["tags"],
    ),
]


@pytest.mark.parametrize("exclude_seen", [False, True])
@pytest.mark.parametrize(("filters", "passes"), FILTERS)
def test_a_filter_gives_the_best_items_that_pass(retriever, items, filters, passes, exclude_seen):
    histories = [HISTORY, [], ["g3-0"]]
    options = {"top": 5, "exclude_seen": exclude_seen, **filters}
    exact = retriever.retrieve_batch(histories, **options)
    narrow = retriever.retrieve_batch(histories, beam=5, **options)
    for history, found, by_beam in zip(histories, exact, narrow, strict=True):
        scores = dict(zip(ITEMS, retriever.score(history, ITEMS), strict=True))
        passing = [i for i in ITEMS if passes(items[i]) and not (exclude_seen and i in history)]
        assert found.ids == sorted(passing, key=scores.get, reverse=True)[:5]
        # However narrow the beam is, no place in it goes to a node without a result.
        assert len(by_beam.ids) == len(found.ids)
        assert set(by_beam.ids) <= set(passing)
        for ids, values in found, by_beam:
            assert values == pytest.approx([scores[item] for item in ids], abs=1e-4)


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"where": {"colour": "red"}}, "no attribute 'colour'"),
        ({"where": {"price": "cheap"}}, "price needs a number"),
        ({"where": {"category": {"<": 3}}}, "category is not a number"),
        ({"where": {"price": {"below": 3}}}, "operators for price"),
        ({"where": "price<3"}, "where is a dict"),
        ({"allow": "g0-1"}, "allow is a list of item ids"),
    ],
)
def test_a_filter_that_cannot_apply_is_refused(retriever, filters, message):
    with pytest.raises(InputError, match=message):
        retriever.retrieve(HISTORY, **filters)


def test_the_command_filters_as_python_does(command, fitted, retriever, world, tmp_path):
    (tmp_path / "allow.csv").write_text("\n".join(["item_id", *ITEMS[:30], ITEMS[0]]))
    (tmp_path / "exclude.csv").write_text("g0-1\ng3-9\n")
    options = ["--allow", tmp_path / "allow.csv", "--exclude", tmp_path / "exclude.csv"]
    options += ["--where", "tags=t0", "--where", "tags=t1", "--where", "price < 20", "--top", 4]
    out = tmp_path / "top.parquet"
    command("tree", "retrieve", fitted, "--data", world / "log.csv", "--out", out, *options)
    walks, where = sequences(), {"tags": ["t0", "t1"], "price": {"<": 20}}
    for row in pq.read_table(out).to_pylist()[:10]:
        expected = retriever.retrieve(
            walks[row["user_id"]], top=4, allow=ITEMS[:30], exclude=["g0-1"], where=where
        )
        assert row["recall_ids"] == expected.ids


def test_inner_products_of_the_vectors_give_the_same_results(retriever):
    histories = [HISTORY, [], ["g3-0"]]
    ids, vectors = retriever.item_vectors()
    assert sorted(ids) == ITEMS
    products = retriever.user_vectors(histories) @ vectors.T
    results = retriever.retrieve_batch(histories, top=10, exclude_seen=True)
    for history, row, found in zip(histories, products, results, strict=True):
        best = [place for place in np.argsort(-row) if ids[place] not in history][:10]
        assert found.ids == [ids[place] for place in best]
        assert found.scores == pytest.approx(row[best], abs=1e-4)
    assert retriever.user_vectors([]).shape == (0, vectors.shape[1])


def test_an_unknown_item_has_no_score(retriever):
    first, unknown, again = retriever.score(HISTORY, ["g1-2", "unknown", "g1-2"])
    assert first == again
    assert np.isnan(unknown)
    assert retriever.score(HISTORY, []).shape == (0,)
