"""What training and search need from a scorer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from embedloom.retrieval.histories import Histories

ScoreLevel = Callable[[int, Tensor, Tensor], Tensor]
"""(height, nodes, visited) to scores, each [users, nodes]. Node -1 is padding, with any score."""


class Candidates(NamedTuple):
    """The nodes of one level. A user's columns are their own nodes, then the shared ones."""

    height: int
    """How far the level is above the leaves."""
    own: Tensor
    """[users, nodes, width]."""
    shared: Tensor
    """[nodes, width]."""
    visited: Tensor
    """[users, columns]: 1 where the user's history has an item under the node, else 0."""


class Scorer(nn.Module, ABC):
    """A network that scores nodes for users. To add one, subclass it and extend `build_scorer`."""

    width: int
    """The length of a node's vector."""
    history: int
    """How many of a user's latest events count."""
    targets_per_history: int
    """How many consecutive targets it can learn from while it reads a history once."""
    training_history: int
    """How many events it reads for those targets."""
    users_per_search: int
    """The number of users per search at which it is fastest on the CPU."""
    items_per_searched_node: int = 1
    """How many items `score_items` scores in the time that beam search spends on one node."""

    @abstractmethod
    def floats_per_user(self, nodes: int) -> int:
        """Estimate the GPU memory that a search takes per user, with `nodes` on a level."""

    @abstractmethod
    def embed(self, rows: Tensor, attributes: Tensor | None) -> Tensor:
        """Make nodes' vectors from their table rows and their encoded attributes."""

    @abstractmethod
    def encode(self, events: Tensor, histories: Histories, features: Tensor | None) -> Tensor:
        """Make a row per user from the vectors of `histories.leaves` and the user's features."""

    @abstractmethod
    def forward(
        self,
        events: Tensor,
        histories: Histories,
        features: Tensor | None,
        levels: Sequence[Candidates],
    ) -> list[Tensor]:
        """Scores [users, columns] for each level. The other arguments are those of `encode`."""

    @abstractmethod
    def for_search(self, users: Tensor, vectors: Tensor) -> ScoreLevel:
        """Return a function that gives `forward`'s scores in eval mode for rows of `vectors`."""

    def score_items(self, users: Tensor, items: Tensor, visited: tuple[Tensor, Tensor]) -> Tensor:
        """Return the scores [users, items] in eval mode.

        Args:
            users: The result of `encode`.
            items: A vector for each item.
            visited: The distinct rows and columns at which the user's history has the item.
        """
        nodes = torch.arange(len(items), device=items.device).repeat(len(users), 1)
        flags = items.new_zeros(nodes.shape)
        flags[visited] = flags.new_ones(())
        return self.for_search(users, items)(0, nodes, flags)
