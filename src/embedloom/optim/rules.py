"""The optimizers. Their arguments and defaults are torch's, unless a docstring says otherwise."""

import math
from typing import Any

from embedloom.optim.base import ParamGroup, SlotSpecs, SparseOptimizer
from embedloom.tables.arguments import explains_arguments

_explained = explains_arguments("Write el.optim.{0}(model, lr=0.01), with other settings by name")


class SGD(SparseOptimizer):
    """`torch.optim.SGD` without momentum. Weight decay reaches only the rows that are updated."""

    _rule = "sgd"

    @_explained
    def __init__(self, params: Any, lr: float = 1e-3, *, weight_decay: float = 0.0) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    def _settings(self, group: ParamGroup, step: int) -> tuple[float, ...]:
        return group["lr"], group["weight_decay"]


class Adagrad(SparseOptimizer):
    """`torch.optim.Adagrad`, with an `eps` of 1e-6.

    At torch's 1e-10, a gradient that is nothing but rounding error moves a row by a whole `lr`.
    """

    _rule = "adagrad"

    @_explained
    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-6,
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
        }
        super().__init__(params, defaults)

    def _slot_specs(self, group: ParamGroup, dim: int) -> SlotSpecs:
        return {"sum": ((dim,), group["initial_accumulator_value"])}

    def _settings(self, group: ParamGroup, step: int) -> tuple[float, ...]:
        lr = group["lr"] / (1 + (step - 1) * group["lr_decay"])
        return lr, group["weight_decay"], group["eps"]


class RowWiseAdagrad(Adagrad):
    """Adagrad with one accumulator per row: the sum of its gradients' mean squares."""

    _rule = "row_wise_adagrad"

    def _slot_specs(self, group: ParamGroup, dim: int) -> SlotSpecs:
        return {"sum": ((), group["initial_accumulator_value"])}


class _LazyAdam(SparseOptimizer):
    _rule = "adam"

    def _slot_specs(self, group: ParamGroup, dim: int) -> SlotSpecs:
        return {"exp_avg": ((dim,), 0.0), "exp_avg_sq": ((dim,), 0.0)}


class Adam(_LazyAdam):
    """`torch.optim.SparseAdam`: only rows with a gradient move, and only their moments decay."""

    @_explained
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps})

    def _settings(self, group: ParamGroup, step: int) -> tuple[float, ...]:
        return _adam_settings(group, step, kept=1.0)


class AdamW(_LazyAdam):
    """`Adam` that first shrinks each row that it updates by `lr * weight_decay`."""

    @_explained
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults)

    def _settings(self, group: ParamGroup, step: int) -> tuple[float, ...]:
        return _adam_settings(group, step, kept=1 - group["lr"] * group["weight_decay"])


def _adam_settings(group: ParamGroup, step: int, kept: float) -> tuple[float, ...]:
    beta1, beta2 = group["betas"]
    step_size = group["lr"] * math.sqrt(1 - beta2**step) / (1 - beta1**step)
    return step_size, kept, group["eps"], 1 - beta1, 1 - beta2


class FTRL(SparseOptimizer):
    """FTRL-Proximal. `l1` drives weights to exactly zero. At a rate of 0, nothing moves."""

    _rule = "ftrl"

    @_explained
    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        l1: float = 0.0,
        l2: float = 0.0,
        initial_accumulator_value: float = 0.1,
    ) -> None:
        defaults = {
            "lr": lr,
            "l1": l1,
            "l2": l2,
            "initial_accumulator_value": initial_accumulator_value,
        }
        super().__init__(params, defaults)

    def _slot_specs(self, group: ParamGroup, dim: int) -> SlotSpecs:
        start = group["initial_accumulator_value"]
        return {"accumulator": ((dim,), start), "linear": ((dim,), 0.0)}

    def _settings(self, group: ParamGroup, step: int) -> tuple[float, ...]:
        return group["lr"], group["l1"], group["l2"]
