"""Looking into a checkpoint without a model."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from embedloom.checkpoint.bundles import read_bundle
from embedloom.checkpoint.files import (
    PathLike,
    explained,
    find_all_damage,
    find_damage,
    require_whole,
)
from embedloom.checkpoint.history import resolve
from embedloom.checkpoint.manifest import VERSION, DamagedManifest, Manifest, read_manifest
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
        for part in table.parts:
            with reader.open(part) as files:
                for column, values in whole.items():
                    files[column].read_into(column, 0, values[done : done + part.num_keys])
            done += part.num_keys
    return whole["key"], whole["weight"]


def read_state(path: PathLike) -> dict[str, Any]:
    """The `state` that was given to `save`."""
    root, manifest = open_checkpoint(path)
    require_whole(root, filter(None, [manifest.state.file]))
    return read_bundle(root, manifest.state)


def verify(path: PathLike) -> list[str]:
    """Read every file, and return a line for each that is missing, cut off or altered."""
    try:
        root, manifest = open_checkpoint(path)
    except DamagedManifest as error:
        return [str(error)]
    return find_all_damage(root, manifest.files())


def describe(path: PathLike) -> dict[str, Any]:
    """A summary from the manifest and the files' sizes, as plain JSON values."""
    root, manifest = open_checkpoint(path)
    files = list(manifest.files())
    tables = {
        name: {
            "keys": table.num_keys,
            "dim": table.dim,
            "dtype": str(table.columns["weight"].dtype).removeprefix("torch."),
            "slots": table.slots,
            "clock": table.clock,
            "parts": len(table.parts),
            "bytes": sum(file.size for file in table.files()),
        }
        for name, table in manifest.tables.items()
    }
    return {
        "path": str(root),
        "version": VERSION,
        "created": manifest.created.isoformat(timespec="seconds"),
        "ranks": manifest.ranks,
        "imported_from": manifest.imported_from,
        "files": len(files),
        "bytes": sum(file.size for file in files),
        "keys": sum(table.num_keys for table in manifest.tables.values()),
        "tables": tables,
        "dense_bytes": manifest.dense.file.size if manifest.dense.file else 0,
        "optimizers": [item["class"] for item in manifest.optimizers.value],
        "schedulers": [item["class"] for item in manifest.schedulers.value],
        "state": manifest.state.value,
        "problems": [fault for f in files if (fault := find_damage(root, f, contents=False))],
    }


def open_checkpoint(path: PathLike) -> tuple[Path, Manifest]:
    root = resolve(path)
    return root, read_manifest(root)


def table_named(name: str, tables: Mapping[str, Found], owner: object) -> Found:
    if name not in tables:
        raise InputError(f"{owner} has no table {name!r}; its tables are: {listed(tables)}")
    return tables[name]


def listed(names: Iterable[str], limit: int = 30) -> str:
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return (", ".join(quoted[:limit]) or "none") + rest
