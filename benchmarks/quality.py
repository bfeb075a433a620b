"""What `embedloom train` reaches with default settings, beside CatBoost and LightGBM.

    python -m benchmarks.quality [DATA_SET ...] [--seeds 3] [--peers] [--set KEY=VALUE]

Training is given the training file alone, so nothing is chosen on the test rows. `embedloom eval`
then measures those. Choose defaults by the `validation` figures, which are of the held-out end of
the training file. Everything runs on one thread, and our time is that of the whole command.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from benchmarks import results
from benchmarks.data_sets import NAMES, DataSet, data_folder, open_data_set


def embedloom(arguments: Sequence[str], **environment: str) -> dict:
    """Run a command in the data's folder. Gives its result, with `seconds` and `cpu_seconds`."""
    command = [sys.executable, "-m", "embedloom", *arguments, "--json"]
    started, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run(
        command, cwd=data_folder(), env=os.environ | environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout) | {
        "seconds": time.perf_counter() - started,
        "cpu_seconds": sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used,
    }


def train(
    arguments: list[str], settings: Sequence[str], **environment: str
) -> tuple[dict, list[dict]]:
    """Train in a temporary folder. Gives the result and the lines of metrics.jsonl."""
    with tempfile.TemporaryDirectory() as run:
        result = embedloom(["train", "--out", run, *arguments, *_sets(settings)], **environment)
        return result, list(map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()))


def measure(data: DataSet, settings: Sequence[str]) -> dict[str, float]:
    """Train once and test. Gives each label's figures, and the CPU time of training."""
    with tempfile.TemporaryDirectory() as run:
        arguments = ["train", "--out", run, *data.arguments(), *_sets(settings)]
        trained = embedloom(arguments, OMP_NUM_THREADS="1")
        tested = embedloom(["eval", run, "--data", str(data.test)], OMP_NUM_THREADS="1")
    figures = {"cpu seconds": trained["cpu_seconds"]}
    for label in data.labels:
        validation, test = (own.get("labels", {}).get(label, own) for own in (trained, tested))
        figures[f"{label} validation {data.metric}"] = validation[data.metric]
        for name in data.metric, "calibration":
            if name in test:
                figures[f"{label} {name}"] = test[name]
    return figures


def measure_peers(data: DataSet) -> dict[str, list[float]]:
    """Each peer fits the first label once."""
    from benchmarks import boosting

    figures, label = {}, data.labels[0]
    for peer in boosting.PEERS:
        quality, seconds = boosting.measure(peer, data, label)
        figures |= {f"{peer} {label} {data.metric}": [quality], f"{peer} cpu seconds": [seconds]}
    return figures


def over_seeds(data: DataSet, seeds: int, settings: Sequence[str]) -> dict[str, list[float]]:
    figures = defaultdict(list)
    for seed in range(seeds):
        for name, value in measure(data, [f"seed={seed}", *settings]).items():
            figures[name].append(value)
    return figures


def report(title: str, figures: dict[str, list[float]], path: Path | None) -> None:
    print(f"{title}: median (range)")
    for name, values in figures.items():
        print(f"  {name:32}{spread(values, '.1f' if 'seconds' in name else '.4f')}", flush=True)
    results.record(path, title, figures, digits=4)


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def _sets(settings: Sequence[str]) -> list[str]:
    return [word for setting in settings for word in ("--set", setting)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", nargs="*", default=NAMES, help=", ".join(NAMES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peers", action="store_true", help="run CatBoost and LightGBM too")
    parser.add_argument("--set", action="append", default=[], dest="settings")
    results.add_option(parser)
    options = parser.parse_args()
    if unknown := set(options.data) - set(NAMES):
        parser.error(f"{min(unknown)} is none of {', '.join(NAMES)}")

    for name in options.data:
        with tempfile.TemporaryDirectory() as scratch:
            data = open_data_set(name, Path(scratch))
            if options.seeds:
                figures = over_seeds(data, options.seeds, options.settings)
                report(" ".join([name, *options.settings]), figures, options.json)
            if options.peers:
                report(f"{name} peers", measure_peers(data), options.json)


if __name__ == "__main__":
    main()
