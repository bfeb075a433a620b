"""DLRM (Naumov et al., 2019)."""

from collections.abc import Sequence

from torch import Tensor, nn

from embedloom.data import Batch
from embedloom.nn.dense import DotInteraction
from embedloom.ranking.features import Features
from embedloom.ranking.layers import Logit, mlp


class DLRM(nn.Module):
    """The numbers become one more vector. It and the dot products of all pairs feed an MLP."""

    def __init__(self, features: Features, *, bottom: Sequence[int], top: Sequence[int]) -> None:
        super().__init__()
        self.features = features
        self.bottom = mlp([features.num_numbers or 1, *bottom, features.dim])
        self.interaction = DotInteraction(len(features.names))
        widths = [features.dim + self.interaction.num_pairs, *top]
        self.top = mlp(widths)
        self.logit = Logit(widths[-1])

    def forward(self, batch: Batch) -> Tensor:
        # Without numbers the extra vector is a constant, which lets an id count on its own.
        numbers = (
            batch.numbers if self.features.num_numbers else batch.numbers.new_ones(len(batch), 1)
        )
        return self.logit(self.top(self.interaction(self.bottom(numbers), self.features(batch))))
