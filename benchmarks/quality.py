"""What `embedloom train` reaches with default settings, and how long the whole command takes.

    python -m benchmarks.quality [criteo|criteo-split|movietweetings] [--seeds 3] [--set KEY=VALUE]

Choose defaults on `criteo-split`, which holds out the last 20% of the training file and never opens
the test file. The data is found through EMBEDLOOM_TEST_DATA.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

DATA_SETS = {
    "criteo": ["--train", "criteo/train.tsv.gz", "--eval", "criteo/test.tsv.gz"],
    "criteo-split": ["--train", "criteo/train.tsv.gz"],
    "movietweetings": ["--train", "movietweetings/liked.csv.gz", "--set", "data.label=liked"],
}


def data_folder() -> Path:
    folder = os.environ.get("EMBEDLOOM_TEST_DATA") or sys.exit("Set EMBEDLOOM_TEST_DATA")
    return Path(folder).resolve()


def train(
    arguments: list[str], settings: Sequence[str], **environment: str
) -> tuple[dict, list[dict]]:
    """Run the command in the data's folder. Gives its result and the lines of its metrics.jsonl."""
    with tempfile.TemporaryDirectory() as run:
        command = [sys.executable, "-m", "embedloom", "train", "--json", "--out", run, *arguments]
        command += [word for setting in settings for word in ("--set", setting)]
        started = time.perf_counter()
        done = subprocess.run(
            command, cwd=data_folder(), env=os.environ | environment, capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(done.stderr)
        result = json.loads(done.stdout) | {"seconds": time.perf_counter() - started}
        return result, list(map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()))


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", nargs="?", choices=DATA_SETS, default="criteo")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], dest="settings")
    options = parser.parse_args()

    results = [
        train(DATA_SETS[options.data], [f"seed={seed}", *options.settings])[0]
        for seed in range(options.seeds)
    ]
    print(f"{options.data}: median (range) over {options.seeds} seeds, then the default seed")
    forms = {"auc": ".4f", "logloss": ".4f", "seconds": ".1f", "rows_per_second": ",.0f"}
    for name, form in forms.items():
        values = [result[name] for result in results]
        print(f"  {name:16}{spread(values, form):32}{values[0]:{form}}")


if __name__ == "__main__":
    main()
