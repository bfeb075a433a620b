"""How long a user waits: for `--help`, and from having imported torch to the end of the first step.

Each figure comes from a new process. The command trains DLRM on the Criteo sample in
EMBEDLOOM_TEST_DATA, so its wait includes finding the columns and filling the shuffle window.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import results
from benchmarks.quality import data_folder
from benchmarks.workload import spread

# It prints the time once so many optimizers have stepped, and leaves.
STOPWATCH = """
import os, sys, time, torch
from torch.optim.optimizer import register_optimizer_step_post_hook

def stepped(*_):
    steps.append(time.perf_counter() - start)
    if len(steps) == {optimizers}:
        print(steps[-1], flush=True)
        os._exit(0)

steps, start = [], time.perf_counter()
register_optimizer_step_post_hook(stepped)
"""
LIBRARY = """
import embedloom as el

model = torch.nn.Sequential(el.Embedding(16, name="item"), torch.nn.Linear(16, 1))
sparse = el.optim.Adagrad(model)
model(torch.arange(256)).sum().backward()
sparse.step()
"""
WITH_DENSE = LIBRARY + "torch.optim.Adam(model.parameters()).step()"
COMMAND = """
from embedloom.cli import main

files = ["--train", sys.argv[1], "--eval", sys.argv[1], "--out", sys.argv[2]]
main(["train", *files, "--set", "model.name=dlrm"])
"""


def help_seconds() -> float:
    start = time.perf_counter()
    subprocess.check_output([Path(sys.executable).with_name("embedloom"), "--help"])
    return time.perf_counter() - start


def first_step(program: str, optimizers: int, *, cached: bool = True) -> float:
    with tempfile.TemporaryDirectory() as folder:
        source = STOPWATCH.format(optimizers=optimizers) + program
        ended = subprocess.run(
            [sys.executable, "-c", source, data_folder() / "criteo/train.tsv.gz", f"{folder}/run"],
            env=os.environ | ({} if cached else {"NUMBA_CACHE_DIR": f"{folder}/kernels"}),
            capture_output=True,
            text=True,
        )
    if ended.returncode:
        sys.exit(ended.stderr)
    return float(ended.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--first-runs", type=int, default=3, help="rounds with no kernel cached")
    results.add_option(parser)
    options = parser.parse_args()
    cached = {
        "--help": help_seconds,
        "library": lambda: first_step(LIBRARY, 1),
        "library with torch.optim": lambda: first_step(WITH_DENSE, 2),
        "command": lambda: first_step(COMMAND, 2),
    }
    times = {name: [wait() for _ in range(options.rounds + 1)][1:] for name, wait in cached.items()}
    for name, program, optimizers in ("library", LIBRARY, 1), ("command", COMMAND, 2):
        if waits := [
            first_step(program, optimizers, cached=False) for _ in range(options.first_runs)
        ]:
            times[f"{name}, first run"] = waits
    for name, waits in times.items():
        print(f"{name}: {spread(waits)} s")
    results.record(options.json, "start-up, s", times)


if __name__ == "__main__":
    main()
