"""Turns a delta and all that it rests on into one checkpoint that needs no other."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from embedloom.checkpoint import ordering
from embedloom.checkpoint.chain import Stored
from embedloom.checkpoint.draft import Draft
from embedloom.checkpoint.manifest import MANIFEST, VERSION, Bundle, Part, StoredTable
from embedloom.checkpoint.parts import TableReader, write_part
from embedloom.checkpoint.reading import open_checkpoint
from embedloom.checkpoint.tensors import Pieces
from embedloom.checkpoint.threads import in_threads
from embedloom.errors import InputError
from embedloom.storage import (
    CHUNK_BYTES,
    PathLike,
    explained,
    verify_checksums,
    write_file,
)
from embedloom.tables import buckets_of


def merge(path: PathLike, out: PathLike) -> None:
    """Write the checkpoint at `path` to `out` as a full save would have.

    `out` is a new folder, or the checkpoint's own. Later deltas apply to the result as before.
    """
    root, manifest = open_checkpoint(path)
    out = Path(out)
    with explained(f"merge into {out}"):
        if (out / MANIFEST).exists() and not out.samefile(root):
            raise InputError(f"{out} holds another checkpoint: merge into a new folder")
        verify_checksums(root, manifest.files())
        with contextlib.closing(Draft(out)) as draft:
            writer = _Writer(root, draft)
            tables = enumerate(manifest.tables.items())
            merged = replace(
                manifest,
                id=draft.id,
                version=VERSION,
                base=None,
                merged_from=manifest.save_id,
                tables={name: writer.table(table, f"table{n}") for n, (name, table) in tables},
                state=writer.bundle(manifest.state),
                dense=writer.bundle(manifest.dense),
                optimizers=writer.bundle(manifest.optimizers),
                schedulers=writer.bundle(manifest.schedulers),
                random=[writer.bundle(bundle) for bundle in manifest.random],
            )
            draft.commit(merged)


class _Writer:
    def __init__(self, source: Path, draft: Draft) -> None:
        self._source, self._root, self._data = source, draft.root, draft.data

    def bundle(self, bundle: Bundle) -> Bundle:
        if bundle.file is None:
            return bundle
        source = self._source / bundle.file.path
        copy = write_file(self._root, f"{self._data}/{source.name}", _chunks(source))
        return replace(bundle, file=copy)

    def table(self, table: StoredTable, stem: str) -> StoredTable:
        waiting = table.waiting and self._columns(table.waiting, f"{stem}-waiting")
        return replace(self._columns(table, stem), waiting=waiting)

    def _columns(self, stored: Stored, stem: str) -> Stored:
        reader = TableReader(self._source, stored, list(stored.columns))

        def write(buckets: range) -> Part | None:
            batches = list(replace(reader, buckets=buckets).batches())
            if not batches:
                return None
            of_key = buckets_of(torch.cat([batch["key"] for batch in batches])).numpy()
            sizes = np.bincount(of_key - buckets.start, minlength=len(buckets))
            pieces = {name: Pieces.joined([b[name] for b in batches]) for name in stored.columns}
            return write_part(self._root, f"{self._data}/{stem}", buckets, sizes, pieces)

        # Two parts are in memory at once, so that one is read while the other goes to the disk.
        runs = reader.runs(ordering.PART_BYTES // 2)
        parts = [part for part in in_threads(write, runs, threads=2) if part]
        return replace(stored, parts=parts, delta=None, bases=())


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as stream:
        while chunk := stream.read(CHUNK_BYTES):
            yield chunk
