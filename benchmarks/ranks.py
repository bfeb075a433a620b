"""What more ranks gain, what `deterministic` costs, and how many bytes travel in a step.

    python -m benchmarks.ranks speed [--rounds 3] [--small --steps 40]
    python -m benchmarks.ranks traffic [--ranks 2]

The model is the dim-128 DLRM of recipes/recsdk-dlrm.toml, on the Criteo sample, through the
command. `traffic` reads the loopback interface's counters, so nothing else should be using it.
"""

import argparse
import itertools
import statistics
import sys
from pathlib import Path

import torch

from benchmarks.quality import data_folder, spread, train
from benchmarks.workload import ratios
from embedloom.data import Dataset, infer_schema
from embedloom.ranking import RankingConfig
from embedloom.ranking.task import build_model
from embedloom.tables import owners_of
from embedloom.training.settings import load_config

RECIPE = Path(__file__).resolve().parents[1] / "recipes/recsdk-dlrm.toml"
TRAIN = "criteo/train.tsv.gz"
WARM_UP_STEPS = 2


def run(ranks: int, steps: int, *settings: str, recipe: bool = True) -> list[dict]:
    """The `train` record of each step, with one thread for each rank."""
    arguments = ["--train", TRAIN, "--eval", "criteo/test.tsv.gz", f"--ranks={ranks}"]
    arguments += ["--config", str(RECIPE)] if recipe else ["--set", "model.name=dlrm"]
    settings = (f"train.steps={steps}", "train.log_every=1", "eval.batches=1", *settings)
    _, lines = train(arguments, settings, OMP_NUM_THREADS="1")
    return [line for line in lines if line["kind"] == "train"]


def speed(rounds: int, steps: int, recipe: bool) -> None:
    setups = {
        "1 rank": (1, False),
        "2 ranks": (2, False),
        "2 ranks, deterministic": (2, True),
    }
    rates: dict[str, list[float]] = {name: [] for name in setups}
    for _, (name, (ranks, exact)) in itertools.product(range(rounds), setups.items()):
        lines = run(ranks, WARM_UP_STEPS + steps, f"deterministic={exact}", recipe=recipe)
        timed = [line["rows_per_second"] for line in lines[WARM_UP_STEPS:]]
        rates[name].append(statistics.harmonic_mean(timed))
        print(f"{name}: {rates[name][-1]:,.0f}", file=sys.stderr)
    print(f"Rows per second, and over one rank's in the same round: median (range) of {rounds}")
    for name, values in rates.items():
        gains = ratios(values, rates["1 rank"])
        print(f"  {name:26}{spread(values, ',.0f'):28}{spread(gains, '.2f')}")


def bytes_per_rank(ranks: int, remote_keys: float, dim: int, weights: int) -> dict[str, float]:
    """The formula of docs/ranks.md, for one table."""
    return {
        "tables": remote_keys * (8 * dim + 28),
        "dense": 8 * weights * (ranks - 1) / ranks,
        "headers": (ranks - 1) * (24 * (1 + 1) + 16),
    }


def loopback_bytes() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[0]) for line in lines if line.split()[0] == "lo:")


def traffic(ranks: int, steps: int) -> None:
    config, path = load_config(RankingConfig, [RECIPE]), str(data_folder() / TRAIN)
    schema = infer_schema(path, config.data)
    weights = sum(weight.numel() for weight in build_model(schema, config).parameters())
    data = Dataset(path, schema, config.data)
    with data.batches(config.train.batch_size, training=True) as batches:
        timed = list(itertools.islice(batches, WARM_UP_STEPS, WARM_UP_STEPS + steps))

    def show(title: str, ranks: int, remote_keys: float) -> float:
        terms = bytes_per_rank(ranks, remote_keys, config.tables.dim, weights)
        parts = " + ".join(f"{name} {size:,.0f}" for name, size in terms.items())
        print(f"{title}, {remote_keys:,.0f} remote keys: {parts} = {sum(terms.values()):,.0f}")
        return sum(terms.values())

    print(f"Bytes that a rank sends in a step, with {weights:,} dense weights")
    remote = [
        int((owners_of(share.unique(), ranks) != rank).sum())
        for batch in timed
        for rank, share in enumerate(torch.tensor_split(batch.ids, ranks))
    ]
    expected = show(f"Formula for {ranks} ranks", ranks, statistics.mean(remote))

    # Starting, evaluating and saving cost a long run what they cost a short one.
    counters = [loopback_bytes()]
    for length in (WARM_UP_STEPS, WARM_UP_STEPS + steps):
        run(ranks, length)
        counters.append(loopback_bytes())
    measured = (counters[2] - 2 * counters[1] + counters[0]) / steps / ranks
    print(f"Measured, with TCP's headers: {measured:,.0f} ({measured / expected - 1:+.2%})")

    distinct = statistics.mean(len(batch.ids.unique()) for batch in timed)
    show(f"Prediction for 64 ranks of {len(timed[0]):,} rows each", 64, distinct * 63 / 64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", nargs="?", choices=["speed", "traffic"], default="speed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--small", action="store_true", help="speed: take a small DLRM")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=4, help="measured, after two that are not")
    options = parser.parse_args()
    if options.what == "speed":
        speed(options.rounds, options.steps, recipe=not options.small)
    else:
        traffic(options.ranks, options.steps)


if __name__ == "__main__":
    main()
