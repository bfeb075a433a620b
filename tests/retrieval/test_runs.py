"""A tree's run under kills, rival commands, damaged files and training that goes wrong."""

import json
import os
import re
import shutil
import sys
import threading

import numpy as np
import pytest

from embedloom import InputError
from embedloom.cli import main
from embedloom.retrieval import Retriever
from embedloom.retrieval.catalogue import Catalogue
from tests import processes
from tests.retrieval.support import ITEMS, SMALL, sequences, sets, write_log

NEW_VECTORS = r"/\.export.*/vectors\.npy"


def top(run, features=None):
    return Retriever(run).retrieve(["g1-2", "g1-3"], features)


def status_of(arguments):
    try:
        main(list(map(str, arguments)))
    except SystemExit as exit_:
        return exit_.code


def at_file(event, name, action):
    """Call `action` once, when this process is about to do that to a path that matches `name`."""
    waiting = [action]

    def hook(happening, arguments):
        if (
            happening == event
            and waiting
            and any(re.search(name, str(part)) for part in arguments[:2])
        ):
            waiting.pop()()

    sys.addaudithook(hook)


def die_at(event, name, arguments):
    at_file(event, name, lambda: os._exit(0))
    status_of(arguments)
    sys.exit(f"the command ended, and was never about to {event} {name}")


def kill(event, name, *arguments):
    processes.alone(die_at, event, name, arguments)


def overlap(name, first, second):
    """Start `second` when `first` opens the named file, and give it time to overtake."""
    statuses = {}
    rival = threading.Thread(target=lambda: statuses.update(second=status_of(second)))
    at_file("open", name, lambda: (rival.start(), rival.join(2)))
    statuses["first"] = status_of(first)
    rival.join()
    print(json.dumps(statuses))


def race(name, first, second):
    return json.loads(processes.alone(overlap, name, first, second).out.splitlines()[-1])


@pytest.fixture
def data(world):
    return "--data", world / "log.csv"


@pytest.fixture
def train(command, data):
    def run(path, *flags, status=0):
        return command("tree", "train", path, *data, "--json", *flags, status=status)

    return run


@pytest.mark.parametrize("first", ["fit", "init"])
def test_a_command_that_is_still_reading_holds_its_folder(data, tmp_path, first):
    (tmp_path / "slow.toml").write_text("[tree]\nchildren = 3\n")
    common = *data, "--out", tmp_path / "run", *sets(*SMALL, "train.steps=2")
    slow = "tree", first, *common, "--config", tmp_path / "slow.toml"
    assert race("slow.toml", slow, ("tree", "fit", *common)) == {"first": 0, "second": 2}


def test_fit_does_not_replace_an_export_that_it_did_not_make(command, data, fitted, tmp_path):
    shutil.copytree(fitted / "export", tmp_path / "export")
    fitting = "tree", "fit", *data, "--out", tmp_path, *sets(*SMALL, "train.steps=2")
    assert "export" in command(*fitting, status=2)
    assert top(tmp_path / "export") == top(fitted)


@pytest.mark.parametrize("first_at", [".", "export", "../alone"])
def test_edits_take_turns(own_run, first_at):
    first = own_run / first_at
    second = shutil.copytree(own_run / "export", first) if "alone" in first_at else own_run
    removals = ("tree", "remove", first, "g0-0"), ("tree", "remove", second, "g0-1")
    assert race("dense.safetensors", *removals) == {"first": 0, "second": 0}
    assert sorted(top(second).ids) == ITEMS[2:]


def test_a_reader_gets_one_version_of_an_export_that_is_being_replaced(own_run):
    assert processes.alone(read_during_an_edit, own_run).results()[-1] == ITEMS[1:]


def read_during_an_edit(run):
    at_file("open", "removed.npy", lambda: status_of(["tree", "remove", run, "g0-0", "--json"]))
    print(json.dumps(sorted(top(run).ids)))


