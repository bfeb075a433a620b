"""The window scorer as one kernel, for search.

As matrix products, its layers would write out and read back 9 KB per node at the usual sizes.
Here a few tiles of sixteen nodes go through all the layers while they are in the core's cache,
six units at a time, which fills the registers of AVX2. A row of ones carries each layer's bias.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from torch import Tensor, nn

from embedloom.kernels.cpu.jit import helper
from embedloom.kernels.cpu.pointers import address_of, call_llvm, instruction
from embedloom.kernels.cpu.threads import parallel

_NODES, _UNITS, _TILES = 16, 6, 4
_TASKS_PER_THREAD = 8
_FLOAT, _I64 = ir.FloatType(), ir.IntType(64)
_VECTOR = ir.VectorType(_FLOAT, _NODES)


class PackedWeights(NamedTuple):
    """The weights as the kernel reads them. A matrix is [groups of units, inputs, _UNITS]."""

    lengths: Tensor
    """The events that each user has."""
    attention: Tensor
    """A matrix for each user and event."""
    outputs: Tensor
    """For each of its units, the weight on its value and on its value's ReLU."""
    bias: float
    slope: float
    first: Tensor
    """The MLP's first matrix, for each user."""
    later: Tensor
    """Its other matrices, end to end."""
    shapes: Tensor
    """Their groups and inputs."""


def pack(
    lengths: Tensor,
    to_attention: Tensor,
    attention: tuple[nn.PReLU, nn.Linear, nn.PReLU],
    first: Tensor,
    later: Sequence[Tensor],
) -> PackedWeights:
    """Pack matrices of [..., inputs, units]. The bias of each later one is its last input."""
    inner, output, outer = attention
    weights = output.weight[0]
    grouped = [_grouped(_with_ones(matrix, -1)) for matrix in later]
    return PackedWeights(
        lengths,
        _grouped(to_attention.transpose(1, 2)),
        _grouped(torch.stack([weights * inner.weight, weights * (1 - inner.weight)])),
        output.bias.item(),
        outer.weight.item(),
        _grouped(_with_ones(first, to_attention.shape[1] - 1)),
        torch.cat([matrix.flatten() for matrix in grouped]),
        torch.tensor([matrix.shape[:2] for matrix in grouped]),
    )


def score(network: PackedWeights, vectors: Tensor, nodes: Tensor) -> Tensor:
    """Score [users, nodes] rows of `vectors`. A negative node reads row 0."""
    groups, inputs = network.first.shape[1:3]
    rows = max(inputs, _UNITS * groups, _UNITS * int(network.shapes[:, 0].max()))
    tasks, out = _TASKS_PER_THREAD * torch.get_num_threads(), torch.empty(nodes.shape)
    _score(tasks, torch.empty(tasks, 2, _TILES, rows, _NODES), *network, vectors, nodes, out)
    return out


def _with_ones(matrix: Tensor, ones: int) -> Tensor:
    """With one more unit, which passes on the input that is all ones."""
    matrix = nn.functional.pad(matrix, (0, 1))
    matrix[..., ones, -1] = 1
    return matrix


def _grouped(matrix: Tensor) -> Tensor:
    if missing := -matrix.shape[-1] % _UNITS:
        matrix = nn.functional.pad(matrix, (0, missing))
    return matrix.float().unflatten(-1, (-1, _UNITS)).transpose(-2, -3).contiguous()


def _row(builder: Any, tile: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(tile, _VECTOR.as_pointer()), [index])


def _repeated(builder: Any, address: Any, index: Any) -> Any:
    value = builder.load(builder.gep(builder.inttoptr(address, _FLOAT.as_pointer()), [index]))
    first = builder.insert_element(_VECTOR(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), _NODES)(None))


def _multiply_add(builder: Any, *values: Any) -> Any:
    return call_llvm(builder, f"llvm.fmuladd.v{_NODES}f32", _VECTOR, *values)


