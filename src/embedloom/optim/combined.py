"""Several optimizers as one, for trainers that take one."""

import collections
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from embedloom.errors import InputError
from embedloom.nn.anchors import show_gradient, table_behind
from embedloom.optim.base import ParamGroup, SparseOptimizer


def combine(*optimizers: Optimizer) -> "CombinedOptimizer":
    """Make one torch optimizer of dense and sparse ones.

    Its parameter groups are theirs, in order, so schedulers and `GradScaler` reach the rows. So
    does torch's clipping, over its groups or over `model.parameters()`.

    Args:
        *optimizers: The optimizers. A dense one may have been given `model.parameters()`: the
            tables of the sparse ones are taken out of it.

    Returns:
        The optimizer to use in place of them all.

    Raises:
        InputError: If one is no optimizer, or two would update the same table or parameter.

    >>> import embedloom as el
    >>> model = torch.nn.Sequential(el.Embedding(4, name="item"), torch.nn.Linear(4, 1))
    >>> optimizer = combine(torch.optim.Adam(model.parameters()), el.optim.Adagrad(model, lr=0.1))
    >>> [group["lr"] for group in optimizer.param_groups]
    [0.001, 0.1]
    """
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise InputError(
            "combine takes optimizers, as in "
            "combine(torch.optim.Adam(model.parameters()), el.optim.Adam(model))"
        )
    return CombinedOptimizer(separated(optimizers))


def separated(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """Return the optimizers, with each combined one replaced by its parts."""
    return [
        part
        for optimizer in optimizers
        for part in (optimizer.parts if isinstance(optimizer, CombinedOptimizer) else [optimizer])
    ]


class CombinedOptimizer(Optimizer):
    """What `combine` returns.

    Attributes:
        parts: The optimizers that it was made of.
    """

    def __init__(self, parts: list[Optimizer]) -> None:
        # Not torch's `__init__`, which would make groups of its own.
        self.__setstate__({"parts": parts})

    def __getstate__(self) -> dict[str, Any]:
        return {"parts": self.parts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.parts: list[Optimizer] = state["parts"]
        sparse = [part for part in self.parts if isinstance(part, SparseOptimizer)]
        tables = [table for part in sparse for table in part.tables.values()]
        held = [p for group in self.param_groups for p in group["params"] if not table_behind(p)]
        if len({*tables, *held}) < len(tables) + len(held):
            raise InputError("two of the combined optimizers would update the same table or weight")
        anchors = {table.anchor for table in tables}
        for part in self.parts:
            _take_out(part, anchors)
        for table in tables:
            if not table.counting:
                show_gradient(table)
        # Schedulers read these to learn which settings every group has.
        first, *others = (part.defaults for part in self.parts)
        self.defaults = {k: v for k, v in first.items() if all(k in own for own in others)}
        super().__setstate__({})

    @property
    def param_groups(self) -> list[ParamGroup]:
        """The groups of all parts. A part makes new ones whenever it loads a state."""
        return [group for part in self.parts for group in part.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[ParamGroup]) -> None:
        for part, own in zip(self.parts, self._by_part(groups), strict=True):
            part.param_groups = own

    @property
    def state(self) -> Any:  # type: ignore[override]
        """The dense parts' state by parameter. That of rows is kept with their tables."""
        return collections.ChainMap(*({**part.state} for part in self.parts))

    def _by_part(self, groups: list[ParamGroup]) -> list[list[ParamGroup]]:
        if len(groups) != len(self.param_groups):
            raise InputError(
                f"the combined optimizer has {len(self.param_groups)} groups, not {len(groups)}"
            )
        rest = iter(groups)
        return [list(itertools.islice(rest, len(part.param_groups))) for part in self.parts]

    def add_param_group(self, param_group: ParamGroup) -> None:
        raise InputError("add the group to one of optimizer.parts, and combine those again")

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients of all parts."""
        for part in self.parts:
            part.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Call the closure once, if there is one, and then take each part's step."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for part in self.parts:
            part.step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Return all `param_groups`, and each part's `state` under its number."""
        saved = [part.state_dict() for part in self.parts]
        return {
            "state": {number: own["state"] for number, own in enumerate(saved)},
            "param_groups": [group for own in saved for group in own["param_groups"]],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what `state_dict` returned, for the same optimizers in the same order."""
        groups = self._by_part(state_dict["param_groups"])
        for number, part in enumerate(self.parts):
            part.load_state_dict(
                {"state": state_dict["state"][number], "param_groups": groups[number]}
            )

    def __repr__(self) -> str:
        return f"combine({', '.join(map(repr, self.parts))})"


def _take_out(optimizer: Optimizer, anchors: set[Any]) -> None:
    for group in optimizer.param_groups:
        kept = [parameter not in anchors for parameter in group["params"]]
        for name in group.keys() & {"params", "param_names"}:
            group[name] = list(itertools.compress(group[name], kept))
    for anchor in anchors:
        optimizer.state.pop(anchor, None)
