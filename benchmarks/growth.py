"""Memory and time of a table that grows from empty, and whether patterned keys slow it down."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

import embedloom as el
from benchmarks.workload import resident_bytes, scatter

DIM, BATCH = 16, 200_000
PATTERNS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "random": scatter,
    "sequential": lambda numbers: numbers,
    "high bits only": lambda numbers: numbers << 37,
}


def grow(num_keys: int, pattern: Callable[[torch.Tensor], torch.Tensor]) -> float:
    """Seconds spent training on `num_keys` new keys."""
    table, gradient = el.Embedding(DIM, name="t"), torch.randn(BATCH, DIM)
    optimizer, seconds = el.optim.RowWiseAdagrad(table), 0.0
    for start in range(0, num_keys, BATCH):
        ids = pattern(torch.arange(start, start + BATCH))
        started = time.perf_counter()
        table(ids).backward(gradient)
        optimizer.step()
        seconds += time.perf_counter() - started
    assert table.num_keys == num_keys
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=50)
    num_keys = parser.parse_args().millions * 1_000_000
    grow(BATCH, scatter)
    before = resident_bytes()
    seconds = grow(num_keys, scatter)
    beyond = (resident_bytes("VmHWM") - before) / num_keys - 4 * (DIM + 1)
    print(f"{num_keys:,} keys in {seconds:.1f} s, peak {beyond:.1f} bytes per key beyond the rows")

    rounds = [{name: grow(num_keys // 5, p) for name, p in PATTERNS.items()} for _ in range(3)]
    for name in PATTERNS:
        ratio = statistics.median(times[name] / times["random"] for times in rounds)
        print(f"{num_keys // 5:,} keys, {name}: {ratio:.2f} times the time of random ones")


if __name__ == "__main__":
    main()
