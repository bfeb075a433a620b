"""What `embedloom export` does."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from embedloom.checkpoint.frozen import RowType, write_export
from embedloom.checkpoint.reading import table_named
from embedloom.data import open_writer
from embedloom.errors import InputError
from embedloom.ranking.serving.trained import KIND, open_trained
from embedloom.storage import PathLike


def export(
    run: Path, out: PathLike, *, dtype: RowType = "fp32", best: bool = False
) -> dict[str, Any]:
    """Write a folder for inference. No model is built, so the tables need not fit in memory."""
    if Path(out).suffix.lower() == ".parquet":
        raise InputError(f"an export is a folder; to write a table to {out}, add --table NAME")
    trained = open_trained(run, best=best)
    write_export(out, trained.weights, kind=KIND, dtype=dtype, texts=trained.texts())
    sources = trained.weights.sources.values()
    return {
        "tables": len(sources),
        "keys": sum(source.num_keys for source in sources),
        "bytes": sum(file.stat().st_size for file in Path(out).iterdir()),
    }


def export_table(run: Path, name: str, out: PathLike, *, best: bool = False) -> dict[str, Any]:
    """Write one table as the columns `key` and `vector`."""
    source = table_named(name, open_trained(run, best=best).weights.sources, run)
    with open_writer(out) as writer:
        writer.write(_columns(np.empty(0, np.int64), np.empty((0, source.dim), np.float32)))
        for keys, rows in source.batches():
            writer.write(_columns(keys.numpy(), rows.float().numpy()))
    return {"tables": 1, "keys": source.num_keys, "bytes": Path(out).stat().st_size}


def _columns(keys: np.ndarray, rows: np.ndarray) -> pa.Table:
    vectors = pa.FixedSizeListArray.from_arrays(rows.reshape(-1), rows.shape[1])
    return pa.table({"key": keys, "vector": vectors})
