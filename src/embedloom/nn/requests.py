"""What one call of a module asks of its tables, in the form that the kernels read."""

import abc
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from embedloom import kernels
from embedloom.errors import InputError
from embedloom.kernels import layout, memory
from embedloom.kernels.plans import Plan, bounds_of, sizes_of
from embedloom.nn.bags import Bags
from embedloom.tables import Table


class Layout:
    """Features in the order of their tables, so that each table's ids are side by side."""

    def __init__(self, feature_tables: Sequence[Table]) -> None:
        self.tables = list(dict.fromkeys(feature_tables))
        self.has_fallback = any(table.fallback is not None for table in self.tables)
        self.has_padding = any(table.padding_idx is not None for table in self.tables)
        self.dropping = [table for table in self.tables if table.limits.drops_keys]
        self.dims = [table.dim for table in self.tables]
        numbers = {table: number for number, table in enumerate(self.tables)}
        table_numbers = np.array([numbers[table] for table in feature_tables], np.int64)
        self.order = table_numbers.argsort(kind="stable")
        """For each sorted feature, its place among those given."""
        self.table_numbers = table_numbers[self.order]
        self.first_features = self.table_numbers.searchsorted(np.arange(len(self.tables) + 1))
        self.template = np.zeros(len(feature_tables), layout.FEATURE)
        for feature, number in zip(self.template, self.table_numbers, strict=True):
            table = self.tables[number]
            feature["dim"], feature["padded"] = table.dim, table.padding_idx is not None
            feature["padding_key"] = table.padding_idx or 0


class Request(abc.ABC):
    """All ids in one array, and a `FEATURE` record for each feature."""

    ids: Tensor
    id_bounds: np.ndarray
    features: np.ndarray
    weights: dict[int, Tensor]
    """Per-sample weights, by sorted feature."""
    scaled = False
    """Whether some id counts for other than 1 in its bag."""

    def __init__(self, features: Layout) -> None:
        self.layout, self.device = features, features.tables[0].device
        self.ops, self.world = kernels.on(self.device), features.tables[0].ranks.world

    @property
    def needs_positions(self) -> bool:
        """Whether the backward pass must know where each key occurs."""
        return self.ops.needs_positions(self.id_bounds)

    def _check_device(self, tensor: Tensor | None, what: str) -> None:
        if tensor is not None and tensor.device != self.device:
            raise InputError(
                f"{what} are on {tensor.device}, but table {self.layout.tables[0].name!r} is on "
                f"{self.device}"
            )

    def check(self) -> None:  # noqa: B027
        """Raise if kernels have found a fault. After the plan, this needs no further wait."""

    def fits(self, plan: Plan) -> bool:
        alike = plan.ids.device == self.device and np.array_equal(plan.id_bounds, self.id_bounds)
        return alike and torch.equal(plan.ids, self.ids)

    @abc.abstractmethod
    def new_outputs(self) -> list[Tensor]: ...

    @abc.abstractmethod
    def point_at(self, vectors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Aim the features at outputs or their gradients. Returns the tensors to keep alive."""

    @abc.abstractmethod
    def per_id(self, values: Tensor) -> Tensor:
        """Spread one value per sample over `ids`."""


class MatrixRequest(Request):
    """A matrix with one id per feature, for an output of shape `[batch, features, dim]`."""

    def __init__(self, features: Layout, ids: Tensor) -> None:
        super().__init__(features)
        self._check_device(ids, "ids")
        self._batch, self.weights, columns = len(ids), {}, len(features.order)
        self.ids = self.ops.lay_out_columns(ids.long().contiguous(), features.order)
        self.id_bounds = features.first_features * self._batch
        self.features = records = features.template.copy()
        records["first_id"] = np.arange(columns) * self._batch
        records["num_ids"] = records["num_bags"] = self._batch

    def new_outputs(self) -> list[Tensor]:
        shape = self._batch, len(self.features), self.layout.dims[0]
        return [memory.empty(*shape, device=self.device)]

    def point_at(self, vectors: Sequence[Tensor]) -> Sequence[Tensor]:
        tensor = _with_dense_rows(vectors[0])
        self.features["vectors"] = tensor.data_ptr() + 4 * tensor.stride(1) * self.layout.order
        self.features["stride"] = 4 * tensor.stride(0)
        return [tensor]

    def per_id(self, values: Tensor) -> Tensor:
        if values.numel() != self._batch:
            raise InputError(f"clicks must have one value for each of the {self._batch} samples")
        return values.reshape(-1).repeat(len(self.features))


class BagsRequest(Request):
    """Any features, each with an output of its own."""

    def __init__(self, features: Layout, bags: Sequence[Bags]) -> None:
        super().__init__(features)
        for part in bags:
            self._check_device(part.ids, f"{part.label}ids")
            self._check_device(part.offsets, f"{part.label}offsets")
            self._check_device(part.weights, f"{part.label}per_sample_weights")
        self._given, self._sorted = bags, [bags[place] for place in features.order.tolist()]
        bounds = bounds_of([len(part.ids) for part in self._sorted])
        self.ids = memory.empty(int(bounds[-1]), dtype=torch.int64, device=self.device)
        torch.cat([part.ids.long() for part in self._sorted], out=self.ids)
        self.id_bounds = bounds[features.first_features]
        self.weights = {n: b.weights for n, b in enumerate(self._sorted) if b.weights is not None}
        self.scaled = bool(self.weights) or any(part.mean for part in bags)

        self.features = records = features.template.copy()
        records["first_id"], records["num_ids"] = bounds[:-1], sizes_of(bounds)
        records["num_bags"] = [len(part) for part in self._sorted]
        self._faulty = None
        if any(part.offsets is not None for part in bags):
            records["offsets"] = [_address(part.offsets) for part in self._sorted]
            records["closed"] = [part.closed for part in self._sorted]
            records["weights"] = [_address(part.weights) for part in self._sorted]
            records["mean"] = [part.mean for part in self._sorted]
            self._faulty = self.ops.check_offsets(records, self.device)

    def check(self) -> None:
        if self._faulty is not None and self._faulty.get().any():
            part = self._sorted[self._faulty.get().argmax()]
            raise InputError(part.label + part.fault_in_offsets())

    def new_outputs(self) -> list[Tensor]:
        dims = self.features["dim"][self.layout.order.argsort()].tolist()
        parts = zip(self._given, dims, strict=True)
        return [memory.empty(*part.shape, dim, device=self.device) for part, dim in parts]

    def point_at(self, vectors: Sequence[Tensor]) -> Sequence[Tensor]:
        ordered = (vectors[place] for place in self.layout.order.tolist())
        tensors = [_with_dense_rows(tensor.reshape(-1, tensor.shape[-1])) for tensor in ordered]
        self.features["vectors"] = [tensor.data_ptr() for tensor in tensors]
        self.features["stride"] = [4 * tensor.stride(0) for tensor in tensors]
        return tensors

    def per_id(self, values: Tensor) -> Tensor:
        return torch.cat([part.per_id(values) for part in self._sorted])


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _with_dense_rows(tensor: Tensor) -> Tensor:
    """Kernels take any stride but the last, so a slice or a broadcast is not copied in full."""
    if tensor.dtype == torch.float32 and (tensor.stride(-1) == 1 or tensor.shape[-1] == 1):
        return tensor
    source = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride()[:-1])]
    return memory.empty(*source.shape, device=tensor.device).copy_(source).expand(tensor.shape)
