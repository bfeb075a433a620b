"""Read-only tables in a mapped file.

Opening reads the header and nothing else. A block is held against its checksum the first time that
a lookup needs it, so no damaged byte is ever used.
"""

import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embedloom.checkpoint.frozen import kernels
from embedloom.checkpoint.frozen.layout import Layout, row_bytes
from embedloom.checkpoint.reading import table_named
from embedloom.errors import InputError
from embedloom.kernels.cpu import memory
from embedloom.kernels.layout import FLOAT16, FLOAT32
from embedloom.kernels.plans import bounds_of
from embedloom.storage import File, explained, verify_checksums
from embedloom.tables.ids import as_keys
from embedloom.tables.lookup import copy_vectors

_BATCH_BYTES = 8 << 20
_TO_READ = "read the export"


class FrozenTables:
    """Threads and forked processes may share them."""

    def __init__(self, path: Path, layout: Layout) -> None:
        self.path, self.layout = path, layout
        self.encoding = {"fp32": FLOAT32, "fp16": FLOAT16}.get(layout.dtype)
        """None if the kernels of live tables cannot read the rows as they are stored."""
        verify_checksums(path.parent, [File(path.name, layout.size, "")], contents=False)
        with explained(_TO_READ):
            self._file = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._file).atexit = False
            if self._read(0, len(layout.header)) != layout.header:
                raise InputError(f"{path} was altered, or is from another export")
            mapping = mmap.mmap(self._file, layout.size, access=mmap.ACCESS_READ)
            mapping.madvise(mmap.MADV_RANDOM)
        self._bytes = np.frombuffer(mapping, np.uint8)

        self._names = list(layout.shapes)
        self._numbers = {name: number for number, name in enumerate(self._names)}
        shapes = layout.shapes.values()
        self._first_blocks = bounds_of([1 << shape.block_bits for shape in shapes])
        self._checked = np.zeros(self._first_blocks[-1], np.bool_)
        self._records = np.array([self._record(name) for name in self._names], kernels.TABLE)
        # Zeros are a row of zeros in every encoding.
        self._default_row = np.zeros(self._records["row_bytes"].max(initial=0), np.uint8)
        self._default_address = self._default_row.ctypes.data

    def lookup(self, name: str, keys: Any) -> Tensor:
        """Keys of any shape to float32 `[..., dim]`. An unknown key gives zeros."""
        keys = as_keys(keys)
        dim, bounds = (
            table_named(name, self.layout.shapes, self.path).dim,
            np.array([0, keys.numel()]),
        )
        addresses = self.find([name], keys.reshape(-1).contiguous(), bounds)
        return self.decode(addresses, bounds, [dim]).view(*keys.shape, dim)

    def contains(self, name: str, keys: Any) -> Tensor:
        keys = as_keys(keys)
        table_named(name, self.layout.shapes, self.path)
        addresses = self.find(
            [name], keys.cpu().flatten().contiguous(), np.array([0, keys.numel()])
        )
        return self.known(addresses).view(keys.shape).to(keys.device)

    def find(self, names: Sequence[str], keys: Tensor, bounds: np.ndarray) -> Tensor:
        """The address of each key's row. Table `names[t]` has `keys[bounds[t]:bounds[t + 1]]`."""
        records = self._records[[self._numbers[name] for name in names]]
        addresses = memory.empty(len(keys), dtype=torch.int64)
        found = addresses.numpy()
        while True:
            kernels.find(bounds, records, keys, self._checked, self._default_address, found)
            if found.min(initial=0) >= 0:
                return addresses
            self._check(np.unique(~found[found < 0]))

    def known(self, addresses: Tensor) -> Tensor:
        return torch.from_numpy(addresses.numpy() != self._default_address)

    def decode(self, addresses: Tensor, bounds: np.ndarray, dims: list[int]) -> Tensor:
        """The rows at `addresses` as float32, end to end."""
        starts = bounds_of(np.diff(bounds) * dims)
        vectors = memory.empty(int(starts[-1]))
        targets = vectors.data_ptr() + 4 * starts[:-1]
        if self.encoding is None:
            kernels.expand_int8(bounds, bounds, np.array(dims), addresses, targets)
        else:
            copy_vectors(addresses, bounds, dims, [self.encoding] * len(dims), targets)
        return vectors

    def batches(self, name: str) -> Iterator[tuple[Tensor, Tensor]]:
        """All keys of a table and their float32 rows, in order of hash."""
        shape, offsets = self.layout.shapes[name], self.layout.offsets[name]
        number, width = self._numbers[name], row_bytes(shape.dim, self.layout.dtype)
        self._check(np.arange(*self._first_blocks[number : number + 2]))
        step = max(1, _BATCH_BYTES // (4 * shape.dim))
        for start in range(0, shape.num_keys, step):
            count = min(step, shape.num_keys - start)
            with explained(_TO_READ):
                keys = np.frombuffer(self._read(offsets.keys + 8 * start, 8 * count), np.int64)
                rows = np.frombuffer(self._read(offsets.rows + width * start, width * count), "u1")
            addresses = torch.arange(count) * width + rows.ctypes.data
            vectors = self.decode(addresses, np.array([0, count]), [shape.dim])
            yield torch.tensor(keys), vectors.view(count, shape.dim)

    def verify(self) -> None:
        """Check every block now."""
        self._check(np.flatnonzero(~self._checked))

    def _check(self, blocks: np.ndarray) -> None:
        numbers = self._first_blocks.searchsorted(blocks, side="right") - 1
        own_blocks = blocks - self._first_blocks[numbers]
        with explained(_TO_READ):
            for number, block in zip(numbers.tolist(), own_blocks.tolist(), strict=True):
                if not self._is_whole(name := self._names[number], block):
                    raise InputError(
                        f"{self.path} was altered: table {name!r} does not match its checksum"
                    )
        self._checked[blocks] = True

    def _is_whole(self, name: str, block: int) -> bool:
        shape, offsets = self.layout.shapes[name], self.layout.offsets[name]
        width, slots = row_bytes(shape.dim, self.layout.dtype), shape.slots_per_block
        directory = self._read(offsets.directory + 8 * slots * block, 8 * slots + 8)
        start, stop = _word(directory[:8]), _word(directory[-8:])
        if not start <= stop <= shape.num_keys:
            return False
        keys = self._read(offsets.keys + 8 * start, 8 * (stop - start))
        rows = self._read(offsets.rows + width * start, width * (stop - start))
        expected = _word(self._read(offsets.checksums + 8 * block, 8))
        return self.layout.checksum(directory, keys, rows) == expected

    def _read(self, offset: int, size: int) -> bytes:
        """Not through the map: a pass over the whole file then takes none of our memory."""
        data = os.pread(self._file, size, offset)
        if len(data) < size:
            raise InputError(f"{self.path} was cut off while it was being read")
        return data

    def _record(self, name: str) -> tuple[int, ...]:
        shape, offsets = self.layout.shapes[name], self.layout.offsets[name]
        base = self._bytes.ctypes.data
        return (
            base + offsets.directory,
            base + offsets.keys,
            base + offsets.rows,
            shape.num_keys,
            row_bytes(shape.dim, self.layout.dtype),
            64 - shape.slot_bits,
            shape.slot_bits - shape.block_bits,
            self._first_blocks[self._numbers[name]],
        )

    def __getstate__(self) -> None:
        raise TypeError(f"{self.path} is mapped and cannot be copied: open the export again")


def _word(data: bytes) -> int:
    return int.from_bytes(data, "little")
