"""`embedloom export`, and an export in the place of its run."""

import errno
import json
import os
import shutil
import signal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors import safe_open

import embedloom as el
from embedloom import checkpoint
from embedloom.checkpoint.export import Checkpoint, write_export
from embedloom.storage import atomic_folder
from tests.serving.support import OWN_CLASS, ROOT, flip_a_bit, train

FILES = ["config.toml", "dense.safetensors", "export.json", "schema.json", "tables.safetensors"]


def metrics(command, model, data, *flags):
    result = command("eval", model, "--data", data, "--json", *flags)
    del result["rows_per_second"]
    return result


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["model.name=dcn", "tables.admit_after=12", "data.keep_negatives=0.5"],
        ["train.precision=bf16", "sparse.optimizer=adam"],
        ["deterministic=true", "train.slices=3"],
        ["tables.dtype=bf16", "tables.by_name.user_id.max_keys=10"],
        ["tables.fallback=true", "tables.admit_after=3"],
    ],
    ids=" ".join,
)
def test_fp32_scores_as_its_run(command, scores, train_file, rows_file, tmp_path, settings):
    run, export = train(tmp_path / "run", train_file, *settings), tmp_path / "export"
    expected = scores(run, rows_file), metrics(command, run, rows_file)
    command("export", run, "--out", export)
    shutil.rmtree(run)
    np.testing.assert_array_equal(scores(export, rows_file), expected[0])
    assert metrics(command, export, rows_file) == expected[1]
    assert expected[1]["unknown_id_share"] > 0


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp16", 1e-3), ("int8", 1e-2)])
def test_narrow_rows_score_nearly_so(
    command, scores, export, rows_file, tmp_path, dtype, tolerance
):
    command("export", export, "--out", tmp_path / dtype, "--dtype", dtype)
    error = abs(scores(tmp_path / dtype, rows_file) - scores(export, rows_file)).max()
    assert 0 < error < tolerance


def test_it_needs_and_holds_no_optimizer_state(command, run, export, tmp_path):
    bare = shutil.copytree(run, tmp_path / "run")
    for path in [*bare.rglob("*-slots.safetensors"), *bare.rglob("optimizers.safetensors")]:
        path.unlink()
    result = command("export", bare, "--out", tmp_path / "new/export", "--json")
    assert sorted(path.name for path in export.iterdir()) == FILES
    for name in FILES:
        assert (tmp_path / "new/export" / name).read_bytes() == (export / name).read_bytes()
    with safe_open(export / "tables.safetensors", "np") as file:
        counts = [len(file.get_tensor(name)) for name in file.keys() if name.endswith("/keys")]  # noqa: SIM118
    size = sum(path.stat().st_size for path in export.iterdir())
    assert result == {"tables": len(counts), "keys": sum(counts), "bytes": size}


def test_the_disk_tier_of_a_run_is_no_part_of_its_export(
    command, scores, train_file, rows_file, tmp_path
):
    disk, export = tmp_path / "disk", tmp_path / "export"
    tier = [f"disk_folder={disk}", "memory_budget=100000"]
    run = train(tmp_path / "run", train_file, *(f"tables.by_name.user_id.{key}" for key in tier))
    expected = scores(run, rows_file)
    shutil.rmtree(disk)
    command("export", run, "--out", export)
    np.testing.assert_array_equal(scores(export, rows_file), expected)
    assert not disk.exists()
    assert str(disk) not in (export / "config.toml").read_text()


def test_best_and_named_checkpoints(command, scores, train_file, rows, rows_file, tmp_path):
    opposite = tmp_path / "opposite.csv"  # on which training makes the model worse
    rows[:300].assign(label=1 - rows.label).to_csv(opposite, index=False)
    run = train(tmp_path / "run", train_file, "eval.every=1", eval_data=opposite)
    best = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["best_step"]
    expected = scores(run / f"checkpoints/step-{best:08d}", rows_file)
    assert not np.array_equal(scores(run / "checkpoints/step-00000008", rows_file), expected)
    np.testing.assert_array_equal(scores(run, rows_file), expected)
    np.testing.assert_array_equal(scores(run, rows_file, "--best"), expected)
    command("export", run, "--out", tmp_path / "best", "--best")
    np.testing.assert_array_equal(scores(tmp_path / "best", rows_file), expected)
    assert "drop --best" in command("eval", tmp_path / "best", "--data", "x", "--best", status=2)


