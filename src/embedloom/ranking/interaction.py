"""DLRM's pairwise dot products."""

from typing import Any

import torch
from torch import Tensor, nn

from embedloom.kernels.dense import dots
from embedloom.kernels.dense.products import converted
from embedloom.ranking.fusing import fused_dtype, plain_gradients


class DotInteraction(nn.Module):
    """[rows, dim] and [rows, n, dim] -> the first, then the dot products among all n + 1."""

    def __init__(self, num_vectors: int) -> None:
        super().__init__()
        self.num_pairs = num_vectors * (num_vectors + 1) // 2

    def forward(self, dense: Tensor, vectors: Tensor) -> Tensor:
        if fused_dtype(dense, vectors) and vectors.ndim == 3 and dense.shape == vectors.shape[::2]:
            return _FusedDots.apply(dense, vectors)
        return _dots(dense, vectors)


def _dots(dense: Tensor, vectors: Tensor) -> Tensor:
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
        return converted(dots.dots(*map(_in_float32, (dense, vectors))), dense.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        inputs = ctx.saved_tensors
        if torch.is_grad_enabled():
            return tuple(plain_gradients(_dots, inputs, upstream))
        return dots.gradients(*map(_in_float32, (*inputs, upstream)))


def _in_float32(values: Tensor) -> Tensor:
    return converted(values, torch.float32)
