"""What more ranks gain, what `deterministic` costs, and what a slow link between hosts costs.

    python -m benchmarks.ranks speed [--rounds 3] [--rows 256 4096] [--set KEY=VALUE]
    python -m benchmarks.ranks deterministic [--rounds 3] [--set KEY=VALUE]
    python -m benchmarks.ranks hosts [--delays 0 20 50] [--rows 256]

Each runs `embedloom train` with DLRM on Criteo text, with one thread for each rank. The file is the
sample, repeated. The shuffle's window is small, so that the timed steps pay for reading their rows.
`hosts` makes two network namespaces, so it needs root and `ip`.
"""

import argparse
import contextlib
import fcntl
import gzip
import itertools
import json
import os
import queue
import statistics
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

from benchmarks.quality import data_folder
from benchmarks.workload import ratios, spread
from embedloom.data import Dataset, infer_schema
from embedloom.ranking import RankingConfig
from embedloom.ranking.task import build_model
from embedloom.training.settings import load_config

REPEATS, PERIOD_ROWS = 3, 6 * 8192
HOSTS = {"embedloom-0": "10.77.0.10", "embedloom-1": "10.77.0.11"}
TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x1, 0x1000

Launcher = Sequence[str]
"""A command that runs the module which follows it."""
PYTHON = [sys.executable, "-m"]


@contextlib.contextmanager
def criteo_text() -> Iterator[Path]:
    sample = gzip.decompress((data_folder() / "criteo/train.tsv.gz").read_bytes())
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "train.tsv")).write_bytes(sample * REPEATS)
        yield path


def periods(
    path: Path, launchers: Sequence[Launcher], batch: int, steps: int, count: int, *arguments: str
) -> Iterator[float]:
    """Train for `count` periods of `steps` steps. As each ends, yields its steps' mean in ms."""
    settings = ["model.name=dlrm", "eval.batches=1", "data.shuffle_rows=32768"]
    settings += [f"train.batch_size={batch}", f"train.steps={steps * count}"]
    with tempfile.TemporaryDirectory() as run, tempfile.TemporaryFile("w+") as output:
        command = ["embedloom", "train", "--train", str(path), "--out", run, "--json"]
        command += ["--eval", str(data_folder() / "criteo/test.tsv.gz")]
        command += [f"--set={setting}" for setting in (*settings, f"train.log_every={steps}")]
        environment, log = os.environ | {"OMP_NUM_THREADS": "1"}, Path(run, "metrics.jsonl")
        jobs = [
            subprocess.Popen(
                [*own, *command, *arguments], env=environment, stdout=output, stderr=output
            )
            for own in launchers
        ]
        seen = 0
        while seen < count and not any(job.poll() for job in jobs):
            time.sleep(0.02)
            lines = log.read_text().split("\n")[:-1] if log.exists() else []
            records = [record for record in map(json.loads, lines) if record["kind"] == "train"]
            yield from (1e3 * batch / record["rows_per_second"] for record in records[seen:])
            seen = len(records)
        if any(job.wait() for job in jobs):
            output.seek(0)
            sys.exit(output.read())


def rate(path: Path, batch: int, *arguments: str, launcher: Launcher = PYTHON) -> float:
    """Thousands of rows in a second, after the first period. Every set-up times the same rows."""
    _, *times = periods(path, [launcher], batch, PERIOD_ROWS // batch, 5, *arguments)
    return batch / statistics.mean(times)


def compare(rounds: int, setups: dict[str, Callable[[], float]]) -> None:
    rates: dict[str, list[float]] = {name: [] for name in setups}
    for _, (name, setup) in itertools.product(range(rounds), setups.items()):
        rates[name].append(setup())
    base = next(iter(rates.values()))
    print(f"  {'':24}{'1,000 rows/s':24}over the first: median (range) of {rounds} rounds")
    for name, values in rates.items():
        print(f"  {name:24}{spread(values):24}{spread(ratios(values, base))}", flush=True)


def speed(path: Path, options: argparse.Namespace) -> None:
    one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), *PYTHON]
    for rows in options.rows:
        print(f"{rows:,} rows for each rank")
        setups = {
            "1 rank": partial(rate, path, rows, *options.set),
            "1 rank, held to a core": partial(rate, path, rows, *options.set, launcher=one_core),
            "2 ranks": partial(rate, path, 2 * rows, *options.set, "--ranks=2"),
        }
        compare(options.rounds, setups)


def deterministic(path: Path, options: argparse.Namespace) -> None:
    for batch in options.rows:
        print(f"2 ranks, batches of {batch:,} rows")
        plain = partial(rate, path, batch, "--ranks=2", *options.set)
        exact = partial(plain, "--set=deterministic=true")
        compare(options.rounds, {"plain": plain, "deterministic": exact})


