"""From file to batches of keys, against tf.data and PyArrow's bare CSV parse.

    python -m benchmarks.reading [--tensorflow VENV/bin/python] [--before SRC] [PART ...]

    speed    rows per second, against the peers
    before   a new process's first and second shuffled epoch, against the source tree SRC
    shares   how much of the data each of four ranks decodes in a whole training job
    resume   the time to the first batch at the start of an epoch, and at 90% of it
    memory   the peak memory for some rows, and for ten times as many
    sorted   training on rows that are sorted by label, and on the same rows mixed

The files are the Criteo samples in EMBEDLOOM_TEST_DATA, repeated, and in the page cache. Each
peer is run in several ways, and its best one counts.
"""

import argparse
import functools
import gzip
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

BATCH = 8192
ROUNDS = 5
RECSDK = {"i*": {"offset": 3, "buckets": False}, "c*": {"table": "sparse_feature"}}
SMALL_JOB = [
    *("model.name=dlrm", "model.bottom=[]", "model.top=[8]", "tables.dim=2", "train.epochs=1"),
    *("train.batch_size=16384", "data.holdout=0", "report.page=false"),
]

# Run by TensorFlow's own interpreter. It answers each line with rows per second for each way.
TF_DATA = """
import json, sys, time
import tensorflow as tf

widths = dict(label=(1, tf.int64), dense_feature=(13, tf.float32), sparse_feature=(26, tf.int64))
spec = {name: tf.io.FixedLenFeature([1024 * n], kind) for name, (n, kind) in widths.items()}

def parse(records):
    parsed = tf.io.parse_example(records, spec)
    return {name: tf.reshape(parsed[name], [-1, n]) for name, (n, _) in widths.items()}

def pipeline(calls, buffer):
    records = tf.data.TFRecordDataset(sys.argv[1], buffer_size=buffer)
    return records.batch(8).map(parse, num_parallel_calls=calls).prefetch(tf.data.AUTOTUNE)

def in_graph(dataset):
    count = tf.function(lambda: dataset.reduce(0, lambda n, b: n + tf.shape(b["label"])[0]))
    return lambda: int(count())

def in_python(dataset):
    return lambda: sum(batch["label"].shape[0] for batch in dataset)

ways = [
    consume(pipeline(calls, buffer))
    for consume in (in_graph, in_python)
    for calls, buffer in ((tf.data.AUTOTUNE, None), (2, 8 << 20))
]
for _ in sys.stdin:
    rates = []
    for way in ways:
        start = time.perf_counter()
        rates.append(way() / (time.perf_counter() - start))
    print(json.dumps(rates), flush=True)
"""


def repeat(content: bytes, times: int, path: Path) -> Path:
    with path.open("wb") as file:
        for _ in range(times):
            file.write(content)
        os.fsync(file.fileno())
    return path


def ours(path: Path, columns: dict | None = None, training: bool = False):
    from embedloom.data import DataConfig, Dataset, infer_schema

    config = DataConfig(columns=columns or {})
    dataset = Dataset(path, infer_schema(path, config), config)
    return lambda: sum(map(len, dataset.batches(BATCH, training=training)))


def pyarrow_ways(path: Path):
    import pyarrow as pa
    from pyarrow import csv

    types = {f"f{i}": pa.int32() if i < 14 else pa.binary() for i in range(40)}

    def options(block: int) -> dict:
        return {
            "read_options": csv.ReadOptions(column_names=list(types), block_size=block),
            "parse_options": csv.ParseOptions(delimiter="\t", quote_char=False),
            "convert_options": csv.ConvertOptions(column_types=types),
        }

    return [
        lambda: csv.read_csv(path, **options(1 << 20)).num_rows,
        lambda: csv.read_csv(path, **options(4 << 20)).num_rows,
        lambda: sum(batch.num_rows for batch in csv.open_csv(path, **options(1 << 20))),
    ]


def rates(ways) -> list[float]:
    found = []
    for way in ways:
        start = time.perf_counter()
        found.append(way() / (time.perf_counter() - start))
    return found


def compare(title: str, peer_name: str, peer, own: dict) -> None:
    """Take turns for some rounds, after one to warm up."""
    rounds = [(peer(), rates(own.values())) for _ in range(ROUNDS + 1)][1:]
    peer_ways, own_ways = (list(zip(*side, strict=True)) for side in zip(*rounds, strict=True))
    best = max(peer_ways, key=statistics.median, default=None)
    print(f"{title}: million rows per second, median (least to most) of {ROUNDS}")
    for name, found in [(peer_name, best), *zip(own, own_ways, strict=True)]:
        if found:
            middle = statistics.median(found)
            line = f"{middle / 1e6:6.2f} ({min(found) / 1e6:.2f} to {max(found) / 1e6:.2f})"
            ratio = f"  {middle / statistics.median(best):.2f}x" if best else ""
            print(f"  {name:36}{line}{ratio}")