@pytest.mark.parametrize(
    ("event", "name", "whole"), [("open", NEW_VECTORS, False), ("os.rename", "tree.parquet", True)]
)
def test_a_killed_edit_is_whole_or_absent(command, train, own_run, tmp_path, event, name, whole):
    (tmp_path / "new.csv").write_text("item_id,similar\ntwin,g1-4\n")
    command("tree", "cluster", own_run)
    command("tree", "remove", own_run, "g0-0")
    kill(event, name, "tree", "add", own_run, "--items", tmp_path / "new.csv")
    expected = [*ITEMS[1:], "twin"] if whole else ITEMS[1:]
    assert sorted(top(own_run).ids) == expected
    train(own_run, *sets("train.steps=2"))
    assert sorted(top(own_run).ids) == expected
    assert not any(own_run.glob(".*"))


def test_an_edit_of_the_runs_export_folder_outlives_training(command, train, own_run):
    command("tree", "remove", own_run / "export", "g0-0")
    train(own_run, *sets("train.steps=2"))
    assert sorted(top(own_run).ids) == ITEMS[1:]


def test_cluster_changes_the_tree_and_its_settings_together(command, train, own_run):
    clustering = "tree", "cluster", own_run
    kill("os.rename", "config.toml", *clustering, *sets("tree.children=4"))
    children = train(own_run, *sets("train.steps=2"))["children"]
    assert command(*clustering, "--json")["children"] == children


def test_an_export_that_0_1_left_between_two_renames_opens(own_run):
    before = top(own_run)
    shutil.copytree(own_run / "export", own_run / ".export.new")
    (own_run / "export/notes.txt").write_text("mine")
    (own_run / "export").rename(own_run / ".export.old")
    assert top(own_run) == before
    assert (own_run / "export/notes.txt").read_text() == "mine"
    assert not any(own_run.glob(".export*"))


@pytest.mark.parametrize(
    "moment", [("os.rename", "manifest.json"), ("open", NEW_VECTORS), None], ids=str
)
def test_a_killed_round_resumes_to_the_same_model(train, own_run, data, tmp_path, moment):
    whole, short = shutil.copytree(own_run, tmp_path / "whole"), sets("train.steps=14")
    expected = train(whole, *short)
    if moment:
        kill(*moment, "tree", "train", own_run, *data, *short)
    else:
        train(own_run, *short)
    result = train(own_run, "--resume", *short)
    assert (result["steps"], result["hit_rate"]) == (expected["steps"], expected["hit_rate"])
    np.testing.assert_allclose(top(own_run).scores, top(whole).scores, atol=1e-4)


def test_a_kill_does_not_log_the_first_evaluation_twice(command, own_run, tmp_path):
    log = write_log(tmp_path / "later.csv", sequences(seed=1))
    training = "tree", "train", own_run, "--data", log, *sets("train.steps=4")
    kill("os.mkdir", "step-00000122", *training)
    command(*training, "--resume")
    lines = (own_run / "metrics.jsonl").read_text().splitlines()
    assert len(set(lines)) == len(lines)


def test_resuming_a_finished_round_serves_changed_attributes(train, own_run, world, tmp_path):
    (tmp_path / "items.csv").write_text((world / "items.csv").read_text().replace("30.5", "99.5"))
    assert train(own_run, "--resume", "--items", world / "items.csv")["steps"] == 120
    steps = train(own_run, "--resume", "--items", tmp_path / "items.csv")["steps"]
    assert sorted(Retriever(own_run).retrieve([], where={"price": 99.5}).ids) == ITEMS[30:]
    assert train(own_run, "--resume", "--items", tmp_path / "items.csv")["steps"] == steps


