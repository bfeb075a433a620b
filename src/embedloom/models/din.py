"""DIN, the deep interest network (Zhou et al., 2018), with attention by cosine."""

from collections.abc import Sequence

from pydantic import Field
from torch import Tensor, nn

from embedloom.data import Batch
from embedloom.errors import InputError
from embedloom.models.config import Width
from embedloom.models.features import Features
from embedloom.models.histories import AttentionConfig, attended_input, attended_width
from embedloom.models.layers import mlp
from embedloom.models.multitask import Towers
from embedloom.models.registry import register


class DINConfig(AttentionConfig):
    top: list[Width] = Field(default=[200, 80])
    """The hidden layers before the output."""


@register("din", DINConfig)
class DIN(nn.Module):
    """Each history is pooled by its ids' relevance to the candidate. An MLP reads all features.

    The paper learns relevance with a small MLP, and leaves the weights unnormalized to keep the
    strength of an interest. Here relevance is a cosine, and the summary has the weights' total.

    Args:
        features: The tables.
        top: The widths of the MLP.
        history_loss: As for `attend`.

    Raises:
        InputError: If no list is a history.
    """

    def __init__(self, features: Features, *, top: Sequence[int], history_loss: float) -> None:
        super().__init__()
        if not features.histories:
            raise InputError(
                "din needs a history, which is a list of the ids of another column. If one was not "
                "found, set data.columns.LIST.candidate=COLUMN"
            )
        self.features, self.history_loss = features, history_loss
        widths = [attended_width(features), *top]
        self.top, self.outputs = mlp(widths), Towers(widths[-1:], features.labels)

    def forward(self, batch: Batch) -> Tensor:
        return self.outputs(self.top(attended_input(self.features, batch, self.history_loss)))
