"""An export's tables, read in place from a mapped file, and the backend that serves them.

Opening reads the header and nothing else. A block is checked against its checksum the first time
that a lookup needs it, so no damaged byte is ever used.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embedloom.checkpoint.export.layout import ExportLayout
from embedloom.checkpoint.format import table_named
from embedloom.errors import InputError
from embedloom.kernels import CPU
from embedloom.kernels.cpu import memory
from embedloom.kernels.cpu.stored import EXPORTED_TABLE, expand_int8, find_exported
from embedloom.kernels.layout import FLOAT16, FLOAT32, NO_ROW
from embedloom.kernels.plans import KeySet, lengths_to_offsets
from embedloom.kernels.transfers import send
from embedloom.storage import File, FileReader, explained, verify_checksums
from embedloom.tables import (
    STALE,
    Backend,
    FetchedRows,
    TableGroup,
    TableState,
    addresses_in,
    as_keys,
    copy_vectors,
)

_BATCH_BYTES = 8 << 20
_TO_READ = "read the export"


class ExportedTables:
    """Read-only tables. Threads and forked processes may share them.

    Any method raises `InputError` if a part of the file that it needs is damaged.

    Attributes:
        encoding: The rows' encoding, or None if the kernels of live tables cannot read them.
    """

    def __init__(self, path: Path, layout: ExportLayout) -> None:
        self.path, self.layout, header = path, layout, layout.header
        self.encoding = {"fp32": FLOAT32, "fp16": FLOAT16}.get(layout.dtype)
        verify_checksums(path.parent, [File(path.name, header.file_size, "")], contents=False)
        with explained(_TO_READ):
            # Passes over the whole file go through this and not the map, so they take no memory.
            self._file = FileReader(path)
            if self._file.read(0, len(header.encoded)) != header.encoded:
                raise InputError(f"{path} was altered, or is from another export")
            self._bytes = np.frombuffer(self._file.map(header.file_size), np.uint8)

        self._names = list(layout.shapes)
        self._numbers = {name: number for number, name in enumerate(self._names)}
        shapes = layout.shapes.values()
        self._first_blocks = lengths_to_offsets([1 << shape.block_bits for shape in shapes])
        self._checked = np.zeros(self._first_blocks[-1], np.bool_)
        self._records = np.array([self._record(name) for name in self._names], EXPORTED_TABLE)
        # Zeros are a row of zeros in every encoding.
        self._default_row = np.zeros(self._records["row_bytes"].max(initial=0), np.uint8)
        self._default_address = self._default_row.ctypes.data

    def lookup(self, name: str, keys: Any) -> Tensor:
        """Return float32 rows `[..., dim]` for keys of any shape. An unknown key gives zeros."""
        keys, dim = as_keys(keys), table_named(name, self.layout.shapes, self.path).dim
        bounds = np.array([0, keys.numel()])
        addresses = self.find([name], keys.reshape(-1).contiguous(), bounds)
        return self.decode(addresses, bounds, [dim]).view(*keys.shape, dim)

    def contains(self, name: str, keys: Any) -> Tensor:
        """Return whether each key has a row in the table `name`."""
        keys = as_keys(keys)
        table_named(name, self.layout.shapes, self.path)
        addresses = self.find(
            [name], keys.cpu().flatten().contiguous(), np.array([0, keys.numel()])
        )
        return self.known(addresses).view(keys.shape).to(keys.device)

    def find(self, names: Sequence[str], keys: Tensor, bounds: np.ndarray) -> Tensor:
        """Return each key's row address. Table `names[t]` has `keys[bounds[t]:bounds[t + 1]]`."""
        records = self._records[[self._numbers[name] for name in names]]
        addresses = memory.empty(len(keys), dtype=torch.int64)
        found = addresses.numpy()
        while True:
            find_exported(bounds, records, keys, self._checked, self._default_address, found)
            if found.min(initial=0) >= 0:
                return addresses
            self._check(np.unique(~found[found < 0]))

    def known(self, addresses: Tensor) -> Tensor:
        """Return whether each address from `find` is of a stored row."""
        return torch.from_numpy(addresses.numpy() != self._default_address)

    def decode(self, addresses: Tensor, bounds: np.ndarray, dims: list[int]) -> Tensor:
        """Return the rows at `addresses` as float32, end to end."""
        starts = lengths_to_offsets(np.diff(bounds) * dims)
        vectors = memory.empty(int(starts[-1]))
        targets = vectors.data_ptr() + 4 * starts[:-1]
        if self.encoding is None:
            expand_int8(bounds, bounds, np.array(dims), addresses, targets)
        else:
            copy_vectors(addresses, bounds, dims, [self.encoding] * len(dims), targets)
        return vectors

    def batches(self, name: str) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield all keys of a table and their float32 rows, in order of hash."""
        shape, offsets = self.layout.shapes[name], self.layout.offsets[name]
        number, width, read = self._numbers[name], self.layout.row_bytes[name], self._file.read
        self._check(np.arange(*self._first_blocks[number : number + 2]))
        step = max(1, _BATCH_BYTES // (4 * shape.dim))
        for start in range(0, shape.num_keys, step):
            count = min(step, shape.num_keys - start)
            with explained(_TO_READ):
                keys = np.frombuffer(read(offsets.keys + 8 * start, 8 * count), np.int64)
                rows = np.frombuffer(read(offsets.rows + width * start, width * count), np.uint8)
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
                if not self._is_intact(name := self._names[number], block):
                    raise InputError(
                        f"{self.path} was altered: table {name!r} does not match its checksum"
                    )
        self._checked[blocks] = True

    def _is_intact(self, name: str, block: int) -> bool:
        shape, offsets = self.layout.shapes[name], self.layout.offsets[name]
        width, slots, read = self.layout.row_bytes[name], shape.slots_per_block, self._file.read
        directory = read(offsets.directory + 8 * slots * block, 8 * slots + 8)
        start, stop = _word(directory[:8]), _word(directory[-8:])
        if not start <= stop <= shape.num_keys:
            return False
        keys = read(offsets.keys + 8 * start, 8 * (stop - start))
        rows = read(offsets.rows + width * start, width * (stop - start))
        expected = _word(read(offsets.checksums + 8 * block, 8))
        return self.layout.checksum(directory, keys, rows) == expected

    def _record(self, name: str) -> tuple[int, ...]:
        shape, offsets = self.layout.shapes[name], self.layout.offsets[name]
        base = self._bytes.ctypes.data
        return (
            base + offsets.directory,
            base + offsets.keys,
            base + offsets.rows,
            shape.num_keys,
            self.layout.row_bytes[name],
            64 - shape.slot_bits,
            shape.slot_bits - shape.block_bits,
            self._first_blocks[self._numbers[name]],
        )

    def __getstate__(self) -> None:
        raise TypeError(f"{self.path} is mapped and cannot be copied: open the export again")


class ExportedBackend(Backend):
    """Serves a model's lookups from an export. Every rank reads every key, and asks no other.

    Pooling stays the model's own, so fp32 rows give the bits that they gave in training. A GPU is
    sent the rows of each lookup's distinct keys.
    """

    def __init__(self, exported: ExportedTables) -> None:
        self._exported = exported

    def contains(self, table: TableState, keys: Tensor) -> Tensor:
        return self._exported.contains(table.name, keys)

    def fetch(self, group: TableGroup, wanted: KeySet) -> FetchedRows:
        exported, bounds, device = self._exported, wanted.bounds, wanted.keys.device
        if len(wanted.counts):
            raise InputError(f"{exported.path} is for inference only: call model.eval()")
        addresses = exported.find(group.names, wanted.keys.cpu(), bounds)
        known, encoding, copy = exported.known(addresses), exported.encoding, None
        if encoding is None or device != CPU:
            dims, sizes, encoding = group.dims, np.diff(bounds), FLOAT32
            copy = send(exported.decode(addresses, bounds, dims), device)
            starts = copy.data_ptr() + 4 * lengths_to_offsets(sizes * dims)[:-1]
            addresses = addresses_in(starts, sizes, np.array(dims), device)
        return FetchedRows(
            addresses=addresses,
            encodings=[encoding] * len(group.names),
            numbers=send(np.where(known.numpy(), 0, NO_ROW), device),
            versions=[STALE] * len(group.names),
            known=send(known, device),
            copy=copy,
        )


def _word(data: bytes) -> int:
    return int.from_bytes(data, "little")
