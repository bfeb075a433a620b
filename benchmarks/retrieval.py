"""The hit rates of `embedloom tree fit`, beside its baselines and other ways to search.

    python -m benchmarks.retrieval [DATA] [--validate] [--set KEY=VALUE]

Each user's last item is the target, and their last 200 items are left out of the ranking. Choose
settings with --validate, which drops the last item and takes the one before it as the target.
The data is found through EMBEDLOOM_TEST_DATA.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time

import numpy as np

from benchmarks.data_sets import data_folder
from embedloom.retrieval import Retriever
from embedloom.retrieval.inputs import InteractionsConfig, read_interactions

DATA_SETS = {
    "ml-1m": "ml-1m/ratings.parquet",
    "ml-1m-untimed": "ml-1m/sequences.txt.gz",
    "beauty": "beauty/sequences.txt.gz",
    "lastfm": "lastfm/sequences.txt.gz",
    "online-retail": "online-retail/events.csv.gz",
}
CUTOFFS, SEEN = (10, 50, 200), 200


def searches(run, path, holdout):
    """Yields the hit rates of `Retriever` with less and less to go by, and through the tree."""
    log = read_interactions(path, InteractionsConfig())
    users = [
        own for _, block, bounds in log.events.blocks() for own in np.split(block, bounds[1:-1])
    ]
    users = [own[: len(own) - holdout + 1][-SEEN - 1 :] for own in users if len(own) >= holdout]
    ids = np.array(log.item_ids.to_pylist(), object)
    targets = ids[log.item_keys.searchsorted([own["key"][-1] for own in users])]
    times = {"times": [own["seconds"][:-1] for own in users]}
    known = times | {"now": [own["seconds"][-1] for own in users]} if log.timed else {}
    ways = {"through the tree, beam 400": known | {"beam": 400}}
    if log.timed:
        ways |= {"without the request's time": times, "without any time": {}}
    retriever, histories = Retriever(run), [own["key"][:-1].copy() for own in users]
    for name, options in ways.items():
        found = retriever.retrieve_batch(histories, exclude_seen=True, **options)
        pairs = list(zip(targets, found, strict=True))
        yield name, [np.mean([target in row.ids[:k] for target, row in pairs]) for k in CUTOFFS]


def show(name, values):
    print(f"  {name:28}" + "".join(f"{value:9.4f}" for value in values), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", nargs="?", choices=DATA_SETS, default="ml-1m")
    parser.add_argument("--validate", action="store_true")
    parser.add_argument("--set", action="append", default=[], dest="settings")
    options = parser.parse_args()
    path, holdout = data_folder() / DATA_SETS[options.data], 1 + options.validate

    with tempfile.TemporaryDirectory() as run:
        command = [sys.executable, "-m", "embedloom", "tree", "fit", "--data", path, "--out", run]
        for setting in [f"data.holdout={holdout}", *options.settings]:
            command += ["--set", setting]
        started = time.perf_counter()
        done = subprocess.run([*command, "--json"], capture_output=True, text=True)
        took, usage = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
        if done.returncode:
            sys.exit(done.stderr)
        result, cpu = json.loads(done.stdout), usage.ru_utime + usage.ru_stime
        cost = f"{took:.0f} s, {cpu:.0f} CPU-s, {usage.ru_maxrss / 1e6:.1f} GB"
        print(f"{options.data}: {result['steps']:,} steps in {cost}")
        print(f"hit rate at {CUTOFFS}, then NDCG and coverage at 10")
        for name, own in ({"tree fit": result} | result["baselines"]).items():
            show(name, [*own["hit_rate"].values(), own["ndcg"]["10"], own["coverage"]["10"]])
        for name, rates in searches(run, path, holdout):
            show(name, rates)


if __name__ == "__main__":
    main()