def speed(text: bytes, records: bytes, folder: Path, tensorflow: str | None) -> None:
    for title, path in (
        ("Criteo text", repeat(text, 12, folder / "criteo.tsv")),
        ("Criteo text, gzip", repeat(gzip.compress(text, 6), 3, folder / "criteo.tsv.gz")),
    ):
        ways = pyarrow_ways(path)
        own = {"embedloom": ours(path), "embedloom, shuffled": ours(path, training=True)}
        compare(title, "PyArrow, parse only", lambda ways=ways: rates(ways), own)

    path = repeat(records, 100, folder / "criteo.tfrecord")
    own = {
        "embedloom": ours(path, RECSDK),
        "embedloom, with 13 buckets": ours(path),
        "embedloom, shuffled": ours(path, RECSDK, training=True),
    }
    if not tensorflow:
        compare("Packed TFRecords (give --tensorflow for the peer)", "", list, own)
        return
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    quiet = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"}
    with subprocess.Popen([tensorflow, "-c", TF_DATA, path], env=quiet, **pipes) as peer:

        def ask() -> list[float]:
            print(file=peer.stdin, flush=True)
            return json.loads(peer.stdout.readline())

        compare("Packed TFRecords", "tf.data, parse only", ask, own)


def write_formats(
    text: bytes, records: bytes, folder: Path, times: int
) -> Iterator[tuple[str, Path]]:
    """Yield one file of each format in turn, with about `times` copies of the text's rows."""
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet as pq

    path = folder / "data"
    yield "text", repeat(text, times, path)
    yield "gzip", repeat(gzip.compress(text, 6), times, path)
    yield "TFRecord", repeat(records, 5 * times, path)
    names = ["label", *(f"I{i + 1}" for i in range(13)), *(f"C{i + 1}" for i in range(26))]
    table = pa.csv.read_csv(
        pa.BufferReader(text),
        pa.csv.ReadOptions(column_names=names),
        pa.csv.ParseOptions(delimiter="\t"),
    )
    with pq.ParquetWriter(path, table.schema) as writer:
        for _ in range(times):
            writer.write_table(table)
    yield "Parquet", path


def in_new_process(path: Path, source: Path | None = None, start: int = 0, epochs: int = 1) -> dict:
    """Return what `one_reader` measures."""
    command = [sys.executable, __file__, "--reader", json.dumps([str(path), start, epochs])]
    paths = {"PYTHONPATH": str(source)} if source else {}
    # With -P, this folder's modules do not hide the standard library's.
    output = subprocess.check_output([command[0], "-P", *command[1:]], env=os.environ | paths)
    return json.loads(output)


def one_reader(path: str, start: int, epochs: int) -> dict:
    """Time shuffled epochs, with whatever scanning they need, once the kernels are loaded."""
    # Later releases infer more features, which is not what is compared here.
    from embedloom.data import DataConfig, Dataset, infer_schema

    schema = infer_schema(path, DataConfig(label="column_1" if path.endswith("lists") else None))
    plain = {"buckets": False, "both": False}
    columns = [column.model_copy(update=plain) for column in schema.columns]
    schema = schema.model_copy(update={"columns": tuple(columns)})
    size = BATCH if not schema.list_features else 256
    with Dataset(path, schema).batches(size, training=True) as batches:
        next(batches)
    dataset, found = Dataset(path, schema), {"seconds": [], "cpu": []}
    for epoch in range(epochs):
        began, cpu = time.perf_counter(), time.process_time()
        batches = dataset.batches(size, training=True, epoch=epoch, start=start)
        rows = len(next(batches))
        found.setdefault("first", time.perf_counter() - began)
        found["rows"] = rows + sum(map(len, batches))
        found["seconds"].append(time.perf_counter() - began)
        found["cpu"].append(time.process_time() - cpu)
    status = Path("/proc/self/status").read_text()
    return found | {"peak": int(status.split("VmHWM:")[1].split()[0]) >> 10}


def before(files: Iterator[tuple[str, Path]], source: Path, rounds: int) -> None:
    print(f"Million rows per second (per CPU second) in epochs 1 and 2, best of {rounds}")
    for name, path in files:
        runs = [
            [in_new_process(path, one, epochs=2) for one in (source, None)] for _ in range(rounds)
        ]
        for label, own in zip(("before", "now"), zip(*runs, strict=True), strict=True):
            best = [
                [
                    own[0]["rows"] / 1e6 / min(run[clock][epoch] for run in own)
                    for clock in ("seconds", "cpu")
                ]
                for epoch in (0, 1)
            ]
            print(f"  {name:10}{label:8}", *(f"{wall:6.2f} ({cpu:5.2f})" for wall, cpu in best))


