import json
import shlex
import shutil
import tempfile

import numpy as np
import pytest

from embedloom import storage
from embedloom.compare import assert_same, compare
from tests.compare.dumps import op_folder, values, write_dump, write_table
from tests.compare.runs import place_of


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    return write_dump(tmp_path_factory.mktemp("golden"))


@pytest.fixture
def test(tmp_path):
    return write_dump(tmp_path / "a $(dump)")


def op_file(root, step, rank, pattern):
    (path,) = op_folder(root, step, rank).glob(pattern)
    return path


def add_to(path, amount):
    array = np.load(path)
    array.flat[1] += amount
    np.save(path, array)


def test_fixed_size_and_growing_runs_agree(command, golden, tmp_path):
    result = command("compare", write_dump(tmp_path, growing=True), golden, "--json", status=0)
    assert [(cell["step"], cell["stage"], cell["values"]) for cell in result["stages"][:5]] == [
        (1, "start", 2 * 2 * 24),
        (1, "input", 2 * 8),
        (1, "lookup", 2 * 2 * 24),
        (1, "loss", 2),
        (1, "update", 2 * 2 * 72),
    ]
    assert result["notes"] == ["The TensorFlow checkpoint of the dense weights was not compared."]
    assert [setting["name"] for setting in result["settings"]] == ["task_config.use_dynamic"]


@pytest.mark.parametrize(
    ("step", "pattern", "stage", "table"),
    [
        (10, "GatherV2.item__*output*", "lookup", "item"),
        (2, "GatherV2.item_cate__*output*", "lookup", "item_cate"),
        (2, "*update_item_ScatterNdAdd_1.*input.2*", "update", "item"),
    ],
)
def test_a_changed_op_shows_in_its_own_step_table_and_rank(
    test, golden, step, pattern, stage, table
):
    add_to(op_file(test, step, 1, pattern), 0.01)
    result = compare(test, golden)
    (finding,) = (finding for finding in result.findings if finding.differs)
    assert (*place_of(result), finding.place.rank) == (step, stage, table, 1)
    assert_same(test, golden, steps=[1], stages=stage)
    assert_same(test, golden, ranks=[0], stages=stage)
    assert_same(test, golden, tables=list({"item", "item_cate"} - {table}), stages=stage)


def test_atol_is_absolute_and_rtol_relative(test, golden):
    path = test / "03dump_loss/0_rank_loss.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"10": 0.1 + 5e-11}))
    assert_same(test, golden, atol=1e-10, rtol=0, stages="loss")
    assert place_of(compare(test, golden, atol=0, rtol=1e-10, stages="loss")) == (
        10,
        "loss",
        "loss",
    )


def test_a_key_on_one_side_only_is_a_difference(command, test, golden):
    write_table(test / "02dump_model/sparse-model-2/item", np.arange(5) - 2, values(2, 0)[:5])
    for pair in (test, golden), (golden, test):
        first = command("compare", *pair, "--json", status=1)["first_difference"]
        assert [first[n] for n in ("step", "stage", "name", "keys")] == [2, "start", "item", [3]]


def test_batches_and_steps(test, golden, tmp_path):
    np.save(test / "01dump_dataset/data_rank_0_batch_10_city.npy", np.array([b"Lyon", b"Rome"]))
    assert place_of(compare(test, golden, stages="input")) == (10, "input", "city")
    add_to(test / "01dump_dataset/data_rank_1_batch_2_item_ids.npy", 1)
    assert place_of(compare(test, golden, stages="input")) == (2, "input", "item_ids")
    (test / "01dump_dataset/data_rank_1_batch_1_city.npy").unlink()
    assert place_of(compare(test, golden, stages="input")) == (1, "input", "city")
    assert compare(write_dump(tmp_path / "short", steps=[1, 2]), golden).first.step == 10


def test_dumps_that_cannot_be_paired(command, golden, tmp_path):
    older = write_dump(tmp_path / "older", older=True, steps=[1])
    assert "only with each other" in command("compare", older, golden, status=2)
    assert "update" in [cell.stage for cell in compare(older, older).cells]
    assert "must match" in command("compare", write_dump(tmp_path / "1", ranks=1), golden, status=2)


def copy_as(path, old, new):
    shutil.copy(path, path.with_name(path.name.replace(old, new, 1)))


def remove(folder, pattern):
    for path in folder.glob(pattern):
        path.unlink()


def copy_step(path):
    step = path.parents[1]
    shutil.copytree(step, step.parents[1] / "6" / step.name)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: remove(path.parent, "*"), "it is empty"),
        (lambda path: remove(path.parent, "*item_ScatterNdAdd.*"), "no file for"),
        (lambda path: path.unlink(), "lacks output 0"),
        (lambda path: copy_as(path, ".7.", "."), "eight parts"),
        (lambda path: copy_as(path, "GatherV2", "EmbeddingLookupByAddress"), "op types"),
        (lambda path: copy_as(path, ".item_", ".user_"), "does not list"),
        (lambda path: copy_as(path, ".1700", ".1800"), "ambiguous"),
        (copy_step, "ambiguous"),
        (lambda path: shutil.rmtree(path.parents[1]), "no folder for step 2 of rank 0"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4]), "output.0.npy is damaged"),
        (lambda path: path.write_bytes(b""), "output.0.npy is damaged"),
        (lambda path: np.save(path, np.array([{}]), allow_pickle=True), "output.0.npy is damaged"),
        (lambda path: (path.parents[7] / "dump_info.json").write_text("{}"), "dump_info.json"),
    ],
)
def test_a_damaged_dump_is_refused(command, test, golden, damage, message):
    damage(op_file(test, 2, 0, "GatherV2.item__*output*"))
    assert message in command("compare", test, golden, "--stage", "lookup", status=2)


def test_a_raw_dump_is_converted_or_the_command_is_given(command, test, golden, tmp_path):
    out = op_folder(test, 2, 1)
    out.rename(out.with_name("raw"))
    advice = command("compare", test, golden, "--stage", "lookup", status=2).partition("step: ")[2]
    expected = ["python", "msaccucmp.py", "convert", "-d", str(out.parent), "-out", str(out)]
    assert shlex.split(advice) == expected

    converter = tmp_path / "msaccucmp.py"
    arguments = "compare", test, golden, "--stage", "lookup", "--converter", converter
    converter.write_text("import os, sys; os.mkdir(sys.argv[5]); sys.exit('no toolkit')")
    assert "no toolkit" in command(*arguments, status=2)
    assert not out.exists()
    converter.write_text("import shutil, sys; shutil.copytree(sys.argv[3] + '/raw', sys.argv[5])")
    command(*arguments, status=0)


def test_scratch_files_of_a_killed_comparison_are_removed(test, golden, tmp_path, monkeypatch):
    (tmp_path / "tmp/embedloom-compare-killed/test").mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    with storage.locked(running := tmp_path / "tmp/embedloom-compare-running"):
        assert_same(test, golden, steps=[1], stages="start")
        assert list((tmp_path / "tmp").iterdir()) == [running]
