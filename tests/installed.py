"""`python -I tests/installed.py FOLDER`: uses an Embedloom that is installed on its own."""

import importlib
import json
import os
import pkgutil
import random
import subprocess
import sys
from pathlib import Path

import embedloom


def command(line):
    words = [Path(sys.executable).with_name("embedloom"), *line.split()]
    done = subprocess.run(words, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    print(f"embedloom {line}\n  {done.stdout}", end="")
    return json.loads(done.stdout) if "--json" in line else None


def import_every_module():
    assert Path(embedloom.__file__).is_relative_to(sys.prefix)
    for module in pkgutil.walk_packages(embedloom.__path__, "embedloom."):
        try:
            importlib.import_module(module.name)
        except ModuleNotFoundError as error:
            # Triton comes with CUDA builds of torch, and the others with the extras.
            if error.name not in ("triton", "boto3", "prometheus_client"):
                raise


def run_the_demo():
    assert command("demo --json")["auc"] > 0.75


def run_a_recipe():
    with Path("criteo.tsv").open("w") as file:
        for row in range(500):
            ids = (f"{random.getrandbits(32):08x}" for _ in range(26))
            print(row % 2, *random.choices(range(99), k=13), *ids, sep="\t", file=file)
    command("init --recipe recsdk-dlrm")
    result = command("train --config embedloom.toml --train criteo.tsv --out clicks --json")
    assert result["steps"] == 4  # The last is on the held-out rows.


def fit_a_tree():
    with Path("histories.txt").open("w") as file:
        for user in range(300):
            print(user, *((user + event) % 100 for event in range(12)), file=file)
    result = command("tree fit --data histories.txt --out tree --set train.steps=30 --json")
    assert result["hit_rate"]["10"] > 0.5


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    random.seed(0)
    run_the_demo()
    run_a_recipe()
    fit_a_tree()
    import_every_module()
