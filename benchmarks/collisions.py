"""What collisions cost: the default model with its ids hashed into tables of a fixed size.

    python -m benchmarks.collisions [DATA_SET] [--columns user item] [--rows 250 1000 4000]

Each named column's ids are replaced by their hash modulo the number of rows, as a fixed table
would have them. That merges their vectors and their counts. Pairs are counted exactly, over the
merged ids, which flatters the fixed table.
"""

import argparse
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from benchmarks import results
from benchmarks.data_sets import NAMES, DataSet, open_data_set
from benchmarks.quality import over_seeds, report


def hashed(data: DataSet, columns: Sequence[str], rows: int, scratch: Path) -> DataSet:
    """Write the data again, with at most `rows` different ids in each of the columns."""
    paths = scratch / "hashed-train.parquet", scratch / "hashed-test.parquet"
    for frame, path in zip(data.frames(), paths, strict=True):
        for name in columns:
            hashes = pd.util.hash_pandas_object(frame[name], index=False)
            frame[name] = (hashes % rows).astype("int64")
        frame.to_parquet(path)
    return replace(data, train=paths[0], test=paths[1], sides={})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", nargs="?", choices=NAMES, default="frappe")
    parser.add_argument("--columns", nargs="+", default=["user", "item"])
    parser.add_argument("--rows", nargs="+", type=int, default=[250, 1000, 4000, 16_000])
    parser.add_argument("--seeds", type=int, default=3)
    results.add_option(parser)
    options = parser.parse_args()

    settings = ["report.page=false", *(f"data.columns.{name}.kind=id" for name in options.columns)]
    with tempfile.TemporaryDirectory() as scratch:
        data = open_data_set(options.data, Path(scratch))
        for rows in options.rows:
            own = hashed(data, options.columns, rows, Path(scratch))
            figures = over_seeds(own, options.seeds, settings)
            report(f"{options.data} in {rows} rows", figures, options.json)


if __name__ == "__main__":
    main()