@pytest.mark.parametrize("source", ["run", "export"])
def test_a_table_as_parquet(command, run, tmp_path, request, source):
    model, out = request.getfixturevalue(source), tmp_path / "items.parquet"
    command("export", model, "--table", "item_id", "--out", out)
    table = pq.read_table(out).sort_by("key")
    keys, rows = el.read_table(run, "item_id")
    assert table.schema.types == [pa.int64(), pa.list_(pa.float32(), 5)]
    assert table["key"].to_pylist() == [2**60 + item for item in range(12)]
    assert torch.equal(torch.tensor(table["vector"].to_pylist()), rows[keys.argsort()])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--out", "t.parquet", "--table", "item"], "no table 'item'; its tables are: 'item_id'"),
        (["--out", "t.parquet", "--table", "tags", "--dtype", "int8"], "does not go with --dtype"),
        (["--out", "t.parquet"], "add --table"),
        (["--out", "ftp://127.0.0.1/export"], "not under ftp://"),
        (["--out", "."], "name a new folder"),
    ],
)
def test_usage_errors(command, run, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    assert cause in command("export", run, *flags, status=2)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", ["missing", "cut off", "altered"])
def test_damage_is_refused_by_name(command, copy, rows_file, tmp_path, name, damage):
    path = copy / name
    if damage == "missing":
        path.unlink()
    elif damage == "cut off":
        os.truncate(path, path.stat().st_size // 2)
    else:
        flip_a_bit(path, path.stat().st_size - 20)
    message = command("predict", copy, "--data", rows_file, "--out", tmp_path / "o.csv", status=2)
    assert str(path) in message
    assert damage in message
    assert [*tmp_path.iterdir()] == [copy]
    with pytest.raises(el.InputError, match=name):
        el.Predictor(copy, verify=True)
    (problem,) = checkpoint.verify(copy)
    assert str(path) in problem


def test_an_export_is_verified_and_read_as_a_checkpoint_is(command, run, export):
    assert "is whole" in command("checkpoint", "verify", export)
    assert "is an export" in command("checkpoint", "inspect", export, status=2)
    (keys, rows), (own_keys, own_rows) = (el.read_table(p, "item_id") for p in (run, export))
    assert torch.equal(own_keys.sort().values, keys.sort().values)
    assert torch.equal(own_rows[own_keys.argsort()], rows[keys.argsort()])


def test_a_damaged_checkpoint_is_not_exported(command, run, tmp_path):
    spoiled = shutil.copytree(run, tmp_path / "run")
    path = max(spoiled.rglob("*-rows.safetensors"))
    flip_a_bit(path, path.stat().st_size - 1)
    assert str(path) in command("export", spoiled, "--out", tmp_path / "export", status=2)
    assert [*tmp_path.iterdir()] == [spoiled]


def test_other_versions_and_kinds_are_refused(run, copy, tmp_path):
    manifest = copy / "export.json"
    manifest.write_text(manifest.read_text().replace('"version": 2', '"version": 3'))
    with pytest.raises(el.InputError, match=r"version 3.*upgrade"):
        el.Predictor(copy)
    write_export(tmp_path / "tree", Checkpoint(run), kind="tree", dtype="fp32", texts={})
    with pytest.raises(el.InputError, match="'tree' model, not a click model"):
        el.Predictor(tmp_path / "tree")


def test_version_1_still_loads():
    folder = ROOT / "tests/release/formats/export-1"
    rows = json.loads((folder / "expected.json").read_text())
    found = el.Predictor(folder / "export", verify=True).predict(rows)
    np.testing.assert_allclose(found, rows["score"], atol=1e-6)


def test_only_an_empty_folder_is_written_over(command, run, tmp_path):
    (tmp_path / "export").mkdir()
    command("export", run, "--out", tmp_path / "export")
    before = (tmp_path / "export/export.json").read_bytes()
    for taken in tmp_path / "export", tmp_path / "export/export.json", run:
        assert "already exists" in command(
            "export", run, "--out", taken, "--dtype", "int8", status=2
        )
    assert (tmp_path / "export/export.json").read_bytes() == before


@pytest.mark.parametrize("mishap", ["full disk", "SIGTERM"])
def test_an_export_that_fails_at_any_step_leaves_nothing(
    command, run, tmp_path, monkeypatch, mishap
):
    out, real_fsync = tmp_path / "export", os.fsync

    def fsync(file):
        assert not out.exists()
        if next(calls) < failing:
            return real_fsync(file)
        if mishap == "SIGTERM":
            signal.raise_signal(signal.SIGTERM)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    for failing in range(len(FILES) + 1):  # noqa: B007
        calls = iter(range(100))
        message = command("export", run, "--out", out, status=143 if mishap == "SIGTERM" else 2)
        assert ("No space left" in message) == (mishap == "full disk")
        assert not any(tmp_path.iterdir())


def test_the_draft_of_a_killed_export_is_cleared_and_that_of_a_live_one_is_not(
    command, run, tmp_path
):
    out = tmp_path / "export"
    with pytest.raises(InterruptedError), atomic_folder(out) as draft:  # noqa: PT012
        (draft / "tables.safetensors").write_text("half")
        assert "another process" in command("export", run, "--out", out, status=2)
        left = shutil.copytree(draft.parent, tmp_path / "left")
        raise InterruptedError
    left.rename(draft.parent)
    command("export", run, "--out", out)
    assert [*tmp_path.iterdir()] == [out]
    el.Predictor(out, verify=True)


def test_an_own_class_is_served_once_the_user_names_it(
    command, scores, own_run, rows, rows_file, tmp_path
):
    export, naming = tmp_path / "export", ["--set", f"model.name={OWN_CLASS}"]
    command("export", own_run, "--out", export)
    expected = scores(own_run, rows_file, *naming)
    np.testing.assert_array_equal(scores(export, rows_file, *naming), expected)
    np.testing.assert_array_equal(el.Predictor(export, model=OWN_CLASS).predict(rows), expected)
    assert metrics(command, export, rows_file, *naming) == metrics(
        command, own_run, rows_file, *naming
    )
    with pytest.raises(el.InputError, match="'own/table' is absent in the model"):
        el.Predictor(export, model="dlrm")


def test_dense_weights_that_do_not_fit_are_refused(export):
    with pytest.raises(el.InputError, match=r"dense\.safetensors does not fit the model: Missing"):
        el.Predictor(export, model="dcn")
