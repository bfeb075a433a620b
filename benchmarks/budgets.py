"""What each way of making tables smaller costs in AUC, on the Criteo sample.

    python -m benchmarks.budgets [--seeds 3]

`id % size` is the usual trick, given as many bytes as each of our ways took. It is shown at its
best: it pays for rows and Adagrad's sums but for no index, and columns of up to 10,000 ids
keep an exact vocabulary. The other columns share the remaining bytes equally.
"""

import argparse
import contextlib
import dataclasses
import io
import json
import statistics
import tempfile
from pathlib import Path

import torch

from benchmarks.quality import data_folder, spread
from embedloom import ranking
from embedloom.data import Batch

WAYS = {"admission": ["tables.admit_after=3"], "bf16 rows": ["tables.dtype=bf16"]}
DEFAULTS = ranking.RankingConfig()
LARGEST_VOCABULARY = 10_000
BYTES_PER_ROW = 2 * 4 * DEFAULTS.tables.dim


class Modulo(ranking.DLRM):
    def __init__(self, features: ranking.Features, size: int, columns: list[str]) -> None:
        super().__init__(features, bottom=DEFAULTS.model.bottom, top=DEFAULTS.model.top)
        self.size, self.folded = size, torch.tensor([name in columns for name in features.names])

    def forward(self, batch: Batch) -> torch.Tensor:
        ids = torch.where(self.folded, batch.ids % self.size, batch.ids)
        return super().forward(dataclasses.replace(batch, ids=ids))


def train(seed: int, settings: list[str]) -> tuple[dict, dict[str, dict]]:
    """The run's result, and its tables' last statistics."""
    files = [str(data_folder() / f"criteo/{name}.tsv.gz") for name in ("train", "test")]
    with tempfile.TemporaryDirectory() as run, contextlib.redirect_stderr(io.StringIO()):
        overrides = ["model.name=dlrm", f"seed={seed}", *settings]
        result = ranking.train(*files, Path(run), overrides=overrides)
        lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
        return result, [line["tables"] for line in lines if line["kind"] == "tables"][-1]


def report(title: str, results: list[dict], rows: float, size: float) -> None:
    aucs, losses = ([result[name] for result in results] for name in ("auc", "logloss"))
    cells = f"{rows:,.0f} | {size / 1e6:.1f} | {spread(aucs, '.4f')} | {spread(losses, '.4f')}"
    print(f"| {title} | {cells} |", flush=True)


def measure(title: str, seeds: range, settings: list[str]) -> tuple[float, dict[str, dict]]:
    results, tables = zip(*(train(seed, settings) for seed in seeds), strict=True)
    size = statistics.median(sum(table["bytes"] for table in run.values()) for run in tables)
    report(title, list(results), statistics.median(result["keys"] for result in results), size)
    return size, tables[0]


def measure_modulo(seeds: range, budget: float, distinct: dict[str, int]) -> None:
    folded = [name for name, count in distinct.items() if count > LARGEST_VOCABULARY]
    exact_rows = sum(count for name, count in distinct.items() if name not in folded)
    size = int(budget / BYTES_PER_ROW - exact_rows) // len(folded)
    rows = exact_rows + size * len(folded)
    settings = [
        "model.name=benchmarks.budgets:Modulo",
        f"model.options.size={size}",
        f"model.options.columns={folded}",
    ]
    results = [train(seed, settings)[0] for seed in seeds]
    report(f"`id % {size}`", results, rows, rows * BYTES_PER_ROW)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    print("| Tables | Rows | MB | AUC: median (range) | Log loss |\n|---|---|---|---|---|")
    _, unlimited = measure("no limit", seeds, [])
    for title, settings in WAYS.items():
        budget, _ = measure(title, seeds, settings)
        measure_modulo(seeds, budget, {name: table["keys"] for name, table in unlimited.items()})


if __name__ == "__main__":
    main()
