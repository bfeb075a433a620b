"""A copy of a model in plain torch, for `torch.export`, ONNX and other tracers."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from embedloom.errors import InputError
from embedloom.nn.embedding import Embedding, EmbeddingBag, EmbeddingCollection
from embedloom.nn.lookup import read_rows
from embedloom.nn.module import TableModule
from embedloom.nn.parallel import Parallel
from embedloom.nn.requests import Mode
from embedloom.nn.views import TableView
from embedloom.nn.weight import copy_tied_weights, prepare_load
from embedloom.tables import Table

_STATE_HOOKS = copy_tied_weights, prepare_load
_HOOKS = [name for name in vars(nn.Module()) if name.startswith("_forward") and "hooks" in name]


def revert(model: nn.Module) -> nn.Module:
    """Return a copy of a model whose tables are `nn.Embedding`s that still take raw ids.

    It uses only torch's ordinary operators, and gives the scores that the model gives in eval
    mode. Its keys are fixed: an unknown id reads zeros, or its table's fallback row.
    Collective on a sharded model, of which every rank gets all rows.

    Args:
        model: A model, or one of Embedloom's modules. It is not changed.

    Returns:
        The copy. If a converted model has met no new key, the copy has the `state_dict` keys of
        the model from before the conversion.

    Raises:
        InputError: If the model has a kind of table module that has no plain form.
    """
    model = model.module if isinstance(model, Parallel) else model
    copies: dict[int, Any] = {}  # What `deepcopy` takes in place of an object, by its id.
    plain: dict[Table, PlainEmbedding] = {}
    remaining: list[tuple[dict[int, Any], dict[int, Any]]] = []
    for module in model.modules():
        if isinstance(module, TableModule):
            for table in module.tables.values():
                if table not in plain and not table.is_fallback:
                    plain[table] = PlainEmbedding(table)
                    copies[id(table.anchor)] = plain[table].weight
            copies[id(module)] = _plain_form(module, plain)
        for hooks in module._state_dict_hooks, module._load_state_dict_pre_hooks:
            ours = [n for n, h in hooks.items() if getattr(h, "hook", h) in _STATE_HOOKS]
            if ours:
                others = OrderedDict((n, h) for n, h in hooks.items() if n not in ours)
                copies[id(hooks)] = OrderedDict()
                remaining.append((copies[id(hooks)], others))
        for value in vars(module).values():
            if isinstance(value, torch.optim.Optimizer):
                copies[id(value)] = None
            elif isinstance(value, Tensor) and not value.is_leaf:  # Such as a loss that was kept.
                copies[id(value)] = value.detach().clone()
    reverted = copy.deepcopy(model, copies)
    for copied, kept in remaining:  # Only now, since a hook may refer to its module.
        copied.update(copy.deepcopy(kept, copies))
    return reverted


def _plain_form(module: TableModule, plain: Mapping[Table, "PlainEmbedding"]) -> nn.Module:
    result: nn.Module
    if isinstance(module, EmbeddingBag):
        result = PlainEmbeddingBag(plain[module.table], module.mode, module.include_last_offset)
    elif isinstance(module, Embedding):
        result = plain[module.table]
    elif isinstance(module, EmbeddingCollection):
        tables = {name: plain[table] for name, table in module._table_of.items()}
        result = PlainCollection(tables, module._modes)
    else:
        raise InputError(f"cannot revert the model: {type(module).__name__} has no plain form")
    for name in _HOOKS:
        getattr(result, name).update(getattr(module, name))
    return result.train(module.training)


class _PlainRows(nn.Module):
    """A table's rows as parameters.

    Attributes:
        weight: The rows of the keys from 0 on that a converted module started with.
        other_keys: All other keys, sorted, or None if there are none.
        other_rows: Their rows, and then the row that unknown keys read, if that may not be zeros.
    """

    weight: Tensor
    other_keys: Tensor | None
    other_rows: Tensor | None
    padding_idx: int | None
    num_embeddings: int
    num_others: int
    max_norm: float | None
    norm_type: float
    scale_grad_by_freq: bool
    sparse: bool

    def look_up(self, ids: Tensor) -> Tensor:
        """Return a vector for each id."""
        ids, size = ids.long(), self.num_embeddings
        if self.other_rows is None:
            rows = self.weight.new_zeros(())
        else:
            rows = self._read(self._place_of(ids), self.other_rows)
        if size or self.other_rows is None:
            inside = (ids >= 0) & (ids < size)
            own = self._read(torch.where(inside, ids, 0), self.weight)
            rows = torch.where(inside.unsqueeze(-1), own, rows)
        if self.padding_idx is None:
            return rows
        return torch.where((ids == self.padding_idx).unsqueeze(-1), rows.detach(), rows)

    def _read(self, places: Tensor, rows: Tensor) -> Tensor:
        return functional.embedding(
            places, rows, None, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        )

    def _place_of(self, ids: Tensor) -> Tensor:
        """A binary search in a fixed number of steps, since ONNX has no `searchsorted`."""
        place = torch.zeros_like(ids)
        if self.other_keys is None:
            return place
        keys, remaining = self.other_keys, self.num_others
        while remaining > 1:
            middle = place + remaining // 2
            place = torch.where(keys[middle] <= ids, middle, place)
            remaining -= remaining // 2
        return torch.where(keys[place] == ids, place, self.num_others)

    def pool(
        self, ids: Tensor, offsets: Tensor | None, weights: Tensor | None, mode: Mode, closed: bool
    ) -> Tensor:
        """Return a vector for each bag, as `nn.EmbeddingBag` does."""
        rows = self.look_up(ids)
        counted = torch.ones_like(ids, dtype=rows.dtype)
        if self.padding_idx is not None:
            counted = (ids != self.padding_idx).to(rows.dtype)
        rows = rows * (counted if weights is None else counted * weights).unsqueeze(-1)
        if offsets is None:
            sums, counts = rows.sum(1), counted.sum(1)
        else:
            starts = (offsets[:-1] if closed else offsets).long()
            marks = starts.new_zeros(ids.shape[0] + 1).scatter_add(
                0, starts, torch.ones_like(starts)
            )
            bags, shape = marks.cumsum(0)[:-1] - 1, (starts.shape[0], rows.shape[1])
            sums = rows.new_zeros(shape).scatter_add(0, bags[:, None].expand_as(rows), rows)
            counts = rows.new_zeros(shape[0]).scatter_add(0, bags, counted)
        return sums / counts.clamp(min=1).unsqueeze(-1) if mode == "mean" else sums

    def _hold(
        self, weight: Tensor, keys: Tensor | None, rows: Tensor | None, padding_idx: int | None
    ) -> None:
        nn.Module.__init__(self)  # Not that of torch's embeddings, which would draw a weight.
        self.register_parameter("weight", weight)  # type: ignore[arg-type]
        self.register_buffer("other_keys", keys)
        self.register_parameter("other_rows", rows)  # type: ignore[arg-type]
        self.num_others, self.padding_idx = 0 if keys is None else len(keys), padding_idx
        self.num_embeddings, self.embedding_dim = weight.shape
        self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse = (
            None,
            2.0,
            False,
            False,
        )


class PlainEmbedding(_PlainRows, nn.Embedding):
    """An `nn.Embedding` that finds its rows by key."""

    def __init__(self, table: Table) -> None:
        size = len(table.anchor) if isinstance(table.anchor, TableView) else 0
        keys = torch.cat(table.backend.all_gather(table.keys()))
        if table.padding_idx is not None:  # It never reads the fallback row.
            keys = torch.cat([keys, keys.new_tensor([table.padding_idx])])
        keys = keys[(keys < 0) | (keys >= size)].unique()

        def parameter(rows: Tensor) -> nn.Parameter:
            return nn.Parameter(rows.to(table.anchor.dtype), table.anchor.requires_grad)

        weight, others = parameter(read_rows(table, torch.arange(size, device=keys.device))), None
        if len(keys) or table.fallback or not size:
            unknown = torch.zeros(1, table.dim, device=keys.device)
            if table.fallback:
                unknown = read_rows(table.fallback, keys.new_zeros(1))
            others = parameter(torch.cat([read_rows(table, keys), unknown]))
        self._hold(weight, keys if len(keys) else None, others, table.padding_idx)

    def forward(self, input: Tensor, *, read_only: bool = False, clicks: Any = None) -> Tensor:
        rows = self.look_up(input)
        return rows.detach() if read_only else rows


class PlainEmbeddingBag(_PlainRows, nn.EmbeddingBag):
    """An `nn.EmbeddingBag` that finds its rows by key."""

    mode: Mode

    def __init__(self, rows: PlainEmbedding, mode: Mode, include_last_offset: bool) -> None:
        self._hold(rows.weight, rows.other_keys, rows.other_rows, rows.padding_idx)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        *,
        read_only: bool = False,
        clicks: Any = None,
    ) -> Tensor:
        sums = self.pool(input, offsets, per_sample_weights, self.mode, self.include_last_offset)
        return sums.detach() if read_only else sums


class PlainCollection(nn.Module):
    """An `EmbeddingCollection` of `PlainEmbedding`s."""

    def __init__(self, tables: Mapping[str, PlainEmbedding], modes: Mapping[str, Mode]) -> None:
        super().__init__()
        self.features, self.modes = tuple(tables), dict(modes)
        self.tables: Any = nn.ModuleList(tables.values())

    def forward(self, input: Any, *, read_only: bool = False, clicks: Any = None) -> Any:
        if not isinstance(input, Mapping):
            columns = [
                table(input[:, n], read_only=read_only) for n, table in enumerate(self.tables)
            ]
            return torch.stack(columns, 1)
        return {name: self._feature(name, feature, read_only) for name, feature in input.items()}

    def _feature(self, name: str, feature: Any, read_only: bool) -> Tensor:
        table = self.tables[self.features.index(name)]
        if not isinstance(feature, tuple | list):
            return table(feature, read_only=read_only)
        ids, offsets, weights = [*feature, None][:3]
        sums = table.pool(ids, offsets, weights, self.modes[name], closed=False)
        return sums.detach() if read_only else sums
