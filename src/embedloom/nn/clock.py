"""The data's own clock, by which `ttl_seconds` is measured."""

import torch
from torch import Tensor
from torch.nn import Module

from embedloom.errors import InputError
from embedloom.kernels.layout import TIME_BITS
from embedloom.nn.module import tables_of


def set_time(model: Module, seconds: float | Tensor) -> None:
    """Tell the tables with `ttl_seconds` the time of the coming batch, or each of its rows' times.

    The clock takes the latest time of any rank and never goes back. Collective on a sharded model.
    """
    times = torch.as_tensor(seconds, dtype=torch.float64, device="cpu").reshape(-1)
    if len(wrong := times[~((times >= 0) & (times < 1 << TIME_BITS))]):
        raise InputError(f"a time must be seconds from 0 to 2**{TIME_BITS}, not {wrong[0].item()}")
    own = torch.tensor([int(times.max()) if len(times) else 0], device="cpu")
    tables = [table for table in tables_of(model).values() if table.limits.ttl_seconds]
    groups = dict.fromkeys(table.backend for table in tables)
    latest = {ranks: int(torch.cat(ranks.all_gather(own)).max()) for ranks in groups}
    for table in tables:
        with table.lock:
            table.advance_time(latest[table.backend])
