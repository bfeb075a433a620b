"""Attention from a candidate to the histories that share its table.

The lists are never padded, so the work follows the number of ids and not the longest list.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from embedloom.data import Batch
from embedloom.kernels.dense import attention
from embedloom.kernels.dense.attention import SHARPNESS, SUMMARY_WIDTH, TINY_SQUARE, Histories
from embedloom.models.config import NonNegative
from embedloom.models.features import Features, bags
from embedloom.models.heads import targets
from embedloom.models.registry import Architecture
from embedloom.nn.dense import Factored, fused_dtype, join

__all__ = ["SUMMARY_WIDTH", "AttentionConfig", "attend", "attended_input", "attended_width"]


class AttentionConfig(Architecture):
    """The base of the config of a model that reads `attended_input`."""

    adaptive = looks_up_all = True

    history_loss: NonNegative = 3.0
    """The weight of the loss that makes the ids of a history alike. 0: learn from labels only."""


def attended_width(features: Features) -> int:
    """Return the width of `attended_input`."""
    return features.width + SUMMARY_WIDTH * len(features.histories)


def attended_input(features: Features, batch: Batch, history_loss: float) -> Tensor | Factored:
    """Return an MLP's input: the numbers, then the vectors and the summaries that `attend` gives.

    The features in `batch.shared` are factored out, so that the MLP multiplies them only once.
    """
    if not (features.histories or batch.shared):
        return features.flat(batch)
    vectors, summaries = attend(features, batch, history_loss)
    shared = [name in batch.shared and name not in features.histories for name in vectors]
    return join([batch.numbers, *vectors.values(), summaries], [False, *shared, False])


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
    summaries, loss_weights = [batch.numbers.new_empty(len(batch), 0)], None
    learning = features.training and torch.is_grad_enabled() and batch.labels is not None
    if learning and history_loss and features.histories:
        loss_weights = history_loss * _turned_down(features, batch)
    for name, candidate in features.histories.items():
        own, queries = vectors[name], vectors[candidate]
        fused = fused_dtype(own, queries) is not None
        keys, offsets = bags(batch, name)
        if len(offsets) < len(batch) and (own.requires_grad or not fused):
            own, (keys, offsets) = own.repeat(len(batch), 1), batch.lists[name]
        bounds = torch.cat([offsets, offsets.new_full((1,), len(keys))])
        parts = keys, bounds, batch.list_weights.get(name), batch.id(candidate), loss_weights
        histories = Histories._make(part if part is None else part.contiguous() for part in parts)
        with torch.autocast(own.device.type, enabled=False):
            layer = _FusedAttention.apply if fused else _plain_attention
            vectors[name], summary, losses = layer(own.float(), queries.float(), histories)
        summaries.append(summary)
        if loss_weights is not None:
            features.losses[name] = losses.sum()
    return vectors, torch.cat(summaries, dim=1)


def _turned_down(features: Features, batch: Batch) -> Tensor:
    """The weight of each row whose first label is 0, or for a rating below the mean."""
    assert batch.labels is not None
    values, known = targets(features.labels, batch.labels)
    chosen = known[:, 0] & (values[:, 0] <= 0)
    return chosen.float() if batch.weights is None else chosen * batch.weights


def _plain_attention(vectors: Tensor, queries: Tensor, histories: Histories) -> tuple[Tensor, ...]:
    """Return each row's pooled vector, summary and similarity loss, by torch's own operators."""
    keys, bounds, weights, candidates, loss_weights = histories
    rows = torch.repeat_interleave(bounds.diff(), output_size=len(keys))
    sizes, weights = bounds.diff().float(), vectors.new_ones(1) if weights is None else weights

    def spread(by_row: Tensor) -> Tensor:
        return by_row.index_select(0, rows)

    def sums(by_id: Tensor) -> Tensor:
        return by_id.new_zeros(len(sizes), *by_id.shape[1:]).index_add(0, rows, by_id)

    units = _unit(vectors)
    cosines = (units * spread(_unit(queries))).sum(dim=1)
    relevance = (SHARPNESS * cosines).exp()
    total = 1 + sums(relevance)  # The 1 is the choice of no id at all.
    pooled = sums(vectors * (relevance * weights)[:, None]) / total[:, None]

    recency = 1 / (spread(bounds[1:]) - torch.arange(len(keys), device=keys.device))
    matches = (keys == spread(candidates)).float()
    summary = [
        sums(matches).clamp(max=1),
        sums(matches * weights).asinh(),
        sums(matches * recency.sqrt()).log1p(),
        (total / (1 + sizes)).log(),
        SHARPNESS * sums(cosines * weights) / sizes.clamp(min=1),
        sums(cosines * recency),
        2 * sizes.log1p() - 5,  # Centered on a usual length, it is learned far sooner.
    ]
    losses = torch.zeros_like(sizes)
    if loss_weights is not None:  # BPR's loss of each id against the candidate
        to_rest = ((units * spread(sums(units))).sum(dim=1) - 1) / spread(sizes - 1).clamp(min=1)
        margins = to_rest - spread(sums(cosines)) / spread(sizes)
        losses = sums(softplus(-SHARPNESS * margins) / spread(sizes)) * (sizes > 1) * loss_weights
    return pooled, torch.stack(summary, dim=1), losses


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(dim=1, keepdim=True) + TINY_SQUARE).rsqrt()


class _FusedAttention(torch.autograd.Function):
    """`_plain_attention` on the CPU. It also takes one history for all rows, without gradients."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, queries: Tensor, histories: Histories) -> Any:
        inputs = vectors.contiguous(), queries.contiguous()
        results = attention.forward(*inputs, histories)
        ctx.histories = histories
        ctx.save_for_backward(*inputs, *results)
        return results[:3]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        vectors, queries, *results = ctx.saved_tensors
        given = tuple(gradient.contiguous() for gradient in upstream)
        return *attention.backward(vectors, queries, ctx.histories, tuple(results), given), None
