"""The recurrent scorer's kernels: a gated running average, and dot products with chosen rows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from embedloom.kernels.cpu import lanes
from embedloom.kernels.cpu.pointers import address_of, prefetch_bytes, rows_ahead
from embedloom.kernels.cpu.threads import parallel
from embedloom.kernels.transfers import send


def scan(gates: Tensor, values: Tensor, bounds: np.ndarray) -> Tensor:
    """A gated running average along sequences that are laid end to end.

    s[t] = (1 - gates[t]) s[t - 1] + gates[t] values[t], from s = 0 at each of the `bounds`.
    """
    return (_Scan if gates.is_cpu else _DoublingScan).apply(
        gates.float().contiguous(), values.float().contiguous(), bounds
    )


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, values: Tensor, bounds: np.ndarray) -> Tensor:
        states = torch.empty_like(values)
        _forward(len(bounds) - 1, bounds, gates.detach(), values.detach(), states)
        ctx.bounds = bounds
        ctx.save_for_backward(gates, values, states)
        return states

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        saved = [tensor.detach() for tensor in ctx.saved_tensors]
        results = torch.empty_like(saved[0]), torch.empty_like(saved[1])
        _backward(len(ctx.bounds) - 1, ctx.bounds, *saved, gradient.contiguous(), *results)
        return *results, None


class _DoublingScan(torch.autograd.Function):
    """For a GPU: all events at once, in a number of rounds that grows as the log of a length."""

    @staticmethod
    def forward(ctx: Any, gates: Tensor, values: Tensor, bounds: np.ndarray) -> Tensor:
        follows = np.ones((len(gates) + 1, 1), np.float32)
        follows[bounds] = 0
        ctx.follows = send(follows[:-1], gates.device)
        ctx.longest = int(np.diff(bounds).max(initial=0))
        states = _accumulate((1 - gates) * ctx.follows, gates * values, ctx.longest)
        ctx.save_for_backward(gates, values, states)
        return states

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        gates, values, states = ctx.saved_tensors
        passed_back = ((1 - gates) * ctx.follows).roll(-1, 0)
        total = _accumulate(passed_back.flip(0), gradient.flip(0), ctx.longest).flip(0)
        return total * (values - states.roll(1, 0) * ctx.follows), total * gates, None


def _accumulate(kept: Tensor, sums: Tensor, longest: int) -> Tensor:
    """sums[t] += kept[t] sums[t - 1] for each t in turn. Both arguments are overwritten."""
    reach = 1
    while reach < longest:
        sums[reach:].add_(kept[reach:] * sums[:-reach])
        kept[reach:] = kept[reach:] * kept[:-reach]
        reach *= 2
    return sums


@parallel(grain=2)
def _forward(
    _: int,
    first: int,
    last: int,
    bounds: np.ndarray,
    gates: np.ndarray,
    values: np.ndarray,
    states: np.ndarray,
) -> None:
    dim = gates.shape[1]
    for sequence in range(first, last):
        for event in range(bounds[sequence], bounds[sequence + 1]):
            at, known = 4 * dim * event, dim if event > bounds[sequence] else 0
            for j in range(0, dim, lanes.WIDTH):
                before = lanes.load(address_of(states) + at - 4 * dim, j, known)
                change = lanes.load(address_of(values) + at, j, dim) - before
                state = before + lanes.load(address_of(gates) + at, j, dim) * change
                lanes.store(address_of(states) + at, j, dim, state)


@parallel(grain=2)
def _backward(
    _: int,
    first: int,
    last: int,
    bounds: np.ndarray,
    gates: np.ndarray,
    values: np.ndarray,
    states: np.ndarray,
    to_states: np.ndarray,
    to_gates: np.ndarray,
    to_values: np.ndarray,
) -> None:
    """Until an event's turn comes, its row of `to_gates` holds what later events pass back."""
    dim = gates.shape[1]
    for sequence in range(first, last):
        start, stop = bounds[sequence], bounds[sequence + 1]
        for event in range(stop - 1, start - 1, -1):
            at, previous = 4 * dim * event, 4 * dim * (event - 1)
            earlier, later = dim if event > start else 0, dim if event < stop - 1 else 0
            for j in range(0, dim, lanes.WIDTH):
                total = lanes.load(address_of(to_states) + at, j, dim)
                total = total + lanes.load(address_of(to_gates) + at, j, later)
                taken = total * lanes.load(address_of(gates) + at, j, dim)
                change = lanes.load(address_of(values) + at, j, dim)
                change = change - lanes.load(address_of(states) + previous, j, earlier)
                lanes.store(address_of(to_values) + at, j, dim, taken)
                lanes.store(address_of(to_gates) + at, j, dim, total * change)
                if earlier:
                    lanes.store(address_of(to_gates) + previous, j, dim, total - taken)


def dot_rows(users: Tensor, vectors: Tensor, nodes: Tensor) -> Tensor:
    """`users[u] @ vectors[nodes[u, i]]`, with row 0 in place of a negative one."""
    if not users.is_cpu:
        with torch.autocast(users.device.type, enabled=False):
            return torch.bmm(vectors[nodes.clamp(min=0)], users[:, :, None])[:, :, 0]
    out = torch.empty(nodes.shape)
    _dot_rows(len(users), users.contiguous(), vectors.contiguous(), nodes, out)
    return out


@parallel(grain=4)
def _dot_rows(
    _: int,
    first: int,
    last: int,
    users: np.ndarray,
    vectors: np.ndarray,
    nodes: np.ndarray,
    out: np.ndarray,
) -> None:
    base, dim, count = address_of(vectors), vectors.shape[1], nodes.shape[1]
    size = 4 * dim
    ahead = rows_ahead(size)
    for user in range(first, last):
        own = address_of(users) + size * user
        for i in range(count):
            prefetch_bytes(base + size * nodes[user, min(i + ahead, count - 1)], size)
            out[user, i] = lanes.dot(own, base + size * max(nodes[user, i], 0), dim)
