"""Every writing command on tiny data: what is killed, what is raced and what is damaged."""

import contextlib
import random
import shutil
import tempfile
from functools import partial
from pathlib import Path

import torch

import embedloom as el
from embedloom.compare import compare
from embedloom.retrieval import Retriever
from tests.crashes.harness import Race, Reader, Writer, attempt, contents

CLICK_CONFIG = """
tables.dim = 4
model = {bottom = [4], top = [8]}
dense.lr = 0.1
sparse.lr = 0.3
eval.every = 2
train = {batch_size = 32, log_every = 1, checkpoint_every = 2, checkpoint_deltas = 1, keep_last = 1}
"""
TREE_CONFIG = """
tables.dim = 4
model = {layers = 1, hidden = 4, history = 8, feature_dim = 2}
train = {steps = 4, batch_size = 32, log_every = 1, checkpoint_every = 1, keep_last = 1}
"""


def write_inputs():
    """They lie beside the folder of a trial, so its commands name them as `../name`."""
    generator = random.Random(0)

    def write(name, *lines):
        Path("..", name).write_text("".join(f"{line}\n" for line in lines))

    for name, first_item in ("monday", 0), ("tuesday", 3), ("held-out", 0):
        pairs = [(generator.randrange(8), first_item + generator.randrange(6)) for _ in range(128)]
        write(f"{name}.csv", "label,user_id,item_id", *(f"{u % 2},u{u},i{i}" for u, i in pairs))
    events = (f"u{u},i{(u + time) % 12},{time}" for u in range(16) for time in range(5))
    write("events.csv", "user_id,item_id,timestamp", *events)
    events = (f"u{u},i{(u + time) % 14},{time}" for u in range(16) for time in range(5))
    write("new-events.csv", "user_id,item_id,timestamp", *events)
    write("items.csv", "item_id,genre", *(f"i{item},g{item % 3}" for item in range(12)))
    write("new-items.csv", "item_id,genre", "i12,g0", "i13,g1")
    write("clicks.toml", CLICK_CONFIG)
    write("tree.toml", TREE_CONFIG)


def train(steps=None, more="", day="monday"):
    limit = f"--set train.steps={steps}" if steps else ""
    config = "" if "--new-data" in more else "--config ../clicks.toml"
    return f"train --train ../{day}.csv --eval ../held-out.csv --out run {config} {limit} {more}"


def predict(model="run", out="scores.csv", data="held-out"):
    return f"predict {model} --data ../{data}.csv --out {out}"


def retrieve(model="run", out="scores.csv"):
    return f"tree retrieve {model} --data ../events.csv --top 20 --out {out}"


NEW_DATA = train(8, "--resume --new-data", "tuesday")
TREE_INPUTS = "--data ../events.csv --items ../items.csv --config ../tree.toml --out run"
TREE_INIT, TREE_FIT = f"tree init {TREE_INPUTS}", f"tree fit {TREE_INPUTS}"
TREE_TRAIN = "tree train run --data ../events.csv"
TREE_GROW = "tree train run --data ../new-events.csv --items ../new-items.csv --no-holdout"
TREE_ADD = "tree add {} --items ../new-items.csv".format
PUBLISH = "publish run --to store"
DELTA = "run/checkpoints/step-00000004"


