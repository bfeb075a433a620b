"""Looking into a checkpoint without a model."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from embedloom.checkpoint.bundles import read_bundle
from embedloom.checkpoint.chain import BrokenChain, chain_of, link
from embedloom.checkpoint.files import PathLike, explained, find_all_damage, require_whole
from embedloom.checkpoint.history import resolve
from embedloom.checkpoint.manifest import (
    DamagedManifest,
    Manifest,
    StoredTable,
    count_keys,
    read_manifest,
)
from embedloom.checkpoint.parts import TableReader
from embedloom.errors import InputError

Found = TypeVar("Found")


def read_table(path: PathLike, name: str) -> tuple[Tensor, Tensor]:
    """A table's keys and its weights, row for row, in no particular order."""
    root, manifest = open_checkpoint(path)
    table = table_named(name, manifest.tables, root)
    reader = TableReader(root, table, ("key", "weight"))
    require_whole(root, reader.files())
    whole = {column: table.columns[column].empty(table.num_keys) for column in reader.columns}
    done = 0
    with explained("read the checkpoint"):
        for batch in reader.batches():
            for column, values in batch.items():
                whole[column][done : done + len(values)] = values
            done += len(batch["key"])
    return whole["key"], whole["weight"]


def read_state(path: PathLike) -> dict[str, Any]:
    """The `state` that was given to `save`."""
    root = resolve(path)
    manifest = read_manifest(root)
    require_whole(root, filter(None, [manifest.state.file]))
    return read_bundle(root, manifest.state)


def verify(path: PathLike) -> list[str]:
    """Read every file that a load may need. Return a line for each that is missing or damaged."""
    try:
        root, manifest = open_checkpoint(path)
    except (BrokenChain, DamagedManifest) as error:
        return [str(error)]
    return find_all_damage(root, manifest.files())


def describe(path: PathLike) -> dict[str, Any]:
    """A summary from manifests and file sizes, as JSON values. A delta's bytes are its own."""
    root = resolve(path)
    manifest = read_manifest(root)
    files = list(manifest.files())
    try:
        chain = chain_of(root)
        problems = find_all_damage(root, link(chain).files(), contents=False)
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
    delta = {"changed": count_keys(table.parts), "removed": count_keys(table.removed)}
    return {
        "keys": table.num_keys,
        "dim": table.dim,
        "dtype": str(table.columns["weight"].dtype).removeprefix("torch."),
        "slots": table.slots,
        "clock": table.clock,
        "parts": len(table.parts),
        "bytes": sum(file.size for file in table.files()),
        "delta": delta if table.delta else None,
        "waiting": table.waiting.num_keys if table.waiting else 0,
        "limits": table.limits,
        "stats": table.stats,
    }


def open_checkpoint(path: PathLike) -> tuple[Path, Manifest]:
    """A checkpoint's folder and its manifest, linked to its bases if it is a delta."""
    root = resolve(path)
    return root, link(chain_of(root))


def table_named(name: str, tables: Mapping[str, Found], owner: object) -> Found:
    if name not in tables:
        raise InputError(f"{owner} has no table {name!r}; its tables are: {listed(tables)}")
    return tables[name]


def listed(names: Iterable[str], limit: int = 30) -> str:
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return (", ".join(quoted[:limit]) or "none") + rest
