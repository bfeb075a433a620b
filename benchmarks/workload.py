"""The ids that the table benchmarks share, and how they are timed."""

import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

# The distinct values in each id column of Criteo's Kaggle log, capped at a million.
_KAGGLE = """1460 583 10131227 2202608 305 24 12517 633 3 93145 5683 8351593 3194 27 14992 5461306
10 5652 2173 4 7046547 18 15 286181 105 142572"""
COLUMN_SIZES = [min(int(size), 1_000_000) for size in _KAGGLE.split()]
COLUMNS = [f"c{number}" for number in range(len(COLUMN_SIZES))]

Step = Callable[[int], object]
"""Works on the batch with the given number."""


def zipf_rows(sizes: list[int], rows: int, seed: int = 0) -> Iterator[torch.Tensor]:
    """Endless `[rows, columns]` batches of row numbers: Zipf 1.05, with the hot rows anywhere."""
    rng = np.random.default_rng(seed)
    curves = [np.cumsum(np.arange(1, size + 1) ** -1.05) for size in sizes]
    shuffles = [rng.permutation(size) for size in sizes]
    while True:
        ranks = (curve.searchsorted(rng.random(rows) * curve[-1]) for curve in curves)
        columns = [shuffle[rank] for shuffle, rank in zip(shuffles, ranks, strict=True)]
        yield torch.from_numpy(np.stack(columns, axis=1))


def scatter(rows: torch.Tensor) -> torch.Tensor:
    """A distinct raw id for each row number, from all over the int64 range."""
    mixed = (rows + 1) * 0x2545F4914F6CDD1D
    return (mixed ^ ((mixed >> 32) & 0xFFFFFFFF)) * 0x5851F42D4C957F2D


def time_in_turns(steps: dict[str, Step], rounds: int, per_round: int) -> dict[str, list[float]]:
    """Mean milliseconds per step in each round. Contenders take turns, so drift hits all alike.

    Each is called with the batch numbers from 0 up, and its first round is not counted.
    """
    times: dict[str, list[float]] = {name: [] for name in steps}
    for turn in range(rounds + 1):
        for name, step in steps.items():
            start = time.perf_counter()
            for batch in range(turn * per_round, (turn + 1) * per_round):
                step(batch)
            times[name].append(1e3 * (time.perf_counter() - start) / per_round)
    return {name: values[1:] for name, values in times.items()}


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f}-{max(values):.2f})"


def ratios(numerators: list[float], denominators: list[float]) -> list[float]:
    return [a / b for a, b in zip(numerators, denominators, strict=True)]


def resident_bytes(field: str = "VmRSS") -> int:
    """This process's memory now, or with `VmHWM` at its peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))
