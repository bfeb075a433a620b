"""Rows as the model takes them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

Bags = tuple[Tensor, Tensor]

_PER_ROW = ("numbers", "ids", "labels", "weights", "groups", "times")


@dataclass
class Batch:
    """Some rows, encoded under a `Schema`."""

    numbers: Tensor
    """float32 [rows, schema.num_numbers], transformed. A missing number is 0."""
    ids: Tensor
    """int64 [rows, len(schema.id_features)]: keys."""
    lists: dict[str, Bags] = field(default_factory=dict)
    """For each list feature, its keys and the offset at which each row's begin."""
    labels: Tensor | None = None
    """float32 [rows]."""
    weights: Tensor | None = None
    """float32 [rows]."""
    groups: Tensor | None = None
    """int64 [rows]: the keys that grouped AUC groups by."""
    times: Tensor | None = None
    """int64 [rows]: seconds since 1970. A missing time is 0."""
    kept: pa.Table | None = None
    """Columns that were asked for as they are in the file."""
    global_rows: int = -1
    """The rows of the global batch that these are a share of. By default, just these."""

    def __post_init__(self) -> None:
        if self.global_rows < 0:
            self.global_rows = len(self)

    def __len__(self) -> int:
        return self.ids.shape[0]

    def __getitem__(self, rows: slice) -> "Batch":
        """A view of consecutive rows."""
        start, stop, step = rows.indices(len(self))
        if step != 1:
            raise ValueError("a batch can only be sliced into consecutive rows")
        stop = max(start, stop)
        return Batch(
            **self._map(lambda tensor: tensor[start:stop]),
            lists={name: _slice_bags(bags, start, stop) for name, bags in self.lists.items()},
            kept=None if self.kept is None else self.kept.slice(start, stop - start),
            global_rows=self.global_rows,
        )

    def to(self, device: torch.device | str) -> "Batch":
        return self.map(lambda tensor: tensor.to(device))

    def clone(self) -> "Batch":
        """A copy whose tensors each start a new allocation, and so are aligned alike."""
        return self.map(Tensor.clone)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """The same rows, with `change` applied to every tensor."""
        return Batch(
            **self._map(change),
            lists={name: (change(k), change(o)) for name, (k, o) in self.lists.items()},
            kept=self.kept,
            global_rows=self.global_rows,
        )

    def _map(self, change: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        tensors = {name: getattr(self, name) for name in _PER_ROW}
        return {name: change(tensor) for name, tensor in tensors.items() if tensor is not None}


# Reader threads copy with NumPy: torch would start a thread pool beside the model's.


def take(batch: Batch, rows: np.ndarray) -> Batch:
    """A copy of the given rows."""
    return Batch(
        **batch._map(lambda tensor: torch.from_numpy(tensor.numpy().take(rows, axis=0))),
        lists={name: _take_bags(bags, rows) for name, bags in batch.lists.items()},
        kept=None if batch.kept is None else batch.kept.take(rows),
    )


def concatenate(batches: Sequence[Batch]) -> Batch:
    first = batches[0]
    if len(batches) == 1:
        return first
    tensors: dict[str, Any] = {
        name: _join([getattr(batch, name).numpy() for batch in batches])
        for name in _PER_ROW
        if getattr(first, name) is not None
    }
    return Batch(
        **tensors,
        lists={name: _join_bags([batch.lists[name] for batch in batches]) for name in first.lists},
        kept=None if first.kept is None else join_tables([batch.kept for batch in batches]),
    )


def _join(arrays: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays))


def _slice_bags(bags: Bags, start: int, stop: int) -> Bags:
    keys, offsets = bags
    low, high = (int(offsets[row]) if row < len(offsets) else len(keys) for row in (start, stop))
    if offsets.is_cpu:
        return keys[low:high], torch.from_numpy(offsets.numpy()[start:stop] - low)
    return keys[low:high], offsets[start:stop] - low


def _take_bags(bags: Bags, rows: np.ndarray) -> Bags:
    keys, offsets = bags[0].numpy(), bags[1].numpy()
    lengths = np.diff(offsets, append=len(keys))[rows]
    starts = np.cumsum(lengths) - lengths
    sources = np.repeat(offsets[rows] - starts, lengths) + np.arange(lengths.sum())
    return torch.from_numpy(keys[sources]), torch.from_numpy(starts)


def _join_bags(parts: Sequence[Bags]) -> Bags:
    bases = np.cumsum([0, *(len(keys) for keys, _ in parts[:-1])])
    offsets = [part[1].numpy() + base for part, base in zip(parts, bases, strict=True)]
    return _join([keys.numpy() for keys, _ in parts]), _join(offsets)


def join_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """Where files disagree on a column's type, text is what loses nothing."""
    columns = {}
    for name in tables[0].column_names:
        parts = [table[name] for table in tables]
        types = {part.type for part in parts} - {pa.null()}
        common = pa.large_string() if len(types) > 1 else next(iter(types), pa.null())
        columns[name] = pa.chunked_array(
            [chunk for part in parts for chunk in part.cast(common).chunks], common
        )
    return pa.table(columns)
