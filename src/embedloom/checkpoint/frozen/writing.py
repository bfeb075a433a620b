"""Writes the file of tables in one pass over the rows, holding little more than a bucket."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from embedloom.checkpoint.frozen.kernels import hash_keys
from embedloom.checkpoint.frozen.layout import Layout, RowType, row_bytes
from embedloom.checkpoint.frozen.sources import TableSource
from embedloom.errors import InputError
from embedloom.kernels.layout import BUCKET_BITS


class _Rows(NamedTuple):
    hashes: np.ndarray
    keys: np.ndarray
    encoded: np.ndarray
    """uint8 [keys, row bytes]."""


def write_tables(path: Path, layout: Layout, sources: Mapping[str, TableSource]) -> None:
    """Returns once the file is on the disk."""
    with path.open("xb") as file:
        file.write(layout.header)
        for name in layout.shapes:
            _write_table(file, layout, name, sources[name])
        file.flush()
        os.fsync(file.fileno())


def _write_table(file: BinaryIO, layout: Layout, name: str, source: TableSource) -> None:
    shape, offsets = layout.shapes[name], layout.offsets[name]
    width, step = row_bytes(shape.dim, layout.dtype), shape.slots_per_block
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
        for offset, values in (
            (offsets.keys + 8 * written, keys),
            (offsets.rows + width * written, encoded),
            (offsets.directory + 8 * step * blocks.start, directory),
            (offsets.checksums + 8 * blocks.start, checksums),
        ):
            file.seek(offset)
            file.write(values.reshape(-1).data)
        written += len(keys)
    if written != shape.num_keys:
        raise InputError(f"table {name!r} has {written:,} keys, but lists {shape.num_keys:,}")


def _whole_blocks(name: str, source: TableSource, layout: Layout) -> Iterator[tuple[range, _Rows]]:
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
            yield range(done, reached), _joined([*waiting, _Rows(*(part[:cut] for part in rows))])
            waiting, done = [], reached
        waiting.append(_Rows(*(part[cut:] for part in rows)))
    yield range(done, 1 << block_bits), _joined(waiting)


def _joined(pieces: list[_Rows]) -> _Rows:
    return _Rows(*map(np.concatenate, zip(*pieces, strict=True)))


def _encode(name: str, keys: Tensor, vectors: Tensor, dtype: RowType) -> _Rows:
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
    return _Rows(hashes, keys.numpy(), stored.view(np.uint8))
