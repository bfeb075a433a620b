"""Encoded rows, as a model takes them."""

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

Bags = tuple[Tensor, Tensor]

_PER_ROW = ("numbers", "ids", "labels", "weights", "groups", "times", "vectors")
_per_row = operator.attrgetter(*_PER_ROW)


class BatchNames(NamedTuple):
    """The names of the columns of a batch's packed tensors."""

    ids: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    vectors: tuple[tuple[str, int], ...] = ()
    """Each with its length."""

    def columns(self, field: str) -> list[str]:
        """Returns a name for each column of the packed `ids`, `numbers` or `vectors`."""
        if field == "vectors":
            return [f"{name}[{place}]" for name, dim in self.vectors for place in range(dim)]
        return list(getattr(self, field))


@dataclass
class Batch:
    """Rows encoded under a `Schema`.

    Ids, numbers, vectors and labels are each packed into one tensor, so that one call can look up
    all the ids. `id`, `number`, `vector` and `label` give a single column by name.
    """

    numbers: Tensor
    """float32 [rows, schema.num_numbers], transformed. A missing number is 0."""
    ids: Tensor
    """int64 [rows, len(schema.id_features)]: keys."""
    lists: dict[str, Bags] = field(default_factory=dict)
    """For each list feature, its keys (oldest first) and the offset of each row's first."""
    labels: Tensor | None = None
    """float32 [rows], or [rows, len(schema.labels)] if there are several. Unknown is NaN."""
    weights: Tensor | None = None
    """float32 [rows]."""
    groups: Tensor | None = None
    """int64 [rows]: the keys that grouped AUC groups by."""
    times: Tensor | None = None
    """int64 [rows]: seconds since 1970. A missing time is 0."""
    kept: pa.Table | None = None
    """The columns named in `keep`, unchanged."""
    global_rows: int = -1
    """The size of the global batch that these rows are a share of. By default, their number."""
    list_weights: dict[str, Tensor] = field(default_factory=dict, kw_only=True)
    """For each weighted list, a float32 for each of its keys."""
    vectors: Tensor | None = field(default=None, kw_only=True)
    """float32 [rows, sum of schema.vector_dims], standardized. A missing vector is zeros."""
    shared: frozenset[str] = field(default=frozenset(), kw_only=True)
    """The lists that are the same in every row. A model may look them up only once."""
    names: BatchNames = field(default=BatchNames(), kw_only=True)
    """The names of the packed columns: `schema.batch_names`."""

    def __post_init__(self) -> None:
        if self.global_rows < 0:
            self.global_rows = len(self)

    def __len__(self) -> int:
        return self.ids.shape[0]

    def __getitem__(self, rows: slice) -> "Batch":
        """Returns a view of consecutive rows."""
        start, stop, step = rows.indices(len(self))
        if step != 1:
            raise ValueError("a batch can only be sliced into consecutive rows")
        stop = max(start, stop)
        return Batch(
            **self._map(lambda tensor: tensor[start:stop]),
            **self._map_lists(lambda bags: _slice_bags(bags, start, stop)),
            kept=None if self.kept is None else self.kept.slice(start, stop - start),
            global_rows=self.global_rows,
            shared=self.shared,
            names=self.names,
        )

    def split(self, sizes: Sequence[int]) -> list["Batch"]:
        """Returns views of consecutive rows. The sizes must add up to the batch's."""
        if self.lists or self.kept is not None:
            bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
            return [self[start:stop] for start, stop in bounds]
        # Each call of torch gives up the GIL, so there is one for each tensor and not each part.
        tensors = self.per_row()
        parts = zip(*(tensor.split_with_sizes(sizes) for tensor in tensors.values()), strict=True)
        common: dict[str, Any] = {"global_rows": self.global_rows, "names": self.names}
        return [Batch(**dict(zip(tensors, part, strict=True)), **common) for part in parts]

    def id(self, name: str) -> Tensor:
        """Returns the keys of one id feature, as int64 [rows]. Raises KeyError if there is none."""
        return self.ids[:, _position(name, self.names.ids, "id feature")]

    def number(self, name: str) -> Tensor:
        """Returns one transformed number, as float32 [rows]. Raises KeyError if there is none."""
        return self.numbers[:, _position(name, self.names.numbers, "number")]

    def vector(self, name: str) -> Tensor:
        """Returns one vector feature, as float32 [rows, dim]. Raises KeyError if there is none."""
        dims = dict(self.names.vectors)
        position = _position(name, tuple(dims), "vector")
        assert self.vectors is not None
        return self.vectors.split(list(dims.values()), dim=1)[position]

    def label(self, name: str) -> Tensor:
        """Returns one label, as float32 [rows]. Raises KeyError if there is none."""
        if self.labels is None:
            raise KeyError(f"the batch was read without labels, so it has no label {name!r}")
        position = _position(name, self.names.labels, "label")
        return self.labels if self.labels.ndim == 1 else self.labels[:, position]

    def take(self, rows: np.ndarray) -> "Batch":
        """Returns a copy of the rows with the given indices. The batch must be on the CPU."""
        # With NumPy, since torch would start a thread pool on the reader's thread.
        return Batch(
            **self._map(lambda tensor: torch.from_numpy(tensor.numpy().take(rows, axis=0))),
            **self._map_lists(lambda bags: _take_bags(bags, rows)),
            kept=None if self.kept is None else self.kept.take(rows),
            names=self.names,
        )

    def to(self, device: torch.device | str) -> "Batch":
        """Returns the same rows on another device."""
        return self.map(lambda tensor: tensor.to(device))

    def clone(self) -> "Batch":
        """Returns a copy. Each tensor starts a new allocation, so its alignment never varies."""
        return self.map(Tensor.clone)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """Returns the same rows, with `change` applied to every tensor."""
        return Batch(
            **self._map(change),
            lists={name: (change(k), change(o)) for name, (k, o) in self.lists.items()},
            list_weights={name: change(weights) for name, weights in self.list_weights.items()},
            kept=self.kept,
            global_rows=self.global_rows,
            shared=self.shared,
            names=self.names,
        )

    def per_row(self) -> dict[str, Tensor]:
        """Returns the tensors that have one entry for each row, by the name of their field."""
        return self._map(lambda tensor: tensor)

    def _map(self, change: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        tensors = {name: getattr(self, name) for name in _PER_ROW}
        return {name: change(tensor) for name, tensor in tensors.items() if tensor is not None}

    def _map_lists(self, choose: Callable[[Bags], Bags]) -> dict[str, Any]:
        """Applies a choice of rows to the lists' keys, and likewise to their weights."""
        weighted = ((name, (w, self.lists[name][1])) for name, w in self.list_weights.items())
        return {
            "lists": {name: choose(bags) for name, bags in self.lists.items()},
            "list_weights": {name: choose(bags)[0] for name, bags in weighted},
        }


def _position(name: str, names: tuple[str, ...], what: str) -> int:
    if name not in names:
        raise KeyError(f"the batch has no {what} {name!r}; it has {list(names)}")
    return names.index(name)


def tensor_bytes(batch: Batch) -> int:
    """Returns the size of a batch's tensors."""
    size = 0
    for tensor in itertools.chain(
        _per_row(batch), batch.list_weights.values(), *batch.lists.values()
    ):
        if tensor is not None:
            size += tensor.nbytes
    return size


def row_bytes(batch: Batch) -> np.ndarray:
    """Returns each row's part of `tensor_bytes`. It depends on that row's values alone."""
    sizes = np.zeros(len(batch), np.int64)
    for name, (keys, offsets) in batch.lists.items():
        each = keys.element_size() + 4 * (name in batch.list_weights)
        sizes += each * np.diff(offsets.numpy(), append=len(keys))
    return sizes + (tensor_bytes(batch) - sizes.sum()) // len(batch)


def concatenate(batches: Sequence[Batch]) -> Batch:
    """Returns the rows of one or more batches of the same schema as one batch."""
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
        list_weights={
            name: _join([batch.list_weights[name].numpy() for batch in batches])
            for name in first.list_weights
        },
        kept=None if first.kept is None else join_tables([batch.kept for batch in batches]),
        names=first.names,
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
    # Only the chosen rows are touched, since a side table has many more.
    ends = np.where(rows + 1 < len(offsets), offsets.take(rows + 1, mode="clip"), len(keys))
    lengths = ends - offsets[rows]
    starts = np.cumsum(lengths) - lengths
    sources = np.repeat(offsets[rows] - starts, lengths) + np.arange(lengths.sum())
    return torch.from_numpy(keys[sources]), torch.from_numpy(starts)


def _join_bags(parts: Sequence[Bags]) -> Bags:
    bases = np.cumsum([0, *(len(keys) for keys, _ in parts[:-1])])
    offsets = [part[1].numpy() + base for part, base in zip(parts, bases, strict=True)]
    return _join([keys.numpy() for keys, _ in parts]), _join(offsets)


def join_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """Concatenates tables. A column whose type differs between them becomes text."""
    columns = {}
    for name in tables[0].column_names:
        parts = [table[name] for table in tables]
        types = {part.type for part in parts} - {pa.null()}
        common = pa.large_string() if len(types) > 1 else next(iter(types), pa.null())
        columns[name] = pa.chunked_array(
            [chunk for part in parts for chunk in part.cast(common).chunks], common
        )
    return pa.table(columns)