def own_loop(steps, record_to=None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(el.Embedding(dim=4, name="item"), torch.nn.Linear(4, 1))
    optimizers = torch.optim.Adam(model.parameters()), el.optim.Adagrad(model)
    with contextlib.ExitStack() as stack:
        if record_to:
            stack.enter_context(el.record(record_to, model, optimizers, steps=range(1, steps + 1)))
        for step in range(steps):
            model.zero_grad()
            model(torch.arange(step, step + 10)).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
    return model, optimizers


def save(steps, path="saved", since=None):
    el.save(path, *own_loop(steps), state={"steps": steps}, since=since)


# Views. None stands for "there is nothing that opens".


def _or_none(view):
    def guarded(*args):
        try:
            return view(*args)
        except el.InputError:
            return None

    return guarded


def file(path):
    return Path(path).read_bytes() if Path(path).exists() else None


def folder(path):
    return contents(Path(path)) if Path(path).exists() else None


def _verified(path):
    status, output = attempt(f"checkpoint verify {path}")
    assert status == 0, f"{path} opens, but verify says: {output}"


@_or_none
def scores(path="run"):
    rows = {"user_id": [f"u{n % 8}" for n in range(9)], "item_id": [f"i{n}" for n in range(9)]}
    found = el.Predictor(path).predict(rows).tolist()
    _verified(path)
    return found


@_or_none
def table(path, name):
    keys, rows = el.read_table(path, name)
    _verified(path)
    return dict(zip(keys.tolist(), rows.tolist(), strict=True))


@_or_none
def loaded(path):
    model, optimizers = own_loop(0)
    state = el.load(path, model, optimizers, rng=False)
    return state, model(torch.arange(20)).tolist()


@_or_none
def recorded_steps(path):
    difference = compare(path, "golden", exact=True).first_difference
    return "all" if difference is None else (difference["step"], difference["problem"])


@_or_none
def results(path="run"):
    ids, found = Retriever(path).retrieve(["i1", "i2"], top=20)
    return list(ids), list(map(float, found))


def results_now_and_after_training():
    """A run has its own tree beside its export's, which shows only in the next round."""
    with tempfile.TemporaryDirectory(dir="..") as copy:
        shutil.copytree(".", copy, dirs_exist_ok=True)
        with contextlib.chdir(copy):
            later = results() if attempt(TREE_TRAIN)[0] == 0 else None
    return results(), later


STARTS = {
    "inputs": (None, write_inputs),
    "run": ("inputs", train(4)),
    "export": ("run", "export run --out export"),
    "scored": (
        "export",
        f"{predict(data='monday')} && {predict(out='scores.parquet', data='monday')}",
    ),
    "store": ("export", f"{PUBLISH} && {train(8, '--resume')}"),
    "two versions": ("store", PUBLISH),
    "easyrec": ("run", "checkpoint export run --to easyrec --parts 3 --out theirs"),
    "mxrec": ("run", "checkpoint export run --to mxrec --out theirs"),
    "saved": ("inputs", partial(save, 1)),
    "golden": ("inputs", partial(own_loop, 3, "golden")),
    "first tree": ("inputs", TREE_INIT),
    "one round": ("first tree", TREE_TRAIN),
    "tree": ("inputs", TREE_FIT),
    "tree export": ("tree", lambda: shutil.copytree("run/export", "export")),
}

WRITERS = {
    "train": Writer("inputs", train(6), scores, train(6, "--resume"), [train(2), train(4)]),
    "train --resume": Writer("run", train(8, "--resume"), scores, None, [train(6, "--resume")]),
    "train --new-data": Writer(
        "run", NEW_DATA, scores, None, [train(6, "--resume --new-data", "tuesday")]
    ),
    "train, recording": Writer(
        "inputs",
        train(2, "--set record.steps=1-2"),
        scores,
        train(2, "--set record.steps=1-2 --resume"),
    ),
    "predict to CSV": Writer("scored", predict(), partial(file, "scores.csv")),
    "predict to Parquet": Writer(
        "scored", predict("export", "scores.parquet"), partial(file, "scores.parquet")
    ),
    "export": Writer("run", "export run --out export", partial(folder, "export"), once=True),
    "export --table": Writer(
        "run",
        "export run --table item_id --out items.parquet",
        partial(file, "items.parquet"),
        once=True,
    ),
    "publish": Writer("run", PUBLISH, partial(scores, "store"), again=True),
    "publish a delta": Writer("store", PUBLISH, partial(scores, "store"), again=True),
    "publish and prune": Writer(
        "store", f"{PUBLISH} --full --keep 1", partial(scores, "store"), again=True
    ),
    "rollback": Writer("two versions", "rollback store", partial(scores, "store"), once=True),
    "init": Writer(
        "inputs", "init --data ../monday.csv", partial(file, "embedloom.toml"), once=True
    ),
    "checkpoint merge": Writer(
        "run", f"checkpoint merge {DELTA} --out full", partial(table, "full", "item_id"), once=True
    ),
    "checkpoint merge in place": Writer(
        "run", f"checkpoint merge {DELTA} --out {DELTA}", scores, once=True
    ),
    **{
        f"checkpoint import from {system}": Writer(
            system,
            f"checkpoint import theirs --from {system} --out ours",
            partial(table, "ours", "item_id"),
            once=True,
        )
        for system in ("easyrec", "mxrec")
    },
    "checkpoint export over easyrec": Writer(
        "easyrec", "checkpoint export run --to easyrec --out theirs", partial(folder, "theirs")
    ),
    "checkpoint export to mxrec": Writer(
        "run", "checkpoint export run --to mxrec --out theirs", partial(folder, "theirs")
    ),
    "compare --html": Writer(
        "golden", "compare golden golden --html report.html", partial(file, "report.html")
    ),
    "el.record": Writer(
        "golden",
        partial(own_loop, 3, "record"),
        partial(recorded_steps, "record"),
        between=[partial(own_loop, steps, "record") for steps in (1, 2)],
    ),
    "el.save": Writer("inputs", partial(save, 2), partial(loaded, "saved")),
    "el.save over a checkpoint": Writer("saved", partial(save, 2), partial(loaded, "saved")),
    "el.save of a delta": Writer(
        "saved", partial(save, 2, "delta", "saved"), partial(loaded, "delta")
    ),
    "tree init": Writer("inputs", TREE_INIT, results_now_and_after_training, once=True),
    "tree fit": Writer(
        "inputs", TREE_FIT, results, f"{TREE_FIT} --resume", [f"{TREE_INIT} && {TREE_TRAIN}"]
    ),
    "tree train": Writer("first tree", TREE_TRAIN, results, f"{TREE_TRAIN} --resume"),
    "tree train with new items": Writer("tree", TREE_GROW, results, f"{TREE_GROW} --resume"),
    "tree cluster": Writer("one round", "tree cluster run", results_now_and_after_training),
    "tree add": Writer("tree", TREE_ADD("run"), results_now_and_after_training, once=True),
    "tree remove": Writer("tree", "tree remove run i3", results_now_and_after_training, once=True),
    "tree add to an export": Writer(
        "tree export", TREE_ADD("export"), partial(results, "export"), once=True
    ),
    "tree remove from an export": Writer(
        "tree export", "tree remove export i3", partial(results, "export"), once=True
    ),
    "tree export": Writer(
        "tree", "tree export run --out theirs", partial(folder, "theirs"), once=True
    ),
    "tree retrieve": Writer("tree", retrieve(out="top.parquet"), partial(file, "top.parquet")),
}

RACES = {
    "two fresh runs": Race("inputs", train(2), train(2, day="tuesday")),
    "resume and new data": Race("run", train(6, "--resume"), NEW_DATA),
    "resume and merge": Race(
        "run", train(8, "--resume"), f"checkpoint merge {DELTA} --out {DELTA}"
    ),
    "train and tree init": Race("inputs", train(2), TREE_INIT),
    "two predictions": Race("run", predict(), predict(data="monday")),
    "two exports": Race("run", "export run --out export", "export run --dtype int8 --out export"),
    "two publications": Race("store", PUBLISH, "publish export --to store --dtype int8"),
    "publish and rollback": Race("two versions", f"{PUBLISH} --dtype int8", "rollback store"),
    "two inits": Race("inputs", "init --data ../monday.csv", "init --recipe recsdk-dlrm"),
    "two saves": Race("saved", partial(save, 2), partial(save, 3)),
    "import and merge": Race(
        "mxrec",
        "checkpoint import theirs --from mxrec --out ours",
        f"checkpoint merge {DELTA} --out ours",
    ),
    "two foreign exports": Race(
        "easyrec",
        "checkpoint export run --to easyrec --out theirs",
        "checkpoint export run --to easyrec --parts 2 --out theirs",
    ),
    "two tree fits": Race("inputs", TREE_FIT, f"{TREE_FIT} --set seed=1"),
    "two edits of a run": Race("tree", TREE_ADD("run"), "tree remove run i3"),
    "two edits of an export": Race("tree export", "tree remove export i3", TREE_ADD("export")),
    "edits of a run and its export": Race("tree", "tree remove run i3", TREE_ADD("run/export")),
    "tree train and an edit": Race("tree", TREE_TRAIN, "tree remove run i3"),
    "tree cluster and an edit": Race("one round", "tree cluster run", TREE_ADD("run")),
}

READERS = {
    "a run": Reader("run", "run", predict()),
    "a run, resumed": Reader("run", "run", f"{train(6, '--resume')} && {predict()}"),
    "an export": Reader("export", "export", predict("export")),
    "a store": Reader("two versions", "store", predict("store")),
    "a tree's run": Reader("tree", "run", retrieve()),
    "a tree's run, trained on": Reader("tree", "run", f"{TREE_TRAIN} && {retrieve()}"),
    "a tree's export": Reader("tree export", "export", retrieve("export")),
}
