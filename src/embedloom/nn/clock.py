"""The data's own clock, by which `ttl_seconds` is measured.

A key is as old as the latest of its own rows, so the order of the rows does not decide who stays.
The clock follows the latest time in the data, but not a few rows far ahead of the rest.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from embedloom.errors import InputError
from embedloom.kernels.layout import TIME_BITS
from embedloom.nn.module import tables_of
from embedloom.tables.state import LONGEST_GAP, YEAR, BatchTimes

_OUTLIER_SHARE = 0.05
_OUTLIER_GAPS = 10
"""Between random times, a gap of this many mean gaps occurs about once in 20,000."""


def set_time(model: Module, seconds: float | Tensor) -> None:
    """Give the tables with `ttl_seconds` the time of the coming batch. Collective when sharded.

    The clock moves on to the batch's latest time over all ranks, leaving out stray dates.

    Args:
        model: A model, or one of Embedloom's modules.
        seconds: The time of each of this rank's rows. Until the next step, a lookup with as many
            samples dates each id by its row. With a single number, or in a lookup of another
            length, ids count as seen at the clock's time.

    Raises:
        InputError: If a time is not a number from 0 to 2**40.
    """
    given = torch.as_tensor(seconds, dtype=torch.float64, device="cpu")
    own = given.reshape(-1)
    if len(wrong := own[~((own >= 0) & (own < 1 << TIME_BITS))]):
        raise InputError(f"a time must be seconds from 0 to 2**{TIME_BITS}, not {wrong[0].item()}")
    ttls = {t: t.limits.ttl_seconds for t in tables_of(model).values() if t.limits.ttl_seconds}
    if not ttls:
        return
    own, backend = own.long(), max(ttls, key=lambda table: table.backend.world).backend
    times = np.sort(torch.cat(backend.all_gather(own)).numpy())
    if not len(times):
        return
    earliest, latest = _plausible_range(times, min(ttls.values()))
    # A row with a wrong date was seen all the same, so it counts as seen with the latest others.
    own.masked_fill_((own < earliest) | (own > latest + YEAR), latest)
    for table in ttls:
        with table.lock:
            table.advance_time(latest)
            table.batch_times = BatchTimes(own if given.dim() else None, earliest)


def _plausible_range(times: np.ndarray, ttl: int) -> tuple[int, int]:
    """Return the first and last of a batch's sorted times, leaving out stray dates."""
    times = max(np.split(times, np.flatnonzero(np.diff(times) > LONGEST_GAP) + 1), key=len)
    last = len(times) - 1
    if last > 1:
        # Among the latest few, stop at a gap that is unusual and would cut the keys' lives short.
        top, middle = last - math.ceil(_OUTLIER_SHARE * len(times)), last // 2
        mean_gap = (times[top] - times[middle]) / max(top - middle, 1)
        wide = np.diff(times[top:]) > max(_OUTLIER_GAPS * mean_gap, ttl / 10)
        if wide.any():
            last = top + int(wide.argmax())
    return int(times[0]), int(times[last])
