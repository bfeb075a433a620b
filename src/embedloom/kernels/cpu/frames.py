"""For tiered tables: CLOCK replacement in the row cache, and parallel reads from disk."""

from typing import Any

import numpy as np
from numba.core import types

from embedloom.kernels.cpu.jit import kernel
from embedloom.kernels.cpu.pointers import call_llvm, instruction
from embedloom.kernels.cpu.threads import parallel

HOTTEST, FREE, PINNED = 3, 64, 128
"""A frame's heat counts its uses up to `HOTTEST`, or is `FREE`. `PINNED` is a bit beside that."""


@kernel
def choose_frames(heat: np.ndarray, hand: int, chosen: np.ndarray) -> int:
    """Fill `chosen` with cold frames by the CLOCK algorithm, and pin them. Returns the new hand."""
    taken = 0
    while taken < len(chosen):
        hand = hand + 1 if hand + 1 < len(heat) else 0
        if heat[hand] == 0 or heat[hand] == FREE:
            heat[hand] |= PINNED
            chosen[taken] = hand
            taken += 1
        elif heat[hand] < PINNED:
            heat[hand] -= 1
    return hand


@instruction(types.int64(types.int32, types.int64, types.int64, types.int64))
def _pread(builder: Any, file: Any, target: Any, size: Any, position: Any) -> Any:
    return call_llvm(builder, "pread", size.type, file, target, size, position)


@parallel(grain=64)
def read_pieces(
    _: int,
    start: int,
    stop: int,
    file: int,
    positions: np.ndarray,
    size: int,
    target: int,
    results: np.ndarray,
) -> None:
    for i in range(start, stop):
        results[i] = _pread(file, target + i * size, size, positions[i])
