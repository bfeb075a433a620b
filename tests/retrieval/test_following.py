"""`tree train --follow`: new items reach a store, and each event counts once."""

import json
import logging
import shutil

import numpy as np
import pyarrow as pa
import pytest

from embedloom.retrieval import Retriever
from embedloom.retrieval.catalogue import Catalogue
from embedloom.retrieval.recent import RecentEvents
from tests.retrieval.support import ITEMS, SMALL, sets, write_log
from tests.retrieval.test_fit import assert_same_bits
from tests.retrieval.test_runs import NEW_VECTORS, kill

IDLE = sets("follow.idle_seconds=0.3")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def kept_events(run):
    return sum(file["size"] for file in json.loads((run / "stream.json").read_text())["files"]) / 24


def news(path, item, users):
    write_log(path, {f"v{user}": ["g3-4", "g3-5", item] for user in users})


def test_an_item_of_the_last_round_is_served_from_the_store(command, own_run, folder, tmp_path):
    store = tmp_path / "store"
    following = "tree", "train", own_run, "--data", folder, "--follow", "--publish", store, *IDLE
    news(folder / "1.csv", "fresh", range(400))
    (folder / "2.jsonl").write_text(
        '{"user_id": "v1", "item_id": null}\n' * 2 + '{"user_id": 1, "item_id": "g0-0"}\n'
    )
    first = command(*following, "--json")
    assert (first["events"], first["bad_events"], first["items"]) == (1201, 2, len(ITEMS) + 1)
    assert first["hit_rate"]["200"] == pytest.approx(2 / 3, abs=0.01)  # All but the new item.
    assert Retriever(store).retrieve(["g3-4", "g3-5"], top=1, beam=8).ids == ["fresh"]

    command("tree", "remove", own_run, "fresh")
    rows = [f"v{user},{item},1700000900" for item in ("fresh", "later") for user in range(400)]
    (folder / "3.csv").write_text("\n".join(["user_id,item_id,timestamp", *rows]) + "\n")
    second = command(*following, "--json")
    assert (second["events"], second["bad_events"]) == (2001, 2)
    found = Retriever(store).retrieve(["g3-4", "g3-5"]).ids
    assert (found[0], "fresh" in found) == ("later", False)  # The histories were kept.
    assert len(list((own_run / "recent").iterdir())) <= 3


@pytest.mark.parametrize(
    "moment", [("os.rename", "tree.parquet"), ("os.mkdir", "step-00000127"), ("open", NEW_VECTORS)]
)
def test_a_killed_round_is_learned_once(command, own_run, folder, tmp_path, moment):
    def following(run):
        settings = sets("train.checkpoint_every=2", "deterministic=true", "train.slices=1")
        return "tree", "train", run, "--data", folder, "--follow", *IDLE, *settings, "--json"

    news(folder / "1.csv", "fresh", range(200))
    whole = shutil.copytree(own_run, tmp_path / "whole")
    expected = command(*following(whole))
    kill(*moment, *following(own_run))
    if moment[0] == "os.mkdir":
        assert "--follow" in command("tree", "train", own_run, "--data", folder, status=2)
    result = command(*following(own_run))
    assert (result["events"], result["steps"]) == (600, expected["steps"])
    assert_same_bits(own_run, whole)


def test_a_file_without_any_click_has_no_events(command, own_run, folder):
    following = "tree", "train", own_run, "--data", folder, "--follow", *IDLE, "--json"
    (folder / "1.csv").write_text("user_id,item_id,click\nv1,g0-0,1\nv1,g0-1,\n")
    assert command(*following)["events"] == 1
    (folder / "2.csv").write_text("user_id,item_id,click\nv1,g0-2,\nv1,g0-3,\n")
    assert command(*following)["events"] == 1


def test_a_round_on_files_keeps_the_position(command, own_run, folder, world):
    news(folder / "1.csv", "fresh", range(20))
    following = "tree", "train", own_run, "--data", folder, "--follow", *IDLE, "--json"
    command(*following)
    training = "tree", "train", own_run, "--data", world / "log.csv", *sets("train.steps=2")
    steps = command(*training, "--json")["steps"]
    assert (command(*following)["steps"], command(*following)["events"]) == (steps, 60)

    path = own_run / json.loads((own_run / "stream.json").read_text())["files"][0]["path"]
    path.write_bytes(path.read_bytes()[::-1])
    assert path.name in command(*following, status=2)


def test_a_rise_and_a_fall_show_at_once_and_histories_can_be_given(command, own_run, folder, world):
    following = "tree", "train", own_run, "--data", folder, "--follow", *IDLE
    for hour, item in enumerate(["g0-3", "g2-7"]):
        rows = [f"u{user % 120},{item},{1_800_000_000 + hour}" for user in range(1500)]
        (folder / f"{hour}.csv").write_text("\n".join(["user_id,item_id,timestamp", *rows]) + "\n")
        command(*following, "--history", world / "log.csv")
        assert Retriever(own_run).retrieve([item, item], top=1, beam=4).ids == [item]
    stored = json.loads((own_run / "stream.json").read_text())
    earlier = len((world / "log.csv").read_text().splitlines()) - 1
    assert (stored["total"], kept_events(own_run)) == (3000, 3000 + earlier)


