"""A run's dense and sparse optimizers, each on its own schedule."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from embedloom import optim
from embedloom.optim.clipping import clip_grad_norm_
from embedloom.optim.schedules import WarmupDecay
from embedloom.training.config import OptimizerConfig, RunConfig


def _uncompiled(optimizer: type[torch.optim.Optimizer]) -> Any:
    """Return torch's class without the wrappers that spend seconds importing its compiler."""
    names = "add_param_group", "step", "zero_grad", "state_dict", "load_state_dict"
    methods = {name: inspect.unwrap(getattr(optimizer, name)) for name in names}
    methods["step"] = torch.no_grad()(methods["step"])
    return type(optimizer.__name__, (optimizer,), methods | {"__module__": optimizer.__module__})


_DENSE: dict[str, Any] = {
    "sgd": _uncompiled(torch.optim.SGD),
    # At torch's eps, a gradient that is only rounding error moves a weight by a whole `lr`.
    "adagrad": partial(_uncompiled(torch.optim.Adagrad), eps=1e-6),
    "adam": _uncompiled(torch.optim.Adam),
    "adamw": _uncompiled(torch.optim.AdamW),
}
_SPARSE: dict[str, Any] = {
    "sgd": optim.SGD,
    "adagrad": optim.Adagrad,
    "rowwise_adagrad": optim.RowWiseAdagrad,
    "adam": optim.Adam,
    "adamw": optim.AdamW,
    "ftrl": optim.FTRL,
}


class _Scheduled:
    """The rate is a function of the run's state, so a resumed run has no schedule to restore."""

    def __init__(self, optimizer: torch.optim.Optimizer, config: OptimizerConfig) -> None:
        self.optimizer = optimizer
        self._peak, self._anneals = config.lr, config.anneal
        self._factor = WarmupDecay(
            warmup_steps=config.warmup_steps,
            decay_start=config.decay_start,
            decay_steps=config.decay_steps,
            decay_power=config.decay_power,
            decay_rebound=config.decay_rebound,
        )

    def rate(self, steps_done: int, annealing: float) -> float:
        return self._peak * self._factor(steps_done) * (annealing if self._anneals else 1.0)

    def step(self, steps_done: int, annealing: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = self.rate(steps_done, annealing)
        self.optimizer.step()


class Optimizers:
    """The dense and the sparse optimizer of a model. `both` lists them in that order."""

    def __init__(self, model: nn.Module, config: RunConfig) -> None:
        dense, sparse = config.dense, config.sparse
        self._model, self._clip_norm = model, config.train.clip_norm
        self._damping, self._batch_size = sparse.damping, config.train.batch_size
        weights = list(model.parameters())
        # Before torch 2.12, Adagrad is fused on the CPU only.
        fused = dense.optimizer != "adagrad" or weights[0].is_cpu or None
        self._dense = _Scheduled(
            _DENSE[dense.optimizer](weights, lr=dense.lr, fused=fused, **dense.options()),
            dense,
        )
        self._sparse = _Scheduled(
            _SPARSE[sparse.optimizer](model, lr=sparse.lr, **sparse.options()), sparse
        )
        self.both = [self._dense.optimizer, self._sparse.optimizer]

    def rates(self, steps_done: int, annealing: float = 1.0) -> dict[str, float]:
        """Return the learning rates of the step that follows `steps_done` steps."""
        return {
            "dense_lr": self._dense.rate(steps_done, annealing),
            "sparse_lr": self._sparse.rate(steps_done, annealing),
        }

    def step(
        self,
        steps_done: int,
        annealing: float = 1.0,
        rows: int | None = None,
        *,
        await_dense: Callable[[], None] = lambda: None,
    ) -> None:
        """Clip the gradients if the config asks, update all weights, and clear the gradients.

        Args:
            steps_done: The steps before this one.
            annealing: The factor on the rate of an optimizer with `anneal`.
            rows: The size of the global batch, if it may differ from the config's.
            await_dense: Called before the dense gradients are read, which is as late as can be.
        """
        if self._damping and (eps := self._sparse.optimizer.defaults.get("eps")):
            # The loss is a mean, so one sample's gradient shrinks as the batch grows.
            for group in self._sparse.optimizer.param_groups:
                group["eps"] = eps + self._damping / (rows or self._batch_size)
        if self._clip_norm is not None:
            await_dense()
            clip_grad_norm_(self._model, self._clip_norm)
        self._sparse.step(steps_done, annealing)
        await_dense()
        self._dense.step(steps_done, annealing)
        self._dense.optimizer.zero_grad()
