"""Real processes over gloo. on_ranks.py is their side."""

import itertools
import pickle
from collections import Counter

import pytest

from embedloom.checkpoint import describe, merge, read_state, verify
from embedloom.tables import owned_buckets
from tests.checkpoint.on_ranks import WORLDS, launch_all
from tests.checkpoint.support import LIMITED, Job, best_keys, manifest_of
from tests.processes import alone


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    alone(launch_all, folder)
    return folder


def results(folder, task, world):
    return [pickle.loads((folder / f"{task}{world}.{rank}").read_bytes()) for rank in range(world)]


def united(ranks):
    stores = {name: {} for name in ranks[0]["stores"]}
    for rank in ranks:
        for name, rows in rank["stores"].items():
            assert not stores[name].keys() & rows.keys()
            stores[name] |= rows
    return stores


def whole(ranks):
    stats = {name: Counter() for name in ranks[0]["stats"]}
    for rank in ranks:
        for name, own in rank["stats"].items():
            stats[name].update(own)
    return {"stores": united(ranks), "stats": stats, "rest": ranks[0]["rest"]}


@pytest.mark.parametrize("loading", WORLDS)
@pytest.mark.parametrize("saving", WORLDS)
def test_save_on_n_and_load_on_m(folder, saving, loading):
    savers = results(folder, "save", saving)
    loaders = [each[saving] for each in results(folder, "load", loading)]
    assert all(rank["stores"]["item"] and rank["stores"]["user/id waiting"] for rank in loaders)
    assert whole(loaders) == whole(savers)
    assert all(rank["rest"] == savers[0]["rest"] for rank in loaders)
    assert all(rank["state"] == {"rank": 0} for rank in loaders)
    assert all(a["draw"] == b["draw"] for a, b in zip(savers, loaders, strict=False))

    path = folder / f"by{saving}"
    for rank, loader in enumerate(loaders):
        for part in manifest_of(path)["tables"]["item"]["parts"]:
            needed = bool(set(range(*part["buckets"])) & set(owned_buckets(rank, loading)))
            assert (str(path / part["rows"]["path"]) in loader["opened"]) == needed


def test_a_chain_of_deltas_goes_from_any_rank_count_to_another(folder):
    groups = [*(results(folder, "extend", world) for world in WORLDS), results(folder, "finish", 3)]
    for savers, loaders in itertools.pairwise(groups):
        expected = whole([rank["left"] for rank in savers])
        assert whole([rank["found"] for rank in loaders]) == expected
    summary = describe(folder / "chain")
    assert len(summary["bases"]) == 7
    assert all(summary["tables"]["item"]["delta"].values())

    merge(folder / "chain", folder / "merged")
    for name in "chain", "merged":
        job = Job(**LIMITED)
        job.load(folder / name)
        assert job.snapshot() == expected


def test_a_smaller_limit_holds_over_all_ranks(folder):
    ranks = results(folder, "finish", 3)
    rows = united([rank["found"] for rank in ranks])["item"]
    kept = united([rank["smaller"] for rank in ranks])["item"]
    assert kept.keys() == set(best_keys(rows, "lru", 40))


def test_a_process_without_a_group_loads_it_all(folder):
    job = Job()
    job.load(folder / "by3")
    assert job.snapshot()["stores"] == united(results(folder, "save", 3))


def test_damage_that_one_rank_sees_stops_all_before_any_changes(folder):
    for rank in results(folder, "damaged", 3):
        assert f"{rank['victim']} was altered" in rank["message"]
        assert rank["unchanged"]


def test_a_load_that_fills_one_ranks_disk_changes_no_rank(folder):
    for rank in results(folder, "crowded", 2):
        assert "File too large" in rank["message"]
        assert rank["unchanged"]


def test_ranks_that_share_no_folder_are_told(folder):
    assert all("must see the same folder" in message for message in results(folder, "unshared", 2))
    assert not list(folder.glob("host*"))


def test_a_rank_killed_in_a_save_leaves_the_previous_checkpoint(folder):
    assert read_state(folder / "killed") == {"step": 1}
    assert verify(folder / "killed") == []
