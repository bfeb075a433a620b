"""One rank against two real ones. on_ranks.py is their side."""

import os
import shutil
from pathlib import Path

import pytest
import torch

import embedloom as el
from embedloom.compare import assert_same, compare
from tests.cli.runs import write_log
from tests.compare.on_ranks import CRITEO_SEEDS, SMALL, TRAINED, record_all, train_on
from tests.compare.runs import Model, Run, place_of
from tests.processes import in_a_group, on_ranks


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    write_log(folder / "log.csv")
    data = os.environ.get("EMBEDLOOM_TEST_DATA")
    criteo = [Path(data).resolve() / "criteo/test.tsv.gz"] if data else []
    on_ranks(2, in_a_group, record_all, folder, *criteo).succeeded()
    return folder


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    folder, run = tmp_path_factory.mktemp("one"), Run()
    run.record(folder / "sound")
    run.save(folder / "sound-checkpoint")
    Run(Model(plain=True), torch.optim.SGD).record(folder / "plain")
    return folder


@pytest.mark.parametrize("name", ["sound", "plain", "sound-checkpoint"])
def test_two_ranks_agree_with_one(one, two, name):
    result = compare(two / name, one / name)
    assert result.equal
    assert ("ranks", 2, 1) in [(s.name, s.test, s.golden) for s in result.settings]
    assert not compare(two / name, one / name, exact=True).equal


@pytest.mark.parametrize(
    ("run", "golden", "place"),
    [
        ("dense-summed", "sound", (4, "gradient", "top.2.bias")),
        ("rows-summed", "sound", (4, "gradient", "item")),
        ("rolled", "sound", (3, "input", "items")),
        ("unsynced", "sound", (1, "gradient", "top.2.bias")),
        ("plain-apart", "plain", (3, "lookup", "item")),
    ],
)
def test_faults_between_ranks(one, two, run, golden, place):
    result = compare(two / run, one / golden)
    assert place_of(result) == place
    assert result.first_difference["verdict"] == "jump"


def test_a_replica_that_strays_is_named(two):
    assert compare(two / "plain-apart", two / "plain").first_difference["rank"] == 1
    only_first = compare(
        two / "plain-apart", two / "plain", ranks=[0], stages=["lookup"], steps=[3]
    )
    assert only_first.equal


def test_a_filter_for_ranks_needs_as_many_on_both_sides(one, two):
    with pytest.raises(el.InputError, match="ran on 2 and on 1 ranks"):
        compare(two / "sound", one / "sound", ranks=[0])


def test_the_training_command_gives_no_false_alarm(two, tmp_path):
    assert_same(two / "default", train_on(two / "log.csv", tmp_path / "run", *SMALL))


def test_deterministic_training_agrees_exactly(two, tmp_path):
    run = train_on(two / "log.csv", tmp_path / "run", *SMALL, *TRAINED["deterministic"])
    result = compare(two / "deterministic", run, exact=True)
    assert result.equal
    assert sum(cell.errors.values > 0 for cell in result.cells) == 1 + 5 * 10
    assert_same(two / "deterministic/checkpoints", run / "checkpoints", exact=True)


def test_the_config_in_a_checkpoint_is_a_setting(two, tmp_path):
    settings = *SMALL, *TRAINED["deterministic"], "train.log_every=3"
    run = train_on(two / "log.csv", tmp_path / "run", *settings)
    result = compare(two / "deterministic/checkpoints", run / "checkpoints", exact=True)
    assert result.equal
    assert "state.files.config.toml" in [setting.name for setting in result.settings]


@pytest.mark.parametrize("seed", CRITEO_SEEDS)
def test_no_false_alarm_on_criteo(real_data, two, tmp_path, seed):
    run = train_on(real_data / "criteo/test.tsv.gz", tmp_path / "run", f"seed={seed}")
    assert_same(two / f"criteo-{seed}", run)


def test_a_lost_rank_is_refused(two, tmp_path):
    copy = shutil.copytree(two / "sound", tmp_path / "copy")
    for path in copy.glob("rank-1*"):
        path.unlink()
    with pytest.raises(el.InputError, match=r"rank-1\.jsonl is missing"):
        compare(copy, two / "sound")


def test_a_recording_goes_on_with_fewer_ranks(one, two, tmp_path):
    copy = shutil.copytree(two / "sound", tmp_path / "copy")
    Run().train(range(1, 6)).record(copy, range(6, 11))
    assert_same(copy, one / "sound")
    assert len(list(copy.glob("rank-1-*"))) == 5
    Run().record(copy)
    assert not list(copy.glob("rank-1*"))
