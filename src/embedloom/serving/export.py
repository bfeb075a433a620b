"""Writing a trained model for inference, or one of its tables: what `embedloom export` does."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from embedloom.checkpoint import inspecting
from embedloom.checkpoint.export import (
    Checkpoint,
    RowType,
    TableSource,
    Weights,
    is_export,
    write_export,
)
from embedloom.checkpoint.format import table_named
from embedloom.data import Data, open_writer
from embedloom.data.id_texts import IdTexts
from embedloom.errors import InputError
from embedloom.ranking.trained import KIND, open_trained
from embedloom.retrieval.catalogue import Catalogue
from embedloom.retrieval.export import EXPORT_FOLDER, is_tree, open_tree
from embedloom.storage import PathLike

log = logging.getLogger(__name__)

FindTexts = Callable[[np.ndarray], pa.Array]


def export(
    run: Path,
    out: PathLike,
    *,
    dtype: RowType = "fp32",
    best: bool = False,
    users: Data | None = None,
    items: Data | None = None,
) -> dict[str, Any]:
    """Write an export. No model is built and no class is imported, and rows are streamed.

    Args:
        run: A run, one of its checkpoints, or another export.
        out: A new or empty folder.
        dtype: How rows are stored: fp32, fp16 or int8.
        best: Take the run's best checkpoint.
        users: A newer table of users, in place of the stored one.
        items: The same for items.

    Returns:
        The export's `tables`, `keys` and `bytes`.

    Raises:
        InputError: If `out` is taken, or a row cannot be stored. Nothing is written then.
    """
    if Path(out).suffix.lower() == ".parquet":
        raise InputError(f"an export is a folder; to write a table to {out}, add --table NAME")
    trained = open_trained(run, best=best, users=users, items=items)
    size = write_export(out, trained.weights, kind=KIND, dtype=dtype, texts=trained.texts())
    sources = trained.weights.sources.values()
    return {
        "tables": len(sources),
        "keys": sum(source.num_keys for source in sources),
        "bytes": size,
    }


def export_table(run: Path, name: str, out: PathLike, *, best: bool = False) -> dict[str, Any]:
    """Like `export`, but write only the table `name`: a file of the columns `key` and `vector`.

    A table of text ids gets the column `text` too, if `run` is a run that has kept their texts.
    """
    tree = open_tree(run) if is_tree(run) else None
    weights = tree.as_tables() if tree else open_trained(run, best=best).weights
    source = table_named(name, weights.sources, run)
    texts = _item_texts(tree.catalogue, name) if tree else _texts_for(source, weights)
    with open_writer(out) as writer:
        writer.write(_columns(np.empty(0, np.int64), np.empty((0, source.dim), np.float32), texts))
        for keys, rows in source.batches():
            writer.write(_columns(keys.numpy(), rows.float().numpy(), texts))
    return {"tables": 1, "keys": source.num_keys, "bytes": Path(out).stat().st_size}


def read_table(path: PathLike, name: str) -> tuple[Tensor, Tensor]:
    """Read one table without a model.

    Args:
        path: A checkpoint, a run's folder, or an export, whose rows come as float32.
        name: The table's name. In a tree's run or export, `item` and `node` have the vectors
            that it serves, with the attributes in them.

    Returns:
        The keys and their rows, row for row, in no particular order.

    Raises:
        InputError: There is no such table, or a file of it is damaged.
    """
    if (
        name in ("item", "node")
        and is_tree(path)
        and (is_export(path) or Path(path, EXPORT_FOLDER).exists())
    ):
        return inspecting.read_source(open_tree(path).as_tables().sources[name])
    return inspecting.read_table(path, name)


def _item_texts(catalogue: Catalogue, name: str) -> FindTexts | None:
    if name != "item" or catalogue.ids.type not in (pa.string(), pa.large_string()):
        return None
    return lambda keys: catalogue.ids.take(catalogue.index.find(keys))


def _texts_for(source: TableSource, weights: Weights) -> FindTexts | None:
    """The run's texts, if any of them is of this table."""
    if not isinstance(weights, Checkpoint):
        log.info("An export has only keys. For the text of text ids too, give its run")
    elif texts := IdTexts(weights.root.resolve().parents[1]):
        found = (texts.find(keys.numpy()) for keys, _ in source.batches())
        if any(part.null_count < len(part) for part in found):
            return texts.find
    return None


def _columns(keys: np.ndarray, rows: np.ndarray, texts: FindTexts | None) -> pa.Table:
    vectors = pa.FixedSizeListArray.from_arrays(rows.reshape(-1), rows.shape[1])
    table = pa.table({"key": keys, "vector": vectors})
    return table if texts is None else table.append_column("text", texts(keys))