def bytes_per_step(path: Path, ranks: int, rows: int) -> float:
    """What a rank sends to each other rank, by the formula of docs/ranks.md."""
    config = load_config(RankingConfig, [], ["model.name=dlrm"])
    schema = infer_schema(path, config.data)
    weights = sum(weight.numel() for weight in build_model(schema, config).parameters())
    with Dataset(path, schema, config.data).batches(rows, training=True) as batches:
        columns = [batch.ids.unbind(1) for batch in itertools.islice(batches, 20)]
    keys = statistics.mean(len(torch.cat([ids.unique() for ids in own])) for own in columns)
    tables = len(columns[0])
    return (keys * (8 * config.tables.dim + 28) + 8 * weights) / ranks + 16 * tables + 1000


def shell(line: str) -> str:
    return subprocess.run(line.split(), check=True, capture_output=True, text=True).stdout


class Link:
    """Carries the packets between the hosts' interfaces, late. Many kernels lack `tc netem`."""

    def __init__(self) -> None:
        self.delay, self.carried = 0.0, [0, 0]
        self._ends = [os.open("/dev/net/tun", os.O_RDWR) for _ in HOSTS]
        for end, (host, address) in zip(self._ends, HOSTS.items(), strict=True):
            fcntl.ioctl(end, TUNSETIFF, struct.pack("16sH", host.encode(), IFF_TUN | IFF_NO_PI))
            shell(f"ip link set {host} netns {host} name wire")
            shell(f"ip -n {host} address add {address}/24 dev wire")
            shell(f"ip -n {host} link set wire mtu 65000 txqueuelen 10000 up")
            shell(f"ip -n {host} link set lo up")
        for side in 0, 1:
            packets: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
            for work in self._take, self._deliver:
                threading.Thread(target=work, args=[side, packets], daemon=True).start()

    def _take(self, side: int, packets: queue.SimpleQueue[tuple[float, bytes]]) -> None:
        with contextlib.suppress(OSError):  # The host is gone.
            while packet := os.read(self._ends[side], 1 << 16):
                self.carried[side] += len(packet)
                packets.put((time.perf_counter() + self.delay, packet))

    def _deliver(self, side: int, packets: queue.SimpleQueue[tuple[float, bytes]]) -> None:
        with contextlib.suppress(OSError):
            for due, packet in iter(packets.get, None):
                if (early := due - time.perf_counter()) > 0:
                    time.sleep(early)
                os.write(self._ends[1 - side], packet)


@contextlib.contextmanager
def two_hosts() -> Iterator[Link]:
    with contextlib.ExitStack() as undo:
        for host in HOSTS:
            shell(f"ip netns add {host}")
            undo.callback(shell, f"ip netns delete {host}")
        yield Link()


def hosts(path: Path, options: argparse.Namespace) -> None:
    first, rows, steps = next(iter(HOSTS.values())), options.rows[0], 20
    torchrun = f"torch.distributed.run --nnodes 2 --nproc-per-node 2 --master-addr {first}".split()
    launchers = [
        [
            *f"ip netns exec {host} env GLOO_SOCKET_IFNAME=wire".split(),
            *(*PYTHON, *torchrun, f"--node-rank={number}", "-m"),
        ]
        for number, host in enumerate(HOSTS)
    ]
    with two_hosts() as link:
        # The delay changes in one period, and is measured in the next.
        run = periods(path, launchers, 4 * rows, steps, 2 * len(options.delays) + 1)
        for delay in options.delays:
            link.delay = delay / 1e3
            next(run)
            before, took = sum(link.carried), next(run)
            sent = (sum(link.carried) - before) / steps / 8  # So many pairs of ranks cross it.
            print(f"{delay} ms each way: {took:.1f} ms a step, and {sent:,.0f} bytes for a pair")
        link.delay = 0
        list(run)
    for ranks in 4, 64:
        print(f"By the formula, among {ranks} ranks: {bytes_per_step(path, ranks, rows):,.0f}")


def main() -> None:
    parts = {part.__name__: part for part in (speed, deterministic, hosts)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", nargs="?", choices=parts, default="speed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, nargs="+", default=[256, 4096])
    parser.add_argument("--delays", type=float, nargs="+", default=[0, 20, 50], help="in ms")
    parser.add_argument("--set", action="append", default=[], type="--set={}".format)
    options = parser.parse_args()
    with criteo_text() as path:
        parts[options.part](path, options)


if __name__ == "__main__":
    main()
