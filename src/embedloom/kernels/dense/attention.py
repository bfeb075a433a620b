"""Attention by cosine from a candidate to its history, and its gradients.

A history stays in the core's cache while all that depends on it is computed, where torch would
pass over all the vectors a dozen times. `models/histories.py` has the same formulas in torch.
"""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from embedloom.kernels.cpu import lanes, memory
from embedloom.kernels.cpu.jit import helper
from embedloom.kernels.cpu.lanes import add_multiple, dot
from embedloom.kernels.cpu.pointers import float32s, int64s
from embedloom.kernels.cpu.threads import parallel

SHARPNESS = 4.0
"""An id of a history weighs exp(SHARPNESS · its cosine with the candidate)."""
TINY_SQUARE = 1e-6
"""Added to a vector's squared length, so that an id without a row has a cosine of 0."""
SUMMARY_WIDTH = 7
"""How many numbers sum up the attention to one history."""

_TOTAL, _MEAN, _LATEST = 3, 4, 5  # The places in a summary that depend on the vectors.


class Histories(NamedTuple):
    """What attention reads beside the vectors. All tensors are contiguous.

    Attributes:
        keys: The ids of all histories, oldest first.
        bounds: [rows + 1]: where each row's ids start. [2] if all rows have the same history.
        weights: A factor for each id, or None for 1.
        candidates: [rows]: the candidates' keys.
        loss_weights: [rows]: the factor of each row's similarity loss, or None for 0.
    """

    keys: Tensor
    bounds: Tensor
    weights: Tensor | None
    candidates: Tensor
    loss_weights: Tensor | None


def forward(vectors: Tensor, queries: Tensor, histories: Histories) -> tuple[Tensor, ...]:
    """Attend from `queries`, [rows, dim], to `vectors`, [ids, dim].

    Returns:
        The pooled vectors, the summaries, each row's similarity loss, and then what `backward`
        needs: the inverse length of each of `vectors`, and the sum of each row's unit vectors.
    """
    rows, dim = queries.shape
    shapes = (rows, dim), (rows, SUMMARY_WIDTH), (rows,), (len(vectors),), (rows, dim)
    results = tuple(memory.empty(*shape) for shape in shapes)
    _inverse_lengths(len(vectors), dim, vectors.data_ptr(), results[3].data_ptr())
    step = int(len(histories.bounds) > rows)
    _attend(rows, dim, step, *map(_addresses, [(vectors, queries), histories, results]))
    return results


