"""DCN-v2 (Wang et al., 2021): the stacked form, with cross layers of low rank."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field
from torch import Tensor, nn

from embedloom.data import Batch
from embedloom.models.config import Width
from embedloom.models.features import Features
from embedloom.models.layers import Logit, linear, mlp
from embedloom.models.registry import Architecture, register
from embedloom.nn.dense import CrossNetwork, FusedMLP


class DCNv2Config(Architecture):
    looks_up_all = True

    cross_layers: Annotated[int, Field(gt=0, le=64)] = 2
    """DCN-v2: the number of cross layers."""
    cross_rank: Width = 64
    """DCN-v2: the rank of a cross layer's matrix."""
    top: list[Width] = Field(default=[256, 128])
    """The hidden layers before the output."""


@register("dcn", DCNv2Config)
class DCNv2(nn.Module):
    """Each cross layer computes x ← x₀ ⊙ (U Vᵀ x + b) + x. An MLP follows the last.

    Args:
        features: The tables. x₀ is the numbers and all the vectors, end to end.
        cross_layers: The number of cross layers.
        cross_rank: The rank of U Vᵀ.
        top: The widths of the MLP.
    """

    def __init__(
        self, features: Features, *, cross_layers: int, cross_rank: int, top: Sequence[int]
    ) -> None:
        super().__init__()
        self.features = features
        width, rank = features.width, min(cross_rank, features.width)
        self.crosses = CrossNetwork(
            FusedMLP(linear(width, rank, bias=False), linear(rank, width))
            for _ in range(cross_layers)
        )
        widths = [width, *top]
        self.top = mlp(widths)
        self.logit = Logit(widths[-1], features.num_outputs)

    def forward(self, batch: Batch) -> Tensor:
        return self.logit(self.top(self.crosses(self.features.flat(batch))))
