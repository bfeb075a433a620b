"""Moving averages of a model with tables, whose rows are matched by key."""

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from embedloom.errors import InputError
from embedloom.kernels.layout import NO_ROW
from embedloom.nn.anchors import dense_weights
from embedloom.nn.module import tables_of
from embedloom.tables import Table


def update_average(average: nn.Module, model: nn.Module, share: float) -> None:
    """Move every weight and row of `average` toward the model's, and copy the model's buffers.

    A key that is new to `average` moves from the row that it started with, and a key that the
    model has lost is removed. Label counts are copied. Rows of 16 bits are rounded at random, so
    that steps too small to store still count on average.

    Args:
        average: A deep copy of the model, or an `AveragedModel` of it. For a sharded model, one
            that was built and parallelized alike.
        model: The model that is trained.
        share: How far to move: `1 - decay` for an exponential average, and `1 / n` in the n-th
            update of a mean.

    Raises:
        InputError: If the two have different tables or parameters. Nothing is changed then.
    """
    average = average.module if isinstance(average, AveragedModel) else average
    own, tables = tables_of(average), tables_of(model)
    weights = [dense_weights(one) for one in (average, model)]
    outlines = [
        ([(name, t.dim, t.backend.world) for name, t in some.items()], [p.shape for p in dense])
        for some, dense in zip((own, tables), weights, strict=True)
    ]
    if outlines[0] != outlines[1]:
        raise InputError("the average has other tables or parameters than the model")
    with torch.no_grad():
        for mine, other in zip(*weights, strict=True):
            mine.lerp_(other.to(mine), share)
        for buffer, values in zip(average.buffers(), model.buffers(), strict=True):
            buffer.copy_(values)
    for name, table in tables.items():
        _move_rows(own[name], table, 1.0 if table.counting else share)


def _move_rows(average: Table, table: Table, share: float) -> None:
    with table.lock, average.lock:
        store, column = average.store, average.store.columns["weight"]
        average.assignments += 1
        random = torch.Generator().manual_seed(average.assignments)
        if table.row_scale is not None:
            average.row_scale = table.row_scale
        for block in table.store.row_blocks():
            numbers = block.to(table.device)
            keys, rows = (table.store.columns[name].gather(numbers) for name in ("key", "weight"))
            places = store.find_or_append(keys.to(average.device))
            before = column.gather(places).float()
            moved = before.lerp_(rows.to(before), share)
            column.scatter(places, _rounded(moved, column.dtype, random))
        if average.num_keys > table.num_keys:
            lost = table.store.find(average.keys().to(table.device)) == NO_ROW
            store.remove(lost.nonzero()[:, 0].to(average.device))


def _rounded(values: torch.Tensor, dtype: torch.dtype, random: torch.Generator) -> torch.Tensor:
    if (nearest := values.to(dtype)) is values:
        return values
    error = values - nearest
    other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error).to(dtype))
    draws = torch.rand(values.shape, generator=random, device="cpu").to(values.device)
    return torch.where(draws < error / (other.float() - nearest), other, nearest)
