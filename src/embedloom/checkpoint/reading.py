"""Opening a checkpoint, and finding a table in it."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from embedloom.checkpoint.bundles import read_bundle
from embedloom.checkpoint.chain import chain_of, link
from embedloom.checkpoint.history import resolve
from embedloom.checkpoint.manifest import Manifest, read_manifest
from embedloom.errors import InputError
from embedloom.storage import PathLike, verify_checksums

Found = TypeVar("Found")


def read_state(path: PathLike) -> dict[str, Any]:
    """The `state` that was given to `save`."""
    root = resolve(path)
    manifest = read_manifest(root)
    verify_checksums(root, filter(None, [manifest.state.file]))
    return read_bundle(root, manifest.state)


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
