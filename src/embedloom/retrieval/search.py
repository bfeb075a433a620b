"""Finds users' top items: by scoring every item where that is as fast, or else by beam search."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from embedloom.kernels.transfers import request, send
from embedloom.retrieval.histories import Histories
from embedloom.retrieval.scorers.base import Scorer
from embedloom.retrieval.scorers.dot_product import DotProductScorer
from embedloom.retrieval.tdm.beam_search import TopK, beam_search, first_level, widest_level
from embedloom.retrieval.tdm.scanning import LeafScan, scan_height
from embedloom.retrieval.tdm.tree import LeafSubset, Tree

_MIN_DEFAULT_BEAM = 400
_GPU_FLOATS_AT_ONCE = 1 << 28
_CPU_SCORES_AT_ONCE = 1 << 24


def search(
    scorer: Scorer,
    tree: Tree,
    vectors: Tensor,
    histories: Histories,
    features: Tensor | None,
    *,
    excluded: Histories | None,
    top: int,
    beam: int | None,
    allowed: LeafSubset | None = None,
) -> TopK:
    """Encode users and find their best leaves, a cache-sized group of users at a time.

    Args:
        scorer: The network, in eval mode.
        tree: The tree to search.
        vectors: A row for each node, and then one for each removed item.
        histories: Each user's events.
        features: Each user's encoded features, if the model has any.
        excluded: The leaves to leave out of each user's results.
        top: How many leaves to return for each user.
        beam: How many nodes to keep on each level, or None to choose.
        allowed: The only leaves that may be results.
    """
    top, device = min(top, tree.num_leaves), vectors.device
    count = tree.num_leaves if allowed is None else len(allowed.leaves)
    if not count:
        nothing = np.empty((len(histories), 0), np.int64)
        return TopK.padded(nothing, nothing.astype(np.float32), top)
    beam = beam or _default_beam(scorer, tree, top, count)
    items, all_items = None, vectors[tree.first_leaf : tree.num_nodes]
    if beam >= count:
        items = all_items
        items = items if allowed is None else items.index_select(0, send(allowed.leaves, device))
    height = scan_height(tree, beam) if isinstance(scorer, DotProductScorer) else 1
    at_once = scorer.users_per_search
    if device.type != "cpu":
        widest = widest_level(tree, beam, height, device) if items is None else count
        at_once = _GPU_FLOATS_AT_ONCE // scorer.floats_per_user(widest)
    elif items is not None:
        at_once = min(at_once, _CPU_SCORES_AT_ONCE // count)

    parts = []
    for rows, recent, users in encode(scorer, tree, vectors, histories, features, max(1, at_once)):
        left_out = None if excluded is None else excluded[rows]
        if items is None:
            score, scan = scorer.for_search(users, vectors), None
            if isinstance(scorer, DotProductScorer):
                scan = LeafScan(height, users.float(), scorer.item_visits(users), all_items)
            parts.append(
                beam_search(tree, score, recent, left_out, top, beam, device, allowed, scan)
            )
        else:
            leaves = None if allowed is None else allowed.leaves
            parts.append(_exact_search(scorer, users, items, leaves, recent, left_out, top))
    return TopK.concat(parts, top)


def encode(
    scorer: Scorer,
    tree: Tree,
    vectors: Tensor,
    histories: Histories,
    features: Tensor | None,
    at_once: int,
) -> Iterator[tuple[slice, Histories, Tensor]]:
    """For each group of users, yield their rows, the events that count, and their encodings."""
    for start in range(0, len(histories), at_once):
        rows = slice(start, start + at_once)
        recent = histories[rows].latest(scorer.history)
        events = vectors.index_select(0, send(recent.leaves + tree.first_leaf, vectors.device))
        own_features = None if features is None else features[rows]
        yield rows, recent, scorer.encode(events, recent, own_features)


def cells_of(
    histories: Histories, leaves: np.ndarray | None, count: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The distinct (user, column) cells of users' events, in a matrix with a column per leaf.

    Its `count` columns are the sorted `leaves`, or else the tree's first leaves.
    """
    users, events = histories.pairs()
    columns = events if leaves is None else leaves[:-1].searchsorted(events)
    inside = events < count if leaves is None else leaves[columns] == events
    users, columns = np.divmod(np.unique((users * count + columns)[inside]), count)
    return send(users, device), send(columns, device)


def _default_beam(scorer: Scorer, tree: Tree, top: int, count: int) -> int:
    """The beam for a search among `count` leaves, which is `count` if scoring all is as fast.

    A node's score speaks for all its leaves. So the fewer of them pass a filter, the more nodes
    the beam must keep.
    """
    beam = max(2 * top, _MIN_DEFAULT_BEAM) * tree.num_leaves // count
    scored = beam * tree.children * (tree.depth - first_level(tree, beam) + 1)
    return count if count <= scored * scorer.items_per_searched_node else beam


def _exact_search(
    scorer: Scorer,
    users: Tensor,
    items: Tensor,
    leaves: np.ndarray | None,
    visited: Histories,
    excluded: Histories | None,
    top: int,
) -> TopK:
    count, device = len(items), items.device
    scores = scorer.score_items(users, items, cells_of(visited, leaves, count, device))
    if excluded is not None:
        scores[cells_of(excluded, leaves, count, device)] = scores.new_full((), -torch.inf)
    receive_scores, receive_columns = map(request, scores.topk(min(top, count), sorted=False))
    columns = receive_columns().numpy()  # The later copy first, so that there is one wait.
    best = receive_scores().numpy()
    order = np.lexsort((columns, -best))
    columns, best = np.take_along_axis(columns, order, 1), np.take_along_axis(best, order, 1)
    found = columns if leaves is None else leaves[columns]
    return TopK.padded(np.where(best > -np.inf, found, -1), best, top)
