"""What compiled attention gains over torch's operators, and one user's shared part over repeats.

    python -m benchmarks.attention [--history 50] [--user-columns 30] [--rounds 5]

Times are the CPU time of DIN on one thread, in its best round.
"""

import argparse
import dataclasses
import time
from collections.abc import Callable
from unittest import mock

import torch

from embedloom.data import Batch, Column, Schema
from embedloom.models import histories
from embedloom.ranking import RankingConfig
from embedloom.ranking.task import RankingTask
from embedloom.training.optimizers import Optimizers
from embedloom.training.settings import load_config

IDS, ROWS, CANDIDATES, CALLS = 10_000, 1024, 500, 10


def new_task(user_columns: int) -> tuple[RankingTask, Optimizers, Schema]:
    users = [Column(name=f"user{number}", kind="id") for number in range(user_columns)]
    seen = Column(name="seen", kind="list", table="item", candidate="item")
    columns = Column(name="y", kind="label"), Column(name="item", kind="id"), *users, seen
    schema, config = Schema(columns=columns), load_config(RankingConfig, [], ["model.name=din"])
    task = RankingTask(schema, config)
    return task, Optimizers(task.model, config), schema


def random_batch(schema: Schema, rows: int, history: int) -> Batch:
    ids = torch.randint(IDS, (rows, len(schema.id_features)))
    lists = {"seen": (torch.randint(IDS, (rows * history,)), torch.arange(rows) * history)}
    labels = (torch.rand(rows) < 0.25).float()
    return Batch(torch.empty(rows, 0), ids, lists, labels, names=schema.batch_names)


def compare(title: str, rounds: int, **ways: Callable[[], object]) -> None:
    best = dict.fromkeys(ways, float("inf"))
    for _ in range(rounds + 1):
        for name, way in ways.items():
            started = time.process_time()
            for _ in range(CALLS):
                way()
            best[name] = min(best[name], (time.process_time() - started) / CALLS)
    times = ", ".join(f"{name} {1e3 * seconds:.2f} ms" for name, seconds in best.items())
    slow, fast = best.values()
    print(f"{title}: {times}, {slow / fast:.1f}x")


def training(history: int, rounds: int) -> None:
    task, optimizers, schema = new_task(1)
    batch = random_batch(schema, ROWS, history)

    def step() -> None:
        task.loss(task.model, batch).backward()
        optimizers.step(0)

    in_torch = mock.patch.object(histories, "fused_dtype", return_value=None)(lambda _: step())
    compare(f"A step of {ROWS:,} rows", rounds, torch=in_torch, compiled=step)


def scoring(history: int, user_columns: int, rounds: int) -> None:
    task, _, schema = new_task(user_columns)
    user = random_batch(schema, 1, history)
    repeated = user.take(torch.zeros(CANDIDATES, dtype=torch.int64).numpy())
    repeated.id("item").random_(IDS)
    names = frozenset(task.model.features.names) - {"item"}
    shared = dataclasses.replace(repeated, shared=names)
    with torch.no_grad():
        task.model(repeated)  # to give the ids their rows
        model = task.model.eval()
        ways = {"repeated": lambda: model(repeated), "shared": lambda: model(shared)}
        compare(f"One user and {CANDIDATES} candidates", rounds, **ways)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--history", type=int, default=50)
    parser.add_argument("--user-columns", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    training(options.history, options.rounds)
    scoring(options.history, options.user_columns, options.rounds)


if __name__ == "__main__":
    main()
