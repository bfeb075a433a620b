"""What each release stored opens, verifies, gives the same scores and resumes.

The archives come from `store.py`. Scores may differ by rounding, as they do between processors.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

import embedloom as el
from tests.release.programs import embedloom, scores, top_items

ARCHIVES = sorted(Path(__file__).parent.glob("*.zip"))
RESUME = "train --train train.csv --eval test.csv --resume --out"
NEW_DATA = RESUME.replace("train.csv", "next.csv --new-data --set tables.ttl_seconds=999999")


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.stem)
def expected(request, tmp_path, monkeypatch):
    """Unpacks a release's files into the current folder, and gives the results that it got."""
    shutil.unpack_archive(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def assert_close(found, wanted, what=""):
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6, err_msg=what)


def checkpoint(run, step):
    return f"{run}/checkpoints/step-{step:08}"


def stored_bytes():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_each_run_checkpoint_and_export_verifies_and_gives_its_scores(expected):
    before = stored_bytes()
    for model, wanted in expected["scores"].items():
        assert embedloom(f"checkpoint verify {model}")["problems"] == []
        assert_close(scores(model), wanted, model)
    assert stored_bytes() == before


@pytest.mark.parametrize("model", ["finished", "finished --best", "export-fp32", "export-int8"])
def test_predict_gives_the_same_scores_for_a_file(expected, model):
    embedloom(f"predict {model} --data test.csv --out scores.parquet")
    wanted = expected["scores"][expected["best"] if "--best" in model else model]
    assert_close(pyarrow.parquet.read_table("scores.parquet")["score"], wanted)


def test_a_stored_checkpoint_exports_as_it_did(expected):
    for dtype in "fp32", "fp16", "int8":
        embedloom(f"export {expected['best']} --out {dtype} --dtype {dtype}")
        assert_close(scores(dtype), expected["scores"][f"export-{dtype}"], dtype)
    embedloom("export limited --out with-fallback")
    assert_close(scores("with-fallback"), expected["scores"]["limited"])


def test_a_stored_delta_merges_in_place(expected):
    delta = checkpoint("finished", 30)
    embedloom(f"checkpoint merge {delta} --out {delta}")
    shutil.rmtree(checkpoint("finished", 10))
    assert_close(scores(delta), expected["scores"][delta])


def test_a_finished_run_trains_on_and_keeps_its_best_step(expected):
    result = embedloom(f"{RESUME} finished", "train.epochs=4")
    best = checkpoint("finished", result["best_step"])
    assert (result["steps"], best) == (40, expected["best"])
    assert embedloom(f"checkpoint verify {checkpoint('finished', 40)}")["problems"] == []
    assert_close(scores(best), expected["scores"][best])


@pytest.mark.parametrize("expected", ARCHIVES[:1], indirect=True, ids=["0.1.0"])
def test_a_run_that_was_stopped_in_the_old_order_starts_its_epoch_again(expected, caplog):
    (stopped,) = Path("stopped/checkpoints").glob("step-*")
    step, steps_per_epoch = int(stopped.name[5:]), expected["resumed"]["stopped"]["steps"] // 2
    assert step % steps_per_epoch
    assert embedloom(f"{RESUME} stopped")["steps"] == step + steps_per_epoch
    assert "within epoch 2" in caplog.text


@pytest.mark.parametrize("expected", ARCHIVES[1:], indirect=True, ids=lambda own: own.stem)
def test_a_stopped_run_goes_on_to_the_model_that_its_release_reached(expected):
    wanted = expected["resumed"]["stopped"]
    assert embedloom(f"{RESUME} stopped")["steps"] == wanted["steps"]
    found = scores(checkpoint("stopped", wanted["steps"]))
    np.testing.assert_allclose(found, wanted["scores"], atol=1e-3)


def test_a_run_takes_new_data_to_the_model_that_its_release_reached(expected):
    wanted = expected["resumed"]["limited"]
    assert embedloom(f"{NEW_DATA} limited")["steps"] == wanted["steps"]
    found = scores(checkpoint("limited", wanted["steps"]))
    # The run rounds its rows to bf16, which magnifies a difference in the last bit.
    np.testing.assert_allclose(found, wanted["scores"], atol=1e-3)


def test_a_stored_checkpoint_keeps_its_columns_when_the_run_gains_one(expected):
    header, *rows = Path("next.csv").read_text().splitlines()
    lines = [f"{header},colour", *(f"{row},c{number % 5}" for number, row in enumerate(rows))]
    Path("next.csv").write_text("\n".join(lines) + "\n")
    line = "train --train next.csv --eval next.csv --resume --new-data --out finished"
    embedloom(line, "train.epochs=1", "train.keep_last=9", "report.page=false")
    assert len(el.read_table("finished", "colour")[0]) == 5
    assert_close(scores(expected["best"]), expected["scores"][expected["best"]])


@pytest.mark.parametrize("model", ["tree", "tree/export"])
def test_a_tree_verifies_and_retrieves_the_same_items(expected, model):
    assert embedloom(f"checkpoint verify {model}")["problems"] == []
    found = top_items(model)
    assert found["ids"] == expected["top_items"]["ids"]
    assert_close(found["scores"], expected["top_items"]["scores"])


def test_a_tree_trains_on_and_keeps_its_edits(expected):
    embedloom("tree cluster tree")
    assert embedloom("tree train tree --data events.csv")["steps"] > 20
    items = {f"i{item}" for item in range(24)} - {"i6"} | {"added"}
    assert set(top_items("tree", top=100)["ids"][0]) == items


def test_a_stored_export_of_a_tree_can_be_edited(expected):
    shutil.move("tree/export", "alone")
    first, *rest = expected["top_items"]["ids"][2]
    embedloom(f"tree remove alone {first}")
    assert top_items("alone", top=4)["ids"][2] == rest
