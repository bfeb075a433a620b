"""Layers that the click models share."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from embedloom.nn.dense import FusedMLP


def linear(inputs: int, outputs: int, *, bias: bool = True) -> nn.Linear:
    """Starts from variance scaling: normal, over the mean of the fans."""
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.xavier_normal_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def mlp(widths: Sequence[int]) -> nn.Sequential:
    layers = FusedMLP()
    for inputs, outputs in itertools.pairwise(widths):
        layers.append(linear(inputs, outputs)).append(nn.ReLU(inplace=True))
    return layers


class Logit(nn.Module):
    """The output layer. It stays in fp32, since bf16 would leave few distinct scores to rank."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.linear = linear(inputs, 1)

    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return self.linear(hidden.float()).squeeze(1)
