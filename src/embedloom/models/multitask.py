"""Layers for predicting several labels: towers, gated experts, and labels that imply others."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from embedloom.data import Column
from embedloom.models.heads import priors
from embedloom.models.layers import Logit, linear, mlp
from embedloom.nn.dense import Factored, FusedMLP

_RATES = 1e-6, 0.99


class Towers(nn.ModuleList):
    """An MLP and an output for each label. Each output starts near its label's mean.

    Args:
        widths: The width of a tower's input, then those of its hidden layers.
        labels: `features.labels`.
    """

    def __init__(self, widths: Sequence[int], labels: Sequence[Column]) -> None:
        super().__init__()
        for prior in priors(labels).tolist():
            output = Logit(widths[-1])
            nn.init.constant_(output.linear.bias, prior)
            self.append(nn.Sequential(mlp(widths), output))

    def forward(self, inputs: Tensor | Factored | Sequence[Tensor]) -> Tensor:
        """Return [rows, labels], given [rows, width] for all towers, or one such for each."""
        each = inputs if isinstance(inputs, Sequence) else [inputs] * len(self)
        return torch.stack([tower(own) for tower, own in zip(self, each, strict=True)], dim=1)


class Experts(nn.ModuleList):
    """MLPs of one shape. They map [rows, widths[0]] to a list of [rows, widths[-1]].

    Args:
        count: The number of MLPs.
        widths: The width of the input, then those of the layers.
    """

    def __init__(self, count: int, widths: Sequence[int]) -> None:
        super().__init__(mlp(widths) for _ in range(count))

    def forward(self, inputs: Tensor | Factored) -> list[Tensor]:
        return [expert(inputs) for expert in self]


class Gate(nn.Module):
    """Mixes the outputs of experts, by a softmax over a linear function of its own input.

    Args:
        inputs: The width of its input.
        experts: The number of outputs that it mixes.
    """

    def __init__(self, inputs: int, experts: int) -> None:
        super().__init__()
        self.logits = FusedMLP(linear(inputs, experts, bias=False))

    def forward(self, inputs: Tensor | Factored, experts: Sequence[Tensor]) -> Tensor:
        shares = self.logits(inputs).softmax(dim=1)
        return (shares[..., None] * torch.stack(list(experts), dim=1)).sum(dim=1)


class EntireSpace(nn.Module):
    """ESMM's product, p(buy) = p(click) · p(buy | click), for each label that implies another.

    It maps outputs of shape [rows, labels] to the same, and has no weights. The input for a label
    that implies another is taken as conditional on that one. Chains work, and a spend becomes
    p(buy) · E[spend | buy]. Inputs that predict the labels' means come out as they went in.

    Args:
        labels: `features.labels`.

    Attributes:
        links: The position of each such label and of the label that it implies, causes first.
    """

    def __init__(self, labels: Sequence[Column]) -> None:
        super().__init__()
        self._labels, self._priors = [own.label for own in labels], priors(labels).tolist()
        position = {own.name: index for index, own in enumerate(labels)}
        implied = {position[c.name]: position[c.label.implies] for c in labels if c.label.implies}

        def depth(index: int) -> int:
            return 1 + depth(implied[index]) if index in implied else 0

        self.links = sorted(implied.items(), key=lambda link: depth(link[0]))

    def forward(self, outputs: Tensor) -> Tensor:
        if not self.links:
            return outputs
        columns = list(outputs.float().unbind(1))
        for own, implied in self.links:
            cause, cause_rate = columns[implied], _sigmoid(self._priors[implied])
            if self._labels[own].kind == "tweedie":
                columns[own] = columns[own] + logsigmoid(cause) - math.log(cause_rate)
                continue
            rate = min(max(_sigmoid(self._priors[own]) / cause_rate, _RATES[0]), _RATES[1])
            given = columns[own] + (math.log(rate / (1 - rate)) - self._priors[own])
            # The logit of sigmoid(cause) * sigmoid(given), without leaving the log domain.
            columns[own] = -torch.stack([-cause, -given, -cause - given]).logsumexp(dim=0)
        return torch.stack(columns, dim=1)


def _sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(-logit))
