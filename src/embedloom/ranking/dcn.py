"""DCN-v2 (Wang et al., 2021): the stacked form, with cross layers of low rank."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from embedloom.data import Batch
from embedloom.nn.dense import CrossNetwork, FusedMLP
from embedloom.ranking.features import Features
from embedloom.ranking.layers import Logit, linear, mlp


class DCNv2(nn.Module):
    """Each cross layer computes x ← x₀ ⊙ (U Vᵀ x + b) + x. An MLP follows the last."""

    def __init__(
        self, features: Features, *, cross_layers: int, cross_rank: int, top: Sequence[int]
    ) -> None:
        super().__init__()
        self.features = features
        width = features.num_numbers + len(features.names) * features.dim
        rank = min(cross_rank, width)
        self.crosses = CrossNetwork(
            FusedMLP(linear(width, rank, bias=False), linear(rank, width))
            for _ in range(cross_layers)
        )
        widths = [width, *top]
        self.top = mlp(widths)
        self.logit = Logit(widths[-1])

    def forward(self, batch: Batch) -> Tensor:
        inputs = torch.cat([batch.numbers, self.features(batch).flatten(1)], dim=1)
        return self.logit(self.top(self.crosses(inputs)))
