"""From file to batches of keys, against tf.data and PyArrow's bare CSV parse.

    python -m benchmarks.reading [--tensorflow VENV/bin/python] [speed|memory]

The files are the Criteo samples in EMBEDLOOM_TEST_DATA, repeated, and in the page cache. Each
peer is run in several ways, and its best one counts.
"""

import argparse
import gzip
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BATCH = 8192
ROUNDS = 5
RECSDK = {"i*": {"offset": 3, "buckets": False}, "c*": {"table": "sparse_feature"}}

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


def memory(text: bytes, records: bytes, folder: Path) -> None:
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet as pq

    names = ["label", *(f"I{i + 1}" for i in range(13)), *(f"C{i + 1}" for i in range(26))]
    table = pa.csv.read_csv(
        pa.BufferReader(text),
        pa.csv.ReadOptions(column_names=names),
        pa.csv.ParseOptions(delimiter="\t"),
    )

    def parquet(times: int, path: Path) -> None:
        with pq.ParquetWriter(path, table.schema) as writer:
            for _ in range(times):
                writer.write_table(table)

    writers = {
        "text": lambda scale, path: repeat(text, 9 * scale, path),
        "TFRecord": lambda scale, path: repeat(records, 50 * scale, path),
        "Parquet": lambda scale, path: parquet(9 * scale, path),
    }
    print("Peak memory of a process that reads one shuffled epoch")
    for name, write in writers.items():
        for scale in (1, 10):
            write(scale, folder / "data")
            command = [sys.executable, "-m", "benchmarks.reading", "--peak-of", folder / "data"]
            print(f"  {name:10}", subprocess.check_output(command, text=True), end="")


def peak(path: Path) -> None:
    rows = ours(path, training=True)()
    status = Path("/proc/self/status").read_text()
    print(f"{rows:11,} rows {int(status.split('VmHWM:')[1].split()[0]) >> 10:5} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", choices=["speed", "memory"])
    parser.add_argument("--tensorflow", help="a Python interpreter that has TensorFlow")
    parser.add_argument("--peak-of", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peak_of:
        return peak(arguments.peak_of)
    if not (data := os.environ.get("EMBEDLOOM_TEST_DATA")):
        return print("Skipped: EMBEDLOOM_TEST_DATA is not set")
    text = gzip.decompress(Path(data, "criteo/train.tsv.gz").read_bytes())
    records = next(Path(data, "criteo-tfrecord/train").iterdir()).read_bytes()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.only != "memory":
            speed(text, records, Path(folder), arguments.tensorflow)
        if arguments.only != "speed":
            memory(text, records, Path(folder))


if __name__ == "__main__":
    main()
