"""Saving and loading a table, against plainly writing and reading as many bytes.

    python -m benchmarks.checkpoints [--gigabytes 2] [--dim 64] [--repeats 5] [--folder DIR]
                                     [--budget-megabytes N] [beside] [load] [deltas]

The plain write and read go through one reused buffer, at the better of two sizes, so they touch no
new memory. A load verifies every file and fills a table that starts empty. Reads are timed with
the files dropped from the page cache (cold), and again with them in it (warm). Then come two
deltas of 1% of the rows each, with a warm cache. With a budget, the table keeps the rest of its
rows on disk, and the page cache is free to hold them. Linux only.

A save beside training runs during steps of a small model on 26 Zipf ids in each of 4,096 rows.
Its pause is the time in `async_save`. The time lost is the pause and all that the steps take
longer until the checkpoint is whole, with every core training and with one left to the writer.
Both are given over the time of a plain `save`.
"""

import argparse
import contextlib
import gc
import itertools
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

import embedloom as el
from benchmarks.workload import ratios, resident_bytes, spread
from embedloom.checkpoint import merge

BUFFER_SIZES = 1 << 19, 8 << 20
ROWS, COLUMNS = 4096, 26


def filled_table(num_keys: int, dim: int, tier: dict) -> el.Embedding:
    table = el.Embedding(dim=dim, name="item", **tier)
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


def seconds(function, *args) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


class Trial:
    def __init__(self, num_keys: int, dim: int, folder: Path, budget: int) -> None:
        self.tier = {"disk_folder": folder, "memory_budget": budget} if budget else {}
        self.table, self.dim = filled_table(num_keys, dim, self.tier), dim
        self.folder = folder / "saves"
        self.checkpoint, self.plain = self.folder / "full", self.folder / "plain"
        self.buffers = [memoryview(bytearray(os.urandom(size))) for size in BUFFER_SIZES]
        self.times, self.plain_times, self.peaks = (defaultdict(list) for _ in range(3))
        self.pauses = defaultdict(list)

    def save(self) -> None:
        self.remove_files()
        with self.measured("save"):
            el.save(self.checkpoint, self.table)
        self.size = sum(path.stat().st_size for path in files_in(self.checkpoint))
        plain = []
        for buffer in self.buffers:
            self.plain.unlink(missing_ok=True)
            os.sync()
            plain.append(seconds(plain_write, self.plain, self.size, buffer))
        self.plain_times["save"].append(min(plain))

    def load(self, cold: bool) -> None:
        name, plain = "load, cold" if cold else "load, warm", []
        for buffer in self.buffers:
            drop_from_cache([self.plain] if cold else [])
            plain.append(seconds(plain_read, self.plain, buffer))
        self.plain_times[name].append(min(plain))
        for path in files_in(self.checkpoint):
            drop_from_cache([path]) if cold else plain_read(path, self.buffers[0])
        self.load_afresh(name, self.checkpoint)

    def save_beside_training(self) -> None:
        keys, cores = self.table.keys(), torch.get_num_threads()
        random, top = np.random.default_rng(0), torch.nn.Linear(COLUMNS * self.dim, 256)
        optimizer = el.optim.SGD(self.table, lr=0.01)
        ranks = (random.zipf(1.05, (100, ROWS, COLUMNS)) - 1) % len(keys)
        batches = itertools.cycle(keys[torch.randperm(len(keys))][ranks])

        def step() -> None:
            top(self.table(next(batches)).flatten(1)).square().mean().backward()
            optimizer.step()

        for name, threads in ("all cores", cores), ("a spare core", max(cores - 1, 1)):
            torch.set_num_threads(threads)
            usual = statistics.mean([seconds(step) for _ in range(13)][3:])
            shutil.rmtree(path := self.folder / "beside", ignore_errors=True)
            os.sync()
            with self.measured(f"save, {name}"):
                start, steps = time.perf_counter(), 0
                save = el.async_save(path, self.table)
                self.pauses["pause"].append(time.perf_counter() - start)
                while not save.done():
                    step()
                    steps += 1
                save.wait()
                self.pauses[f"lost, {name}"].append(time.perf_counter() - start - steps * usual)
        torch.set_num_threads(cores)

    def deltas(self) -> None:
        last = self.checkpoint
        for number, name in enumerate(["delta, compared", "delta, tracked"]):
            keys = self.table.keys()[number::100].clone()
            self.table.assign(keys, torch.randn(len(keys), self.dim))
            with self.measured(name):
                el.save(self.folder / str(number), self.table, since=last)
            last = self.folder / str(number)
        self.load_afresh("load of the chain", last)
        with self.measured("merge"):
            merge(last, self.folder / "merged")

    def load_afresh(self, name: str, path: Path) -> None:
        num_keys = self.table.num_keys
        self.table = el.Embedding(dim=self.dim, name="item", **self.tier)
        gc.collect()
        with self.measured(name):
            el.load(path, self.table)
        assert self.table.num_keys == num_keys

    @contextlib.contextmanager
    def measured(self, name: str):
        """The time, and the peak of memory beyond what was in use and what the table gained."""
        table = self.table.tables["item"]
        others = resident_bytes() - table.nbytes
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        start = time.perf_counter()
        yield
        self.times[name].append(time.perf_counter() - start)
        self.peaks[name].append(resident_bytes("VmHWM") - others - table.nbytes)

    def remove_files(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        os.sync()

    def run(self, repeats: int, parts: list[str]) -> None:
        for _ in range(repeats):
            self.save()
            if "beside" in parts:
                self.save_beside_training()
            if "load" in parts:
                self.load(cold=True)
                self.load(cold=False)
        if "deltas" in parts:
            el.save(self.checkpoint, self.table)
            self.deltas()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["beside", "load", "deltas"])
    parser.add_argument("--gigabytes", type=float, default=2, help="of weights")
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", help="on the disk to be measured")
    parser.add_argument("--budget-megabytes", type=int, default=0, help="for a table on disk")
    args = parser.parse_args()

    num_keys, budget = int(args.gigabytes * 1e9 / (4 * args.dim)), args.budget_megabytes * 10**6
    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        Trial(10_000, args.dim, Path(name), budget and 10**6).run(
            1, args.parts
        )  # Compiles the kernels.
        trial = Trial(num_keys, args.dim, Path(name), budget)
        trial.run(args.repeats, args.parts)

    print(
        f"{num_keys:,} keys of dim {args.dim}: {trial.size / 1e9:.2f} GB on disk, "
        f"{torch.get_num_threads()} threads"
    )
    for name, times in trial.times.items():
        line = (
            f"{name:<18} {statistics.median(times):5.2f} s {max(trial.peaks[name]) / 1e6:4.0f} MB"
        )
        if plain := trial.plain_times.get(name):
            line += (
                f", plain {statistics.median(plain):.2f} s, ratio {spread(ratios(times, plain))}"
            )
        print(line)
    for name, times in trial.pauses.items():
        shares = [own / statistics.median(trial.times["save"]) for own in times]
        print(f"{name:<18} {statistics.median(times):5.2f} s, over a save's time {spread(shares)}")


if __name__ == "__main__":
    main()