def _rectified(builder: Any, value: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", value, _VECTOR(None)), value, _VECTOR(None))


def _units(builder: Any, tile: Any, inputs: Any, matrix: Any) -> list[Any]:
    """One group of units, for the nodes of one tile."""
    sums = [cgutils.alloca_once_value(builder, _VECTOR(None)) for _ in range(_UNITS)]
    with cgutils.for_range(builder, inputs) as loop:
        row = builder.load(_row(builder, tile, loop.index), align=4)
        first = builder.mul(loop.index, _I64(_UNITS))
        for unit, total in enumerate(sums):
            factor = _repeated(builder, matrix, builder.add(first, _I64(unit)))
            builder.store(_multiply_add(builder, row, factor, builder.load(total)), total)
    return list(map(builder.load, sums))


@instruction(types.void(*[types.int64] * 5))
def _add_attention(
    builder: Any, tile: Any, inputs: Any, matrix: Any, outputs: Any, to: Any
) -> None:
    """Add a group's weighted PReLUs to the row at `to`."""
    total = _row(builder, to, _I64(0))
    plain, bent = builder.load(total, align=4), _VECTOR(None)
    for unit, value in enumerate(_units(builder, tile, inputs, matrix)):
        plain = _multiply_add(builder, value, _repeated(builder, outputs, _I64(unit)), plain)
        factor = _repeated(builder, outputs, _I64(_UNITS + unit))
        bent = _multiply_add(builder, _rectified(builder, value), factor, bent)
    builder.store(builder.fadd(plain, bent), total, align=4)


@instruction(types.void(*[types.int64] * 4, types.boolean))
def _store_units(builder: Any, tile: Any, inputs: Any, matrix: Any, to: Any, relu: Any) -> None:
    for unit, value in enumerate(_units(builder, tile, inputs, matrix)):
        result = builder.select(relu, _rectified(builder, value), value)
        builder.store(result, _row(builder, to, _I64(unit)), align=4)


@helper
def _layer(
    source: np.ndarray, target: np.ndarray, matrix: int, shape: tuple, inputs: int, relu: bool
) -> None:
    for group in range(shape[0]):
        own = matrix + 4 * _UNITS * shape[1] * group
        for tile in range(len(source)):
            to = address_of(target[tile, _UNITS * group])
            _store_units(address_of(source[tile]), inputs, own, to, relu)


@helper
def _attend(
    tiles: np.ndarray, row: int, matrix: np.ndarray, outputs: np.ndarray, bias: float, slope: Any
) -> None:
    """Put one event's weights in that row of each tile."""
    for tile in range(len(tiles)):
        weights = tiles[tile, row]
        for i in range(_NODES):
            weights[i] = bias
        for group in range(len(matrix)):
            own = address_of(matrix[group]), address_of(outputs[group])
            _add_attention(address_of(tiles[tile]), matrix.shape[1], *own, address_of(weights))
        for i in range(_NODES):
            weights[i] = max(weights[i], np.float32(0)) + slope * min(weights[i], np.float32(0))


@parallel(grain=1)
def _score(
    _: int,
    task: int,
    next_task: int,
    scratch: np.ndarray,
    lengths: np.ndarray,
    attention: np.ndarray,
    outputs: np.ndarray,
    bias: float,
    slope: float,
    first: np.ndarray,
    later: np.ndarray,
    shapes: np.ndarray,
    vectors: np.ndarray,
    nodes: np.ndarray,
    out: np.ndarray,
) -> None:
    width, size = vectors.shape[1], _TILES * _NODES
    per_user = (nodes.shape[1] + size - 1) // size
    blocks = len(nodes) * per_user
    for block in range(blocks * task // len(scratch), blocks * next_task // len(scratch)):
        user, start = block // per_user, block % per_user * size
        count = min(size, nodes.shape[1] - start)
        tiles = (count + _NODES - 1) // _NODES
        source, target = scratch[task, 0, :tiles], scratch[task, 1, :tiles]
        for i in range(tiles * _NODES):
            node = max(nodes[user, start + min(i, count - 1)], 0)
            for j in range(width):
                source[i // _NODES, j, i % _NODES] = vectors[node, j]
            source[i // _NODES, width, i % _NODES] = 1
        for event in range(lengths[user]):
            matrix = attention[user, event]
            _attend(source, width + 1 + event, matrix, outputs, bias, np.float32(slope))
        inputs = width + 1 + lengths[user]
        _layer(source, target, address_of(first[user]), first.shape[1:3], inputs, True)
        at = address_of(later)
        for layer in range(len(shapes)):
            source, target = target, source
            groups, inputs = shapes[layer, 0], shapes[layer, 1]
            _layer(source, target, at, (groups, inputs), inputs, layer < len(shapes) - 1)
            at += 4 * _UNITS * groups * inputs
        for i in range(count):
            out[user, start + i] = target[i // _NODES, 0, i % _NODES]
