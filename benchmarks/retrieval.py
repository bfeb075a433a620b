"""The hit rates of `embedloom tree fit`, beside scoring every item and two baselines.

    python -m benchmarks.retrieval [ml-1m|beauty|online-retail] [--validate] [--set KEY=VALUE]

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
from pathlib import Path

import numpy as np

from benchmarks.quality import data_folder
from embedloom.retrieval import Retriever
from embedloom.retrieval.inputs import InteractionsConfig, read_interactions

DATA_SETS = {
    "ml-1m": "ml-1m/sequences.txt.gz",
    "beauty": "beauty/sequences.txt.gz",
    "online-retail": "online-retail/events.csv.gz",
}
CUTOFFS, SEEN = (10, 50, 200), 200


def read_split(path, holdout):
    """The items' keys, and as places among them each user's history and target."""
    log = read_interactions(path, InteractionsConfig())
    users = np.split(log.item_keys.searchsorted(log.keys), log.bounds[1:-1])
    users = [items for items in users if len(items) >= holdout]
    return log, [items[:-holdout] for items in users], [items[-holdout] for items in users]


def hit_rates(rankings, targets):
    places = [
        own.index(t) if t in own else np.inf for own, t in zip(rankings, targets, strict=True)
    ]
    return np.array([np.mean(np.less(places, cutoff)) for cutoff in CUTOFFS])


def baselines(count, histories):
    """Item-CF counts transitions up to five steps apart, and weights the last ten by recency."""
    popularity = np.bincount(np.concatenate(histories), minlength=count).astype(np.float32)
    transitions = np.zeros((count, count), np.float32)
    for step in range(1, 6):
        sources = np.concatenate([items[:-step] for items in histories])
        np.add.at(transitions, (sources, np.concatenate([h[step:] for h in histories])), 1 / step)
    scales = np.maximum(popularity, 1) ** -0.5
    transitions *= scales
    transitions *= scales[:, None]

    def item_cf(items):
        latest = items[::-1][:10]
        return (0.7 ** np.arange(len(latest), dtype=np.float32)) @ transitions[
            latest
        ] + 1e-9 * popularity

    def ranking(scores, items):
        scores[items[-SEEN:]] = -1
        best = np.argpartition(-scores, max(CUTOFFS))[: max(CUTOFFS)]
        return best[np.argsort(-scores[best])].tolist()

    yield "popularity", [ranking(popularity.copy(), items) for items in histories]
    yield "item-CF", [ranking(item_cf(items), items) for items in histories]


def searched(run, log, histories, targets, beam):
    ids = np.array(log.item_ids.to_pylist(), object)
    lists, retriever = [log.item_keys[items[-SEEN:]] for items in histories], Retriever(run)
    started = time.perf_counter()
    found = retriever.retrieve_batch(lists, beam=beam, exclude_seen=True)
    rate = len(lists) / (time.perf_counter() - started)
    return hit_rates([row.ids for row in found], ids[targets]), rate


def show(name, rates, note=""):
    print(f"  {name:24}" + "".join(f"{rate:9.4f}" for rate in rates) + f"   {note}", flush=True)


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
        print(f"{options.data}: hit rate at {CUTOFFS}")
        cpu = usage.ru_utime + usage.ru_stime
        cost = f"{took:.0f} s, {cpu:.0f} CPU-s, {usage.ru_maxrss / 1e6:.1f} GB"
        show("tree fit", json.loads(done.stdout)["hit_rate"].values(), cost)

        log, histories, targets = read_split(path, holdout)
        narrow, rate = searched(Path(run), log, histories, targets, beam=400)
        show("Retriever, beam 400", narrow, f"{rate:,.0f} users/s")
        full, rate = searched(Path(run), log, histories, targets, beam=len(log.item_keys) + 200)
        show("scoring every item", full, f"{rate:,.0f} users/s")
        show("share kept by the beam", narrow / full)
    for name, rankings in baselines(len(log.item_keys), histories):
        show(name, hit_rates(rankings, targets))


if __name__ == "__main__":
    main()