def test_fitted_files_give_histories_and_are_not_learned_again(command, own_run, folder, world):
    following = "tree", "train", own_run, "--data", folder, "--follow", *IDLE, "--json"
    earlier = len(shutil.copyfile(world / "log.csv", folder / "0.csv").read_text().splitlines()) - 1
    news(folder / "1.csv", "fresh", range(5))
    assert (command(*following)["events"], kept_events(own_run)) == (15, 15 + earlier)
    written = {path: path.stat().st_mtime_ns for path in (own_run / "recent").iterdir()}
    news(folder / "2.csv", "fresh", range(5, 6))
    assert (command(*following)["events"], kept_events(own_run)) == (18, 18 + earlier)
    assert written == {path: path.stat().st_mtime_ns for path in written}
    assert sum(path.stat().st_size for path in (own_run / "recent").iterdir()) == 24 * (
        18 + earlier
    )


def test_the_baselines_count_only_the_events_before_a_round(command, own_run, folder):
    def gains(name, walk):
        write_log(folder / name, {f"{name}{user}": walk for user in range(50)})
        found = command("tree", "train", own_run, "--data", folder, "--follow", *IDLE, "--json")
        return [found["baselines"][own]["ndcg"]["10"] for own in ("popularity", "item_knn")]

    gains("1.csv", ["g1-1"])
    assert gains("2.csv", ["g1-1"]) == [1, 1]
    assert max(gains("3.csv", ["g2-2"])) < 0.7


def test_files_with_one_long_header_grow_and_one_comes_during_training(command, own_run, folder):
    def append(name, users):
        with (folder / name).open("a") as file:
            file.write("" if file.tell() else f"user_id,item_id,timestamp,{'x' * 1100}\n")
            file.writelines(f"{name}{user},g0-{user % 9},1700000000,0\n" for user in users)

    class Arrival(logging.Handler):
        def emit(self, record):
            if " events of " in record.getMessage() and not (folder / "3.csv").exists():
                append("3.csv", range(7))

    append("1.csv", range(20))
    append("2.csv", range(30))
    logger = logging.getLogger("embedloom.retrieval")
    logger.addHandler(arrival := Arrival())
    try:
        command("tree", "train", own_run, "--data", folder, "--no-holdout", *sets("train.steps=2"))
    finally:
        logger.removeHandler(arrival)
    append("1.csv", range(2))
    append("2.csv", range(3))
    found = command("tree", "train", own_run, "--data", folder, "--follow", *IDLE, "--json")
    assert found["events"] == 7 + 2 + 3


@pytest.mark.parametrize("seen_before", [False, True])
def test_of_a_fitted_file_that_grows_only_the_new_rows_are_learned(
    command, own_run, folder, world, seen_before
):
    following = "tree", "train", own_run, "--data", folder, "--follow", *IDLE, "--json"
    log = shutil.copyfile(world / "log.csv", folder / "log.csv")
    earlier = len(log.read_text().splitlines()) - 1
    if seen_before:
        news(folder / "news.csv", "fresh", range(1))
        assert command(*following)["events"] == 3
    with log.open("a") as file:
        file.write("u1,g1-1,1700009000\nu2,later,1700009000\n")
    new = 2 + 3 * seen_before
    assert (command(*following)["events"], kept_events(own_run)) == (new, new + earlier)


def test_the_kept_events_are_those_of_one_long_list(fitted):
    catalogue, random = Catalogue.load(fitted), np.random.default_rng(0)
    sizes = [700, 1, 90, 5000, 300, 40, 41, 3]
    users, leaves = random.integers(30, size=sum(sizes)), random.integers(40, size=sum(sizes))
    times = np.arange(sum(sizes), dtype=float)
    events = pa.table({"user": users, "key": catalogue.keys[leaves], "seconds": times})
    recent = RecentEvents()
    for stop, size in zip(np.cumsum(sizes), sizes, strict=True):
        recent = recent.extended(events[stop - size : stop], {})
    assert 1 < len(recent.segments) < len(sizes)
    active = recent.active
    histories = [times[users == user] for user in np.unique(users[-3:])]
    assert active.events["seconds"].tolist() == np.concatenate(histories).tolist()
    assert active.events["seconds"][active.new].tolist() == times[-3:].tolist()
    shares = sum(np.bincount(own := leaves[-(4**n) :]) / len(own) for n in range(5, 11))
    np.testing.assert_allclose(recent.popularity(catalogue), 4096 * shares)
    decayed = np.bincount(leaves[::-1][:5000], 0.5 ** (np.arange(5000) / 500))
    np.testing.assert_allclose(recent.decayed_counts(catalogue), decayed)


def test_a_junk_id_does_not_turn_the_served_numbers_into_text(command, folder, tmp_path):
    log = write_log(tmp_path / "log.csv", {user: [1, 2, 3] for user in range(9)})
    command("tree", "fit", "--data", log, "--out", tmp_path / "run", *sets(*SMALL, "train.steps=2"))
    write_log(folder / "1.csv", {1: [2, "undefined", 4]})
    result = command(
        "tree", "train", tmp_path / "run", "--data", folder, "--follow", *IDLE, "--json"
    )
    assert (result["events"], result["bad_events"]) == (2, 1)
    assert sorted(Retriever(tmp_path / "run").retrieve([]).ids) == [1, 2, 3, 4]
