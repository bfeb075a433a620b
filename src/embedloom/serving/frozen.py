"""Quicker forms of a model's modules, for weights that no longer change.

A request is so small that its time goes into Python and into starting torch's operators. So each
module here does its work in one kernel call, and leaves large batches to the class it extends.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, from_numpy, nn

from embedloom.checkpoint.export import ExportedTables
from embedloom.data import Batch
from embedloom.kernels.cpu import requests
from embedloom.kernels.dense.packed import FEW_ROWS, PackedLayers, dot_products
from embedloom.models.features import Features
from embedloom.models.layers import Logit
from embedloom.nn import LabelCounts
from embedloom.nn.dense import DotInteraction, Factored, Form, FusedMLP
from embedloom.tables import Table

M = TypeVar("M", bound=nn.Module)

_FEW_PRODUCTS = 8192
_KEPT_FACTORINGS = 4
_MOST_ROWS_READ = 2048  # Beyond that, threads and deduplication pay.
_NO_WEIGHTS = np.empty(0, np.float32)

_most_packed_rows = ContextVar("most_packed_rows", default=FEW_ROWS)


def freeze(model: nn.Module, exported: ExportedTables | None) -> None:
    """Change the classes of a model's modules, as torch's parametrizations do.

    Args:
        model: One of our own models, on the CPU, for use in fp32 and without gradients.
        exported: Its tables, if they are an export's.
    """
    for module in model.requires_grad_(False).modules():
        if type(module) is FusedMLP:
            _as(_FrozenMLP, module).prepare()
        elif type(module) is Logit:
            _as(_FrozenLogit, module).prepare()
        elif type(module) is DotInteraction:
            _as(_FrozenInteraction, module)
        elif exported and type(module) is Features:
            _as(_FrozenFeatures, module).prepare(exported)
        elif exported and type(module) is LabelCounts:
            _as(_FrozenCounts, module).prepare(exported)


@contextlib.contextmanager
def for_one_user() -> Iterator[None]:
    """Use the packed layers for many rows too, and no gradients.

    They add in another order than the plain ones. Rows that a file could hold stay with those, so
    that they score bit for bit as in `embedloom predict`.
    """
    before = _most_packed_rows.set(_MOST_ROWS_READ)
    try:
        with torch.no_grad():
            yield
    finally:
        _most_packed_rows.reset(before)


def _as(frozen: type[M], module: Any) -> M:
    module.__class__ = frozen
    return module


def _arrays(layer: nn.Linear, relu: bool) -> tuple[np.ndarray, np.ndarray | None, bool]:
    return layer.weight.numpy(), None if layer.bias is None else layer.bias.numpy(), relu


class _Direct(nn.Module):
    """A frozen module has no hooks, and looking for them takes as long as its work."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)


class _FrozenMLP(_Direct, FusedMLP):
    def prepare(self) -> None:
        linears = [layer for layer in self if type(layer) is nn.Linear]
        form, _ = self._known = super()._unpacked(linears[0].in_features if linears else 0)
        self._arrays = [_arrays(own, relu) for own, (_, relu) in zip(linears, form, strict=False)]
        self._layers = PackedLayers(self._arrays) if form else None
        self._factored = functools.lru_cache(_KEPT_FACTORINGS)(self._factor)

    def forward(self, input: Tensor | Factored) -> Tensor:
        if self._layers and isinstance(input, Factored):
            first, layers = self._factored(input.columns.numpy().tobytes())
            return from_numpy(layers(input.own.numpy(), first(input.shared.numpy()[None])))
        if self._layers and isinstance(input, Tensor):
            values = input.numpy()
            if values.ndim == 2 and len(values) <= _most_packed_rows.get():
                return from_numpy(self._layers(values))
        return super().forward(input)

    def _unpacked(self, width: int) -> tuple[Form, list[Tensor]]:
        return self._known

    def _factor(self, columns: bytes) -> tuple[PackedLayers, PackedLayers]:
        """The first layer for the shared values, and all layers for the rows' own columns."""
        (weight, bias, relu), *rest = self._arrays
        own = weight[:, np.frombuffer(columns, np.int64)]
        return PackedLayers([(weight, bias, False)]), PackedLayers([(own, None, relu), *rest])


class _FrozenLogit(_Direct, Logit):
    def prepare(self) -> None:
        self._layers = PackedLayers([_arrays(self.linear, False)])

    def forward(self, hidden: Tensor) -> Tensor:
        if len(values := hidden.numpy()) > _most_packed_rows.get():
            return nn.functional.linear(hidden, self.linear.weight, self.linear.bias).squeeze(1)
        outputs = self._layers(values)
        return from_numpy(outputs[:, 0] if outputs.shape[1] == 1 else outputs)


class _FrozenInteraction(_Direct, DotInteraction):
    def forward(self, dense: Tensor, vectors: Tensor) -> Tensor:
        rows = len(first := dense.numpy())
        if rows > _most_packed_rows.get() or (rows - FEW_ROWS) * self.num_pairs > _FEW_PRODUCTS:
            return super().forward(dense, vectors)
        out = np.empty((len(first), first.shape[1] + self.num_pairs), np.float32)
        dot_products(np.ascontiguousarray(first), np.ascontiguousarray(vectors.numpy()), out)
        return from_numpy(out)


