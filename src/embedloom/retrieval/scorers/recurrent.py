"""Gated linear recurrences read the history, at a cost that is linear in its length."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from embedloom.retrieval.config import ScorerConfig
from embedloom.retrieval.scorers.dot_product import DotProductScorer
from embedloom.retrieval.scorers.recurrent_kernels import scan


class RecurrentScorer(DotProductScorer):
    """Each block keeps running averages of the events, and gates choose what they take in."""

    def new_block(self, config: ScorerConfig, dim: int) -> nn.Module:
        return _RecurrentBlock(dim, config.hidden)


class _RecurrentBlock(nn.Module):
    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.write, self.value, self.read = (nn.Linear(dim, hidden) for _ in range(3))
        self.out = nn.Linear(hidden, dim)
        # Memories that start out at lengths from one event to fifty.
        self.write.bias.data = torch.linspace(-4, 2, hidden)

    def forward(self, states: Tensor, bounds: np.ndarray) -> Tensor:
        states = self.norm(states)
        memories = scan(self.write(states).sigmoid_(), self.value(states), bounds)
        return self.out(memories * silu(self.read(states)))
