"""The layout of an export's file of tables, and writing that file in one pass over the rows.

A table's keys are sorted by their hash. The hash's top bits pick a slot, and a directory gives the
first row of each slot. Fewer of those bits pick a block: the slots that share one checksum.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
import xxhash
from torch import Tensor

from embedloom.checkpoint.tensors import SafetensorsHeader, TensorSpec
from embedloom.errors import InputError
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


@dataclass(frozen=True)
class TableShape:
    """One table, as the manifest lists it."""

    num_keys: int
    dim: int
    slot_bits: int
    block_bits: int

    def __post_init__(self) -> None:
        sized = self.num_keys >= 0 and 0 < self.dim < 2**31
        if not (sized and 0 < self.block_bits <= self.slot_bits < 63):
            raise ValueError(f"impossible table: {self}")

    @classmethod
    def fitting(cls, num_keys: int, dim: int, dtype: RowType) -> Self:
        """Choose the numbers of slots and blocks for a table of this size."""
        blocks = num_keys * (8 + row_spec(dim, dtype).nbytes) // _BLOCK_BYTES
        slot_bits = max(1, (num_keys // _KEYS_PER_SLOT).bit_length())
        return cls(num_keys, dim, slot_bits, min(max(1, blocks.bit_length()), slot_bits))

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
        specs = {}
        for name, shape in shapes.items():
            row = row_spec(shape.dim, dtype)
            specs[f"{name}/keys"] = TensorSpec(torch.int64, (shape.num_keys,))
            specs[f"{name}/rows"] = TensorSpec(row.dtype, (shape.num_keys, *row.shape))
            specs[f"{name}/directory"] = TensorSpec(torch.int64, ((1 << shape.slot_bits) + 1,))
            specs[f"{name}/checksums"] = TensorSpec(torch.uint64, (1 << shape.block_bits,))
        self.header = SafetensorsHeader(specs, {"id": id})
        self.row_bytes = {name: row_spec(s.dim, dtype).nbytes for name, s in shapes.items()}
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


class _EncodedRows(NamedTuple):
    hashes: np.ndarray
    keys: np.ndarray
    encoded: np.ndarray
    """uint8 [keys, row bytes]."""


def write_tables(path: Path, layout: ExportLayout, sources: Mapping[str, TableSource]) -> None:
    """Write the file of tables, holding little more than a bucket's rows at a time.

    Raises:
        InputError: A row is not finite in the layout's dtype, or a source is not as it claims.
    """
    tables = (_table_pieces(layout, name, sources[name]) for name in layout.shapes)
    write_scattered(path, itertools.chain([(0, layout.header.encoded)], *tables))


def _table_pieces(
    layout: ExportLayout, name: str, source: TableSource
) -> Iterator[tuple[int, memoryview]]:
    shape, offsets = layout.shapes[name], layout.offsets[name]
    width, step = layout.row_bytes[name], shape.slots_per_block
    written = 0
    for blocks, rows in _whole_blocks(name, source, layout):
        order = rows.hashes.argsort()
        keys, encoded = rows.keys[order], rows.encoded.take(order, axis=0)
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


def _whole_blocks(
    name: str, source: TableSource, layout: ExportLayout
) -> Iterator[tuple[range, _EncodedRows]]:
    """Consecutive ranges that cover all blocks, each with its rows in any order."""
    block_bits = layout.shapes[name].block_bits
    # The source is in order of a hash's first bits only, so those are all that it can be cut by.
    bits = min(block_bits, BUCKET_BITS)
    no_rows = torch.empty(0, dtype=torch.int64), torch.empty(0, source.dim)
    waiting, done, latest = [_encode(name, *no_rows, layout.dtype)], 0, 0
    for keys, vectors in source.batches():
        if not len(keys):
            continue
        rows = _encode(name, keys, vectors, layout.dtype)
        groups = (rows.hashes >> (64 - bits)).view(np.int64)
        if (np.diff(groups, prepend=latest) < 0).any():
            raise InputError(f"table {name!r}: its keys are not stored in order of bucket")
        latest = int(groups[-1])
        cut, reached = int(groups.searchsorted(latest)), latest << (block_bits - bits)
        if reached > done:
            head = _EncodedRows(*(part[:cut] for part in rows))
            yield range(done, reached), _joined([*waiting, head])
            waiting, done = [], reached
        waiting.append(_EncodedRows(*(part[cut:] for part in rows)))
    yield range(done, 1 << block_bits), _joined(waiting)


def _joined(pieces: list[_EncodedRows]) -> _EncodedRows:
    return _EncodedRows(*map(np.concatenate, zip(*pieces, strict=True)))


def _encode(name: str, keys: Tensor, vectors: Tensor, dtype: RowType) -> _EncodedRows:
    vectors = vectors.float()
    peaks = vectors.abs().amax(dim=1, keepdim=True)
    fitting = (peaks.half() if dtype == "fp16" else peaks).isfinite()
    if not fitting.all():
        row = int(fitting.byte().argmin())
        advice = "export it as fp32 or int8" if peaks[row].isfinite() else "training has diverged"
        raise InputError(
            f"table {name!r}: the row of key {int(keys[row])} holds {float(peaks[row]):g}, "
            f"which cannot be served as {dtype}: {advice}"
        )
    if dtype == "int8":
        scales = peaks / 127
        steps = (vectors / scales.where(scales > 0, 1)).round_().clamp_(-127, 127)
        stored = np.hstack([steps.to(torch.int8).numpy(), scales.numpy().view(np.int8)])
    else:
        stored = (vectors.half() if dtype == "fp16" else vectors).contiguous().numpy()
    hashes = np.empty(len(keys), np.uint64)
    hash_keys(keys.numpy(), hashes)
    return _EncodedRows(hashes, keys.numpy(), stored.view(np.uint8))
