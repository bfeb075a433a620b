"""The live loop: a delta's cost, swapping versions under load, and HTTP beside MLServer.

    python -m benchmarks.live deltas [--keys 100000 10000000]
    python -m benchmarks.live versions [--versions 100] [--workers 1]
    python -m benchmarks.live http EXPORT --mlserver DIR      # needs EMBEDLOOM_TEST_DATA

`http` takes an export of Criteo, and a folder from `pip install --target DIR mlserver`. Linux only.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import uvloop

import embedloom as el
from benchmarks.checkpoints import filled_table, seconds
from benchmarks.predictor import criteo_rows
from embedloom import ranking
from embedloom.checkpoint.export import Export, Store
from embedloom.checkpoint.export.live import Publisher
from embedloom.checkpoint.export.publishing import Contents
from embedloom.data import to_batch
from embedloom.nn import tables_of
from embedloom.ranking.trained import open_publisher, open_trained
from tests.serving.servers import Client, free_port, wait_until

INFER = "/v2/models/model/infer"


def deltas(folder: Path, arguments: argparse.Namespace) -> None:
    print("keys, changed rows: bytes, then ms to publish and to open (median, slowest of 20)")
    for num_keys in arguments.keys:
        table, path = filled_table(num_keys, 16, tier={}), folder / str(num_keys)
        publisher, keys = Publisher(path, table, Contents("table", {}), folder), table.keys()
        took, store = seconds(publisher.publish), Store(path)
        held = Export(store)
        held.tables.verify()
        print(f"{num_keys:>11,}    base: {store.version(1).base.file.size:>13,} {1e3 * took:7.0f}")
        for changed in 1000, 10_000:
            sizes, publishing, opening = [], [], []
            for _ in range(20):
                some = keys[torch.randint(num_keys, (changed,))]
                table.assign(some, torch.randn(changed, 16))
                start = time.perf_counter()
                sizes.append(publisher.publish()["bytes"])
                publishing.append(time.perf_counter() - start)
                held = Export(store)
                held.tables.verify()
                opening.append(time.perf_counter() - start - publishing[-1])
                assert torch.equal(held.tables.lookup("item", some), table(some, read_only=True))
            times = (
                f"{1e3 * statistics.median(t):7.1f} {1e3 * max(t):7.1f}"
                for t in (publishing, opening)
            )
            print(f"{num_keys:>11,} {changed:>7,}: {statistics.median(sizes):>13,.0f}", *times)


@contextlib.contextmanager
def running(port: int, *line: object, **variables: str) -> Iterator[subprocess.Popen]:
    process = subprocess.Popen(
        [sys.executable, *map(str, line)],
        env=os.environ | variables,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        client = Client(port)
        wait_until(
            lambda: client.answers("/v2/models/model/ready") or process.poll() is not None, 600
        )
        assert process.poll() is None, f"{line} did not start"
        yield process
    finally:
        process.terminate()
        process.wait()


def private_megabytes(pid: int) -> float:
    """Of a process and its children. Mapped rows are in the page cache, and not counted."""
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    texts = (Path(f"/proc/{own}/smaps_rollup").read_text() for own in (pid, *children))
    return sum(int(re.search(r"Pss_Anon: +(\d+)", text)[1]) for text in texts) / 1000


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def versions(folder: Path, arguments: argparse.Namespace) -> None:
    """Each version changes the dense weights and some rows, and adds and removes ids."""
    random, ids = np.random.default_rng(0), arguments.ids
    log = {
        "user_id": np.arange(ids),
        "item_id": random.integers(ids, size=ids),
        "label": random.integers(2, size=ids),
    }
    settings = ["data.holdout=0", "report.page=false", "train.batch_size=4096", "train.epochs=1"]
    ranking.train(log, None, folder / "run", overrides=settings)
    trained, store = open_trained(folder / "run"), folder / "store"
    trained.weights.load_into(model := (task := trained.new_task()).model)
    publisher = open_publisher(store, model.eval(), trained.config, trained.sides, folder)
    request = {"user_id": 7, "item_id": [*range(0, 200, 4), *range(ids, ids + 200, 4)]}
    batch, expected, published = to_batch(request, trained.schema), {}, {}

    def publish() -> None:
        with torch.no_grad():
            items = tables_of(model)["item_id"]
            keys = np.append(random.integers(ids, size=1000), random.choice(request["item_id"], 20))
            items.assign(keys, torch.randn(len(keys), items.dim))
            items.remove(random.choice(request["item_id"], 5))
            for weight in model.parameters():
                weight.add_(0.01 * torch.randn_like(weight))
            expected[len(expected) + 1] = task.predict(model, batch)["score"]
        number = publisher.publish()["version"]
        published[number] = time.perf_counter()

    def load(client: Client) -> list[tuple[int, float, float]]:
        answers = []
        while len(memory) < arguments.versions:
            start, answer = time.perf_counter(), client.ok("/predict", request)
            np.testing.assert_allclose(answer["score"], expected[answer["version"]], atol=1e-5)
            answers.append((answer["version"], start, time.perf_counter()))
        return answers

    publish()
    port, memory = free_port(), []
    line = "-m", "embedloom", "serve", store, "--port", port, "--workers", arguments.workers
    with running(port, *line) as server, ThreadPoolExecutor() as pool:
        clients, watcher = [pool.submit(load, Client(port)) for _ in range(4)], Client(port)
        try:
            for _ in range(arguments.versions):
                publish()
                wait_until(lambda: watcher.metric("model_version") == len(published))
                time.sleep(0.05)
                memory.append(private_megabytes(server.pid))
        finally:
            memory += [0] * (arguments.versions - len(memory))
        answers = np.array([answer for client in clients for answer in client.result()])
    # A version is live once no request that starts gets an older one.
    delays = [answers[answers[:, 0] < n, 1].max() - published[n] for n in published if n > 1]
    p50, p99 = 1e3 * np.quantile(answers[:, 2] - answers[:, 1], [0.5, 0.99])
    fifths = ", ".join(f"{part.mean():.1f}" for part in np.array_split(memory, 5))
    print(f"{len(answers):,} answers from {len(published)} versions, none failed or mixed")
    print(f"latency: p50 {p50:.1f} ms, p99 {p99:.1f} ms")
    print(f"live after {1e3 * np.median(delays):.0f} ms, and at most {1e3 * max(delays):.0f} ms")
    print(f"private memory in each fifth of the run: {fifths} MB")


MLSERVER_MODEL = """
import torch
from mlserver import MLModel
from mlserver.types import InferenceResponse, ResponseOutput

