"""Forward, backward and a row-wise Adagrad step through the public API, against fixed tables.

Embedloom gets raw ids, and is timed twice: growing from empty, and holding every key already, as
the peers do.
"""

import argparse
import functools
import itertools
import logging
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import embedloom as el
from benchmarks import results, table_peers, workload
from benchmarks.workload import COLUMN_SIZES, COLUMNS, Step, ratios, scatter, spread

ROUNDS = 5


@dataclass(frozen=True)
class Case:
    peer: Callable[[list[Tensor], Tensor], dict[str, Step]]
    dims: tuple[int, ...] = 16, 64, 128
    rows: int = 8192
    ids_per_bag: int = 1
    steps_per_round: int = 8
    trains: bool = True


CASES = {
    "fbgemm": Case(table_peers.fbgemm),
    "small": Case(table_peers.fbgemm, rows=256, steps_per_round=60),
    "pooled": Case(table_peers.fbgemm, ids_per_bag=20, steps_per_round=1),
    "torchrec": Case(table_peers.managed_collisions),
    "read-only": Case(table_peers.functional_embedding, dims=(64,), trains=False),
    "torch": Case(table_peers.sparse_embedding, dims=(64,)),
}


class Contender:
    def __init__(self, dim: int, filled: bool) -> None:
        self.tables = el.EmbeddingCollection(COLUMNS, dim)
        self.optimizer = el.optim.RowWiseAdagrad(self.tables, lr=0.01)
        for name, size in zip(COLUMNS, COLUMN_SIZES, strict=True) if filled else ():
            for rows in torch.arange(size).split(1 << 16):
                self.tables({name: scatter(rows)})

    def step(self, case: Case, batches: list[Tensor], gradient: Tensor) -> Step:
        inputs = [_as_input(scatter(batch)) for batch in batches]
        if not case.trains:
            return lambda number: self.tables(inputs[number], read_only=True)

        def matrix_step(number: int) -> None:
            self.tables(inputs[number]).backward(gradient)
            self.optimizer.step()

        def pooled_step(number: int) -> None:
            torch.autograd.backward(list(self.tables(inputs[number]).values()), by_column)
            self.optimizer.step()

        by_column = gradient.unbind(1)
        return matrix_step if case.ids_per_bag == 1 else pooled_step


def _as_input(ids: Tensor) -> Any:
    rows, _, ids_per_bag = ids.shape
    if ids_per_bag == 1:
        return ids[..., 0].contiguous()
    offsets = torch.arange(rows) * ids_per_bag
    return {
        name: (ids[:, place].contiguous().view(-1), offsets) for place, name in enumerate(COLUMNS)
    }


@functools.cache
def _batches(rows: int, ids_per_bag: int, count: int) -> list[Tensor]:
    stream = workload.zipf_rows(COLUMN_SIZES, rows * ids_per_bag)
    shaped = (batch.view(rows, ids_per_bag, -1).transpose(1, 2) for batch in stream)
    return list(itertools.islice(shaped, count))


def compare(title: str, case: Case, dim: int, filled: Contender) -> dict[str, list[float]]:
    """Print the times, and return them with the ratios of the peer's to ours."""
    batches = _batches(case.rows, case.ids_per_bag, (ROUNDS + 1) * case.steps_per_round)
    gradient = torch.randn(case.rows, len(COLUMNS), dim)
    ours = {"filled": filled} | ({"growing": Contender(dim, filled=False)} if case.trains else {})
    steps = {kind: contender.step(case, batches, gradient) for kind, contender in ours.items()}
    peers = case.peer(batches, gradient)
    # Any table must write an output of this size, and in training read as large a gradient.
    output = torch.empty_like(gradient)
    steps["copy"] = lambda _: output.copy_(gradient)
    times = workload.time_in_turns(steps | peers, ROUNDS, case.steps_per_round)

    best = min(peers, key=lambda name: statistics.median(times[name]))
    figures = {"peer, ms": times[best], "copy, ms": times["copy"]}
    print(f"{title}: peer ({best}) {spread(times[best])} ms, one copy {spread(times['copy'])} ms")
    for kind in ours:
        figures |= {f"{kind}, ms": times[kind], kind: ratios(times[best], times[kind])}
        print(f"  {kind}: {spread(times[kind])} ms, ratio {spread(figures[kind])}", flush=True)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--dims", type=int, nargs="+", help="in place of each case's own")
    parser.add_argument("--tuned-allocator", action="store_true", help="spare peers page faults")
    results.add_option(parser)
    options = parser.parse_args()
    if options.tuned_allocator:
        table_peers.tune_allocator()
    logging.disable(logging.WARNING)
    torch.sparse.check_sparse_tensor_invariants.disable()
    allocator = "tuned" if options.tuned_allocator else "as installed"
    dims = {name: options.dims or CASES[name].dims for name in options.cases}
    for dim in sorted(set(itertools.chain(*dims.values()))):
        filled = Contender(dim, filled=True)
        for name in (name for name in dims if dim in dims[name]):
            title = f"{name}, dim {dim}, {allocator}"
            results.record(options.json, title, compare(title, CASES[name], dim, filled))


if __name__ == "__main__":
    main()
