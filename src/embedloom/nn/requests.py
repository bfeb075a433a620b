"""The ids of one call of a module: checked, and laid out in the form that the kernels read."""

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from embedloom import kernels
from embedloom.errors import InputError
from embedloom.kernels import layout, memory, records
from embedloom.kernels.plans import Plan, lengths_to_offsets
from embedloom.tables import Table, TableGroup
from embedloom.tables.keys import checked_ids

Mode = Literal["sum", "mean"]

_MUST_END = "with include_last_offset, offsets must end at {}, len(ids)"


@dataclass(slots=True)
class Bags:
    """One feature's ids. Without offsets, each id is a bag of its own."""

    ids: Tensor
    shape: tuple[int, ...]
    """The output's shape without its last dimension."""
    offsets: Tensor | None = None
    weights: Tensor | None = None
    mean: bool = False
    closed: bool = False
    """Whether the offsets have one more entry, for the end of the last bag."""
    label: str = ""
    """What a message about these bags starts with."""

    def __len__(self) -> int:
        return math.prod(self.shape)

    def per_id(self, values: Tensor, default: int | None) -> Tensor:
        """As `Request.per_id`. The samples are the first dimension of the output."""
        samples = self.shape[0] if self.shape else 1
        values = _per_sample(values, samples, default)
        if self.offsets is None:
            return values.repeat_interleave(len(self.ids) // max(samples, 1))
        lengths = self.offsets[:samples].diff(append=self.offsets.new_full((1,), len(self.ids)))
        return values.repeat_interleave(lengths, output_size=len(self.ids))

    def describe_bad_offsets(self) -> str:
        """Say what is wrong with offsets that the kernels have refused."""
        assert self.offsets is not None
        starts, num_ids = self.offsets.cpu().numpy(), len(self.ids)
        if self.closed and starts[-1] != num_ids:
            return _MUST_END.format(num_ids)
        if starts[0] != 0:
            return f"offsets must start at 0, not at {starts[0]}"
        if (falls := starts[1:] < starts[:-1]).any():
            at = int(falls.argmax()) + 1
            return f"offsets are out of order: offsets[{at}] is below offsets[{at - 1}]"
        return f"offset {starts[-1]} lies beyond the {num_ids} ids"


def checked_mode(mode: str) -> Mode:
    """Return `mode` if it is a way to pool, and raise `InputError` if not."""
    if mode == "sum":
        return "sum"
    if mode == "mean":
        return "mean"
    raise InputError(f"mode must be 'sum' or 'mean', not {mode!r}")


def unpooled(ids: Tensor) -> Bags:
    """Describe ids that each give a vector of their own."""
    ids = checked_ids(ids)
    return Bags(ids if ids.dim() == 1 else ids.reshape(-1), tuple(ids.shape))


def pooled(
    ids: Tensor,
    offsets: Tensor | None = None,
    weights: Tensor | None = None,
    *,
    mode: Mode,
    include_last_offset: bool = False,
) -> Bags:
    """Check and describe the arguments of `torch.nn.EmbeddingBag.forward`."""
    ids = checked_ids(ids)
    if weights is not None:
        weights = _checked_weights(weights, ids, mode)
    if offsets is None and ids.dim() == 2:
        offsets, closed = torch.arange(len(ids), device=ids.device) * ids.shape[1], False
        ids = ids.reshape(-1)
    elif ids.dim() == 1 and offsets is not None:
        closed = bool(include_last_offset)
        offsets = _checked_offsets(offsets, ids.numel(), closed)
    else:
        raise InputError(
            f"ids of shape {tuple(ids.shape)} cannot be pooled: "
            "give 1-D ids with offsets, or 2-D ids without"
        )
    return Bags(ids, (offsets.numel() - closed,), offsets, weights, mode == "mean", closed)


def _checked_weights(weights: Tensor, ids: Tensor, mode: Mode) -> Tensor:
    if mode != "sum":
        raise InputError("per_sample_weights need mode='sum', as in torch")
    if not isinstance(weights, Tensor) or not weights.is_floating_point():
        raise InputError("per_sample_weights must be a tensor of floats")
    if weights.shape != ids.shape:
        raise InputError(
            f"per_sample_weights have shape {tuple(weights.shape)}, and ids {tuple(ids.shape)}"
        )
    return weights.reshape(-1).float().contiguous()


def _checked_offsets(offsets: Tensor, num_ids: int, closed: bool) -> Tensor:
    """Check the shape. One kernel checks the values, for all features at once."""
    # A copy, so that what was checked is what the backward pass reads.
    offsets = checked_ids(offsets, "offsets").to(torch.int64, copy=True).contiguous()
    if offsets.dim() != 1:
        raise InputError(f"offsets must be 1-D, not of shape {tuple(offsets.shape)}")
    if closed and not offsets.numel():
        raise InputError(_MUST_END.format(num_ids))
    if num_ids and offsets.numel() == closed:
        raise InputError(f"offsets name no bag for the {num_ids} ids")
    return offsets


class FeatureLayout:
    """Features sorted by table, so that each table's ids are side by side. It lasts between calls.

    Args:
        feature_tables: The table of each feature, in the order of the call.
    """

    def __init__(self, feature_tables: Sequence[Table]) -> None:
        self.tables = list(dict.fromkeys(feature_tables))
        self.group = TableGroup(self.tables)
        self.dims, self.feature_dims = self.group.dims, [table.dim for table in feature_tables]
        self.fallbacks = {
            n: table.fallback for n, table in enumerate(self.tables) if table.fallback
        }
        self.group_with_fallbacks = TableGroup([*self.tables, *self.fallbacks.values()])
        self.has_padding = any(table.padding_idx is not None for table in self.tables)
        self.evicting = [table for table in self.tables if table.limits.drops_keys]
        numbers = {table: number for number, table in enumerate(self.tables)}
        table_numbers = np.array([numbers[table] for table in feature_tables], np.int64)
        self.order = table_numbers.argsort(kind="stable")
        """For each sorted feature, its place among those given."""
        self.places = self.order.argsort()
        """For each feature as given, its place among the sorted."""
        self.table_numbers = table_numbers[self.order]
        self.first_features = self.table_numbers.searchsorted(np.arange(len(self.tables) + 1))
        self.template = np.zeros(len(feature_tables), layout.FEATURE)
        for feature, number in zip(self.template, self.table_numbers, strict=True):
            table = self.tables[number]
            feature["dim"], feature["padded"] = table.dim, table.padding_idx is not None
            feature["padding_key"] = table.padding_idx or 0
        self.has_one_dim = len(set(self.dims)) == 1
        self._matrix = 0, self.template, 0 * self.first_features

    def for_matrix(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Return new records for a matrix of so many rows, and the bounds of its tables' ids."""
        last_rows, features, bounds = self._matrix
        if rows != last_rows:
            features, bounds = self.template.copy(), self.first_features * rows
            features["first_id"] = np.arange(len(features)) * rows
            features["num_ids"] = features["num_bags"] = rows
            self._matrix = rows, features, bounds
        return np.frombuffer(bytearray(features.tobytes()), layout.FEATURE), bounds


class Request(abc.ABC):
    """All ids in one array, and a `FEATURE` record for each feature."""

    ids: Tensor
    id_bounds: np.ndarray
    features: np.ndarray
    weights: dict[int, Tensor]
    """Per-sample weights, by sorted feature."""
    scaled = False
    """Whether some id counts for other than 1 in its bag."""

    def __init__(self, features: FeatureLayout) -> None:
        self.layout, self.device = features, features.tables[0].device
        self.ops, self.world = kernels.on(self.device), features.tables[0].backend.world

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
        """Return whether the plan was made for exactly these ids."""
        alike = plan.ids.device == self.device and np.array_equal(plan.id_bounds, self.id_bounds)
        return alike and torch.equal(plan.ids, self.ids)

    def by_feature(self, by_output: list[bool]) -> list[bool]:
        """Turn a flag for each of several outputs into one for each feature of the call."""
        return by_output

    @abc.abstractmethod
    def new_outputs(self) -> list[Tensor]:
        """Allocate the outputs, in the order of the call."""

    @abc.abstractmethod
    def point_at(self, vectors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Aim the features at outputs or their gradients. Returns the tensors to keep alive."""

    @abc.abstractmethod
    def per_id(self, values: Tensor, default: int | None = None) -> Tensor:
        """Spread one value per sample over `ids`.

        A feature with another number of samples gets `default`, or if that is None, is an error.
        """


class MatrixRequest(Request):
    """A matrix with one id per feature, for an output of shape `[batch, features, dim]`."""

    def __init__(self, features: FeatureLayout, ids: Tensor) -> None:
        super().__init__(features)
        self._check_device(ids, "ids")
        self._batch, self.weights = ids.shape[0], {}
        self.ids = self.ops.lay_out_columns(ids.long().contiguous(), features.order)
        self.features, self.id_bounds = features.for_matrix(self._batch)

    def new_outputs(self) -> list[Tensor]:
        shape = self._batch, len(self.features), self.layout.dims[0]
        return [memory.empty(*shape, device=self.device)]

    def point_at(self, vectors: Sequence[Tensor]) -> Sequence[Tensor]:
        tensor = _with_dense_rows(vectors[0])
        row, column, _ = tensor.stride()
        records.aim_at_columns(self.features, self.layout.order, tensor.data_ptr(), row, column)
        return [tensor]

    def per_id(self, values: Tensor, default: int | None = None) -> Tensor:
        return _per_sample(values, self._batch, default).repeat(len(self.features))


class BagsRequest(Request):
    """Any features, each with an output of its own."""

    def __init__(self, features: FeatureLayout, bags: Sequence[Bags]) -> None:
        super().__init__(features)
        for part in bags:
            self._check_device(part.ids, f"{part.label}ids")
            if part.offsets is not None:
                self._check_device(part.offsets, f"{part.label}offsets")
                self._check_device(part.weights, f"{part.label}per_sample_weights")
        self._given, self._sorted = bags, [bags[place] for place in features.order.tolist()]
        lengths = [part.ids.numel() for part in self._sorted]
        bounds = lengths_to_offsets(lengths)
        self.ids = self.ops.concatenate([part.ids.long() for part in self._sorted], bounds)
        self.id_bounds = bounds[features.first_features]
        self.weights = {n: b.weights for n, b in enumerate(self._sorted) if b.weights is not None}
        self.scaled = bool(self.weights) or any(part.mean for part in bags)

        self.features = own = features.template.copy()
        own["first_id"], own["num_ids"] = bounds[:-1], lengths
        own["num_bags"] = [len(part) for part in self._sorted]
        self._faulty = None
        if any(part.offsets is not None for part in bags):
            own["offsets"] = [_address(part.offsets) for part in self._sorted]
            own["closed"] = [part.closed for part in self._sorted]
            own["weights"] = [_address(part.weights) for part in self._sorted]
            own["mean"] = [part.mean for part in self._sorted]
            self._faulty = self.ops.check_offsets(own, self.device)

    def check(self) -> None:
        if self._faulty is not None and self._faulty.get().any():
            part = self._sorted[self._faulty.get().argmax()]
            raise InputError(part.label + part.describe_bad_offsets())

    def new_outputs(self) -> list[Tensor]:
        parts = zip(self._given, self.layout.feature_dims, strict=True)
        return [memory.empty(*part.shape, dim, device=self.device) for part, dim in parts]

    def point_at(self, vectors: Sequence[Tensor]) -> Sequence[Tensor]:
        ordered = [vectors[place] for place in self.layout.order.tolist()]
        tensors = [
            _with_dense_rows(t if t.dim() == 2 else t.reshape(-1, t.shape[-1])) for t in ordered
        ]
        self.features["vectors"] = [tensor.data_ptr() for tensor in tensors]
        self.features["stride"] = [4 * tensor.stride(0) for tensor in tensors]
        return tensors

    def per_id(self, values: Tensor, default: int | None = None) -> Tensor:
        return torch.cat([part.per_id(values, default) for part in self._sorted])


class MixedRequest(Request):
    """A matrix and then bags, in one lookup. Unlike bags, a matrix costs no Python per feature.

    Args:
        features: The matrix's features, then those of the bags.
        matrix: The request for the first, as `bags` is for the others.
    """

    def __init__(self, features: FeatureLayout, matrix: MatrixRequest, bags: BagsRequest) -> None:
        super().__init__(features)
        self._matrix, self._bags, columns = matrix, bags, len(matrix.features)
        places = features.places
        self._places = places[matrix.layout.order], places[columns + bags.layout.order]
        self.features = own = features.template.copy()
        own[self._places[0]], own[self._places[1]] = matrix.features, bags.features
        self.weights = {int(self._places[1][n]): part for n, part in bags.weights.items()}
        self.scaled = bags.scaled

        # The matrix's ids keep their order, and each bag's go in after those of its table.
        self._cuts, start = [], 0
        for earlier, number in enumerate(self._places[1].argsort().tolist()):
            stop = (int(self._places[1][number]) - earlier) * (len(matrix.ids) // columns)
            first, count = bags.features[number][["first_id", "num_ids"]].item()
            self._cuts += [(0, start, stop), (1, first, first + count)]
            start = stop
        self._cuts.append((0, start, len(matrix.ids)))
        self.ids = self._merged(matrix.ids, bags.ids)
        bounds = lengths_to_offsets(own["num_ids"])
        own["first_id"], self.id_bounds = bounds[:-1], bounds[features.first_features]

    def _merged(self, *by_id: Tensor) -> Tensor:
        size = len(by_id[0]) + len(by_id[1])
        out = memory.empty(size, dtype=by_id[0].dtype, device=self.device)
        return torch.cat([by_id[part][start:stop] for part, start, stop in self._cuts], out=out)

    def check(self) -> None:
        self._bags.check()

    def new_outputs(self) -> list[Tensor]:
        return self._matrix.new_outputs() + self._bags.new_outputs()

    def by_feature(self, by_output: list[bool]) -> list[bool]:
        return by_output[:1] * len(self._matrix.features) + by_output[1:]

    def point_at(self, vectors: Sequence[Tensor]) -> Sequence[Tensor]:
        alive = [*self._matrix.point_at(vectors[:1]), *self._bags.point_at(vectors[1:])]
        for places, part in zip(self._places, (self._matrix, self._bags), strict=True):
            for field in "vectors", "stride":
                self.features[field][places] = part.features[field]
        return alive

    def per_id(self, values: Tensor, default: int | None = None) -> Tensor:
        return self._merged(*(part.per_id(values, default) for part in (self._matrix, self._bags)))


def _per_sample(values: Tensor, samples: int, default: int | None) -> Tensor:
    if values.numel() == samples:
        return values.reshape(-1)
    if default is None:
        raise InputError(f"clicks must have one value for each of the {samples} samples")
    return values.new_full((samples,), default)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _with_dense_rows(tensor: Tensor) -> Tensor:
    """Make the last dimension contiguous float32. Kernels take any stride in the others."""
    if tensor.dtype == torch.float32 and (tensor.stride(-1) == 1 or tensor.shape[-1] == 1):
        return tensor
    source = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride()[:-1])]
    return memory.empty(*source.shape, device=tensor.device).copy_(source).expand(tensor.shape)