def backward(
    vectors: Tensor,
    queries: Tensor,
    histories: Histories,
    results: tuple[Tensor, ...],
    upstream: tuple[Tensor, ...],
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `vectors` and `queries`. Each row must have its own history.

    Args:
        vectors: As for `forward`, as are `queries` and `histories`.
        results: What `forward` returned.
        upstream: The gradients of its first three results.
    """
    found = memory.empty(*vectors.shape), memory.empty(*queries.shape)
    scratch = memory.empty(len(vectors)), memory.empty(*queries.shape)
    tensors = (vectors, queries), histories, results, upstream, found + scratch
    _gradients(*queries.shape, *map(_addresses, tensors))
    return found


def _addresses(tensors: tuple[Tensor | None, ...]) -> tuple[int, ...]:
    return tuple(0 if tensor is None else tensor.data_ptr() for tensor in tensors)


@helper
def _set(target: int, factor: float, source: int, dim: int) -> None:
    for start in range(0, dim, lanes.WIDTH):
        lanes.store(target, start, dim, factor * lanes.load(source, start, dim))


@helper
def _clear(target: int, dim: int) -> None:
    for start in range(0, dim, lanes.WIDTH):
        lanes.store(target, start, dim, 0.0)


@helper
def _inverse_length(vector: int, dim: int) -> float:
    return np.float32(1) / np.sqrt(dot(vector, vector, dim) + np.float32(TINY_SQUARE))


@helper
def _through_unit(gradient: int, vector: int, scale: float, dim: int) -> None:
    """Turn the gradient of `scale * vector`, which has length 1, into that of `vector`."""
    add_multiple(gradient, -scale * scale * dot(gradient, vector, dim), vector, dim)
    _set(gradient, scale, gradient, dim)


@helper
def _odds_of_error(unit_dot: float, size: int, mean_cosine: float) -> float:
    """How much nearer a history is to its candidate than to one of its ids, as odds."""
    return math.exp(np.float32(SHARPNESS * (mean_cosine - (unit_dot - 1) / (size - 1))))


@parallel(grain=4096)
def _inverse_lengths(_: int, start: int, stop: int, dim: int, vectors: int, out: int) -> None:
    for i in range(start, stop):
        float32s(out)[i] = _inverse_length(vectors + 4 * i * dim, dim)


@parallel(grain=64)
def _attend(
    _: int, start: int, stop: int, dim: int, step: int, inputs: tuple, lists: tuple, out: tuple
) -> None:
    vectors, queries = inputs
    keys, bounds, weights, candidates, loss_weights = lists
    losses, scales = float32s(out[2]), float32s(out[3])
    for row in range(start, stop):
        first, last = int64s(bounds)[row * step], int64s(bounds)[row * step + 1]
        query, pooled, size = queries + 4 * row * dim, out[0] + 4 * row * dim, last - first
        query_scale = _inverse_length(query, dim)
        total, cosines, weighted, latest = 1.0, 0.0, 0.0, 0.0
        seen, often, lately = 0.0, 0.0, 0.0
        _clear(pooled, dim)
        for i in range(first, last):
            own, weight = vectors + 4 * i * dim, float32s(weights)[i] if weights else np.float32(1)
            cosine = dot(own, query, dim) * scales[i] * query_scale
            attention = math.exp(np.float32(SHARPNESS) * cosine)
            add_multiple(pooled, attention * weight, own, dim)
            total, cosines = total + attention, cosines + cosine
            weighted, latest = weighted + cosine * weight, latest + cosine / np.float32(last - i)
            if int64s(keys)[i] == int64s(candidates)[row]:
                seen, lately = 1.0, lately + 1 / math.sqrt(last - i)
                often += weight  # type: ignore[assignment]
        _set(pooled, 1 / total, pooled, dim)

        summary = float32s(out[1] + 4 * row * SUMMARY_WIDTH)
        summary[0], summary[1], summary[2] = seen, math.asinh(often), math.log1p(lately)
        summary[_TOTAL] = math.log(total / (1 + size))
        summary[_MEAN] = SHARPNESS * weighted / max(size, 1)
        summary[_LATEST], summary[6] = latest, 2 * math.log1p(size) - 5

        losses[row] = 0
        if loss_weights and float32s(loss_weights)[row] and size > 1:
            units, loss = out[4] + 4 * row * dim, 0.0
            _clear(units, dim)
            for i in range(first, last):
                add_multiple(units, scales[i], vectors + 4 * i * dim, dim)
            for i in range(first, last):
                to_all = dot(vectors + 4 * i * dim, units, dim) * scales[i]
                loss += math.log(np.float32(1) + _odds_of_error(to_all, size, cosines / size))
            losses[row] = float32s(loss_weights)[row] * loss / size


@parallel(grain=64)
def _gradients(
    _: int,
    start: int,
    stop: int,
    dim: int,
    inputs: tuple,
    lists: tuple,
    results: tuple,
    upstream: tuple,
    out: tuple,
) -> None:
    vectors, queries = inputs
    bounds, weights, loss_weights, scales = lists[1], lists[2], lists[4], float32s(results[3])
    to_dots = float32s(out[2])  # Of each id's dot product with the sum of its history.
    for row in range(start, stop):
        first, last, at = int64s(bounds)[row], int64s(bounds)[row + 1], 4 * row * dim
        query, units, size = queries + at, results[4] + at, last - first
        to_pooled, to_query, to_units = upstream[0] + at, out[1] + at, out[3] + at
        to_summary = float32s(upstream[1] + 4 * row * SUMMARY_WIDTH)
        query_scale = _inverse_length(query, dim)

        to_every_cosine = 0.0
        has_loss = loss_weights != 0 and float32s(loss_weights)[row] != 0 and size > 1
        if has_loss:
            factor = SHARPNESS * float32s(upstream[2])[row] * float32s(loss_weights)[row] / size
            mean_cosine = dot(units, query, dim) * query_scale / size
            _clear(to_units, dim)
            for i in range(first, last):
                own = vectors + 4 * i * dim
                odds = _odds_of_error(dot(own, units, dim) * scales[i], size, mean_cosine)
                slope = factor * odds / (1 + odds)
                to_every_cosine += slope / size
                to_dots[i] = -slope / (size - 1)
                add_multiple(to_units, to_dots[i] * scales[i], own, dim)

        total = (1 + size) * math.exp(float32s(results[1])[row * SUMMARY_WIDTH + _TOTAL])
        to_total = to_summary[_TOTAL] - dot(to_pooled, results[0] + at, dim)
        to_weighted = SHARPNESS * to_summary[_MEAN] / max(size, 1)
        _clear(to_query, dim)
        for i in range(first, last):
            own, weight = vectors + 4 * i * dim, float32s(weights)[i] if weights else np.float32(1)
            cosine = dot(own, query, dim) * scales[i] * query_scale
            share = math.exp(np.float32(SHARPNESS) * cosine) / total
            to_cosine = SHARPNESS * share * (weight * dot(to_pooled, own, dim) + to_total)
            to_cosine += to_weighted * weight + to_summary[_LATEST] / (last - i) + to_every_cosine
            add_multiple(to_query, to_cosine * scales[i], own, dim)

            to_own = out[0] + 4 * i * dim
            _set(to_own, to_cosine * query_scale, query, dim)
            if has_loss:
                add_multiple(to_own, to_dots[i], units, dim)
                add_multiple(to_own, 1.0, to_units, dim)
            _through_unit(to_own, own, scales[i], dim)
            add_multiple(to_own, share * weight, to_pooled, dim)
        _through_unit(to_query, query, query_scale, dim)
