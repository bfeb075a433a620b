"""Real processes over gloo. on_ranks.py is their side."""

import pickle

import pytest

from embedloom.checkpoint import read_state, verify
from embedloom.tables import owned_buckets
from tests.checkpoint.on_ranks import WORLDS
from tests.checkpoint.support import Job, manifest_of, run_module


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_module("tests.checkpoint.on_ranks", folder)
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


@pytest.mark.parametrize("loading", WORLDS)
@pytest.mark.parametrize("saving", WORLDS)
def test_save_on_n_and_load_on_m(folder, saving, loading):
    savers = results(folder, "save", saving)
    loaders = [each[saving] for each in results(folder, "load", loading)]
    assert all(rank["stores"]["item"] and rank["stores"]["user/id waiting"] for rank in loaders)
    assert united(loaders) == united(savers)
    assert all(rank["rest"] == savers[0]["rest"] for rank in loaders)
    assert all(rank["state"] == {"rank": 0} for rank in loaders)
    assert all(a["draw"] == b["draw"] for a, b in zip(savers, loaders, strict=False))

    path = folder / f"by{saving}"
    for rank, loader in enumerate(loaders):
        for part in manifest_of(path)["tables"]["item"]["parts"]:
            needed = bool(set(range(*part["buckets"])) & set(owned_buckets(rank, loading)))
            assert (str(path / part["rows"]["path"]) in loader["opened"]) == needed


def test_a_process_without_a_group_loads_it_all(folder):
    job = Job()
    job.load(folder / "by3")
    assert job.snapshot()["stores"] == united(results(folder, "save", 3))


def test_damage_that_one_rank_sees_stops_all_before_any_changes(folder):
    for rank in results(folder, "damaged", 3):
        assert f"{rank['victim']} was altered" in rank["message"]
        assert rank["unchanged"]


def test_ranks_that_share_no_folder_are_told(folder):
    assert all("must see the same folder" in message for message in results(folder, "unshared", 2))
    assert not list(folder.glob("host*"))


def test_a_rank_killed_in_a_save_leaves_the_previous_checkpoint(folder):
    assert read_state(folder / "killed") == {"step": 1}
    assert verify(folder / "killed") == []
