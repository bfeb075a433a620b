"""Shows whether `deterministic` training gives the same bits as at another revision.

Run `python -m tests.release.same_bits REVISION`, with a git revision or the folder of a checkout.
It trains DLRM, DCN-v2 and the tree with both sources, and exits with status 1 if any differs.
Names from `RUNS` after the revision choose some of them.
"""

import contextlib
import hashlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file

import embedloom as el
from tests.release.programs import embedloom, scores, write_logs

ROOT = Path(__file__).parents[2]

CLICKS = "train --train train.csv --eval test.csv --set train.epochs=3 --set train.batch_size=96"
# What is compared is training, so the order of the rows and the columns' meaning are fixed.
CLICKS += " --set data.shuffle=false --set data.columns.price.transform=log"
CLICKS += " --set data.columns.shown_at.kind=ignore --set model.name=dlrm"
EVENTS = "tree fit --data events.csv --items items.csv --set train.steps=8"
EVENTS += " --set data.items.price.transform=log"
RUNS = {
    "dlrm": CLICKS,
    "dlrm-with-limits": f"{CLICKS} --set tables.admit_after=2 --set tables.max_keys=20"
    " --set tables.dtype=bf16 --set tables.fallback=true --set train.clip_norm=0.5",
    "dcn": f"{CLICKS} --set model.name=dcn --set dense.optimizer=adam --set sparse.optimizer=adam",
    "tree": f"{EVENTS} --set train.batch_size=96",
}
# A tree's model follows its log, where the revision has these keys.
FIXED_TREE = {"layers": 2, "dropout": 0.2, "times": "false"}


def train_all(runs):
    """In the current folder, write each run's results to results.json."""
    write_logs()
    results = {name: _train(name, RUNS[name]) for name in runs}
    Path("results.json").write_text(json.dumps({"source": el.__file__, "runs": results}))


def _train(run, line):
    if run == "tree" and importlib.util.find_spec("embedloom.retrieval.defaults"):
        line += "".join(f" --set model.{key}={value}" for key, value in FIXED_TREE.items())
        line += " --set train.reordered=0"
    settings = "deterministic=true", "train.slices=12", "train.log_every=1"
    steps = embedloom(f"{line} --out {run}", *settings)["steps"]
    last = Path(run, f"checkpoints/step-{steps:08}")
    manifest = json.loads((last / "manifest.json").read_text())
    records = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    found = {
        "losses": [record["loss"] for record in records if record["kind"] == "train"],
    }
    if run != "tree":  # Its scores depend on the search, and tests/release holds them to rounding.
        found["scores"] = scores(last)
    for name, weight in load_file(last / manifest["dense"]["file"]["path"]).items():
        found[f"weight {name}"] = _digest(weight)
    for name in manifest["tables"]:
        keys, rows = el.read_table(last, name)
        found[f"table {name}"] = _digest(keys.sort().values), _digest(rows[keys.argsort()].float())
    return found


def _digest(tensor):
    return hashlib.sha256(tensor.numpy().tobytes()).hexdigest()


def _results_of(checkout, runs):
    source = checkout.resolve() / "src"
    program = f"from {__spec__.name} import train_all; train_all({runs!r})"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(source), str(ROOT)])}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", program]
        ended = subprocess.run(command, cwd=folder, env=environment, stderr=subprocess.PIPE)
        if ended.returncode:
            sys.exit(ended.stderr.decode())
        results = json.loads(Path(folder, "results.json").read_text())
    assert Path(results["source"]).is_relative_to(source), results["source"]
    return results["runs"]


@contextlib.contextmanager
def _checkout(revision):
    if Path(revision, "src").is_dir():
        yield Path(revision)
        return
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", revision, "src"], cwd=ROOT)
        subprocess.run(["tar", "--extract", "--directory", folder], input=archive, check=True)
        yield Path(folder)


def main(revision, *runs):
    runs = runs or tuple(RUNS)
    with _checkout(revision) as checkout:
        theirs, ours = _results_of(checkout, runs), _results_of(ROOT, runs)
    for run in runs:
        names = sorted(ours[run] | theirs[run])
        if differing := [name for name in names if ours[run].get(name) != theirs[run].get(name)]:
            print(f"{run}: differs in {', '.join(differing)}")
        else:
            print(f"{run}: the same bits in all {len(names)} results")
    return int(ours != theirs)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
