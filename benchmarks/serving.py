"""Exports: writing, opening and reading a large table, and scoring Criteo.

    python -m benchmarks.serving tables [--keys 20000000] [--dim 16] [--folder DIR]
    python -m benchmarks.serving criteo [--folder DIR]     # needs EMBEDLOOM_TEST_DATA

`--folder` keeps the checkpoint or run for the next time. Files are in the page cache. Linux only.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch

import embedloom as el
from benchmarks.checkpoints import filled_table, plain_write, seconds
from benchmarks.workload import ratios, resident_bytes, spread, time_in_turns
from embedloom import ranking
from embedloom.checkpoint.export import Checkpoint, Export, write_export
from embedloom.serving import export as exporting
from embedloom.serving.batch import predict

DTYPES = "fp32", "fp16", "int8"
BATCH, ROUNDS, PER_ROUND = 100_000, 7, 5


def tables(folder: Path, scratch: Path, num_keys: int, dim: int) -> None:
    checkpoint = folder / f"checkpoint-{num_keys}-{dim}"
    if not checkpoint.exists():
        el.save(checkpoint, filled_table(num_keys, dim, tier={}))
    print(f"{num_keys:,} keys of dim {dim}")
    exports = {dtype: write_and_open(checkpoint, scratch, dtype) for dtype in DTYPES}

    live, before = el.Embedding(dim, name="item").eval(), resident_bytes()
    took = seconds(el.load, checkpoint, live)
    print(f"el.load of the checkpoint: {took:.2f} s, +{(resident_bytes() - before) / 1e6:.0f} MB")

    sorted_keys = np.sort(live.keys().numpy())
    matrix = torch.from_numpy(np.ones((num_keys, dim), np.float32))  # NumPy asks for huge pages
    numbers = torch.randint(num_keys, ((ROUNDS + 1) * PER_ROUND, BATCH))
    ids = torch.from_numpy(sorted_keys)[numbers]

    def binary_search(batch: int) -> torch.Tensor:
        places = torch.searchsorted(torch.from_numpy(sorted_keys), ids[batch])
        return matrix.index_select(0, places)

    steps = {
        "sorted keys, torch.searchsorted": binary_search,
        "index_select, given row numbers": lambda batch: matrix.index_select(0, numbers[batch]),
        "el.Embedding in memory": lambda batch: live(ids[batch]),
    }
    for dtype, export in exports.items():
        steps[f"export, {dtype}"] = lambda batch, e=export: e.tables.lookup("item", ids[batch])
    times = time_in_turns(steps, ROUNDS, PER_ROUND)
    print(f"ms for {BATCH:,} uniformly drawn keys, and speed over that of the binary search")
    for name, own in times.items():
        print(f"  {name:34}{spread(own):24}{spread(ratios(next(iter(times.values())), own))}")


def write_and_open(checkpoint: Path, scratch: Path, dtype: str) -> Export:
    def write() -> None:
        write_export(scratch / dtype, Checkpoint(checkpoint), kind="table", dtype=dtype, texts={})

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_bytes()
    took, peak = seconds(write), resident_bytes("VmHWM") - before
    size = (scratch / dtype / "tables.safetensors").stat().st_size
    plain = seconds(plain_write, scratch / "plain", size, memoryview(os.urandom(8 << 20)))
    (scratch / "plain").unlink()
    opening = statistics.median(seconds(Export, scratch / dtype) for _ in range(5))
    before = resident_bytes()
    export = Export(scratch / dtype)
    grown = resident_bytes() - before
    print(
        f"{dtype}: {size / 1e6:.0f} MB written in {took:.2f} s (plainly: {plain:.2f} s), "
        f"peak +{peak / 1e6:.0f} MB; opened in {1e3 * opening:.1f} ms, +{grown / 1e6:.1f} MB; "
        f"verified in {seconds(export.tables.verify):.2f} s"
    )
    return export


def criteo(folder: Path, scratch: Path) -> None:
    data = Path(os.environ["EMBEDLOOM_TEST_DATA"]) / "criteo"
    train, test, run = str(data / "train.tsv.gz"), str(data / "test.tsv.gz"), folder / "run"
    if not run.exists():
        ranking.train(train, test, run, overrides=["model.name=dlrm"])
    names = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
    rows = pa.csv.read_csv(
        test,
        pa.csv.ReadOptions(column_names=names),
        pa.csv.ParseOptions(delimiter="\t"),
        pa.csv.ConvertOptions(column_types=dict.fromkeys(names[14:], pa.string())),
    ).combine_chunks()
    expected = el.Predictor(run).predict(rows)
    singles = rows[:1000].to_pylist()

    models, sizes = {"run": run}, {"run": sum(f.stat().st_size for f in run.rglob("*"))}
    for dtype in DTYPES:
        models[dtype] = scratch / dtype
        sizes[dtype] = exporting.export(run, models[dtype], dtype=dtype)["bytes"]
    for name, model in models.items():
        predictor = el.Predictor(model)
        error = abs(predictor.predict(rows) - expected).max()
        speeds = [predict(model, train, scratch / "scores.parquet") for _ in range(3)]
        one = statistics.median(seconds(predictor.predict, row) for row in singles)
        many = statistics.median(seconds(predictor.predict, rows[:500]) for _ in range(50))
        print(
            f"{name}: {sizes[name] / 1e6:.1f} MB, AUC {ranking.evaluate(model, test)['auc']:.6f}, "
            f"largest change of a score {error:.1e}; predict "
            f"{statistics.median(s['rows_per_second'] for s in speeds):,.0f} rows/s; "
            f"Predictor {1e3 * one:.2f} ms for 1 row, {1e3 * many:.2f} ms for 500"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["tables", "criteo"])
    parser.add_argument("--keys", type=int, default=20_000_000)
    parser.add_argument("--dim", type=int, default=16)
    parser.add_argument("--folder", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        folder = arguments.folder or Path(scratch)
        if arguments.part == "tables":
            tables(folder, Path(scratch), arguments.keys, arguments.dim)
        else:
            criteo(folder, Path(scratch))


if __name__ == "__main__":
    main()
