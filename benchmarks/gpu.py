"""DynamicEmb's published benchmark: lookup, backward and update on one GPU.

python -m benchmarks.gpu [--profile]
"""

import argparse
import statistics
from collections.abc import Callable

import torch
from torch import Tensor

import embedloom as el
from benchmarks.workload import Step, ratios, scatter, spread, time_in_turns
from embedloom.kernels import checked_device

TABLES, ROWS, ALPHA = 10, (1 << 24) // 10, 1.05
PUBLISHED = {"SGD": (1.92, 0.96), "Adam": (2.19, 1.35)}
"""Milliseconds of DynamicEmb and of TorchRec on an H100, as NVIDIA reports them."""


def power_law(steps: int, ids: int, device: torch.device) -> Tensor:
    """`[steps, ids, TABLES]` row numbers, by the inverse of the distribution's integral."""
    torch.manual_seed(0)
    uniform, power = torch.rand(steps, ids, TABLES, dtype=torch.float64), 1 - ALPHA
    rows = ((1 + uniform * (ROWS**power - 1)) ** (1 / power)).long().clamp(max=ROWS) - 1
    return rows.to(device)


def ours(rule: str, batches: Tensor, gradient: Tensor) -> Step:
    """It starts empty, and gets ids from all over the int64 range."""
    names, ids = [f"t{number}" for number in range(TABLES)], scatter(batches)
    tables = el.EmbeddingCollection(names, gradient.shape[-1], device=batches.device)
    optimizer = getattr(el.optim, rule)(tables, lr=0.1)

    def step(batch: int) -> None:
        tables(ids[batch]).backward(gradient)
        optimizer.step()

    return step


def sparse_embedding(rule: str, batches: Tensor, gradient: Tensor) -> Step:
    """At its best: all tables in one, so that a step is one call."""
    device = batches.device
    table = torch.nn.Embedding(TABLES * ROWS, gradient.shape[-1], sparse=True, device=device)
    rows = batches + ROWS * torch.arange(TABLES, device=device)
    kind = torch.optim.SGD if rule == "SGD" else torch.optim.SparseAdam
    optimizer = kind(table.parameters(), lr=0.1)

    def step(batch: int) -> None:
        table(rows[batch]).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    return step


def output_copy(rule: str, batches: Tensor, gradient: Tensor) -> Step:
    target = torch.empty_like(gradient)
    return lambda batch: target.copy_(gradient)


def waited_for(step: Step, per_round: int, wait: Callable[[], None]) -> Step:
    """Steps overlap as they do in training, and a round ends when the GPU has finished it."""

    def run(batch: int) -> None:
        step(batch)
        if (batch + 1) % per_round == 0:
            wait()

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--ids", type=int, default=104_857, help="per table and step")
    parser.add_argument("--dim", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=20, help="per round")
    parser.add_argument("--profile", action="store_true", help="also list our kernels' times")
    given = parser.parse_args()
    try:
        device = checked_device(given.device)
    except el.InputError as error:
        parser.exit(2, f"{error}\n")
    gpus = torch.get_device_module(device)
    batches = power_law((given.rounds + 1) * given.steps, given.ids, device)
    gradient = torch.randn(given.ids, TABLES, given.dim, device=device) / 1000
    distinct = sum(len(column.unique()) for column in batches[0].t())
    print(f"{batches[0].numel():,} ids per step, {distinct:,} distinct, dim {given.dim}")
    print(f"torch {torch.__version__}, {'CPU' if batches.is_cpu else gpus.get_device_name(device)}")

    contenders = {"Embedloom": ours, "nn.Embedding": sparse_embedding, "output copy": output_copy}
    for rule, (dynamic, fixed) in PUBLISHED.items():
        steps = {
            name: waited_for(make(rule, batches, gradient), given.steps, gpus.synchronize)
            for name, make in contenders.items()
        }
        times = time_in_turns(steps, given.rounds, given.steps)
        print(f"\n{rule}: ms per step, median (range); and over Embedloom's")
        for name, values in times.items():
            ratio = statistics.median(ratios(values, times["Embedloom"]))
            print(f"  {name:14}{spread(values):26}{ratio:.2f}x")
        print(f"  Published for an H100, not measured here: DynamicEmb {dynamic}, TorchRec {fixed}")
        if given.profile:
            with torch.profiler.profile() as profile:
                for batch in range(given.steps):
                    steps["Embedloom"](batch)
            print(profile.key_averages().table(sort_by="self_device_time_total", row_limit=25))
        del steps


if __name__ == "__main__":
    main()
