"""`merge`, which writes a chain of deltas as one full checkpoint."""

import dataclasses
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from embedloom import storage
from embedloom.checkpoint import shards
from embedloom.checkpoint.background import wait_for_save
from embedloom.checkpoint.delta import Stored
from embedloom.checkpoint.format import MANIFEST, Bundle, Shard
from embedloom.checkpoint.history import run_lock
from embedloom.checkpoint.loading import open_checkpoint
from embedloom.checkpoint.shards import TableReader, in_threads, write_shard
from embedloom.checkpoint.tensors import StreamedTensor
from embedloom.checkpoint.writer import CheckpointWriter
from embedloom.errors import InputError
from embedloom.storage import PathLike, copy_file, explained, verify_checksums
from embedloom.tables import buckets_of


def merge(path: PathLike, out: PathLike) -> None:
    """Write a delta and its bases as one full checkpoint. Later deltas still apply to it.

    Args:
        path: A checkpoint, or a run's folder.
        out: A new folder, or the checkpoint's own.

    Raises:
        InputError: A file is damaged, or `out` holds another checkpoint or cannot be written.
    """
    wait_for_save()
    with (
        explained(f"merge into {out}"),
        storage.mirrored(out) as out,
        run_lock(out),
        CheckpointWriter(out) as writer,
    ):
        root, manifest = open_checkpoint(path)
        if (out / MANIFEST).exists() and not out.samefile(root):
            raise InputError(f"{out} holds another checkpoint: merge into a new folder")
        verify_checksums(root, manifest.files())

        def copy(bundle: Bundle) -> Bundle:
            if bundle.file is None:
                return bundle
            source = root / bundle.file.path
            return Bundle(bundle.value, copy_file(source, out, f"{writer.data}/{source.name}"))

        tables = {}
        for number, (name, table) in enumerate(manifest.tables.items()):
            stem = f"{writer.data}/table{number}"
            waiting = table.waiting and _merge_columns(root, table.waiting, out, f"{stem}-waiting")
            tables[name] = replace(_merge_columns(root, table, out, stem), waiting=waiting)
        merged = replace(
            manifest,
            id=writer.id,
            base=None,
            merged_from=manifest.save_id,
            tables=tables,
            state=copy(manifest.state),
            dense=copy(manifest.dense),
            optimizers=copy(manifest.optimizers),
            schedulers=copy(manifest.schedulers),
            random=[copy(bundle) for bundle in manifest.random],
        )
        writer.commit(merged)


def _merge_columns(root: Path, stored: Stored, out: Path, stem: str) -> Stored:
    reader = TableReader(root, stored, list(stored.columns))

    def write(buckets: range) -> Shard | None:
        batches = list(dataclasses.replace(reader, buckets=buckets).batches())
        if not batches:
            return None
        of_key = buckets_of(torch.cat([batch["key"] for batch in batches])).numpy()
        sizes = np.bincount(of_key - buckets.start, minlength=len(buckets))
        tensors = {n: StreamedTensor.joined([b[n] for b in batches]) for n in stored.columns}
        return write_shard(out, stem, buckets, sizes, tensors)

    # Two shards are in memory at once, so that one is read while the other goes to the disk.
    written = in_threads(write, reader.runs(shards.SHARD_BYTES // 2), threads=2)
    return replace(stored, shards=list(filter(None, written)), delta=None, bases=())
