"""What a table's limits achieve and cost: an endless stream, admission and eviction, the disk."""

import argparse
import ctypes
import gc
import itertools
import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import embedloom as el
from benchmarks.workload import (
    COLUMN_SIZES,
    COLUMNS,
    ratios,
    resident_bytes,
    scatter,
    spread,
    time_in_turns,
    zipf_rows,
)

IDS_PER_STEP, MB = 8192 * 26, 1e6


def trainer(module: Any, gradient: torch.Tensor) -> Callable[[torch.Tensor], None]:
    optimizer = el.optim.RowWiseAdagrad(module, lr=0.01)

    def step(ids: torch.Tensor) -> None:
        module(ids).backward(gradient)
        optimizer.step()

    return step


def stream() -> None:
    """200 million ids, nine in ten never seen before, through 5 million rows of dim 16."""
    table = el.Embedding(16, name="t", max_keys=5_000_000)
    step, regulars = trainer(table, torch.randn(200_000, 16)), zipf_rows([1_000_000], 20_000)
    tenths = []
    for tenth in range(10):
        seconds = memory = 0.0
        for number in range(100 * tenth, 100 * (tenth + 1)):
            fresh = torch.arange(180_000) + 180_000 * number + 1_000_000
            ids = scatter(torch.cat([fresh, next(regulars)[:, 0]]))
            started = time.perf_counter()
            step(ids)
            seconds += time.perf_counter() - started
            memory = max(memory, resident_bytes() / MB)
        tenths.append((10 * seconds, memory))
    for what, values in zip(("ms per step", "MB"), zip(*tenths[5:], strict=True), strict=True):
        drift = max(abs(value / statistics.mean(values) - 1) for value in values)
        listed = ", ".join(f"{value:.1f}" for value in values)
        print(f"stream, last five tenths, {what}: {listed}; within {drift:.1%} of their mean")


def cost() -> None:
    """The lookup benchmark's workload, once every large table is full and evicts in each step."""
    warm_up, rounds, per_round = 60, 9, 12
    rows = itertools.islice(zipf_rows(COLUMN_SIZES, 8192), warm_up + (rounds + 1) * per_round)
    batches = [scatter(batch) for batch in rows]
    limits = {"admit_after": 2, "max_keys": 15_000, "max_waiting": 60_000}
    for dim in 16, 64, 128:
        gradient = torch.randn(8192, len(COLUMNS), dim)
        modules = {
            "free": el.EmbeddingCollection(COLUMNS, dim),
            "limited": el.EmbeddingCollection(COLUMNS, dim, **limits),
        }
        steps = {name: trainer(module, gradient) for name, module in modules.items()}
        for step, ids in itertools.product(steps.values(), batches[:warm_up]):
            step(ids)
        turns = {name: lambda n, s=step: s(batches[warm_up + n]) for name, step in steps.items()}
        times = time_in_turns(turns, rounds, per_round)
        evicted = sum(table.stats.evicted for table in modules["limited"].tables.values())
        print(
            f"dim {dim:3}: no limit {spread(times['free'])} ms, admission and eviction "
            f"{spread(times['limited'])} ms, {evicted:,} keys evicted, "
            f"ratio {spread(ratios(times['limited'], times['free']))}"
        )


def cached_bytes(file: int) -> int:
    with mmap.mmap(file, 0) as mapping:
        pages = np.zeros(-(-len(mapping) // mmap.PAGESIZE), np.uint8)
        start = ctypes.c_void_p(np.frombuffer(mapping, np.uint8).ctypes.data)
        ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapping)), pages.ctypes)
    return int((pages & 1).sum()) * mmap.PAGESIZE


def disk() -> None:
    """8 million rows of dim 64 under a budget of a quarter of them, in the system's temp folder."""
    num_keys, dim, warm_up, rounds, per_round = 8_000_000, 64, 100, 5, 8
    budget, gradient = num_keys * 4 * (dim + 1) // 4, torch.randn(IDS_PER_STEP, dim)
    rows = itertools.islice(zipf_rows([num_keys], IDS_PER_STEP), warm_up + 7 * per_round)
    batches = [scatter(batch[:, 0]) for batch in rows]

    def filled(**options: Any) -> tuple[el.Embedding, Callable[[int], None]]:
        table = el.Embedding(dim, name="t", **options)
        step = trainer(table, gradient)
        for start in range(0, num_keys, 200_000):
            table(scatter(torch.arange(start, start + 200_000)))
        for ids in batches[:warm_up]:
            step(ids)
        return table, lambda number: step(batches[warm_up + number])

    # Compiled kernels and a step's own buffers are not the table's memory.
    place = {"disk_folder": tempfile.gettempdir(), "memory_budget": budget}
    for ids in torch.arange(IDS_PER_STEP), batches[0]:
        trainer(el.Embedding(dim, name="t", **place), gradient)(ids)
    gc.collect()
    before = resident_bytes()
    table, on_disk = filled(**place)
    index = table.table.store.index_bytes
    print(
        f"disk: {(resident_bytes('VmHWM') - before) / MB:.0f} MB at the peak, for a budget of "
        f"{budget / MB:.0f} MB and an index of {index / MB:.0f} MB"
    )
    _, in_memory = filled()
    times = time_in_turns({"disk": on_disk, "memory": in_memory}, rounds, per_round)
    file = table.table.store.backing.fileno()
    print(
        f"disk: {spread(times['disk'])} ms, memory {spread(times['memory'])} ms, speed "
        f"{spread(ratios(times['memory'], times['disk']))}; the page cache held "
        f"{cached_bytes(file) / MB:.0f} of the file's {table.table.disk_bytes / MB:.0f} MB"
    )
    cold = []
    for number in range(6 * per_round, 7 * per_round):
        os.fsync(file)
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
        started = time.perf_counter()
        on_disk(number)
        cold.append(1e3 * (time.perf_counter() - started))
    print(f"disk, with the page cache emptied before each step: {spread(cold)} ms")


if __name__ == "__main__":
    parts = {"disk": disk, "stream": stream, "cost": cost}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    if only := parser.parse_args().only:
        parts[only]()
    else:
        for part in parts:  # Apart, so that none counts the memory that another has left.
            subprocess.run([sys.executable, "-m", "benchmarks.limits", "--only", part], check=True)
