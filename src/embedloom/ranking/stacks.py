"""Linear layers and ReLUs in a row, as one node of autograd."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from embedloom.kernels.dense.products import converted, gated, outruns_torch, product
from embedloom.ranking.fusing import fused_dtype, plain_gradients

Form = Sequence[tuple[bool, bool]]
"""For each linear layer, whether it has a bias and whether a ReLU follows it."""


class Stack(nn.Sequential):
    """An `nn.Sequential` that is faster on large batches on the CPU.

    Bias, ReLU and ReLU's gradient go with the matrix products, and results take recycled memory.
    With a hook on a layer, or any layer of another kind, it runs them one by one.
    """

    def forward(self, input: Tensor) -> Tensor:
        if (dtype := fused_dtype(input)) and input.ndim == 2:
            form, weights = self._unpacked(input.shape[1])
            terms = len(input) * sum(weight.numel() for weight in weights)
            if weights and outruns_torch(terms, dtype) and fused_dtype(*weights):
                return _FusedStack.apply(form, dtype, input, *weights)
        return super().forward(input)

    def _unpacked(self, width: int) -> tuple[Form, list[Tensor]]:
        """Nothing, unless the kernels can do all that calling the layers would."""
        form: list[tuple[bool, bool]] = []
        weights: list[Tensor] = []
        if hooks._has_any_global_hook():
            return [], []
        for layer in self:
            if _has_hooks(layer):
                return [], []
            if type(layer) is nn.ReLU and form:
                form[-1] = form[-1][0], True
            elif type(layer) is nn.Linear and _takes(layer, width):
                weight, bias = layer.weight, layer.bias
                width = len(weight)
                form.append((bias is not None, False))
                weights += [weight] if bias is None else [weight, bias]
            else:
                return [], []
        return form, weights


def _takes(layer: nn.Linear, width: int) -> bool:
    shape, bias = layer.weight.shape, layer.bias
    return shape[1:] == (width,) and (bias is None or bias.shape == shape[:1])


def _has_hooks(layer: nn.Module) -> bool:
    return bool(
        layer._forward_pre_hooks
        or layer._forward_hooks
        or layer._backward_pre_hooks
        or layer._backward_hooks
    )


def _layers(form: Form, weights: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor | None, bool]]:
    left = iter(weights)
    return ((next(left), next(left) if has_bias else None, relu) for has_bias, relu in form)


def _plain(form: Form, hidden: Tensor, *weights: Tensor) -> Tensor:
    for weight, bias, relu in _layers(form, weights):
        hidden = nn.functional.linear(hidden, weight, bias)
        hidden = hidden.relu() if relu else hidden
    return hidden


class _FusedStack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: Form, dtype: torch.dtype, *inputs: Tensor) -> Tensor:
        hidden, *weights = (converted(tensor, dtype) for tensor in inputs)
        kept, after_relu = [], False
        for weight, bias, relu in _layers(form, weights):
            kept += [hidden, weight]
            hidden = product(hidden, weight.T, bias, relu=relu, after_relu=after_relu)
            after_relu = relu
        ctx.form = form
        ctx.save_for_backward(*inputs, *kept, hidden if form[-1][1] else None)
        return hidden

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        form, wanted, saved = ctx.form, list(ctx.needs_input_grad[2:]), ctx.saved_tensors
        inputs, (*kept, output) = saved[: len(wanted)], saved[len(wanted) :]
        if torch.is_grad_enabled():
            return None, None, *plain_gradients(functools.partial(_plain, form), inputs, upstream)
        gradient = (
            converted(upstream, upstream.dtype) if output is None else gated(upstream, output)
        )
        found: list[Tensor | None] = []
        for number in reversed(range(len(form))):
            hidden, weight = kept[2 * number : 2 * number + 2]
            has_bias, relu = form[number]
            if has_bias:
                found.append(gradient.sum(0) if wanted.pop() else None)
            found.append(product(gradient.T, hidden, after_relu=relu) if wanted.pop() else None)
            if any(wanted):
                gate = hidden if number > 0 and form[number - 1][1] else None
                gradient = product(gradient, weight, gate=gate, after_relu=relu)
        return None, None, gradient if wanted.pop() else None, *reversed(found)
