"""Carrying what a model has learned over to one with other columns."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from embedloom.checkpoint.bundles import read_bundle
from embedloom.checkpoint.loading import open_checkpoint, restore_tables
from embedloom.errors import listed
from embedloom.models.layouts import SMALL, Layout, layouts_of
from embedloom.nn import dense_state_dict, load_dense_state_dict, tables_of
from embedloom.optim.base import SparseOptimizer
from embedloom.training.optimizers import Optimizers

log = logging.getLogger(__name__)


class _Move(NamedTuple):
    """How the places along one axis of a weight change."""

    axis: int
    sources: list[int]
    targets: list[int]
    silent: list[int]
    """New places whose inputs are large from the start, so that their weights start at 0."""


class Carrier:
    """Loads a checkpoint into a model with other columns.

    Each table that stays keeps its rows. Each dense weight follows the input that it belongs to,
    and so does the optimizer's state. A new column starts with next to no effect.

    Args:
        old: The checkpoint's model. As with `both`, only its shapes are read.
        both: The model with the columns of both. It shows which axes depend on the columns, even
            where one column has come and another gone.
        new: The model to load into.
    """

    def __init__(self, old: nn.Module, both: nn.Module, new: nn.Module) -> None:
        self._model, self._old_names = new, [name for name, _ in old.named_parameters()]
        layouts = list(zip(*map(layouts_of, (old, both, new)), strict=True))
        before, between, after = (_shapes(model) for model in (old, both, new))
        self._moves: dict[str, list[_Move]] = {}
        self._fresh: list[str] = []
        for name in (name for name in after if name in before):
            sizes = zip(before[name], between[name], after[name], strict=True)
            moves = [_move(i, own, layouts) for i, own in enumerate(sizes) if len(set(own)) > 1]
            if all(moves):
                self._moves[name] = list(filter(None, moves))
            else:
                self._fresh.append(name)

    def load(self, path: Path, optimizers: Optimizers) -> None:
        """Load the checkpoint, or raise `InputError` as `checkpoint.load` does. Collective."""
        model, (dense, sparse) = self._model, optimizers.both
        restore_tables(path, model, optimizers.both, list(tables_of(model)))
        root, manifest = open_checkpoint(path)
        saved, weights = read_bundle(root, manifest.dense), dense_state_dict(model)
        for name, moves in self._moves.items():
            if torch.is_tensor(weights.get(name)):
                weights[name] = _moved(saved[name], weights[name].cpu().clone(), moves, True)
        load_dense_state_dict(model, weights)
        if self._fresh:
            log.warning(
                "These weights do not fit the new columns, and start afresh: %s",
                listed(self._fresh),
            )

        saved_dense, saved_sparse = (own["state"] for own in read_bundle(root, manifest.optimizers))
        dense.load_state_dict(self._dense_state(saved_dense, dense.state_dict()))
        assert isinstance(sparse, SparseOptimizer)
        settings = sparse.settings_dict()
        sparse.load_settings_dict(settings | {"steps": settings["steps"] | saved_sparse["steps"]})

    def _dense_state(self, saved: Mapping[str, Any], own: dict[str, Any]) -> dict[str, Any]:
        by_name = {self._old_names[index]: state for index, state in saved["state"].items()}
        for index, (name, weight) in enumerate(self._model.named_parameters()):
            if name in by_name and name in self._moves:
                moves = self._moves[name]
                # With a mean square of 0, a new weight's first steps would be far too long.
                own["state"][index] = {
                    key: _moved(value, value.mean().expand(weight.shape).clone(), moves, False)
                    if value.ndim and value.numel()
                    else value
                    for key, value in by_name[name].items()
                }
        return own


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    weights = dense_state_dict(model)
    return {name: value.shape for name, value in weights.items() if torch.is_tensor(value)}


def _move(axis: int, sizes: tuple[int, ...], layouts: list[tuple[Layout, ...]]) -> _Move | None:
    fitting = (own for own in layouts if tuple(map(len, own)) == sizes)
    if (found := next(fitting, None)) is None:
        return None
    old, new = {place: i for i, place in enumerate(found[0])}, found[-1]
    targets = [i for i, place in enumerate(new) if place in old]
    silent = [i for i, place in enumerate(new) if place not in old and place[0] not in SMALL]
    return _Move(axis, [old[new[i]] for i in targets], targets, silent)


def _moved(old: Tensor, new: Tensor, moves: list[_Move], silence: bool) -> Tensor:
    """Write the old values to their places in `new`, which keeps its own in the others."""
    if not moves:
        return old
    (axis, sources, targets, silent), *others = moves
    kept, index = (torch.tensor(own, dtype=torch.int64) for own in (sources, targets))
    part = _moved(old.index_select(axis, kept), new.index_select(axis, index), others, silence)
    new.index_copy_(axis, index, part)
    return new.index_fill_(axis, torch.tensor(silent if silence else [], dtype=torch.int64), 0)
