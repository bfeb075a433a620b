"""Lookup and update among 50 million keys, against the same among 5 million."""

import argparse
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import embedloom as el
from benchmarks import results
from benchmarks.workload import Step, ratios, scatter, spread, time_in_turns, zipf_rows

IDS_PER_STEP, ROUNDS, PER_ROUND = 8192 * 26, 5, 8
SIZES = {"5 million": 5_000_000, "50 million": 50_000_000}
DRAWS: dict[str, Callable[[int], Iterator[Tensor]]] = {
    "Zipf": lambda size: zipf_rows([size], IDS_PER_STEP),
    "uniform": lambda size: (torch.randint(size, (IDS_PER_STEP,)) for _ in itertools.count()),
}


def trainer(num_keys: int, dim: int) -> Callable[[Iterator[Tensor]], Step]:
    """Fill a table, and return what makes its step for a stream of batches."""
    table, gradient = el.Embedding(dim, name="t"), torch.randn(IDS_PER_STEP, dim)
    optimizer = el.optim.RowWiseAdagrad(table, lr=0.01)
    for start in range(0, num_keys, 200_000):
        table(scatter(torch.arange(start, start + 200_000)))

    def step_for(stream: Iterator[Tensor]) -> Step:
        ids = [scatter(next(stream).view(-1)) for _ in range((ROUNDS + 1) * PER_ROUND)]

        def step(number: int) -> None:
            table(ids[number]).backward(gradient)
            optimizer.step()

        return step

    return step_for


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dim", type=int, default=16, help="at 16, the tables take 6 GB")
    results.add_option(parser)
    options = parser.parse_args()
    trainers = {name: trainer(size, options.dim) for name, size in SIZES.items()}
    for kind, draw in DRAWS.items():
        steps = {name: trainers[name](draw(size)) for name, size in SIZES.items()}
        times = time_in_turns(steps, ROUNDS, PER_ROUND)
        figures = {f"{name}, ms": values for name, values in times.items()}
        figures["ratio"] = ratios(times["50 million"], times["5 million"])
        print(f"{kind}:", "; ".join(f"{name} {spread(v)}" for name, v in figures.items()))
        results.record(options.json, f"scale, dim {options.dim}, {kind}", figures)


if __name__ == "__main__":
    main()
