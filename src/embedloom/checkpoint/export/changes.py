"""How a model's tables differ from a store's current version."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from embedloom import storage
from embedloom.checkpoint.delta import chain_of, link
from embedloom.checkpoint.export.layers import Layer, merged_batches, merged_between
from embedloom.checkpoint.export.layout import (
    EncodedRows,
    RowType,
    TableSource,
    dtype_for,
    encode,
    encoded_batches,
    whole_blocks,
)
from embedloom.checkpoint.format import StoredColumns
from embedloom.checkpoint.shards import TableReader
from embedloom.kernels.layout import BUCKET_BITS

_BYTES_IN_MEMORY = 64 << 20


class Change(NamedTuple):
    """Some of a table's changes. A key that is in both parts has a row afterwards.

    A table's changes come in order of bucket.
    """

    table: str
    written: EncodedRows
    removed: EncodedRows


class Spool:
    """Holds tables' rows until all have come: a file of tables starts with their numbers."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY, dir=str(folder))  # noqa: SIM115
        self._pieces: dict[str, list[tuple[int, int, int]]] = {}

    def close(self) -> None:
        self._file.close()

    def append(self, name: str, rows: EncodedRows) -> None:
        """Add rows to those of a table."""
        if len(rows.keys):
            count, width = rows.encoded.shape
            self._pieces.setdefault(name, []).append((self._file.tell(), count, width))
            self._file.write(rows.keys.tobytes() + rows.encoded.tobytes())

    def num_keys(self) -> dict[str, int]:
        """Return how many rows there are, for each table that has any."""
        return {name: sum(count for _, count, _ in own) for name, own in self._pieces.items()}

    def batches(self, name: str) -> Iterator[EncodedRows]:
        """Yield a table's rows as they came."""
        for offset, count, width in self._pieces[name]:
            self._file.seek(offset)
            data = np.frombuffer(bytearray(self._file.read(count * (8 + width))), np.uint8)
            keys, rows = np.split(data, [8 * count])
            yield EncodedRows.of(keys.view(np.int64), rows.reshape(count, width))


@contextlib.contextmanager
def spooled(changes: Iterable[Change], folder: Path) -> Iterator[tuple[Spool, Spool]]:
    """Yield the removed keys and the written rows, spilled to `folder` if they are many."""
    with contextlib.closing(Spool(folder)) as removed, contextlib.closing(Spool(folder)) as written:
        for change in changes:
            removed.append(change.table, change.removed)
            written.append(change.table, change.written)
        yield removed, written


def compared(name: str, source: TableSource, layers: Sequence[Layer]) -> Iterator[Change]:
    """Read a whole table beside the stored one. Rows that would be stored alike are unchanged."""
    width, shift = layers[0].layout.row_bytes[name], 64 - BUCKET_BITS
    batches = encoded_batches(name, source, layers[0].layout.dtypes[name])
    for buckets, new in whole_blocks(name, batches, BUCKET_BITS, width):
        old, _ = merged_between(layers, name, width, buckets.start << shift, buckets.stop << shift)
        _, here, there = np.intersect1d(new.hashes, old.hashes, True, return_indices=True)
        changed = np.ones(len(new.keys), bool)
        changed[here] = (new.encoded.take(here, 0) != old.encoded.take(there, 0)).any(axis=1)
        removed = EncodedRows.of(np.delete(old.keys, there))
        yield Change(name, new.take(np.flatnonzero(changed)), removed)


def saved_since(root: Path, id: str, dtype: RowType) -> Iterator[Change] | None:
    """Read only the deltas from checkpoint `id` to that in `root`. None if there are no such."""
    chain = chain_of(root)
    ids, tables = [manifest.id for _, manifest in chain], link(chain).tables
    if id not in ids or any(len(table.bases) < ids.index(id) for table in tables.values()):
        return None

    def changes(steps: int) -> Iterator[Change]:
        for name, table in tables.items() if steps else ():
            later = table.bases[len(table.bases) - steps + 1 :]
            alone = replace(table, bases=(StoredColumns(table.columns, []), *later))
            reader = TableReader(root, alone, ("key", "weight"))
            storage.verify_checksums(root, reader.files())
            none = EncodedRows.joined([], 0)
            for batch in reader.batches():
                rows = encode(name, batch["key"], batch["weight"], dtype_for(name, dtype))
                yield Change(name, rows, none)
            gone = [b["key"].numpy() for layer in reader.layers() for b in layer.removed.batches()]
            yield Change(
                name, none, EncodedRows.of(np.unique(np.hstack([none.keys, *gone]))).in_order()
            )

    return changes(ids.index(id))


def merged(layers: Sequence[Layer], row_bytes: dict[str, int]) -> Iterator[Change]:
    """Return what consecutive layers change together."""
    for name, width in row_bytes.items():
        if any(name in layer.layout.shapes for layer in layers):
            yield from (Change(name, *parts) for parts in merged_batches(layers, name, width))
