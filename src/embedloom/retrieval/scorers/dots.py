"""Dot products with chosen rows, which are read where they lie."""

import numpy as np
import torch
from torch import Tensor

from embedloom.kernels.cpu import lanes
from embedloom.kernels.cpu.jit import helper
from embedloom.kernels.cpu.pointers import address_of, prefetch_bytes, rows_ahead
from embedloom.kernels.cpu.threads import parallel


def dot_rows(users: Tensor, vectors: Tensor, nodes: Tensor) -> Tensor:
    """`users[u] @ vectors[nodes[u, i]]`, with row 0 in place of a negative one."""
    if not users.is_cpu:
        with torch.autocast(users.device.type, enabled=False):
            return torch.bmm(vectors[nodes.clamp(min=0)], users[:, :, None])[:, :, 0]
    out = torch.empty(nodes.shape)
    _dot_rows(len(users), users.contiguous(), vectors.contiguous(), nodes, out)
    return out


@helper
def dot(left: int, right: int, dim: int) -> float:
    total = lanes.splat(0.0)
    for j in range(0, dim, lanes.WIDTH):
        total = total + lanes.load(left, j, dim) * lanes.load(right, j, dim)
    return lanes.total(total)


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
            out[user, i] = dot(own, base + size * max(nodes[user, i], 0), dim)
