"""PLE, progressive layered extraction (Tang et al., 2020)."""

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


class PLEConfig(AttentionConfig):
    experts: Few = 2
    """MMoE and PLE: the number of experts that all labels share."""
    own_experts: Few = 1
    """PLE: the number of experts that each label has to itself."""
    expert: list[Width] = Field(default=[128], min_length=1)
    """MMoE and PLE: the layers of an expert."""
    levels: Few = 2
    """PLE: the number of extraction networks. With one it is the paper's CGC."""
    tower: list[Width] = Field(default=[64])
    """Several labels: the hidden layers that each has to itself."""


class Extraction(nn.Module):
    """One level. A label's gate mixes its own experts with the shared ones; the shared gate, all.

    It maps a list with an input for each label and then the shared input to a list of that form.

    Args:
        widths: The width of an input, then those of an expert's layers.
        shared: The number of shared experts.
        own: The number of each label's own experts.
        labels: The number of labels.
        last: Leave out the shared gate and its output, which no level would read.
    """

    def __init__(
        self, widths: Sequence[int], shared: int, own: int, labels: int, *, last: bool
    ) -> None:
        super().__init__()
        self.experts = nn.ModuleList(Experts(count, widths) for count in [own] * labels + [shared])
        self.gates = nn.ModuleList(Gate(widths[0], own + shared) for _ in range(labels))
        if not last:
            self.gates.append(Gate(widths[0], labels * own + shared))

    def forward(self, inputs: Sequence[Tensor | Factored]) -> list[Tensor]:
        *own, shared = (experts(x) for experts, x in zip(self.experts, inputs, strict=True))
        choices = [*own, [output for outputs in own for output in outputs]]
        gated = zip(self.gates, inputs, choices, strict=False)
        return [gate(x, outputs + shared) for gate, x, outputs in gated]


@register("ple", PLEConfig)
class PLE(nn.Module):
    """Levels of extraction separate what the labels share from what each needs. Towers follow.

    Args:
        features: The tables.
        experts: The number of shared experts in a level.
        own_experts: The number of each label's own experts in a level.
        expert: The widths of an expert.
        levels: The number of levels.
        tower: The hidden widths of each tower.
        history_loss: As for `attend`.
    """

    def __init__(
        self,
        features: Features,
        *,
        experts: int,
        own_experts: int,
        expert: Sequence[int],
        levels: int,
        tower: Sequence[int],
        history_loss: float,
    ) -> None:
        super().__init__()
        self.features, self.history_loss = features, history_loss
        self.levels, counts = nn.Sequential(), (experts, own_experts, len(features.labels))
        for level in range(levels):
            widths = [expert[-1] if level else attended_width(features), *expert]
            self.levels.append(Extraction(widths, *counts, last=level == levels - 1))
        self.towers = Towers([expert[-1], *tower], features.labels)

    def forward(self, batch: Batch) -> Tensor:
        inputs = attended_input(self.features, batch, self.history_loss)
        return self.towers(self.levels([inputs] * (len(self.towers) + 1)))
