"""Shared bottom (Caruana, 1997): the plainest way to predict several labels."""

from collections.abc import Sequence

from pydantic import Field
from torch import Tensor, nn

from embedloom.data import Batch
from embedloom.models.config import Width
from embedloom.models.features import Features
from embedloom.models.histories import AttentionConfig, attended_input, attended_width
from embedloom.models.layers import mlp
from embedloom.models.multitask import Towers
from embedloom.models.registry import register


class SharedBottomConfig(AttentionConfig):
    shared: list[Width] = Field(default=[256, 128], min_length=1)
    """Several labels: the hidden layers that they share."""
    tower: list[Width] = Field(default=[64])
    """Several labels: the hidden layers that each has to itself."""


@register("shared_bottom", SharedBottomConfig)
class SharedBottom(nn.Module):
    """One MLP reads all features, and each label has a tower on top of it.

    Args:
        features: The tables.
        shared: The widths of the shared MLP.
        tower: The hidden widths of each tower.
        history_loss: As for `attend`.
    """

    def __init__(
        self,
        features: Features,
        *,
        shared: Sequence[int],
        tower: Sequence[int],
        history_loss: float,
    ) -> None:
        super().__init__()
        self.features, self.history_loss = features, history_loss
        self.bottom = mlp([attended_width(features), *shared])
        self.towers = Towers([shared[-1], *tower], features.labels)

    def forward(self, batch: Batch) -> Tensor:
        inputs = attended_input(self.features, batch, self.history_loss)
        return self.towers(self.bottom(inputs))