class _Reader:
    """Reads some features from an export, into their places in a matrix.

    Args:
        exported: The rows.
        tables: Each feature's table.
        places: Where each feature's vector starts.
        columns: Each feature's column of the ids, and the column that it is crossed with or -1.
    """

    def __init__(
        self,
        exported: ExportedTables,
        tables: Sequence[Table],
        places: Sequence[int],
        columns: Sequence[tuple[int, int]] = ((0, -1),),
    ) -> None:
        self._exported, self._tables = exported, exported.records([own.name for own in tables])
        self._features = np.empty((len(tables), len(requests.FEATURE_FIELDS)), np.int64)
        for feature, table, place, own in zip(self._features, tables, places, columns, strict=True):
            encoding, default = exported.encodings[table.name], exported.default_address
            if table.fallback:
                key = torch.zeros(1, dtype=torch.int64)
                default = int(exported.find([table.fallback.name], key, np.array([0, 1])))
            feature[:] = (
                *own,
                table.dim,
                requests.INT8 if encoding is None else encoding,
                default,
                place,
            )

    def read(self, ids: np.ndarray, out: np.ndarray) -> None:
        """Write the vectors of ids [rows, columns]."""
        self._run(requests.read_ids, len(ids) * len(self._features), out, np.ascontiguousarray(ids))

    def pool(self, keys: np.ndarray, offsets: np.ndarray, weights: Any, out: np.ndarray) -> None:
        """Write the vectors of one list feature."""
        lists = map(np.ascontiguousarray, (keys, offsets, weights))
        self._run(requests.pool_list, len(keys), out, *lists)

    def _run(self, kernel: Callable[..., bool], size: int, out: np.ndarray, *ids: Any) -> None:
        scratch = np.empty((2, size), np.int64)
        while not kernel(self._tables, self._features, *ids, scratch, out):
            self._exported.check(scratch[1])


class _Layout:
    """The places of a model's features in a matrix, with readers that fill them."""

    def __init__(self, features: Features, exported: ExportedTables, places: Sequence[int]) -> None:
        *starts, self.width = places
        self.places = dict(zip(features.names, starts, strict=True))

        def reader(names: Sequence[str]) -> _Reader:
            tables = [features.tables[table_of[name]] for name in names]
            columns = [(column, -1) for column in range(len(names))]
            return _Reader(exported, tables, [self.places[name] for name in names], columns)

        table_of = dict(features.schema.id_features + features.schema.list_features)
        self.ids = reader([name for name, _ in features.schema.id_features])
        self.lists = {name: reader([name]) for name, _ in features.schema.list_features}


class _FrozenFeatures(_Direct, Features):
    def prepare(self, exported: ExportedTables) -> None:
        self._sizes = [self.num_numbers, *self.dims.values()]
        self._flat = _Layout(self, exported, list(itertools.accumulate(self._sizes)))
        self._stacked = _Layout(
            self, exported, range(0, (len(self.names) + 1) * self.dim, self.dim)
        )
        self._unpooled = {
            name: _Reader(exported, [self.tables[table]], [0])
            for name, table in self.schema.list_features
        }

    def forward(self, batch: Batch) -> Tensor:
        if len(batch) > _MOST_ROWS_READ:
            return super().forward(batch)
        return from_numpy(self._read(batch, self._stacked).reshape(-1, len(self.names), self.dim))

    def flat(self, batch: Batch, *more: Tensor) -> Tensor:
        if len(batch) > _MOST_ROWS_READ:
            return super().flat(batch, *more)
        out = self._read(batch, self._flat)
        out[:, : self.num_numbers] = batch.numbers.numpy()
        return torch.cat([from_numpy(out), *more], dim=1) if more else from_numpy(out)

    def by_name(
        self, batch: Batch, names: Iterable[str] | None = None, *, unpooled: Collection[str] = ()
    ) -> dict[str, Tensor]:
        if len(batch) > _MOST_ROWS_READ or names is not None:
            return super().by_name(batch, names, unpooled=unpooled)
        parts = from_numpy(self._read(batch, self._flat, unpooled)).split_with_sizes(self._sizes, 1)
        found = dict(zip(self.names, parts[1:], strict=True))
        for name in unpooled:
            keys, _ = _list_of(batch, name)
            out = np.empty((len(keys), self.dims[name]), np.float32)
            self._unpooled[name].read(keys[:, None], out)
            found[name] = from_numpy(out)
        return found

    def _read(self, batch: Batch, layout: _Layout, skipped: Collection[str] = ()) -> np.ndarray:
        ids = batch.ids.numpy()
        out = np.zeros((len(ids), layout.width), np.float32)
        layout.ids.read(ids, out)
        for name, reader in layout.lists.items():
            if name not in skipped:
                weights = batch.list_weights.get(name)
                own = _NO_WEIGHTS if weights is None else weights.numpy()
                reader.pool(*_list_of(batch, name), own, out)
        for name, projection in self._projections.items():
            out[:, layout.places[name] :][:, : self.dims[name]] = projection(
                batch.vector(name)
            ).numpy()
        return out


def _list_of(batch: Batch, name: str) -> tuple[np.ndarray, np.ndarray]:
    """As `features.bags`, whose slices of tensors take ten times as long."""
    keys, offsets = (part.numpy() for part in batch.lists[name])
    return (
        (keys[: len(keys) // len(offsets)], offsets[:1])
        if name in batch.shared
        else (keys, offsets)
    )


class _FrozenCounts(_Direct, LabelCounts):
    def prepare(self, exported: ExportedTables) -> None:
        tables, dim = list(self.tables.values()), 2 * self.labels
        columns = self._columns.tolist()
        self._reader = _Reader(exported, tables, range(0, len(tables) * dim, dim), columns)

    def forward(
        self, input: Tensor, labels: Tensor | None = None, *, clicks: Tensor | None = None
    ) -> Tensor:
        if len(ids := input.numpy()) > _MOST_ROWS_READ:
            return super().forward(input)
        out = np.empty((len(ids), len(self.tables) * 2 * self.labels), np.float32)
        self._reader.read(ids, out)
        return from_numpy(out.reshape(len(ids), -1, 2, self.labels))
