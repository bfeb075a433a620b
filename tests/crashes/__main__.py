"""`make crashes`: every kill, race and damaged file, with their counts."""

import argparse
import collections
import sys
import tempfile
import time
from pathlib import Path

import torch

from tests.crashes.harness import Harness
from tests.crashes.scenarios import RACES, READERS, STARTS, WRITERS

FEWEST_KILLS = 1000


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.crashes", description=__doc__)
    parser.add_argument("names", nargs="*", help="only trials whose title has one of these in it")
    parser.add_argument("--sample", type=int, help="only so many cases of each")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    counts, num_faults = collections.Counter(), 0
    with tempfile.TemporaryDirectory() as root:
        harness = Harness(Path(root), STARTS)
        for kind, trial, scenarios in [
            ("kills", harness.kill, WRITERS),
            ("races", harness.race, RACES),
            ("damaged files", harness.damage, READERS),
        ]:
            for name, scenario in scenarios.items():
                title, started = f"{kind}: {name}", time.monotonic()
                if options.names and not any(part in title for part in options.names):
                    continue
                try:
                    count, faults = trial(scenario, options.sample, options.seed)
                except AssertionError as error:
                    count, faults = 0, [f"cannot run it: {error}"]
                seconds = time.monotonic() - started
                print(
                    f"{title:45}{count:5} tried {len(faults):4} faults {seconds:5.0f} s", flush=True
                )
                for fault in faults:
                    print(f"    {fault}", flush=True)
                counts[kind] += count
                num_faults += len(faults)
    print(", ".join(f"{count} {kind}" for kind, count in counts.items()), f"- {num_faults} faults")
    if not (options.names or options.sample) and counts["kills"] < FEWEST_KILLS:
        sys.exit(f"that is fewer than {FEWEST_KILLS} kills")
    sys.exit(1 if num_faults else 0)


if __name__ == "__main__":
    main()
