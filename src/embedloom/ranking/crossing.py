"""The elementwise part of DCN-v2's cross layers."""

from typing import Any

import torch
from torch import Tensor

from embedloom.kernels.cpu import memory
from embedloom.ranking.fusing import fused_dtype

_FEWEST_VALUES = 1 << 19


def multiply_add(base: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`base + left * right`, for tensors of one shape."""
    if base.numel() >= _FEWEST_VALUES and fused_dtype(base, left, right) == torch.float32:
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
