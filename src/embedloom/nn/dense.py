"""Dense layers that are faster than plain torch on the CPU, with the same parameters.

Each is one node of autograd, which writes into recycled memory. They use torch's own operators
where those are as fast, on a GPU, under `torch.compile` or tracing, and for second derivatives.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from embedloom.kernels.cpu import memory
from embedloom.kernels.dense import interaction
from embedloom.kernels.dense.matmul import (
    converted,
    is_faster_than_torch,
    product,
    product_around,
    relu_gradient,
)

_PLAIN_TYPES = Tensor, nn.Parameter
_FEWEST_FUSED_VALUES = 1 << 19
_FEWEST_SHARED_VALUES = 1 << 14

Form = Sequence[tuple[bool, bool]]
"""For each linear layer, whether it has a bias and whether a ReLU follows it."""


@dataclass(frozen=True)
class Factored:
    """A matrix in which some columns are the same in every row, as one user's features are.

    Attributes:
        shared: [width]: those columns' values, with zeros in the other columns.
        own: [rows, len(columns)]: the other columns.
        columns: Their positions.
    """

    shared: Tensor
    own: Tensor
    columns: Tensor

    def whole(self) -> Tensor:
        """Return the matrix, [rows, width]."""
        return self.shared.expand(len(self.own), -1).index_copy(1, self.columns, self.own)


def join(parts: Sequence[Tensor], shared: Sequence[bool]) -> Tensor | Factored:
    """Put matrices side by side, as the input of a `FusedMLP`.

    Args:
        parts: Each is [rows, its width].
        shared: For each, whether all its rows are the same. If that holds for enough values, the
            result is `Factored`, and the MLP's first layer multiplies them only once.
    """
    is_shared = np.repeat(shared, [part.shape[1] for part in parts])
    if is_shared.all() or is_shared.sum() * (len(parts[0]) - 1) < _FEWEST_SHARED_VALUES:
        return torch.cat(list(parts), dim=1)
    own = torch.cat([part for part, same in zip(parts, shared, strict=True) if not same], dim=1)
    columns = torch.from_numpy(np.flatnonzero(~is_shared)).to(own.device)
    return Factored(torch.cat([part[0] for part in parts]).index_fill(0, columns, 0), own, columns)


class FusedMLP(nn.Sequential):
    """An `nn.Sequential` of `nn.Linear` and `nn.ReLU` that is faster on large batches on the CPU.

    Bias, ReLU and ReLU's gradient are fused into the matrix products.
    With a hook on a layer, or any layer of another kind, it runs them one by one.

    Attributes:
        constant_columns: Columns of the input whose gradient nobody reads. It may be left at zero.
    """

    constant_columns = range(0)

    def forward(self, input: Tensor | Factored) -> Tensor:
        if isinstance(input, Factored):
            return self._forward_factored(input)
        if fused_dtype(input) and input.ndim == 2:
            form, weights = self._unpacked(input.shape[1])
            if weights and (dtype := _faster_dtype(input, weights)):
                return _FusedLinears.apply(form, dtype, self.constant_columns, input, *weights)
        return super().forward(input)

    def _forward_factored(self, input: Factored) -> Tensor:
        """What the shared columns give in the first layer becomes a part of its bias."""
        form, weights = self._unpacked(len(input.shared))
        if not weights:
            return super().forward(input.whole())
        first, bias, relu = next(_layers(form, weights))
        bias = nn.functional.linear(input.shared, first, bias)
        weights = [first.index_select(1, input.columns), bias, *weights[1 + form[0][0] :]]
        form = [(True, relu), *form[1:]]
        if dtype := _faster_dtype(input.own, weights):
            return _FusedLinears.apply(form, dtype, range(0), input.own, *weights)
        return _plain_mlp(form, input.own, *weights)

    def _unpacked(self, width: int) -> tuple[Form, list[Tensor]]:
        """Return the layers' form and parameters, or empty lists if they cannot be fused."""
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


def _faster_dtype(input: Tensor, weights: Sequence[Tensor]) -> torch.dtype | None:
    """The precision for the kernels to work in, or None if torch's operators should run."""
    dtype, terms = fused_dtype(input), len(input) * sum(weight.numel() for weight in weights)
    return dtype if dtype and is_faster_than_torch(terms, dtype) and fused_dtype(*weights) else None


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


def _plain_mlp(form: Form, hidden: Tensor, *weights: Tensor) -> Tensor:
    for weight, bias, relu in _layers(form, weights):
        hidden = nn.functional.linear(hidden, weight, bias)
        hidden = hidden.relu() if relu else hidden
    return hidden