import embedloom as el


class Model(MLModel):
    async def load(self):
        torch.set_num_threads(1)
        self.predictor = el.Predictor(self.settings.parameters.uri, verify=True)
        return True

    async def predict(self, request):
        columns = {own.name: own.data.root for own in request.inputs}
        single = {name: own[0] for name, own in columns.items() if len(own) == 1}
        scores = self.predictor.predict(columns | single).tolist()
        output = ResponseOutput(name="score", shape=[len(scores)], datatype="FP32", data=scores)
        return InferenceResponse(model_name=self.name, outputs=[output])
"""


def http(folder: Path, arguments: argparse.Namespace) -> None:
    """Each server is one process with one thread, and the client has the other core."""
    rows, export = criteo_rows(200), arguments.export.resolve()
    rows = [{k: (0 if k[0] == "I" else "") if v is None else v for k, v in r.items()} for r in rows]
    messages = [
        {
            "inputs": [
                {
                    "name": k,
                    "shape": [1],
                    "datatype": "INT64" if k[0] == "I" else "BYTES",
                    "data": [v],
                }
                for k, v in row.items()
            ]
        }
        for row in rows
    ]
    expected, cases = el.Predictor(export).predict(rows[0]), {}
    with contextlib.ExitStack() as stack:
        port = free_port()
        ours = stack.enter_context(
            running(port, "-m", "embedloom", "serve", export, "--port", port)
        )
        cases["embedloom serve"] = ours, port, INFER, messages
        cases["embedloom serve, /predict"] = ours, port, "/predict", rows
        for name, batching in (
            ("MLServer", {}),
            ("MLServer, batching", {"max_batch_size": 16, "max_batch_time": 0.002}),
        ):
            (home := folder / str(len(cases))).mkdir()
            ports = {f"{kind}_port": free_port() for kind in ("http", "grpc", "metrics")}
            # Its quickest settings: no worker queue, access log or metrics.
            quick = {"parallel_workers": 0, "debug": False, "metrics_endpoint": None}
            folders = {"metrics_dir": str(home / "metrics"), "environments_dir": str(home / "envs")}
            model = {
                "name": "model",
                "implementation": "peer.Model",
                "parameters": {"uri": str(export)},
            }
            (home / "settings.json").write_text(
                json.dumps({"host": "127.0.0.1"} | ports | quick | folders)
            )
            (home / "model-settings.json").write_text(json.dumps(model | batching))
            (home / "peer.py").write_text(MLSERVER_MODEL)
            path = os.pathsep.join(
                [str(arguments.mlserver.resolve()), os.environ.get("PYTHONPATH", "")]
            )
            line = "-c", "from mlserver.cli import main; main()", "start", home
            peer = stack.enter_context(running(ports["http_port"], *line, PYTHONPATH=path))
            cases[name] = peer, ports["http_port"], INFER, messages
        for _, port, path, bodies in cases.values():
            answer = Client(port, {"Content-Type": "application/json"}).ok(path, bodies[0])
            np.testing.assert_allclose(
                answer.get("score") or answer["outputs"][0]["data"], expected, atol=1e-6
            )
        for connections in 1, 16:
            results = {name: [] for name in cases}
            for _, (name, (process, *target)) in itertools.product(
                range(arguments.rounds), cases.items()
            ):
                before = cpu_seconds(process.pid)
                times = uvloop.run(_load(*target, connections, arguments.seconds))
                cpu = (cpu_seconds(process.pid) - before) / len(times)
                results[name].append(
                    [
                        len(times) / arguments.seconds,
                        *1e3 * np.quantile(times, [0.5, 0.99]),
                        1e6 * cpu,
                    ]
                )
            print(
                f"{connections} connections: requests/s, p50 and p99 in ms, server CPU µs a request"
            )
            for name, rounds in results.items():
                print(
                    "  {:28}{:7,.0f}{:8.2f}{:8.2f}{:8.0f}".format(name, *np.median(rounds, axis=0))
                )


async def _load(
    port: int, path: str, bodies: list, connections: int, duration: float
) -> list[float]:
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: "
    requests = itertools.cycle(
        f"{head}{len(t)}\r\n\r\n{t}".encode() for t in map(json.dumps, bodies)
    )
    times, end = [], time.perf_counter() + duration

    async def ask() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (start := time.perf_counter()) < end:
            writer.write(next(requests))
            headers = await reader.readuntil(b"\r\n\r\n")
            assert headers.startswith(b"HTTP/1.1 200"), headers
            await reader.readexactly(int(re.search(rb"content-length: (\d+)", headers)[1]))
            times.append(time.perf_counter() - start)
        writer.close()

    await asyncio.gather(*(ask() for _ in range(connections)))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True)
    own = {work: parts.add_parser(work.__name__) for work in (deltas, versions, http)}
    for work, part in own.items():
        part.set_defaults(work=work)
    own[deltas].add_argument("--keys", type=int, nargs="+", default=[100_000, 10_000_000])
    own[versions].add_argument("--versions", type=int, default=100)
    own[versions].add_argument("--workers", type=int, default=1)
    own[versions].add_argument("--ids", type=int, default=200_000)
    own[http].add_argument("export", type=Path)
    own[http].add_argument("--mlserver", type=Path, required=True)
    own[http].add_argument("--rounds", type=int, default=3)
    own[http].add_argument("--seconds", type=float, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        arguments.work(Path(folder), arguments)


if __name__ == "__main__":
    main()
