"""DLRM's pairwise dot products."""

from typing import Any

import torch
from torch import Tensor, nn


class DotInteraction(nn.Module):
    """[rows, dim] and [rows, n, dim] -> the first, then the dot products among all n + 1."""

    pairs: Tensor
    pair_of_cell: Tensor

    def __init__(self, num_vectors: int) -> None:
        super().__init__()
        size = num_vectors + 1
        first, second = torch.tril_indices(size, size, -1)
        self.num_pairs = len(first)
        pair_of_cell = torch.zeros(size, size, dtype=torch.int64)
        pair_of_cell[first, second] = pair_of_cell[second, first] = torch.arange(self.num_pairs)
        # Not buffers, which would be sent to all ranks before every step.
        self.pairs, self.pair_of_cell = first * size + second, pair_of_cell.flatten()

    def forward(self, dense: Tensor, vectors: Tensor) -> Tensor:
        pairs, pair_of_cell = self.pairs.to(dense.device), self.pair_of_cell.to(dense.device)
        return _Dots.apply(dense, vectors, pairs, pair_of_cell)


class _Dots(torch.autograd.Function):
    """The products are symmetric, so backward needs one matrix product where autograd has two."""

    @staticmethod
    def forward(
        ctx: Any, dense: Tensor, vectors: Tensor, pairs: Tensor, pair_of_cell: Tensor
    ) -> Tensor:
        rows, count, dim = vectors.shape
        joined = dense.new_empty(rows, count + 1, dim)  # under autocast, the copy is also the cast
        joined[:, 0], joined[:, 1:] = dense, vectors
        ctx.save_for_backward(joined, pair_of_cell)
        output = dense.new_empty(rows, dim + len(pairs))
        output[:, :dim] = dense
        cells = torch.bmm(joined, joined.mT).flatten(1)
        torch.gather(cells, 1, pairs.expand(rows, -1), out=output[:, dim:])
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        joined, pair_of_cell = ctx.saved_tensors
        rows, size, dim = joined.shape
        cells = gradient[:, dim:].gather(1, pair_of_cell.expand(rows, -1)).view(rows, size, size)
        cells.diagonal(dim1=1, dim2=2).zero_()
        to_dense = torch.bmm(cells[:, :1], joined).squeeze(1).add_(gradient[:, :dim])
        return to_dense, torch.bmm(cells[:, 1:], joined), None, None
