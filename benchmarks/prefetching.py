"""What `el.prefetch` saves on the lookup benchmark's step, with and without a core to spare."""

import argparse
import itertools
from collections.abc import Iterable

import torch
from torch import Tensor

import embedloom as el
from benchmarks import results
from benchmarks.workload import (
    COLUMN_SIZES,
    COLUMNS,
    Step,
    ratios,
    scatter,
    spread,
    time_in_turns,
    zipf_rows,
)

DIM, ROUNDS = 16, 11
STEPS_PER_ROUND = {256: 100, 4096: 16, 8192: 10}
"""By the rows of a batch."""


def trainer(batches: list[Tensor], ahead: bool) -> Step:
    model = torch.nn.ModuleDict({"tables": el.EmbeddingCollection(COLUMNS, DIM)})
    optimizer, gradient = el.optim.RowWiseAdagrad(model), torch.randn(*batches[0].shape, DIM)
    loader: Iterable[Tensor] = batches
    if ahead:
        loader = el.prefetch(batches, model, ids=lambda batch: {"tables": batch})
    stream = iter(loader)

    def step(_: int) -> None:
        model["tables"](next(stream)).backward(gradient)
        optimizer.step()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    results.add_option(parser)
    options, cores = parser.parse_args(), torch.get_num_threads()
    for rows, per_round in STEPS_PER_ROUND.items():
        drawn = itertools.islice(zipf_rows(COLUMN_SIZES, rows), (ROUNDS + 1) * per_round)
        batches = [scatter(batch) for batch in drawn]
        for threads in cores, max(cores - 1, 1):
            torch.set_num_threads(threads)
            steps = {"plain, ms": trainer(batches, False), "prefetched, ms": trainer(batches, True)}
            figures = time_in_turns(steps, ROUNDS, per_round)
            figures["speed"] = ratios(*figures.values())
            title = f"prefetch, {rows} rows, threads on {threads} of {cores} cores"
            print(f"{title}:", "; ".join(f"{name} {spread(v)}" for name, v in figures.items()))
            results.record(options.json, title, figures)


if __name__ == "__main__":
    main()
