"""Clipping by one norm over dense and sparse gradients."""

import math

import torch
from torch import Tensor

from embedloom.errors import InputError
from embedloom.nn import tables_of
from embedloom.optim.base import delivered
from embedloom.tables.gradients import ready_gradients, square_norm_bins, square_norm_of


@torch.no_grad()
def clip_grad_norm_(
    model: torch.nn.Module, max_norm: float, *, error_if_nonfinite: bool = False
) -> Tensor:
    """Scale all gradients of `model` so that their 2-norm is at most `max_norm`.

    Returns the norm before clipping. Collective on a sharded model, whose dense gradients must
    be the same on every rank, as they are after `backward()` under `parallelize`.
    """
    if not isinstance(model, torch.nn.Module):
        raise InputError("clip_grad_norm_ takes the model itself, not its parameters")
    tables = list(tables_of(model).values())
    dense = [p.grad for p in list(model.parameters()) if p.grad is not None]
    squares = [_square_norm(gradient) for gradient in dense]
    with delivered(tables):
        sparse = ready_gradients(tables)
        bins = {table.ranks: torch.zeros(257, dtype=torch.int64) for table in tables}
        for table, gradient in zip(tables, sparse, strict=True):
            if gradient is not None:
                bins[table.ranks] += square_norm_bins(gradient, table.dim)
        if bins:
            squares.append(square_norm_of(torch.stack([r.sum(b) for r, b in bins.items()]).sum(0)))
        norm = torch.tensor(math.sqrt(sum(squares)), dtype=torch.float32)
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(f"the norm of the gradients is {norm.item()}, so none was clipped")
        factor = float(max_norm / (norm + 1e-6))
        if not factor >= 1:
            for values in (*dense, *(g.values for g in sparse if g is not None)):
                values.mul_(factor)
    return norm


def _square_norm(gradient: Tensor) -> float:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    # NumPy's order of summation, unlike torch's, does not depend on the thread count.
    return float(values.to("cpu", torch.float64, copy=True).square_().numpy().sum())
