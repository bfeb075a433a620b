import pytest

import embedloom as el
from embedloom.retrieval import Retriever
from embedloom.retrieval.catalogue import Catalogue
from tests.retrieval.support import ITEMS, sets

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
    rows = dict(zip(*(part.tolist() for part in el.read_table(own_run, "item")), strict=True))
    assert rows[el.to_keys("twin").item()] == rows[el.to_keys("g1-4").item()]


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
