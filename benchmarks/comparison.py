"""Comparing two checkpoints, against plainly reading their files.

    python -m benchmarks.comparison [--gigabytes 2] [--dim 64] [--repeats 3] [--folder DIR]

The checkpoints have the same keys in another order, and every value differs, so nothing can be
skipped. The plain read goes through reused buffers, at the best of two sizes and of one thread or
all. Both are timed with the files dropped from the page cache (cold), and with them in it (warm).
The memory is the peak of a process that runs `embedloom compare`, torch included. Linux only.
A `--folder` that already holds the pair is used as it is.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import embedloom as el
from embedloom.compare import compare

BUFFER_SIZES = 1 << 19, 8 << 20
BLOCK = 1 << 16
# The child reads its own peak: the one in `getrusage` would include its parent's.
COMMAND = """
import atexit, pathlib, sys
from embedloom.cli import main
atexit.register(lambda: sys.stderr.write(pathlib.Path("/proc/self/status").read_text()))
main()
"""


def save_pair(folder: Path, num_keys: int, dim: int) -> None:
    keys = torch.randint(-(2**63), 2**63 - 1, (num_keys,))
    rows = torch.randn(BLOCK, dim)
    sides = {
        "golden": (torch.arange(num_keys), rows),
        "test": (torch.randperm(num_keys), rows + 1e-3 * torch.randn_like(rows)),
    }
    for name, (order, values) in sides.items():
        table = el.Embedding(dim=dim, name="item")
        for numbers in order.split(BLOCK):
            table.assign(keys[numbers], values[numbers % BLOCK])
        el.save(folder / name, table)


def plain_read(files: list[Path], buffer_size: int, threads: int) -> None:
    def read(share: list[Path]) -> None:
        buffer = bytearray(buffer_size)
        for path in share:
            with path.open("rb", buffering=0) as stream:
                while stream.readinto(buffer):
                    pass

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, (files[number::threads] for number in range(threads))))


def seconds(cold_files: list[Path], function, *args) -> float:
    for path in cold_files:
        with path.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def run_command(test: Path, golden: Path) -> tuple[float, int]:
    start = time.perf_counter()
    arguments = [sys.executable, "-c", COMMAND, "compare", test, golden]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    return time.perf_counter() - start, 1024 * int(done.stderr.split("VmHWM:")[1].split()[0])


def measure(test: Path, golden: Path, repeats: int) -> None:
    files = [path for side in (test, golden) for path in side.rglob("*") if path.is_file()]
    threads = torch.get_num_threads()
    (cell,) = compare(test, golden).cells  # Compiles the kernels.
    print(
        f"two checkpoints of {sum(path.stat().st_size for path in files) / 2e9:.2f} GB, "
        f"{cell.errors.unequal:,} unequal values, {threads} threads"
    )
    for name, cold_files in ("cold", files), ("warm", []):
        pairs = []
        for _ in range(repeats):
            ways = itertools.product(BUFFER_SIZES, {1, threads})
            plain = min(seconds(cold_files, plain_read, files, *way) for way in ways)
            pairs.append((seconds(cold_files, compare, test, golden), plain))
        ours, plain = (statistics.median(side) for side in zip(*pairs, strict=True))
        ratios = [a / b for a, b in pairs]
        print(
            f"{name} {ours:6.2f} s, plain read {plain:6.2f} s: {statistics.median(ratios):.2f}x "
            f"({min(ratios):.2f} to {max(ratios):.2f})"
        )
    took, peak = run_command(test, golden)
    print(f"the command, warm: {took:.2f} s with Python's start, {peak / 1e6:.0f} MB at its peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=2, help="of weights in each")
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="where to make the pair, and keep it")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = args.folder or Path(scratch)
        if not (folder / "test").exists():
            torch.manual_seed(0)
            save_pair(folder, int(args.gigabytes * 1e9 / (4 * args.dim)), args.dim)
        measure(folder / "test", folder / "golden", args.repeats)


if __name__ == "__main__":
    main()
