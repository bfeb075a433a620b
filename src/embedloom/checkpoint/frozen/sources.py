"""Trained weights, whether a checkpoint or an export holds them."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from embedloom.checkpoint.bundles import read_bundle
from embedloom.checkpoint.loading import load
from embedloom.checkpoint.parts import TableReader
from embedloom.checkpoint.reading import open_checkpoint
from embedloom.storage import PathLike, verify_checksums


@dataclass(frozen=True)
class TableSource:
    num_keys: int
    dim: int
    batches: Callable[[], Iterator[tuple[Tensor, Tensor]]]
    """All keys and their rows, a few megabytes at a time, in order of bucket."""
    dtype: torch.dtype = torch.float32


class Weights(Protocol):
    """Whatever is read has been checked against its checksum."""

    root: Path
    id: str
    sources: Mapping[str, TableSource]

    def dense(self) -> dict[str, Any]: ...

    def load_into(self, model: nn.Module) -> None:
        """Collective for a parallelized model."""


class Checkpoint:
    """The `Weights` of a checkpoint. Its optimizers' files are never opened."""

    def __init__(self, path: PathLike) -> None:
        self.root, self._manifest = open_checkpoint(path)
        self.id = self._manifest.id
        self.sources: Mapping[str, TableSource] = {
            name: TableSource(
                table.num_keys,
                table.dim,
                functools.partial(self._batches, name),
                table.columns["weight"].dtype,
            )
            for name, table in self._manifest.tables.items()
        }

    def dense(self) -> dict[str, Any]:
        verify_checksums(self.root, filter(None, [self._manifest.dense.file]))
        return read_bundle(self.root, self._manifest.dense)

    def load_into(self, model: nn.Module) -> None:
        load(self.root, model)

    def _batches(self, name: str) -> Iterator[tuple[Tensor, Tensor]]:
        reader = TableReader(self.root, self._manifest.tables[name], ("key", "weight"))
        verify_checksums(self.root, reader.files())
        for batch in reader.batches():
            yield batch["key"], batch["weight"]