def test_an_edit_applies_to_a_round_that_was_killed_before_its_export(
    command, train, own_run, data, tmp_path
):
    whole, short = shutil.copytree(own_run, tmp_path / "whole"), sets("train.steps=14")
    (tmp_path / "new.csv").write_text("item_id,similar\ntwin,g1-4\n")
    steps = train(whole, *short)["steps"]
    kill("open", NEW_VECTORS, "tree", "train", own_run, *data, *short)
    for run in whole, own_run:
        command("tree", "add", run, "--items", tmp_path / "new.csv")
    assert train(own_run, "--resume")["steps"] == steps
    np.testing.assert_allclose(top(own_run).scores, top(whole).scores, atol=1e-4)


def test_a_killed_fit_resumes_to_the_same_bits(command, data, tmp_path):
    def fit(out):
        settings = sets(*SMALL, "train.steps=6", "deterministic=true")
        return "tree", "fit", *data, "--out", tmp_path / out, *settings

    command(*fit("whole"))
    for event, name in ("os.mkdir", "step-00000006"), ("open", NEW_VECTORS):
        kill(event, name, *fit(event))
        with pytest.raises(InputError, match="has no export"):
            Retriever(tmp_path / event)
        assert "--resume" in command(*fit(event), status=2)
        command(*fit(event), "--resume")
        assert top(tmp_path / event) == top(tmp_path / "whole")


def test_resuming_a_finished_fit_keeps_an_added_items_vector(command, data, own_run, tmp_path):
    (tmp_path / "new.csv").write_text("item_id,similar\ntwin,g1-4\n")
    command("tree", "add", own_run, "--items", tmp_path / "new.csv")
    before = top(own_run)
    command("tree", "fit", *data, "--out", own_run, "--resume")
    assert top(own_run) == before


@pytest.mark.parametrize("flags", [[], ["--no-holdout"]], ids=["evaluated", "no-holdout"])
def test_a_diverged_round_does_not_replace_the_export(train, own_run, flags):
    before, short = top(own_run), sets("train.steps=20")
    message = train(own_run, *short, *sets("dense.lr=100"), *flags, status=2)
    assert re.search("loss.*step 120", message)
    assert top(own_run) == before
    assert train(own_run, "--resume")["steps"] == 130
    assert top(own_run).ids[0] == "g1-4"


def test_a_first_fit_that_diverges_fails(command, data, tmp_path):
    settings = sets(*SMALL, "train.steps=20", "tree.rounds=1", "dense.lr=100")
    assert "loss" in command("tree", "fit", *data, "--out", tmp_path, *settings, status=2)
    assert not (tmp_path / "export").exists()


def test_a_day_of_noise_replaces_the_export_only_on_request(command, own_run, tmp_path):
    random = np.random.default_rng(0)
    noise = {user: random.choice(ITEMS, 6, replace=False).tolist() for user in sequences(300)}
    training = "tree", "train", own_run, "--data", write_log(tmp_path / "noise.csv", noise)
    before = top(own_run)
    assert "hit rate at 10 fell" in command(*training, status=2)
    assert top(own_run) == before
    assert command(*training, "--resume", "--accept-worse", "--json")["steps"] == 180
    assert top(own_run) != before


def test_training_can_go_back_to_a_kept_step(train, own_run):
    assert train(own_run, *sets("train.keep_last=3"))["steps"] == 180
    later = top(own_run)
    assert train(own_run, "--resume-from", 120, *sets("train.steps=20"))["steps"] == 130
    assert top(own_run) != later


def test_every_byte_of_a_tree_file_is_checked(own_run):
    path = own_run / "tree.parquet"
    whole = path.read_bytes()
    for place in range(0, len(whole), 7):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(InputError, match=r"tree\.parquet"):
            Catalogue.load(own_run)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("config.toml", "seed = 0", "seed = 1"), ("users.json", '"columns"', ' "columns"')],
)
def test_altered_settings_are_refused_by_name(train, own_run, name, old, new):
    (own_run / name).write_text((own_run / name).read_text().replace(old, new))
    assert name in train(own_run, status=2)