def shares(files: Iterator[tuple[str, Path]], folder: Path) -> None:
    from embedloom.distributed.launch import launch

    print("A whole job on four ranks: each one's share of the rows, decoded in any pass")
    for name, path in files:
        print(f"  {name:10}", end="", flush=True)
        if status := launch(4, [__file__, "--job", json.dumps([str(path), str(folder / name)])]):
            sys.exit(status)


def one_rank(path: str, run: str) -> None:
    """Train a small model for an epoch, and count in every pass over the file."""
    from embedloom.data import Dataset, infer_schema
    from embedloom.data.formats.base import FormatReader
    from embedloom.distributed.collectives import world
    from embedloom.distributed.job import joined_job
    from embedloom.ranking import train

    decoded, finish = [], FormatReader._finish

    def counted(self, decode):
        decoded.append((chunk := finish(self, decode)).rows)
        return chunk

    with joined_job():
        with mock.patch.object(FormatReader, "_finish", counted):
            train(path, None, Path(run), overrides=SMALL_JOB)
        found = world().all_gather_object(sum(decoded))
        if world().rank == 0:
            total = Dataset(path, infer_schema(path)).count_rows()
            print(f"{total:11,} rows", *(f"{rows / total:6.1%}" for rows in found))


def resume(files: Iterator[tuple[str, Path]]) -> None:
    print("Seconds to the first batch: from the start, and from 90% of the epoch")
    for name, path in files:
        fresh = in_new_process(path)
        resumed = in_new_process(path, start=fresh["rows"] * 9 // 10 // BATCH)
        print(f"  {name:10}{fresh['rows']:11,} rows {fresh['first']:6.2f} {resumed['first']:6.2f}")


def memory(text: bytes, records: bytes, folder: Path, times: int) -> None:
    lists = "".join(
        f"{row % 3 // 2},{row % 50},{'|'.join(str(7 * row + i) for i in range(1000))}\n"
        for row in range(1000)
    )
    print("Peak memory of a process that reads one shuffled epoch")
    for scale in (1, 10):
        files = itertools.chain(
            write_formats(text, records, folder, scale * times),
            [("long lists", repeat(lists.encode(), 60 * scale, folder / "lists"))],
        )
        for name, path in files:
            found = in_new_process(path)
            print(f"  {name:10}{found['rows']:11,} rows {found['peak']:5} MiB")


def sorted_by_label(folder: Path) -> None:
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv

    from embedloom.ranking import train

    random = np.random.default_rng(0)
    users, items = random.integers(0, 2000, (2, 450_000))
    logits = random.normal(size=2000)[users] + random.normal(size=2000)[items] - 1.2
    labels = (random.random(len(users)) < 1 / (1 + np.exp(-logits))).astype(int)
    rows = pa.table({"label": labels, "user_id": users, "item_id": items})
    print("400,000 rows, measured on 50,000 others")
    for name, log in ("mixed", rows[:400_000]), ("sorted", rows[:400_000].sort_by("label")):
        pa.csv.write_csv(log, path := folder / f"{name}.csv")
        found = train(path, rows[400_000:], folder / name, overrides=["report.page=false"])
        print(
            f"  {name:10}",
            *(f"{key} {found[key]:.4f}" for key in ("auc", "logloss", "calibration")),
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "parts", nargs="*", default=["speed", "shares", "resume", "memory", "sorted"]
    )
    parser.add_argument("--tensorflow", help="a Python interpreter that has TensorFlow")
    parser.add_argument("--before", type=Path, help="the `src` folder of an earlier release")
    parser.add_argument("--times", type=int, default=12, help="copies of the 110,000 rows")
    parser.add_argument("--rounds", type=int, default=3, help="for `before`")
    parser.add_argument("--reader", type=json.loads, help=argparse.SUPPRESS)
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        return one_rank(*arguments.job)
    if arguments.reader:
        return print(json.dumps(one_reader(*arguments.reader)))
    if "before" in arguments.parts and not arguments.before:
        parser.error("`before` needs --before")
    if not (data := os.environ.get("EMBEDLOOM_TEST_DATA")):
        return print("Skipped: EMBEDLOOM_TEST_DATA is not set")
    text = gzip.decompress(Path(data, "criteo/train.tsv.gz").read_bytes())
    records = next(Path(data, "criteo-tfrecord/train").iterdir()).read_bytes()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        files = functools.partial(write_formats, text, records, folder, arguments.times)
        parts = {
            "speed": lambda: speed(text, records, folder, arguments.tensorflow),
            "before": lambda: before(files(), arguments.before, arguments.rounds),
            "shares": lambda: shares(files(), folder),
            "resume": lambda: resume(files()),
            "memory": lambda: memory(text, records, folder, arguments.times),
            "sorted": lambda: sorted_by_label(folder),
        }
        for part in arguments.parts:
            parts[part]()


if __name__ == "__main__":
    main()
