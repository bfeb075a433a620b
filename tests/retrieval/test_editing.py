import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import embedloom as el
from embedloom.retrieval import Retriever, training
from embedloom.retrieval.catalogue import Catalogue
from tests.retrieval.support import ITEMS, SMALL, sequences, sets, write_log

HISTORY = ["g1-2", "g1-3"]


def scores(run, history=HISTORY, **options):
    return dict(zip(*Retriever(run).retrieve(history, **options), strict=True))


@pytest.fixture
def add(command, tmp_path):
    def run(path, text, status=0):
        (tmp_path / "new.csv").write_text(text)
        return command("tree", "add", path, "--items", tmp_path / "new.csv", status=status)

    return run


def test_a_new_item_is_found_where_its_similar_items_are(add, own_run):
    before = scores(own_run)
    twins = [f"twin{number}" for number in range(5)]
    add(own_run, "\n".join(["item_id,similar", "77,g1-5|g1-6", *(f"{t},g1-4" for t in twins)]))
    expected = before | dict.fromkeys(twins, before["g1-4"])
    assert scores(own_run) == pytest.approx(
        expected | {"77": (before["g1-5"] + before["g1-6"]) / 2}, abs=1e-4
    )
    assert set(scores(own_run, top=6, beam=6)) == {"g1-4", *twins}
    assert list(scores(own_run, ["g1-3", "twin0"], top=1)) == ["g1-5"]


def test_a_new_item_is_placed_by_its_attributes(add, own_run):
    add(own_run, "item_id,category,price\nfresh,g2,20.5\npriced,,31\n")
    catalogue = Catalogue.load(own_run / "export")
    ids = catalogue.ids.to_pylist()
    assert [ids[ids.index(item) - 1][:2] for item in ("fresh", "priced")] == ["g2", "g3"]
    assert scores(own_run, ["g2-1"])["fresh"] > scores(own_run, ["g0-1"])["fresh"]


def test_removed_items_are_no_results_but_still_history(command, add, own_run, tmp_path):
    before, gone = scores(own_run), ["g1-2", "g1-4", *ITEMS[20:]]
    (tmp_path / "gone.csv").write_text("\n".join(["item_id", *gone[1:]]))
    (own_run / "export/notes.txt").write_text("mine")
    command("tree", "remove", own_run / "export", gone[0], "--items", tmp_path / "gone.csv")
    assert scores(own_run) == pytest.approx({k: v for k, v in before.items() if k not in gone})
    assert len(scores(own_run, top=5, beam=5, exclude_seen=True)) == 5
    assert (own_run / "export/notes.txt").read_text() == "mine"


def test_edits_outlive_further_training(command, add, own_run, world):
    add(own_run, "item_id,similar\ntwin,g1-4\n")
    command("tree", "remove", own_run, "g0-0")
    command(
        "tree", "train", own_run, "--data", world / "log.csv", *sets("train.steps=2", "sparse.lr=0")
    )
    assert sorted(scores(own_run)) == [*ITEMS[1:], "twin"]
    newest = max((own_run / "checkpoints").glob("step-*"))
    rows = dict(zip(*(part.tolist() for part in el.read_table(newest, "item")), strict=True))
    assert rows[el.to_keys("twin").item()] == rows[el.to_keys("g1-4").item()]


def test_a_removal_can_be_undone_after_training(command, add, own_run, world):
    before = scores(own_run)
    command("tree", "remove", own_run, "g1-4")
    still = sets("train.steps=2", "sparse.lr=0", "dense.lr=0")
    command("tree", "train", own_run, "--data", world / "log.csv", *still)
    assert "g1-4" not in scores(own_run)
    add(own_run, "item_id\ng1-4\n")
    assert scores(own_run) == pytest.approx(before, abs=1e-4)
    assert "g1-4" in scores(own_run, where={"category": "g1"})


