"""Window attention's weights in one kernel, for search.

As a matrix product, the attention's units would be written out and read back twice: 7 KB per node
at the usual sizes. Here six units of sixteen nodes are summed and reduced in registers.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from torch import Tensor, nn

from embedloom.kernels.cpu.pointers import address_of, call_llvm, instruction
from embedloom.kernels.cpu.threads import parallel

_NODES, _UNITS = 16, 6
_FLOAT = ir.FloatType()
_VECTOR = ir.VectorType(_FLOAT, _NODES)


class Packed(NamedTuple):
    matrices: Tensor
    """[users, history, groups of units, width + 1, _UNITS]."""
    outputs: Tensor
    """[groups of units, _UNITS, 2]: a unit's weight on its value, and on its value's ReLU."""
    bias: float
    slope: float


def pack(matrices: Tensor, output: nn.Linear, inner: nn.PReLU, outer: nn.PReLU) -> Packed:
    """`matrices` are [users, width + 1, history, units]."""
    padding = 0, -matrices.shape[3] % _UNITS
    grouped = nn.functional.pad(matrices, padding).unflatten(3, (-1, _UNITS))
    weights = nn.functional.pad(output.weight[0], padding).view(-1, _UNITS)
    return Packed(
        grouped.permute(0, 2, 3, 1, 4).contiguous(),
        torch.stack([weights * inner.weight, weights * (1 - inner.weight)], 2),
        output.bias.item(),
        outer.weight.item(),
    )


def attend(packed: Packed, vectors: Tensor, nodes: Tensor) -> Tensor:
    """[users, width + 1 + history, nodes]: each node's vector, a 1, and the events' weights."""
    users, history, _, rows, _ = packed.matrices.shape
    tiles = -(-nodes.shape[1] // _NODES)
    # An odd number of cache lines per row keeps a column's values in different cache sets.
    out = torch.empty(users, rows + history, (tiles | 1) * _NODES)
    _attend(np.arange(users + 1) * tiles, tiles, *packed, vectors, nodes, out)
    return out[..., : nodes.shape[1]]


@instruction(types.void(*[types.int64] * 6))
def _add_units(
    builder: Any, nodes: Any, stride: Any, rows: Any, matrix: Any, outputs: Any, total: Any
) -> None:
    """total += the weighted PReLU of (matrix.T @ nodes), for one group of units and one tile."""

    def vector_at(address: Any) -> Any:
        return builder.inttoptr(address, _VECTOR.as_pointer())

    def repeated(address: Any, index: Any) -> Any:
        value = builder.load(builder.gep(builder.inttoptr(address, _FLOAT.as_pointer()), [index]))
        first = builder.insert_element(_VECTOR(None), value, ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), _NODES)(None))

    def multiply_add(*values: Any) -> Any:
        return call_llvm(builder, f"llvm.fmuladd.v{_NODES}f32", _VECTOR, *values)

    number, zeros = rows.type, _VECTOR(None)
    sums = [cgutils.alloca_once_value(builder, zeros) for _ in range(_UNITS)]
    with cgutils.for_range(builder, rows) as loop:
        row = builder.load(vector_at(builder.add(nodes, builder.mul(loop.index, stride))), align=4)
        first = builder.mul(loop.index, number(_UNITS))
        for unit, running in enumerate(sums):
            factor = repeated(matrix, builder.add(first, number(unit)))
            builder.store(multiply_add(row, factor, builder.load(running)), running)
    plain, rectified = builder.load(vector_at(total), align=4), zeros
    for unit, value in enumerate(map(builder.load, sums)):
        positive = builder.select(builder.fcmp_ordered(">", value, zeros), value, zeros)
        plain = multiply_add(value, repeated(outputs, number(2 * unit)), plain)
        rectified = multiply_add(positive, repeated(outputs, number(2 * unit + 1)), rectified)
    builder.store(builder.fadd(plain, rectified), vector_at(total), align=4)


@parallel(grain=8)
def _attend(
    user: int,
    first_tile: int,
    last_tile: int,
    tiles: int,
    matrices: np.ndarray,
    outputs: np.ndarray,
    bias: float,
    slope: float,
    vectors: np.ndarray,
    nodes: np.ndarray,
    out: np.ndarray,
) -> None:
    _, history, groups, rows, _ = matrices.shape
    stride = out.strides[1]
    for tile in range(first_tile, last_tile):
        start = (tile - user * tiles) * _NODES
        for column in range(start, start + _NODES):
            node = max(nodes[user, min(column, nodes.shape[1] - 1)], 0)
            for j in range(rows - 1):
                out[user, j, column] = vectors[node, j]
            out[user, rows - 1, column] = 1
        inputs = address_of(out[user, 0, start:])
        for event in range(history):
            weights = out[user, rows + event, start : start + _NODES]
            for i in range(_NODES):
                weights[i] = bias
            for group in range(groups):
                matrix = address_of(matrices[user, event, group])
                output = address_of(outputs[group])
                _add_units(inputs, stride, rows, matrix, output, address_of(weights))
            for i in range(_NODES):
                weights[i] *= np.float32(1 if weights[i] > 0 else slope)
