"""Looking into a checkpoint or an export without a model."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from embedloom.checkpoint.bundles import read_bundle
from embedloom.checkpoint.delta import BrokenChain, chain_of, link
from embedloom.checkpoint.export.folder import Checkpoint, Export, find_export_damage, is_export
from embedloom.checkpoint.format import StoredTable, count_keys, read_manifest, table_named
from embedloom.checkpoint.history import resolve
from embedloom.checkpoint.loading import open_checkpoint
from embedloom.errors import InputError
from embedloom.storage import DamagedManifest, PathLike, explained, find_damage


def read_state(path: PathLike) -> dict[str, Any]:
    """Return the `state` that was given to `save`, from a checkpoint or a run's folder.

    Raises:
        InputError: There is no checkpoint, or its manifest or state is damaged.
    """
    root = resolve(path)
    return read_bundle(root, read_manifest(root).state)


def read_table(path: PathLike, name: str) -> tuple[Tensor, Tensor]:
    """Read one table without a model.

    Args:
        path: A checkpoint, a run's folder, or an export, whose rows come as float32.
        name: The table's name.

    Returns:
        The keys and their rows, row for row, in no particular order.

    Raises:
        InputError: There is no such table, or a file of it is damaged.
    """
    weights = Export(path) if is_export(path) else Checkpoint(path)
    source = table_named(name, weights.sources, weights.root)
    keys = torch.empty(source.num_keys, dtype=torch.int64, device="cpu")
    rows, done = keys.new_empty((source.num_keys, source.dim), dtype=source.dtype), 0
    with explained("read the checkpoint"):
        for some_keys, some_rows in source.batches():
            place = slice(done, done + len(some_keys))
            keys[place], rows[place], done = some_keys, some_rows, place.stop
    return keys, rows


def verify(path: PathLike) -> list[str]:
    """Read every file that a load may need. Return a line for each that is missing or damaged.

    Of an export, the first such file is named.
    """
    if is_export(path):
        return find_export_damage(Path(path))
    try:
        root, manifest = open_checkpoint(path)
    except (BrokenChain, DamagedManifest) as error:
        return [str(error)]
    return find_damage(root, manifest.files())


def describe(path: PathLike) -> dict[str, Any]:
    """Summarize a checkpoint, or a run's, from its manifest and the sizes of its files.

    Returns:
        JSON values: tables, sizes, optimizers, `state`, bases, and any `problems` seen. A delta's
        `bytes` leave out its bases.

    Raises:
        InputError: There is no checkpoint, or its manifest is damaged.
    """
    if is_export(path):
        raise InputError(f"{path} is an export, not a checkpoint: its export.json lists its tables")
    root = resolve(path)
    manifest = read_manifest(root)
    files = list(manifest.files())
    try:
        chain = chain_of(root)
        problems = find_damage(root, link(chain).files(), contents=False)
    except (BrokenChain, DamagedManifest) as error:
        chain, problems = [], [str(error)]
    return {
        "path": str(root),
        "version": manifest.version,
        "created": manifest.created.isoformat(timespec="seconds"),
        "ranks": manifest.ranks,
        "imported_from": manifest.imported_from,
        "bases": [str(folder) for folder, _ in chain[1:]],
        "files": len(files),
        "bytes": sum(file.size for file in files),
        "keys": sum(table.num_keys for table in manifest.tables.values()),
        "tables": {name: _describe_table(table) for name, table in manifest.tables.items()},
        "dense_bytes": manifest.dense.file.size if manifest.dense.file else 0,
        "optimizers": [item["class"] for item in manifest.optimizers.value],
        "schedulers": [item["class"] for item in manifest.schedulers.value],
        "state": manifest.state.value,
        "problems": problems,
    }


def _describe_table(table: StoredTable) -> dict[str, Any]:
    delta = {"changed": count_keys(table.shards), "removed": count_keys(table.removed)}
    return {
        "keys": table.num_keys,
        "dim": table.dim,
        "dtype": str(table.columns["weight"].dtype).removeprefix("torch."),
        "slots": table.slots,
        "clock": table.clock,
        "parts": len(table.shards),
        "bytes": sum(file.size for file in table.files()),
        "delta": delta if table.delta else None,
        "waiting": table.waiting.num_keys if table.waiting else 0,
        "limits": table.limits,
        "stats": table.stats,
    }
