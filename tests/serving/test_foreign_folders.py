"""A run or an export may be someone else's. Its config makes us import and write nothing."""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import embedloom as el
from tests.serving.support import train

THEIR_CLASS = "theirs:OwnModel"
NAMING = ["--set", f"model.name={THEIR_CLASS}"]


@pytest.fixture
def imported(command, train_file, tmp_path, monkeypatch):
    """Leaves `run` and `export`, which need a class in `theirs.py`, in the current folder.

    Gives a function that tells whether that file has been imported since the last call.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("theirs.py").write_text("from tests.serving.support import OwnModel\n")
    train(Path("run"), train_file, f"model.name={THEIR_CLASS}")
    del sys.modules["theirs"]
    command("export", "run", "--out", "export")
    yield lambda: sys.modules.pop("theirs", None) is not None
    sys.modules.pop("theirs", None)


def test_using_a_model_imports_its_class_only_if_the_caller_names_it(command, imported, train_file):
    (checkpoint,) = Path("run/checkpoints").glob("step-*")
    for number, model in enumerate(["run", checkpoint, "export"]):
        command("export", model, "--out", f"export{number}")
        command("export", model, "--table", "tags", "--out", "tags.parquet")
        assert not imported()
        for name, *flags in ["eval"], ["predict", "--out", "o.csv", "--set", "seed=1"]:
            arguments = name, model, "--data", train_file, *flags
            assert f"--set model.name={THEIR_CLASS}" in command(*arguments, status=2)
            assert not imported()
            command(*arguments, *NAMING)
            assert imported()
        with pytest.raises(el.InputError, match=f"model='{THEIR_CLASS}'"):
            el.Predictor(model)
        assert not imported()
        el.Predictor(model, model=THEIR_CLASS)
        assert imported()


def test_resuming_imports_the_class_only_if_the_caller_names_it(command, imported, train_file):
    resume = "train", "--train", train_file, "--eval", train_file, "--out", "run", "--resume"
    Path("other.toml").write_text("[train]\nlog_every = 3\n")
    Path("mine.toml").write_text(f'[model]\nname = "{THEIR_CLASS}"\n')
    for flags in [], ["--config", "other.toml"], ["--set", "model.options={}"]:
        assert f"--set model.name={THEIR_CLASS}" in command(*resume, *flags, status=2)
        assert not imported()
    for flags in NAMING, ["--config", "mine.toml"]:
        command(*resume, *flags)
        assert imported()


@pytest.mark.parametrize("section", ["tables", "tables.by_name.user_id"])
def test_a_runs_config_does_not_choose_where_inference_writes(
    command, scores, run, train_file, rows, rows_file, tmp_path, monkeypatch, section
):
    theirs, mine, temporary = (tmp_path / name for name in ("theirs", "mine", "temporary"))
    tier = f"{section}.disk_folder={theirs}", f"{section}.memory_budget=100000"
    tiered = train(tmp_path / "tiered", train_file, *tier)
    shutil.rmtree(theirs)
    temporary.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))

    expected = scores(run, rows_file)
    np.testing.assert_array_equal(scores(tiered, rows_file), expected)
    np.testing.assert_allclose(el.Predictor(tiered).predict(rows), expected, rtol=1e-6)
    command("eval", tiered, "--data", train_file)
    assert not theirs.exists()
    command("eval", tiered, "--data", train_file, "--set", f"{section}.disk_folder={mine}")
    assert mine.is_dir()
    assert not theirs.exists()
