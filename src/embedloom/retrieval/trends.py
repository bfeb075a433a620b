"""Moves a following model's vectors so that it predicts how popular its items are right now.

A pass over new events tells the model whom an item suits, but follows a sudden rise or fall only
slowly. So before and after the pass, each node's score is shifted for all users alike, until the
share of recent events that the model expects for it is the share that it got.
"""

import numpy as np
import torch
from torch import Tensor

from embedloom.distributed.collectives import world
from embedloom.kernels.transfers import send
from embedloom.retrieval.histories import Histories
from embedloom.retrieval.model import TreeModel

_ITERATIONS = 6
_PRIOR_EVENTS = 2.0
"""A shift of 1 takes about this many events more, or fewer, than were expected."""
_LEAST_SHIFT = 0.25
"""Smaller ones are left out, so that a delta holds few vectors."""
_RIDGE = 0.01


@torch.no_grad()
def match_trends(model: TreeModel, users: Histories, counts: np.ndarray) -> None:
    """Shift the rows of a model whose score is a dot product. It is collective.

    Args:
        model: The model, which is left in training mode.
        users: Some of the latest events' histories.
        counts: Each leaf's recent events.
    """
    tree, scorer = model.catalogue.tree, model.eval().head.scorer
    features, vectors = model(users, with_vectors=True)
    events = vectors[send(users.leaves + tree.first_leaf, vectors.device)]
    encoded = scorer.encode(events, users, features)
    # The direction in which a step adds the same to every user's score, as nearly as can be.
    gram = encoded.T @ encoded / len(encoded) + _RIDGE * torch.eye(scorer.width).to(encoded)
    direction = torch.linalg.solve(gram, encoded.mean(0))
    observed = send(tree.sums(counts).astype(np.float32), vectors.device)
    levels = map(tree.level, range(tree.depth + 1))
    shifts = torch.cat([_shifts(encoded @ vectors[own].T, observed[own]) for own in levels])
    nodes = np.flatnonzero(shifts.abs().cpu() > _LEAST_SHIFT)
    inner, leaves = np.split(nodes, [nodes.searchsorted(tree.first_leaf)])
    own = slice(world().rank, None, world().size)
    for table, chosen, keys in (
        (model.nodes, inner, tree.codes[inner]),
        (model.items, leaves, model.catalogue.keys[leaves - tree.first_leaf]),
    ):
        rows = table(send(keys, vectors.device), read_only=True)
        table.assign(keys[own], (rows + shifts[chosen, None] * direction)[own])
    model.train()


def _shifts(scores: Tensor, observed: Tensor) -> Tensor:
    """Iterative proportional fitting of [users, nodes] scores, with a prior that favours none."""
    odds, shifts = scores.softmax(1), torch.zeros_like(observed)
    for _ in range(_ITERATIONS):
        factors = shifts.exp()
        expected = (odds @ factors).reciprocal() @ odds * factors * (observed.sum() / len(odds))
        smoothed = expected + _PRIOR_EVENTS
        shifts += ((observed + _PRIOR_EVENTS) / smoothed).log() - shifts * _PRIOR_EVENTS / smoothed
    return shifts
