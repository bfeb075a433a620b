"""Stores small runs and exports with their scores, for later versions to open.

Run `python -m tests.release.store` once for each release, and commit the VERSION.zip that it
writes beside this file. An archive that has been released is never written again.
"""

import contextlib
import itertools
import json
import shutil
import signal
import tempfile
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

import embedloom as el
from tests.release.programs import embedloom, scores, top_items, write_logs

SMALL = ["tables.dim=4", "model.top=8", "train.batch_size=40", "dense.lr=0.1", "sparse.lr=0.2"]
SMALL += ["report.page=false"]
TRAIN = "train --train train.csv --eval test.csv --out"


def finished_run():
    """DLRM, with deltas, and a best step that is not its last."""
    settings = ["model.bottom=4", "train.epochs=3", "eval.every=10", "train.checkpoint_deltas=2"]
    result = embedloom(f"{TRAIN} finished", *SMALL, *settings)
    assert result["best_step"] < result["steps"]
    best = f"finished/checkpoints/step-{result['best_step']:08}"
    for dtype in "fp32", "fp16", "int8":
        embedloom(f"export {best} --out export-{dtype} --dtype {dtype}")
    return best


def stopped_run():
    """DCN-v2 under Adam, stopped by SIGTERM within its second epoch."""
    settings = ["model.name=dcn", "model.cross_rank=2", "train.epochs=2", "train.keep_best=false"]
    adam = ["dense.optimizer=adam", "sparse.optimizer=adam", "dense.lr=0.02", "sparse.lr=0.02"]
    updates = itertools.count(1)  # Each step has a dense and a sparse one.

    def stop_midway(*_):
        if next(updates) == 27:
            signal.raise_signal(signal.SIGTERM)

    with register_optimizer_step_post_hook(stop_midway):
        embedloom(f"{TRAIN} stopped", *SMALL, *settings, *adam, status=143)


def limited_run():
    """Admission, time-to-live, a fallback row and bf16 rows."""
    limits = ["admit_after=3", "ttl_seconds=20000", "fallback=true", "dtype=bf16"]
    settings = ["model.bottom=4", "data.time=shown_at", "data.shuffle=false"]
    embedloom(f"{TRAIN} limited", *SMALL, *settings, *(f"tables.{limit}" for limit in limits))


def default_run():
    """The default model with its counts and a side table, published on two days."""
    rows = (f"u{user},city{user % 4},{20 + user}.5\n" for user in range(60))
    Path("users.csv").write_text("user_id,city,age\n" + "".join(rows))
    daily = "train --users users.csv --out daily --resume --new-data --publish store --train"
    for day in "train.csv", "next.csv":
        embedloom(f"{daily} {day}", *SMALL, "train.epochs=1", "train.keep_last=1")


def edited_tree():
    """A tree with attributes, after one item has been added and one removed."""
    model = ["tables.dim=4", "model.feature_dim=2", "model.hidden=4", "model.layers=1"]
    length = ["train.steps=20", "train.batch_size=64", "train.keep_last=1"]
    embedloom("tree fit --data events.csv --items items.csv --out tree", *model, *length)
    Path("added.csv").write_text("item_id,similar\nadded,i9|i10\n")
    embedloom("tree add tree --items added.csv")
    embedloom("tree remove tree i6")
    Path("added.csv").unlink()


def resumed(run, line):
    """The scores of a copy of the run, once it has trained on."""
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(run, Path(folder, run))
        steps = embedloom(f"{line} {copy} --resume")["steps"]
        return {"steps": steps, "scores": scores(copy / f"checkpoints/step-{steps:08}")}


def store():
    write_logs()
    best = finished_run()
    stopped_run()
    limited_run()
    default_run()
    edited_tree()
    runs = [Path("finished"), Path("stopped"), Path("limited"), Path("daily")]
    checkpoints = [path for run in runs for path in sorted(run.glob("checkpoints/step-*"))]
    models = [*runs, *checkpoints, Path("store"), *sorted(Path().glob("export-*"))]
    # Nothing expires on the next day: which keys do is a default that a release may mend.
    new_data = TRAIN.replace("train.csv", "next.csv --new-data --set tables.ttl_seconds=999999")
    expected = {
        "scores": {str(path): scores(path) for path in models},
        "best": best,
        "resumed": {"stopped": resumed("stopped", TRAIN), "limited": resumed("limited", new_data)},
        "top_items": top_items("tree"),
    }
    Path("expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        with contextlib.chdir(scratch):
            store()
        shutil.make_archive(str(Path(__file__).with_name(el.__version__)), "zip", scratch)
