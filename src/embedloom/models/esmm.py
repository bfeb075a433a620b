"""ESMM, the entire-space multi-task model (Ma et al., 2018)."""

from collections.abc import Sequence

from pydantic import Field
from torch import Tensor, nn

from embedloom.data import Batch
from embedloom.errors import InputError
from embedloom.models.config import Width
from embedloom.models.features import Features
from embedloom.models.histories import AttentionConfig, attended_input, attended_width
from embedloom.models.multitask import EntireSpace, Towers
from embedloom.models.registry import register


class ESMMConfig(AttentionConfig):
    tower: list[Width] = Field(default=[256, 128])
    """Several labels: the hidden layers that each has to itself."""


@register("esmm", ESMMConfig)
class ESMM(nn.Module):
    """Towers share only the tables. One gives p(click) and another p(buy | click).

    Their product is trained against `buy` on all rows, so the second tower learns from more than
    the clicked ones.

    Args:
        features: The tables.
        tower: The hidden widths of each tower.
        history_loss: As for `attend`.

    Raises:
        InputError: If no label implies another.
    """

    def __init__(self, features: Features, *, tower: Sequence[int], history_loss: float) -> None:
        super().__init__()
        self.features, self.history_loss = features, history_loss
        self.towers = Towers([attended_width(features), *tower], features.labels)
        self.entire_space = EntireSpace(features.labels)
        if not self.entire_space.links:
            raise InputError(
                "esmm needs a label that implies another, as a purchase implies a click. Name both "
                "in data.label, and set data.labels.PURCHASE.implies=CLICK if it is not found"
            )

    def forward(self, batch: Batch) -> Tensor:
        inputs = attended_input(self.features, batch, self.history_loss)
        return self.entire_space(self.towers(inputs))
