"""Dense layers for a request, on weights that are packed once.

Starting one of torch's operators costs more than a few rows' work. More rows go through all layers
a block at a time, so that the hidden values never leave the core's cache.
"""

from collections.abc import Sequence

import numpy as np
import torch

from embedloom.kernels.cpu import memory
from embedloom.kernels.cpu.jit import kernel
from embedloom.kernels.cpu.lanes import (
    STRIP,
    WIDTH,
    dot,
    load,
    load_like,
    store,
    store_whole,
    strip_of,
    where_above,
)
from embedloom.kernels.cpu.pointers import LINE, address_of, float32s
from embedloom.kernels.cpu.threads import parallel
from embedloom.kernels.dense.tiles import LANES, NOTHING, ROWS, part_of, tile_product

FEW_ROWS = 4
"""So many rows go through the layers one at a time."""

_BLOCK_ROWS = 8 * ROWS
_WIDE, _NARROW = STRIP if LANES == 16 else 16, 16

_wide_tile, _narrow_tile = tile_product(_WIDE), tile_product(_NARROW)


class PackedLayers:
    """Consecutive linear layers, laid out in the order in which one row reads them.

    Args:
        layers: For each, its weight [outputs, inputs], its bias, and whether a ReLU follows.
    """

    def __init__(self, layers: Sequence[tuple[np.ndarray, np.ndarray | None, bool]]) -> None:
        strips, shapes = [], []
        for weight, bias, relu in layers:
            outputs, inputs = weight.shape
            padded = np.zeros((-(-outputs // STRIP) * STRIP, 1 + inputs), np.float32)
            padded[:outputs, 0], padded[:outputs, 1:] = 0 if bias is None else bias, weight
            strips.append(padded.reshape(-1, STRIP, 1 + inputs).transpose(0, 2, 1).ravel())
            shapes.append((inputs, len(padded), relu, outputs))
        room = np.empty(sum(map(len, strips)) + LINE // 4, np.float32)
        aligned = room[-room.ctypes.data % LINE // 4 :][: len(room) - LINE // 4]
        self._weights = np.concatenate(strips, out=aligned)
        self._shapes, self._outputs = np.array(shapes, np.int64), outputs
        self._widest = int(self._shapes[:, 1].max())

    def __call__(self, inputs: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        """Map float32 [rows, inputs] to [rows, outputs]. A `bias` replaces the first layer's."""
        rows, inputs = len(inputs), np.ascontiguousarray(inputs)
        if rows <= FEW_ROWS and bias is None:
            out = np.empty((rows, self._outputs), np.float32)
            scratch = np.empty((2, self._widest), np.float32)
            _row_by_row(self._weights, self._shapes, inputs, scratch, out)
            return out
        tasks = min(torch.get_num_threads(), -(-rows // _BLOCK_ROWS))
        out = memory.empty_array(rows, self._outputs, dtype=memory.FLOAT32)
        # Rows that are a power of two apart would evict one another from the cache.
        scratch = memory.empty_array(tasks, 2, _BLOCK_ROWS, self._widest + 16, dtype=memory.FLOAT32)
        first_bias = 0 if bias is None else bias.ctypes.data
        _block_by_block(tasks, self._weights, self._shapes, first_bias, inputs, scratch, out)
        return out


@kernel
def _row_by_row(
    weights: np.ndarray,
    shapes: np.ndarray,
    inputs: np.ndarray,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    for row in range(len(inputs)):
        at, values = address_of(weights), address_of(inputs[row])
        for layer in range(len(shapes)):
            width, results = shapes[layer, 1], address_of(scratch[layer % 2])
            for first in range(0, width, STRIP):
                sums = load_like(strip_of(0.0), at)
                for i in range(shapes[layer, 0]):
                    at += 4 * STRIP
                    sums = sums + load_like(sums, at) * float32s(values)[i]
                at += 4 * STRIP
                store_whole(results + 4 * first, sums)
            for j in range(0, width if shapes[layer, 2] else 0, WIDTH):
                part = load(results, j, width)
                store(results, j, width, where_above(part, 0.0, part))
            values = results
        for j in range(out.shape[1]):
            out[row, j] = float32s(values)[j]


@parallel(grain=1)
def _block_by_block(
    _: int,
    task: int,
    __: int,
    weights: np.ndarray,
    shapes: np.ndarray,
    first_bias: int,
    inputs: np.ndarray,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    for low in range(task * _BLOCK_ROWS, len(inputs), len(scratch) * _BLOCK_ROWS):
        rows, strips = min(len(inputs) - low, _BLOCK_ROWS), address_of(weights)
        values = address_of(inputs) + 4 * low * inputs.shape[1], 4 * inputs.shape[1]
        for layer in range(len(shapes)):
            depth, relu, columns = shapes[layer, 0], shapes[layer, 2] != 0, shapes[layer, 3]
            results = address_of(scratch[task, layer % 2]), 4 * scratch.shape[3]
            if layer == len(shapes) - 1:
                results = address_of(out) + 4 * low * columns, 4 * columns
            for column in range(0, columns, _WIDE):
                own = strips + 4 * (column // STRIP * STRIP * (1 + depth) + column % STRIP)
                bias = first_bias + 4 * column if first_bias and layer == 0 else own, 0
                right = own + 4 * STRIP, 4 * STRIP
                for row in range(0, rows, ROWS):
                    shape, left = (rows - row, columns - column, depth), part_of(values, row, 0)
                    to = part_of(results, row, column)
                    if _WIDE > _NARROW >= columns - column:
                        _narrow_tile(shape, left, right, (own, 0), to, bias, NOTHING, relu)
                    else:
                        _wide_tile(shape, left, right, (own, 0), to, bias, NOTHING, relu)
            strips += 4 * shapes[layer, 1] * (1 + depth)
            values = results


@kernel
def dot_products(dense: np.ndarray, vectors: np.ndarray, out: np.ndarray) -> None:
    """What `interaction.forward` gives. All three are contiguous."""
    dim = dense.shape[1]
    for row in range(len(dense)):
        place, start = dim, address_of(vectors[row])
        for j in range(dim):
            out[row, j] = dense[row, j]
        for first in range(vectors.shape[1]):
            left = start + 4 * dim * first
            for second in range(-1, first):
                right = address_of(dense[row]) if second < 0 else start + 4 * dim * second
                out[row, place] = dot(left, right, dim)
                place += 1
