"""Layers that the ranking models share."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from embedloom.nn.dense import FusedMLP

_MAX_INFERENCE_VALUES = 1 << 26


def linear(inputs: int, outputs: int, *, bias: bool = True) -> nn.Linear:
    """Return a linear layer with Xavier-normal weights and a zero bias."""
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.xavier_normal_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def mlp(widths: Sequence[int]) -> FusedMLP:
    """Return linear layers, each followed by a ReLU. `widths` starts with the input's."""
    layers = FusedMLP()
    for inputs, outputs in itertools.pairwise(widths):
        layers.append(linear(inputs, outputs)).append(nn.ReLU(inplace=True))
    return layers


class Logit(nn.Module):
    """The output layer: [rows] for one output, and [rows, outputs] for several.

    It stays in fp32 under autocast, since bf16 would leave few distinct scores to rank.
    """

    def __init__(self, inputs: int, outputs: int = 1) -> None:
        super().__init__()
        self.linear = linear(inputs, outputs)

    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return self.linear(hidden.float()).squeeze(1)


def in_chunks(layers: Callable[..., Tensor], *inputs: Tensor, width: int) -> Tensor:
    """Return `layers(*inputs)`. Without gradients, take the rows in chunks of at most 256 MB.

    Args:
        layers: Treats each row on its own.
        *inputs: Tensors whose first dimension is the rows.
        width: The most values that `layers` holds for one row.
    """
    rows = max(_MAX_INFERENCE_VALUES // width, 1)
    if torch.is_grad_enabled() or len(inputs[0]) <= rows:
        return layers(*inputs)
    chunks = zip(*(tensor.split(rows) for tensor in inputs), strict=True)
    return torch.cat([layers(*chunk) for chunk in chunks])
