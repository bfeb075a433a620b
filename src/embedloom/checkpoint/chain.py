"""From a delta back to the full save that it rests on."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from embedloom.checkpoint.manifest import (
    MANIFEST,
    Base,
    Manifest,
    Part,
    StoredColumns,
    StoredTable,
    read_manifest,
)
from embedloom.errors import InputError
from embedloom.storage import File, explained

Chain = list[tuple[Path, Manifest]]
"""Folders and their manifests, from a checkpoint back to a full save."""
Stored = TypeVar("Stored", bound=StoredColumns)


class BrokenChain(InputError):
    """What a delta rests on is missing, or is not what it was saved against."""


def base_of(root: Path, folder: Path, manifest: Manifest) -> Base:
    """How the delta in `root` names its base, so that the two can move together."""
    return Base(
        Path(os.path.relpath(folder.resolve(), root.resolve())).as_posix(), manifest.save_id
    )


def chain_of(root: Path) -> Chain:
    chain = [(root, read_manifest(root))]
    seen = {chain[0][1].save_id}
    while base := chain[-1][1].base:
        delta = chain[-1][0]
        with explained("read the checkpoint"):
            folder = (delta / base.path).resolve()
            if not (folder / MANIFEST).exists():
                raise BrokenChain(f"{delta} is a delta on {folder}, which is missing")
        manifest = read_manifest(folder)
        if manifest.save_id != base.id or base.id in seen:
            raise BrokenChain(
                f"{delta} is a delta on save {base.id}, but {folder} holds another, "
                f"{manifest.save_id}: it was saved over, or one of them is from another run"
            )
        seen.add(base.id)
        chain.append((folder, manifest))
    return chain


def link(chain: Chain) -> Manifest:
    """The newest manifest, with the bases of its tables. Those have absolute paths."""
    (root, newest), *older = chain

    def linked(stored: Stored, name: str, waiting: bool) -> Stored:
        bases: list[StoredColumns] = []
        oldest: StoredColumns = stored
        for folder, manifest in older:
            if oldest.delta is None:
                break
            table = manifest.tables.get(name)
            base = table.waiting if table and waiting else table
            if base is None or base.columns != stored.columns:
                break
            oldest = _located(base, folder)
            bases.append(oldest)
        if oldest.delta:
            raise BrokenChain(f"{root} holds changes to a table {name!r} that its base lacks")
        return replace(stored, bases=tuple(reversed(bases)))

    def linked_table(name: str, table: StoredTable) -> StoredTable:
        waiting = table.waiting and linked(table.waiting, name, waiting=True)
        return replace(linked(table, name, waiting=False), waiting=waiting)

    return replace(
        newest, tables={name: linked_table(name, t) for name, t in newest.tables.items()}
    )


def _located(stored: StoredColumns, folder: Path) -> StoredColumns:
    def file(own: File) -> File:
        return replace(own, path=str(folder / own.path))

    def parts(own: list[Part]) -> list[Part]:
        return [replace(p, rows=file(p.rows), slots=p.slots and file(p.slots)) for p in own]

    delta = stored.delta and replace(stored.delta, removed=parts(stored.removed))
    return StoredColumns(stored.columns, parts(stored.parts), delta=delta)
