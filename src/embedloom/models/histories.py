"""Attention from a candidate to the histories that share its table.

The lists are never padded, so the work follows the number of ids and not the longest list.
"""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from embedloom.data import Batch
from embedloom.data.batch import Bags
from embedloom.models.features import Features, bags, lengths
from embedloom.models.heads import targets

SUMMARY_WIDTH = 7
"""How many numbers `attend` gives for each history."""

_SHARPNESS = 4.0
_TINY_SQUARE = 1e-6


def attend(
    features: Features, batch: Batch, history_loss: float
) -> tuple[dict[str, Tensor], Tensor]:
    """Look up all features, with attention in place of each history's mean.

    An id of the history weighs exp(4 · its cosine with the candidate). The summary says what a
    normalized mean cannot: whether the candidate is in the history, how often and how lately, how
    much attention it got in all, its mean cosine with all ids and with the latest, and the length.

    Labels alone are too few to teach which items are alike. So in training a second loss asks that
    each id be closer to the rest of its history than a candidate that the user turned down.

    Args:
        features: The tables.
        batch: The rows.
        history_loss: The weight of that loss, which goes to `features.losses`. 0 leaves it out.

    Returns:
        What `features.by_name` gives, and the summaries, [rows, SUMMARY_WIDTH · histories].
    """
    vectors = features.by_name(batch, unpooled=features.histories)
    summaries = [batch.numbers.new_empty(len(batch), 0)]
    learning = history_loss and features.training and torch.is_grad_enabled()
    with torch.autocast(batch.ids.device.type, enabled=False):
        for name, candidate in features.histories.items():
            history = (_Shared if name in batch.shared else _Ragged)(bags(batch, name))
            own, query = _unit(vectors[name]), _unit(vectors[candidate])
            cosines = history.dots(own, query)
            weights = batch.list_weights.get(name, own.new_ones(1))[: len(own)]

            attention = (_SHARPNESS * cosines).exp()
            total = 1 + history.sum(attention)  # The 1 is the choice of no id at all.
            vectors[name] = history.pool(vectors[name], attention * weights) / total[:, None]

            sizes, recency = history.lengths.expand(len(batch)), 1 / (1 + history.ages)
            matches = (history.keys == history.spread(batch.id(candidate))).float()
            summary = [
                history.sum(matches).clamp(max=1),
                history.sum(matches * weights).asinh(),
                history.sum(matches * recency.sqrt()).log1p(),
                (total / (1 + sizes)).log(),
                _SHARPNESS * history.sum(cosines * weights) / sizes.clamp(min=1),
                history.sum(cosines * recency),
                sizes.log1p() / 2,
            ]
            summaries.append(torch.stack(summary, dim=1))
            if learning and batch.labels is not None and name not in batch.shared:
                losses = _similarity_losses(history, own, cosines) * _turned_down(features, batch)
                features.losses[name] = history_loss * losses.sum()
    return vectors, torch.cat(summaries, dim=1)


def _similarity_losses(history: "_Ragged", own: Tensor, cosines: Tensor) -> Tensor:
    """For each row, BPR's loss of its history's ids against its candidate, averaged over them."""
    sizes = history.lengths.clamp(min=1)
    to_all = history.dots(own, history.pool(own, own.new_ones(1)))
    to_rest = (to_all - 1) / history.spread(sizes - 1).clamp(min=1)
    margins = to_rest - history.spread(history.sum(cosines) / sizes)
    return history.sum(softplus(-_SHARPNESS * margins)) / sizes * (sizes > 1)


def _turned_down(features: Features, batch: Batch) -> Tensor:
    """The weight of each row whose first label is 0, or for a rating below the mean."""
    assert batch.labels is not None
    values, known = targets(features.labels, batch.labels)
    chosen = known[:, 0] & (values[:, 0] <= 0)
    return chosen if batch.weights is None else chosen * batch.weights


def _unit(vectors: Tensor) -> Tensor:
    """An id without a row stays zeros."""
    return vectors * (vectors.square().sum(dim=1, keepdim=True) + _TINY_SQUARE).rsqrt()


class _Ragged:
    """A history for each row. A value for each id is [ids], and a vector for each is [ids, dim].

    Attributes:
        ages: For each id, how many come after it in its history.
    """

    def __init__(self, lists: Bags) -> None:
        self.keys, offsets = lists
        sizes = lengths(lists)
        self._rows = torch.repeat_interleave(sizes, output_size=len(self.keys))
        places = torch.arange(len(self.keys), device=offsets.device)
        self.ages = ((offsets + sizes - 1).index_select(0, self._rows) - places).float()
        self.lengths = sizes.float()

    def spread(self, by_row: Tensor) -> Tensor:
        """Give each id its row's value."""
        return by_row.index_select(0, self._rows)

    def sum(self, by_id: Tensor) -> Tensor:
        """Add up the values of each row's ids."""
        sums = by_id.new_zeros(len(self.lengths), *by_id.shape[1:])
        return sums.index_add_(0, self._rows, by_id)

    def dots(self, vectors: Tensor, queries: Tensor) -> Tensor:
        """Return the dot product of each id's vector with its row's query."""
        return (vectors * self.spread(queries)).sum(dim=1)

    def pool(self, vectors: Tensor, weights: Tensor) -> Tensor:
        """Return the weighted sum of each row's vectors."""
        return self.sum(vectors * weights[:, None])


class _Shared(_Ragged):
    """One history for all rows, held once. A value for each id is [rows, ids]."""

    def spread(self, by_row: Tensor) -> Tensor:
        return by_row[:, None]

    def sum(self, by_id: Tensor) -> Tensor:
        return by_id.sum(dim=1)

    def dots(self, vectors: Tensor, queries: Tensor) -> Tensor:
        return queries @ vectors.T

    def pool(self, vectors: Tensor, weights: Tensor) -> Tensor:
        return weights @ vectors
