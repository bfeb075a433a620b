"""Dense layers for a few rows, where starting one of torch's operators costs more than its work."""

from collections.abc import Sequence

import numpy as np

from embedloom.kernels.cpu.jit import kernel
from embedloom.kernels.cpu.lanes import (
    STRIP,
    WIDTH,
    load,
    load_strip,
    plus,
    splat,
    store,
    store_strip,
    times,
    total,
    where_above,
)
from embedloom.kernels.cpu.pointers import LINE, address_of, float32s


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
            shapes.append((inputs, len(padded), relu))
        room = np.empty(sum(map(len, strips)) + LINE // 4, np.float32)
        aligned = room[-room.ctypes.data % LINE // 4 :][: len(room) - LINE // 4]
        self._weights = np.concatenate(strips, out=aligned)
        self._shapes, self._outputs = np.array(shapes, np.int64), outputs
        self._widest = int(self._shapes[:, 1].max())

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """Map float32 [rows, inputs] to [rows, outputs]."""
        out = np.empty((len(inputs), self._outputs), np.float32)
        scratch = np.empty((2, self._widest), np.float32)
        _layers(self._weights, self._shapes, np.ascontiguousarray(inputs), scratch, out)
        return out


@kernel
def _layers(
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
                sums = load_strip(at)
                for i in range(shapes[layer, 0]):
                    at += 4 * STRIP
                    sums = plus(sums, times(load_strip(at), float32s(values)[i]))
                at += 4 * STRIP
                store_strip(results + 4 * first, sums)
            for j in range(0, width if shapes[layer, 2] else 0, WIDTH):
                part = load(results, j, width)
                store(results, j, width, where_above(part, 0.0, part))
            values = results
        for j in range(out.shape[1]):
            out[row, j] = float32s(values)[j]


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
                sums = splat(0.0)
                for j in range(0, dim, WIDTH):
                    sums = sums + load(left, j, dim) * load(right, j, dim)
                out[row, place] = total(sums)
                place += 1
