"""An export's tables, read in place from mapped files, and the backend that serves them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embedloom.checkpoint.export.layers import Layer, merged_batches
from embedloom.checkpoint.format import table_named
from embedloom.errors import InputError
from embedloom.kernels import CPU
from embedloom.kernels.cpu import memory
from embedloom.kernels.cpu.stored import EXPORTED_TABLE, expand_int8, find_exported
from embedloom.kernels.layout import FLOAT16, FLOAT32, NO_ROW
from embedloom.kernels.plans import KeySet, lengths_to_offsets
from embedloom.kernels.transfers import send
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

_ENCODINGS = {"fp32": FLOAT32, "fp16": FLOAT16}


class ExportedTables:
    """Read-only tables. Threads and forked processes may share them.

    Any method raises `InputError` if a part of a file that it needs is damaged.

    Args:
        layers: A base with every table, and then any changes to it, oldest first.

    Attributes:
        path: The base's file.
        layout: The base's layout, whose dims and dtypes hold for all layers.
        encodings: Each table's encoding, or None if the kernels of live tables cannot read it.
        default_address: Where the row is that unknown keys read.
    """

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers, self.path, self.layout = layers, layers[0].path, layers[0].layout
        self.encodings = {name: _ENCODINGS.get(own) for name, own in self.layout.dtypes.items()}
        self._numbers = {name: number for number, name in enumerate(self.layout.shapes)}
        self._first_blocks = lengths_to_offsets([len(layer.checked) for layer in layers])
        self._records = np.zeros((len(self._numbers), len(layers)), EXPORTED_TABLE)
        for depth, layer in enumerate(layers):
            for name in layer.layout.shapes:
                record = layer.record(name, self._first_blocks[depth])
                self._records[self._numbers[name], -1 - depth] = record
        # Zeros are a row of zeros in every encoding.
        self._default_row = np.zeros(max(self.layout.row_bytes.values(), default=0), np.uint8)
        self.default_address = self._default_row.ctypes.data

    def lookup(self, name: str, keys: Any) -> Tensor:
        """Return float32 rows `[..., dim]` for keys of any shape. An unknown key gives zeros."""
        keys, dim = as_keys(keys), table_named(name, self.layout.shapes, self.path).dim
        bounds = np.array([0, keys.numel()])
        addresses = self.find([name], keys.reshape(-1).contiguous(), bounds)
        return self.decode([name], addresses, bounds).view(*keys.shape, dim)

    def contains(self, name: str, keys: Any) -> Tensor:
        """Return whether each key has a row in the table `name`."""
        keys = as_keys(keys)
        table_named(name, self.layout.shapes, self.path)
        addresses = self.find(
            [name], keys.cpu().flatten().contiguous(), np.array([0, keys.numel()])
        )
        return self.known(addresses).view(keys.shape).to(keys.device)

    def records(self, names: Sequence[str]) -> np.ndarray:
        """Return an `EXPORTED_TABLE` for each of these tables and each layer, the newest first."""
        return self._records[[self._numbers[name] for name in names]]

    def find(self, names: Sequence[str], keys: Tensor, bounds: np.ndarray) -> Tensor:
        """Return each key's row address. Table `names[t]` has `keys[bounds[t]:bounds[t + 1]]`."""
        records, addresses = self.records(names), memory.empty(len(keys), dtype=torch.int64)
        found = addresses.numpy()
        while True:
            find_exported(bounds, records, keys, self.default_address, found)
            if found.min(initial=0) >= 0:
                return addresses
            self.check(found)

    def check(self, found: np.ndarray) -> None:
        """Check the blocks that a kernel has asked for in place of addresses."""
        blocks = np.unique(~found[found < 0])
        parts = np.split(blocks, blocks.searchsorted(self._first_blocks[1:-1]))
        for layer, first, own in zip(self.layers, self._first_blocks, parts, strict=False):
            layer.check(own - first)

    def known(self, addresses: Tensor) -> Tensor:
        """Return whether each address from `find` is of a stored row."""
        return torch.from_numpy(addresses.numpy() != self.default_address)

    def decode(self, names: Sequence[str], addresses: Tensor, bounds: np.ndarray) -> Tensor:
        """Return the rows at the `addresses` from `find` as float32, end to end."""
        dims = [self.layout.shapes[name].dim for name in names]
        encodings: list[Any] = [self.encodings[name] for name in names]
        starts = lengths_to_offsets(np.diff(bounds) * dims)
        vectors = memory.empty(int(starts[-1]))
        targets = vectors.data_ptr() + 4 * starts[:-1]
        if None not in encodings:
            copy_vectors(addresses, bounds, dims, encodings, targets)
            return vectors
        is_int8 = np.array([encoding is None for encoding in encodings])
        expand_int8(bounds, bounds, np.array(dims) * is_int8, addresses, targets)
        for t in np.flatnonzero(~is_int8).tolist():
            own = addresses[bounds[t] : bounds[t + 1]]
            copy_vectors(own, np.array([0, len(own)]), [dims[t]], [encodings[t]], targets[t:])
        return vectors

    def batches(self, name: str) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield all keys of a table and their float32 rows, in order of hash."""
        width, dim = self.layout.row_bytes[name], self.layout.shapes[name].dim
        for rows, _ in merged_batches(self.layers, name, width):
            if count := len(rows.keys):
                addresses = torch.arange(count) * width + rows.encoded.ctypes.data
                vectors = self.decode([name], addresses, np.array([0, count]))
                yield torch.from_numpy(rows.keys), vectors.view(count, dim)

    def verify(self) -> None:
        """Check every block now."""
        for layer in self.layers:
            layer.verify()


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
        encodings: list[Any] = [exported.encodings[name] for name in group.names]
        known, copy = exported.known(addresses), None
        if None in encodings or device != CPU:
            dims, sizes, encodings = group.dims, np.diff(bounds), [FLOAT32] * len(encodings)
            copy = send(exported.decode(group.names, addresses, bounds), device)
            starts = copy.data_ptr() + 4 * lengths_to_offsets(sizes * dims)[:-1]
            addresses = addresses_in(starts, sizes, np.array(dims), device)
        return FetchedRows(
            addresses=addresses,
            encodings=encodings,
            numbers=send(np.where(known.numpy(), 0, NO_ROW), device),
            versions=[STALE] * len(group.names),
            known=send(known, device),
            copy=copy,
        )