def test_new_items_join_in_training_and_reach_a_store_as_a_delta(command, own_run, tmp_path):
    store, fresh = tmp_path / "store", [f"new{number}" for number in range(40)]
    command("publish", own_run, "--to", store)
    walks = {f"v{user}": ["g2-1", "g2-2", fresh[user % 40], "g2-3"] for user in range(80)}
    walks |= {f"w{user}": ["g3-5", "hit", "g3-6"] for user in range(60)}
    (tmp_path / "items.csv").write_text(
        "item_id,category,price,tags\nhit,g3,1,\ng0-0,g9,2,\nidle,g1,3,"
    )
    log = write_log(tmp_path / "day.csv", sequences() | walks)
    command("tree", "train", own_run, "--data", log, "--items", tmp_path / "items.csv")
    assert command("publish", own_run, "--to", store, "--json")["changed"]

    catalogue = Catalogue.load(own_run / "export")
    assert np.diff(catalogue.tree.child_starts).max() <= 4
    for source in own_run, store:
        assert sorted(scores(source)) == sorted([*ITEMS, *fresh, "hit", "idle"])
        assert list(scores(source, ["g3-5"], top=1, beam=8)) == ["hit"]
        assert list(scores(source, where={"category": "g9"})) == ["g0-0"]
    assert scores(store) == scores(own_run)

    command("publish", own_run, "--to", store, "--full")
    (tmp_path / "new.csv").write_text("item_id,similar\ntwin,g1-4\n")
    command("tree", "add", own_run, "--items", tmp_path / "new.csv")
    command("tree", "remove", own_run, "hit")
    published = command("publish", own_run, "--to", store, "--json")
    assert (published["delta"], published["changed"]) == (True, 2)
    assert scores(store, ["hit"]) == scores(own_run, ["hit"])


def numbered_log(items):
    rows = [(user, (user + time) % items, time) for user in range(24) for time in range(4)]
    return pd.DataFrame(rows, columns=["user", "item", "time"])


def test_new_items_join_after_a_warm_start_and_ids_stay_numbers(tmp_path):
    short = [*SMALL, "train.steps=1"]
    training.fit(numbered_log(12), tmp_path / "old", overrides=short)
    warm = [*short, f"train.warm_start='{tmp_path / 'old'}'"]
    training.fit(numbered_log(8), tmp_path / "run", overrides=warm)
    training.train(tmp_path / "run", numbered_log(14).astype({"item": str}))
    assert sorted(scores(tmp_path / "run", [1])) == list(range(14))


def test_items_that_join_a_given_tree_have_their_attributes(command, tmp_path):
    training.init(tmp_path / "old", data=numbered_log(8))
    command("tree", "export", tmp_path / "old", "--out", tmp_path / "tree")
    items = pd.DataFrame({"item": range(10), "colour": ["red", "blue"] * 5})
    options = {"items": items, "tree": tmp_path / "tree", "overrides": [*SMALL, "train.steps=1"]}
    training.fit(numbered_log(10), tmp_path / "run", **options)
    assert sorted(scores(tmp_path / "run", [1], where={"colour": "red"})) == [0, 2, 4, 6, 8]


def test_the_item_table_has_the_served_vectors(command, fitted, tmp_path):
    ids, vectors = Retriever(fitted).item_vectors()
    expected = dict(zip(ids, vectors.tolist(), strict=True))
    keys, rows = el.read_table(fitted, "item")
    by_key = dict(zip(keys.tolist(), rows.tolist(), strict=True))
    assert {item: by_key[el.to_keys(item).item()] for item in ITEMS} == expected
    command("export", fitted, "--table", "item", "--out", tmp_path / "items.parquet")
    written = pq.read_table(tmp_path / "items.parquet").to_pydict()
    assert dict(zip(written["text"], written["vector"], strict=True)) == expected


def test_a_removed_item_comes_back_as_it_was(command, add, own_run):
    before = scores(own_run)
    best, second = list(before)[:2]
    command("tree", "remove", own_run, best, second)
    add(own_run, f"item_id\n{best}\n")
    add(own_run, f"item_id,similar\n{second},g3-1\n")
    assert scores(own_run) == pytest.approx(before, abs=1e-5)
    assert list(scores(own_run, top=1, beam=4)) == [best]


def test_a_refused_edit_changes_nothing(command, add, own_run):
    before = scores(own_run)
    for text, message in {
        "item_id,similar\ng0-1,g0-2\n": "'g0-1' is a duplicate",
        "item_id,similar\na,g0-2\na,g0-3\n": "'a' is a duplicate",
        "item_id,similar\na,g0-2\nb,g0-2|what\n": "'b' cannot be placed",
        "item_id,category\na,unheard\n": "'a' cannot be placed",
        "item_id,colour\na,red\n": "needs a column among 'similar'",
    }.items():
        assert message in add(own_run, text, status=2)
    assert "'what' is not in the tree" in command(
        "tree", "remove", own_run, "g0-1", "what", status=2
    )
    assert "every item" in command("tree", "remove", own_run, *ITEMS, status=2)
    assert scores(own_run) == before
