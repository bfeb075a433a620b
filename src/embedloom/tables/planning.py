"""Makes the plan of a lookup."""

import numpy as np
from torch import Tensor

from embedloom import kernels
from embedloom.kernels.plans import Plan

MAX_IDS = (1 << 30) - 1
"""In one lookup. Positions, and slots of the hash set that numbers them, fit in 32 bits."""


def make_plan(ids: Tensor, id_bounds: np.ndarray, backward: bool = True, world: int = 1) -> Plan:
    """Deduplicate contiguous int64 ids, table by table. Only `backward` needs the positions."""
    if len(ids) > MAX_IDS:
        raise ValueError(f"one lookup takes at most {MAX_IDS:,} ids, got {len(ids):,}")
    return kernels.on(ids.device).deduplicate(ids, id_bounds, backward, world)