class _FusedLinears(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, form: Form, dtype: torch.dtype, constant: range, *inputs: Tensor
    ) -> Tensor:
        hidden, *weights = (converted(tensor, dtype) for tensor in inputs)
        kept, after_relu = [], False
        for weight, bias, relu in _layers(form, weights):
            kept += [hidden, weight]
            hidden = product(hidden, weight.T, bias, relu=relu, after_relu=after_relu)
            after_relu = relu
        ctx.form, ctx.constant = form, constant
        ctx.save_for_backward(*inputs, *kept, hidden if form[-1][1] else None)
        return hidden

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        form, wanted, saved = ctx.form, list(ctx.needs_input_grad[3:]), ctx.saved_tensors
        inputs, (*kept, output) = saved[: len(wanted)], saved[len(wanted) :]
        if torch.is_grad_enabled():
            plain = functools.partial(_plain_mlp, form)
            return None, None, None, *_plain_gradients(plain, inputs, upstream)
        gradient = (
            converted(upstream, upstream.dtype)
            if output is None
            else relu_gradient(upstream, output)
        )
        found: list[Tensor | None] = []
        for number in reversed(range(len(form))):
            hidden, weight = kept[2 * number : 2 * number + 2]
            has_bias, relu = form[number]
            if has_bias:
                found.append(gradient.sum(0) if wanted.pop() else None)
            found.append(product(gradient.T, hidden, after_relu=relu) if wanted.pop() else None)
            if any(wanted) and number == 0 and ctx.constant:
                gradient = product_around(gradient, weight, ctx.constant, after_relu=relu)
            elif any(wanted):
                gate = hidden if number > 0 and form[number - 1][1] else None
                gradient = product(gradient, weight, gate=gate, after_relu=relu)
        return None, None, None, gradient if wanted.pop() else None, *reversed(found)


class DotInteraction(nn.Module):
    """DLRM's interaction: the dot products of all pairs among a dense vector and n embeddings.

    It maps [rows, dim] and [rows, n, dim] to [rows, dim + num_pairs], the dense vector first.

    Args:
        num_vectors: n, the number of embeddings in a row.
    """

    def __init__(self, num_vectors: int) -> None:
        super().__init__()
        self.num_pairs = num_vectors * (num_vectors + 1) // 2

    def forward(self, dense: Tensor, vectors: Tensor) -> Tensor:
        if fused_dtype(dense, vectors) and vectors.ndim == 3 and dense.shape == vectors.shape[::2]:
            return _FusedDots.apply(dense, vectors)
        return _plain_dots(dense, vectors)


def _plain_dots(dense: Tensor, vectors: Tensor) -> Tensor:
    joined = torch.cat([dense[:, None], vectors.to(dense.dtype)], dim=1)
    size = joined.shape[1]
    first, second = torch.tril_indices(size, size, -1, device=dense.device)
    pairs = (joined @ joined.mT).flatten(1).index_select(1, first * size + second)
    return torch.cat([dense, pairs], dim=1)


class _FusedDots(torch.autograd.Function):
    """It works in float32 under autocast too: casting the vectors would take as long."""

    @staticmethod
    def forward(ctx: Any, dense: Tensor, vectors: Tensor) -> Tensor:
        ctx.save_for_backward(dense, vectors)
        return converted(interaction.forward(*map(_in_float32, (dense, vectors))), dense.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        inputs = ctx.saved_tensors
        if torch.is_grad_enabled():
            return tuple(_plain_gradients(_plain_dots, inputs, upstream))
        return interaction.backward(*map(_in_float32, (*inputs, upstream)))


def _in_float32(values: Tensor) -> Tensor:
    return converted(values, torch.float32)


class CrossNetwork(nn.ModuleList):
    """DCN-v2's cross network: from x = x₀, each layer f computes x ← x + x₀ ⊙ f(x).

    It is built from its layers, like any `nn.ModuleList`. Each maps [rows, width] to the same.
    """

    def forward(self, inputs: Tensor) -> Tensor:
        crossed = inputs
        for layer in self:
            crossed = _multiply_add(crossed, inputs, layer(crossed))
        return crossed


def _multiply_add(base: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`base + left * right`, for tensors of one shape."""
    if base.numel() >= _FEWEST_FUSED_VALUES and fused_dtype(base, left, right) == torch.float32:
        return _FusedMultiplyAdd.apply(base, left, right)
    return torch.addcmul(base, left, right)


class _FusedMultiplyAdd(torch.autograd.Function):
    """Two passes in backward where torch makes four, and into recycled memory."""

    @staticmethod
    def forward(ctx: Any, base: Tensor, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(right, left)
        return torch.addcmul(base, left, right, out=memory.empty(*base.shape))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        if torch.is_grad_enabled():
            return upstream, *(upstream * other for other in ctx.saved_tensors)
        return upstream, *(
            torch.mul(upstream, other, out=memory.empty(*other.shape))
            for other in ctx.saved_tensors
        )


def fused_dtype(*tensors: Tensor) -> torch.dtype | None:
    """The precision for kernels to work in, or None if only torch's own operators will do."""
    if (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or not all(type(t) in _PLAIN_TYPES and t.is_cpu and t.numel() for t in tensors)
    ):
        return None
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32
    given = {tensor.dtype for tensor in tensors}
    return dtype if dtype != torch.float16 and given <= {torch.float32, dtype} else None


def _plain_gradients(
    plain: Callable[..., Tensor], inputs: Sequence[Tensor], upstream: Tensor
) -> list[Tensor | None]:
    """A backward pass that can itself be differentiated, as `create_graph=True` asks."""
    with torch.autocast("cpu", upstream.dtype, enabled=upstream.dtype != torch.float32):
        # Views, so that one input's gradient leaves out what reaches it through another.
        inputs = [tensor.view_as(tensor) for tensor in inputs]
        output = plain(*inputs)
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    found = iter(torch.autograd.grad(output, wanted, upstream, create_graph=True))
    return [next(found) if tensor.requires_grad else None for tensor in inputs]
