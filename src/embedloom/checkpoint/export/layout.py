"""The layout of an export's file of tables, and writing that file in one pass over the rows.

A table's keys are sorted by their hash. The hash's top bits pick a slot, and a directory gives the
first row of each slot. Fewer of those bits pick a block: the slots that share one checksum.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
import xxhash
from torch import Tensor

from embedloom.checkpoint.tensors import SafetensorsHeader, TensorSpec
from embedloom.errors import Diverged, InputError
from embedloom.kernels.cpu.stored import hash_keys
from embedloom.kernels.layout import BUCKET_BITS
from embedloom.storage import write_scattered

RowType = Literal["fp32", "fp16", "int8"]

_ROW_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "int8": torch.int8}
_SCALE_BYTES = 4  # An int8 row ends in the float32 that its values are multiplied by.
_KEYS_PER_SLOT = 4
_BLOCK_BYTES = 64 << 10


@dataclass(frozen=True)
class TableSource:
    """A table to read or export.

    Attributes:
        batches: Yields all keys and their rows in order of bucket, a few megabytes at a time.
    """

    num_keys: int
    dim: int
    batches: Callable[[], Iterator[tuple[Tensor, Tensor]]]
    dtype: torch.dtype = torch.float32


def row_spec(dim: int, dtype: RowType) -> TensorSpec:
    """Return how one row is stored."""
    return TensorSpec(_ROW_DTYPES[dtype], (dim + _SCALE_BYTES if dtype == "int8" else dim,))


def dtype_for(name: str, dtype: RowType) -> RowType:
    """Return how a table is stored when `dtype` is asked for. Counts are never rounded."""
    return "fp32" if name.endswith(".counts") else dtype


@dataclass(frozen=True)
class TableShape:
    """One table, as the manifest lists it. Without a `dtype` of its own, it has the file's."""

    num_keys: int
    dim: int
    slot_bits: int
    block_bits: int
    dtype: RowType | None = None

    def __post_init__(self) -> None:
        sized = self.num_keys >= 0 and 0 <= self.dim < 2**31
        if not (sized and 0 < self.block_bits <= self.slot_bits < 63):
            raise ValueError(f"impossible table: {self}")

    @classmethod
    def fitting(cls, num_keys: int, dim: int, dtype: RowType) -> Self:
        """Choose the numbers of slots and blocks for a table of this size."""
        blocks = num_keys * (8 + row_spec(dim, dtype).nbytes) // _BLOCK_BYTES
        slot_bits = max(1, (num_keys // _KEYS_PER_SLOT).bit_length())
        return cls(num_keys, dim, slot_bits, min(max(1, blocks.bit_length()), slot_bits), dtype)

    @property
    def slots_per_block(self) -> int:
        return 1 << (self.slot_bits - self.block_bits)


class TableOffsets(NamedTuple):
    """Where a table's four tensors start in the file."""

    keys: int
    rows: int
    directory: int
    checksums: int


class ExportLayout:
    """Where every table lies in the file. `id` ties the file's contents to one manifest."""

    def __init__(self, id: str, dtype: RowType, shapes: Mapping[str, TableShape]) -> None:
        self.id, self.dtype, self.shapes = id, dtype, dict(shapes)
        self._seed = xxhash.xxh3_64_intdigest(id.encode())
        self.dtypes = {name: shape.dtype or dtype for name, shape in shapes.items()}
        specs, self.row_bytes = {}, {}
        for name, shape in shapes.items():
            row = row_spec(shape.dim, self.dtypes[name])
            self.row_bytes[name] = row.nbytes
            specs[f"{name}/keys"] = TensorSpec(torch.int64, (shape.num_keys,))
            specs[f"{name}/rows"] = TensorSpec(row.dtype, (shape.num_keys, *row.shape))
            specs[f"{name}/directory"] = TensorSpec(torch.int64, ((1 << shape.slot_bits) + 1,))
            specs[f"{name}/checksums"] = TensorSpec(torch.uint64, (1 << shape.block_bits,))
        self.header = SafetensorsHeader(specs, {"id": id})
        self.offsets = {
            name: TableOffsets(*(self.header.offsets[f"{name}/{t}"] for t in TableOffsets._fields))
            for name in shapes
        }

    def checksum(self, directory: Any, keys: Any, rows: Any) -> int:
        """Return one block's checksum. `directory` includes the entry after its last slot."""
        digest = xxhash.xxh3_64(directory, seed=self._seed)
        digest.update(keys)
        digest.update(rows)
        return digest.intdigest()


class EncodedRows(NamedTuple):
    """Keys with their hashes, and with their rows as they are stored: uint8 [keys, row bytes]."""

    hashes: np.ndarray
    keys: np.ndarray
    encoded: np.ndarray

    @classmethod
    def of(cls, keys: np.ndarray, encoded: np.ndarray | None = None) -> Self:
        """Hash the keys. Removed keys have rows of no bytes."""
        hashes = np.empty(len(keys), np.uint64)
        hash_keys(keys, hashes)
        return cls(hashes, keys, np.empty((len(keys), 0), np.uint8) if encoded is None else encoded)

    @classmethod
    def joined(cls, pieces: Sequence["EncodedRows"], row_bytes: int) -> Self:
        """Concatenate any number of pieces."""
        none = np.empty(0, np.uint64), np.empty(0, np.int64), np.empty((0, row_bytes), np.uint8)
        return cls(*map(np.concatenate, zip(none, *pieces, strict=True)))

    def take(self, places: np.ndarray) -> "EncodedRows":
        """Return the rows at these places."""
        return EncodedRows(*(part.take(places, axis=0) for part in self))

    def in_order(self) -> "EncodedRows":
        """Return the rows in order of hash."""
        return self.take(self.hashes.argsort())


def write_tables(
    path: Path, layout: ExportLayout, sources: Mapping[str, Iterable[EncodedRows]]
) -> None:
    """Write the file of tables, holding little more than a bucket's rows at a time.

    Args:
        path: A new file.
        layout: Its tables.
        sources: Each table's rows, in order of bucket.

    Raises:
        InputError: A source is not as the layout claims.
    """
    tables = (_table_pieces(layout, name, sources[name]) for name in layout.shapes)
    write_scattered(path, itertools.chain([(0, layout.header.encoded)], *tables))


def _table_pieces(
    layout: ExportLayout, name: str, source: Iterable[EncodedRows]
) -> Iterator[tuple[int, memoryview]]:
    shape, offsets = layout.shapes[name], layout.offsets[name]
    width, step = layout.row_bytes[name], shape.slots_per_block
    written = 0
    for blocks, rows in whole_blocks(name, source, shape.block_bits, width):
        keys, encoded = rows.keys, rows.encoded
        slots = (rows.hashes >> (64 - shape.slot_bits)).view(np.int64) - blocks.start * step
        starts = np.zeros(len(blocks) * step + 1, np.int64)
        np.bincount(slots, minlength=len(starts) - 1).cumsum(out=starts[1:])
        directory = starts + written
        checksums = np.empty(len(blocks), np.uint64)
        for block in range(len(blocks)):
            first, last = block * step, (block + 1) * step
            own = slice(starts[first], starts[last])
            checksums[block] = layout.checksum(directory[first : last + 1], keys[own], encoded[own])
        yield offsets.keys + 8 * written, keys.data
        yield offsets.rows + width * written, encoded.reshape(-1).data
        yield offsets.directory + 8 * step * blocks.start, directory.data
        yield offsets.checksums + 8 * blocks.start, checksums.data
        written += len(keys)
    if written != shape.num_keys:
        raise InputError(f"table {name!r} has {written:,} keys, but lists {shape.num_keys:,}")


def whole_blocks(
    name: str, source: Iterable[EncodedRows], block_bits: int, row_bytes: int
) -> Iterator[tuple[range, EncodedRows]]:
    """Yield consecutive ranges that cover all blocks, each with its rows in order of hash."""
    # The source is in order of a hash's first bits only, so those are all that it can be cut by.
    bits = min(block_bits, BUCKET_BITS)
    waiting: list[EncodedRows] = []
    done = latest = 0
    for rows in source:
        if not len(rows.keys):
            continue
        groups = (rows.hashes >> (64 - bits)).view(np.int64)
        if (np.diff(groups, prepend=latest) < 0).any():
            raise InputError(f"table {name!r}: its keys are not stored in order of bucket")
        latest = int(groups[-1])
        cut, reached = int(groups.searchsorted(latest)), latest << (block_bits - bits)
        if reached > done:
            head = EncodedRows(*(part[:cut] for part in rows))
            yield range(done, reached), EncodedRows.joined([*waiting, head], row_bytes).in_order()
            waiting, done = [], reached
        waiting.append(EncodedRows(*(part[cut:] for part in rows)))
    yield range(done, 1 << block_bits), EncodedRows.joined(waiting, row_bytes).in_order()


def encoded_batches(name: str, source: TableSource, dtype: RowType) -> Iterator[EncodedRows]:
    """Yield a source's batches as `encode` stores them."""
    return (encode(name, keys, vectors, dtype) for keys, vectors in source.batches())


def encode(name: str, keys: Tensor, vectors: Tensor, dtype: RowType) -> EncodedRows:
    """Return rows of the table `name` as they are stored.

    Raises:
        InputError: A row is not finite as `dtype`.
    """
    vectors = vectors.float()
    peaks = vectors.abs().amax(dim=1, keepdim=True)
    fitting = (peaks.half() if dtype == "fp16" else peaks).isfinite()
    if not fitting.all():
        row = int(fitting.byte().argmin())
        advice = "export it as fp32 or int8" if peaks[row].isfinite() else "training has diverged"
        raise (InputError if peaks[row].isfinite() else Diverged)(
            f"table {name!r}: the row of key {int(keys[row])} holds {float(peaks[row]):g}, "
            f"which cannot be served as {dtype}: {advice}"
        )
    if dtype == "int8":
        scales = peaks / 127
        steps = (vectors / scales.where(scales > 0, 1)).round_().clamp_(-127, 127)
        stored = np.hstack([steps.to(torch.int8).numpy(), scales.numpy().view(np.int8)])
    else:
        stored = (vectors.half() if dtype == "fp16" else vectors).contiguous().numpy()
    return EncodedRows.of(keys.numpy(), stored.view(np.uint8))
