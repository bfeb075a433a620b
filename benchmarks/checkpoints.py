"""Saving and loading a table, against plainly writing and reading as many bytes.

    python -m benchmarks.checkpoints [--gigabytes 2] [--dim 64] [--repeats 3] [--folder DIR]

The plain write and read go through one reused buffer, at the better of two sizes, so they touch no
new memory. A load verifies every file and fills a table that starts empty. Reads are timed with
the files dropped from the page cache (cold), and again with them in it (warm). Linux only.
"""

import argparse
import gc
import os
import re
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

import embedloom as el

BUFFER_SIZES = 1 << 19, 8 << 20


def filled_table(num_keys: int, dim: int) -> el.Embedding:
    table = el.Embedding(dim=dim, name="item")
    random = np.random.default_rng(0)
    rows = torch.randn(1 << 16, dim)
    for start in range(0, num_keys, len(rows)):
        keys = random.integers(-(2**63), 2**63, min(len(rows), num_keys - start))
        table.assign(torch.from_numpy(keys), rows[: len(keys)])
    return table


def plain_write(path: Path, size: int, buffer: memoryview) -> None:
    with path.open("wb", buffering=0) as stream:
        while size:
            size -= stream.write(buffer[:size])
        os.fsync(stream.fileno())


def plain_read(path: Path, buffer: memoryview) -> None:
    with path.open("rb", buffering=0) as stream:
        while stream.readinto(buffer):
            pass


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def drop_from_cache(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def memory(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def seconds(function, *args) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


class Trial:
    def __init__(self, table: el.Embedding, dim: int, folder: Path) -> None:
        self.table, self.dim = table, dim
        self.checkpoint, self.plain = folder / "checkpoint", folder / "plain"
        self.buffers = [memoryview(bytearray(os.urandom(size))) for size in BUFFER_SIZES]
        self.times = defaultdict(list)  # (ours, plain) for each repeat
        self.extra_memory = defaultdict(list)

    def save(self) -> None:
        self.remove_files()
        ours = self.watched("save", el.save, self.table, memory("VmRSS"))
        self.size = sum(path.stat().st_size for path in files_in(self.checkpoint))
        plain = []
        for buffer in self.buffers:
            self.plain.unlink(missing_ok=True)
            os.sync()
            plain.append(seconds(plain_write, self.plain, self.size, buffer))
        self.times["save"].append((ours, min(plain)))

    def load(self, cold: bool, table_bytes: int) -> None:
        plain = []
        for buffer in self.buffers:
            drop_from_cache([self.plain] if cold else [])
            plain.append(seconds(plain_read, self.plain, buffer))
        num_keys, self.table = self.table.num_keys, el.Embedding(dim=self.dim, name="item")
        gc.collect()
        drop_from_cache(files_in(self.checkpoint) if cold else [])
        ours = self.watched("load", el.load, self.table, memory("VmRSS") + table_bytes)
        assert self.table.num_keys == num_keys
        self.times["load, cold" if cold else "load, warm"].append((ours, min(plain)))

    def watched(self, name: str, function, table: el.Embedding, allowed: int) -> float:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        took = seconds(function, self.checkpoint, table)
        self.extra_memory[name].append(memory("VmHWM") - allowed)
        return took

    def remove_files(self) -> None:
        shutil.rmtree(self.checkpoint, ignore_errors=True)
        self.plain.unlink(missing_ok=True)
        os.sync()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=2, help="of weights")
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to be measured")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        folder = Path(name)
        small = filled_table(100_000, args.dim)  # Compiles the kernels.
        el.save(folder / "checkpoint", small)
        el.load(folder / "checkpoint", small)
        before = memory("VmRSS")
        num_keys = int(args.gigabytes * 1e9 / (4 * args.dim))
        trial = Trial(filled_table(num_keys, args.dim), args.dim, folder)
        table_bytes = memory("VmRSS") - before
        for _ in range(args.repeats):
            trial.save()
            trial.load(True, table_bytes)
            trial.load(False, table_bytes)

    print(
        f"{num_keys:,} keys of dim {args.dim}: {table_bytes / 1e9:.2f} GB in memory, "
        f"{trial.size / 1e9:.2f} GB on disk, {torch.get_num_threads()} threads"
    )
    for name, pairs in trial.times.items():
        ours, plain = (statistics.median(side) for side in zip(*pairs, strict=True))
        ratios = [a / b for a, b in pairs]
        print(
            f"{name:<11} {ours:6.2f} s, plain {plain:6.2f} s: {statistics.median(ratios):.2f}x "
            f"({min(ratios):.2f} to {max(ratios):.2f})"
        )
    for name, peaks in trial.extra_memory.items():
        print(f"{name} peaks at {max(peaks) / 1e6:.0f} MB beyond the table")


if __name__ == "__main__":
    main()
