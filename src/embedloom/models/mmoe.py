"""MMoE, the multi-gate mixture of experts (Ma et al., 2018)."""

from collections.abc import Sequence

from pydantic import Field
from torch import Tensor, nn

from embedloom.data import Batch
from embedloom.models.config import Few, Width
from embedloom.models.features import Features
from embedloom.models.histories import AttentionConfig, attended_input, attended_width
from embedloom.models.multitask import Experts, Gate, Towers
from embedloom.models.registry import register
from embedloom.nn.dense import Factored


class MMoEConfig(AttentionConfig):
    experts: Few = 4
    """MMoE and PLE: the number of experts that all labels share."""
    expert: list[Width] = Field(default=[128, 64], min_length=1)
    """MMoE and PLE: the layers of an expert."""
    tower: list[Width] = Field(default=[64])
    """Several labels: the hidden layers that each has to itself."""


class MixtureOfExperts(nn.Module):
    """For each label k it gives f_k(x) = Σᵢ g_k(x)ᵢ fᵢ(x): its own mix of the same experts.

    Args:
        widths: The width of x, then those of an expert's layers.
        experts: The number of experts.
        labels: The number of labels.
    """

    def __init__(self, widths: Sequence[int], experts: int, labels: int) -> None:
        super().__init__()
        self.experts = Experts(experts, widths)
        self.gates = nn.ModuleList(Gate(widths[0], experts) for _ in range(labels))

    def forward(self, inputs: Tensor | Factored) -> list[Tensor]:
        outputs = self.experts(inputs)
        return [gate(inputs, outputs) for gate in self.gates]


@register("mmoe", MMoEConfig)
class MMoE(nn.Module):
    """A mixture of experts reads all features, and each label's tower reads that label's mix.

    Args:
        features: The tables.
        experts: The number of experts.
        expert: The widths of an expert.
        tower: The hidden widths of each tower.
        history_loss: As for `attend`.
    """

    def __init__(
        self,
        features: Features,
        *,
        experts: int,
        expert: Sequence[int],
        tower: Sequence[int],
        history_loss: float,
    ) -> None:
        super().__init__()
        self.features, self.history_loss = features, history_loss
        self.mixture = MixtureOfExperts(
            [attended_width(features), *expert], experts, len(features.labels)
        )
        self.towers = Towers([expert[-1], *tower], features.labels)

    def forward(self, batch: Batch) -> Tensor:
        inputs = attended_input(self.features, batch, self.history_loss)
        return self.towers(self.mixture(inputs))
