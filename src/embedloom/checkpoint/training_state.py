"""The state of optimizers, schedulers and random generators. Slots are stored with their tables."""

import contextlib
import copy
import itertools
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from embedloom.checkpoint.format import SLOT
from embedloom.errors import InputError, listed
from embedloom.kernels import BACKENDS
from embedloom.nn.anchors import table_behind
from embedloom.optim import SparseOptimizer
from embedloom.optim.combined import separated
from embedloom.tables import PagedColumn, Table


class Stateful(Protocol):
    """An optimizer, a scheduler, a `GradScaler` or the like."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


def slot_columns(
    tables: Mapping[str, Table], optimizers: Iterable[Optimizer]
) -> dict[str, dict[str, PagedColumn]]:
    """Return each table's optimizer slots, under the names that they have in a checkpoint.

    Raises:
        InputError: An optimizer trains a table of another model, or two keep the same slot.
    """
    slots: dict[str, dict[str, PagedColumn]] = {name: {} for name in tables}
    for optimizer in separated(optimizers):
        if not isinstance(optimizer, SparseOptimizer):
            continue
        for name, table in optimizer.tables.items():
            if tables.get(name) is not table:
                raise InputError(f"an optimizer trains table {name!r}, which is not in this model")
            for slot, column in optimizer.slots[name].items():
                if slots[name].setdefault(SLOT + slot, column) is not column:
                    raise InputError(f"two optimizers keep a slot {slot!r} for table {name!r}")
    return slots


def capture_states(owners: Iterable[Stateful]) -> list[dict[str, Any]]:
    """Return what a checkpoint stores of these optimizers or schedulers."""
    return [
        {
            "class": type(owner).__name__,
            "sparse": _is_sparse(owner),
            "state": _state_of(owner),
            "anchors": _anchors(owner),
        }
        for owner in owners
    ]


def match_states(
    owners: Sequence[Stateful], saved: list[dict[str, Any]], kind: str, source: object
) -> list[tuple[Stateful, Any]]:
    """Pair each optimizer or scheduler with its saved state.

    Sparse optimizers and the others are each matched in order, and either sort may be left out.

    Raises:
        InputError: The classes differ from the saved ones. It names `kind` and `source`.
    """
    pairs = []
    for sparse in False, True:
        given = [owner for owner in owners if _is_sparse(owner) == sparse]
        stored = [item for item in saved if item["sparse"] == sparse]
        given_names = [type(owner).__name__ for owner in given]
        stored_names = [item["class"] for item in stored]
        if given and given_names != stored_names:
            raise InputError(
                f"the {'sparse ' * sparse}{kind} in {source} are {listed(stored_names)}, not "
                f"{listed(given_names)}: leave them out to start them afresh"
            )
        pairs += [
            (owner, _state_for(owner, item)) for owner, item in zip(given, stored, strict=False)
        ]
    return pairs


def _anchors(owner: Stateful) -> list[list[int]]:
    """For each group of a dense optimizer, the places of the parameters that stand for tables."""
    if not isinstance(owner, Optimizer) or _is_sparse(owner):
        return []
    groups = (enumerate(group["params"]) for group in owner.param_groups)
    return [[place for place, parameter in group if table_behind(parameter)] for group in groups]


def _on_own_device(owner: Stateful, state: Any) -> Any:
    """Keep the optimizer's own implementation, since the saved one may not run on its device."""
    if isinstance(owner, Optimizer):
        for saved, own in zip(state["param_groups"], owner.param_groups, strict=False):
            saved |= {key: own[key] for key in ("fused", "foreach", "capturable") if key in own}
    return state


def _state_for(owner: Stateful, item: dict[str, Any]) -> Any:
    """torch matches parameters by place, and a fallback row that comes or goes shifts them."""
    state, own = _on_own_device(owner, item["state"]), _anchors(owner)
    saved = item.get("anchors", own)
    if saved == own or len(saved) != len(own):
        return state
    stateless = itertools.count(-1, -1)
    for group, old, new in zip(state["param_groups"], saved, own, strict=True):
        for place in reversed(old):
            state["state"].pop(group["params"].pop(place), None)
        for place in new:
            group["params"].insert(place, next(stateless))
        group.pop("param_names", None)
    return state


def restore_states(
    pairs: list[tuple[Stateful, Any]], undo: contextlib.ExitStack, source: object
) -> None:
    """Load each state, and register on `undo` a callback that puts the old one back.

    Raises:
        InputError: A state does not fit its owner.
    """
    for owner, state in pairs:
        before = _state_of(owner)
        # torch's optimizers replace their tensors, so the old ones need no copy.
        undo.callback(
            _set, owner, before if isinstance(owner, Optimizer) else copy.deepcopy(before)
        )
        try:
            _set(owner, state)
            if isinstance(owner, Optimizer) and not _is_sparse(owner):
                _check_shapes(owner)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise InputError(f"{type(owner).__name__} in {source} does not fit: {error}") from error


def _check_shapes(optimizer: Optimizer) -> None:
    """torch takes state of any shape, and fails only at the next step."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if not isinstance(value, Tensor) or value.ndim != parameter.ndim:
                continue
            # Adafactor keeps a mean over an axis, of size 1.
            if any(n not in (1, m) for n, m in zip(value.shape, parameter.shape, strict=True)):
                raise ValueError(
                    f"its {name} has shape {[*value.shape]} for a parameter of shape "
                    f"{[*parameter.shape]}; are the parameters in another order?"
                )


def _is_sparse(owner: Stateful) -> bool:
    return isinstance(owner, SparseOptimizer)


def _state_of(owner: Stateful) -> Any:
    return owner.settings_dict() if isinstance(owner, SparseOptimizer) else owner.state_dict()


def _set(owner: Stateful, state: Any) -> None:
    if isinstance(owner, SparseOptimizer):
        owner.load_settings_dict(state)
    else:
        owner.load_state_dict(state)


def capture_random_state() -> dict[str, Any]:
    """Return the state of this rank's global generators: torch's, its GPU's, NumPy's, Python's."""
    version, words, gauss = random.getstate()
    state = {
        "torch": torch.get_rng_state(),
        "numpy": np.random.get_state(legacy=False),
        "python": (version, np.array(words), gauss),
    }
    state |= {kind: gpu.get_rng_state() for kind, gpu in _gpus().items() if gpu.is_initialized()}
    return state


def restore_random_state(state: dict[str, Any]) -> None:
    """Set the global generators to a state from `capture_random_state`."""
    torch.set_rng_state(state["torch"])
    np.random.set_state(state["numpy"])
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    for kind, gpu in _gpus().items():
        if kind in state and gpu.is_available():
            gpu.set_rng_state(state[kind])


def _gpus() -> dict[str, Any]:
    return {kind: torch.get_device_module(kind) for kind in BACKENDS if kind != "cpu"}
