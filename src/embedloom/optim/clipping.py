"""Clipping by one norm over dense and sparse gradients."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from embedloom import kernels
from embedloom.errors import InputError
from embedloom.kernels.layout import NO_ROW
from embedloom.nn import table_behind, tables_of
from embedloom.optim.base import delivered
from embedloom.tables import Backend, Table, ready_gradients
from embedloom.tables.gradients import Gradient


@torch.no_grad()
def clip_grad_norm_(
    model: torch.nn.Module, max_norm: float, *, error_if_nonfinite: bool = False
) -> Tensor:
    """Scale all gradients of `model` so that their 2-norm is at most `max_norm`.

    Collective on a sharded model, whose dense gradients must be the same on every rank, as they
    are after `backward()` under `parallelize`.

    Args:
        model: The model itself, not its parameters.
        max_norm: The largest norm of dense and row gradients together.
        error_if_nonfinite: Raise `RuntimeError` if the norm is infinite or NaN.

    Returns:
        The norm before clipping.
    """
    if not isinstance(model, torch.nn.Module):
        raise InputError("clip_grad_norm_ takes the model itself, not its parameters")
    tables = list(tables_of(model).values())
    dense = [p.grad for p in list(model.parameters()) if not table_behind(p) and p.grad is not None]
    squares = _square_norms(dense)
    with delivered(tables):
        tables = [table for table in tables if not table.counting]
        sparse = ready_gradients(tables)
        norm = torch.tensor(
            math.sqrt(sum([*squares, _sparse_square_norm(tables, sparse)])),
            dtype=torch.float32,
            device="cpu",
        )
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(f"the norm of the gradients is {norm.item()}, so none was clipped")
        factor = float(max_norm / (norm + 1e-6))
        if not factor >= 1:
            for values in (*dense, *(g.values for g in sparse if g is not None)):
                values.mul_(factor)
    return norm


def _square_norms(gradients: list[Tensor]) -> list[float]:
    values = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    # NumPy's order of summation, unlike torch's, does not depend on the thread count.
    squares = [
        float(v.to(torch.float64, copy=True).square_().numpy().sum()) for v in values if v.is_cpu
    ]
    if on_gpu := [v.double().square().sum() for v in values if not v.is_cpu]:
        squares += torch.stack([square.to(on_gpu[0].device) for square in on_gpu]).tolist()
    return squares


def _sparse_square_norm(tables: Sequence[Table], gradients: Sequence[Gradient | None]) -> float:
    groups: dict[tuple[Backend | None, torch.device], list[tuple[Gradient, int]]] = {}
    for table, gradient in zip(tables, gradients, strict=True):
        group = groups.setdefault((None if table.is_local else table.backend, table.device), [])
        if gradient is not None:
            group.append((gradient, table.dim))
    total = none = torch.zeros(257, dtype=torch.int64, device="cpu")
    for (backend, _), group in groups.items():
        bins = _square_norm_bins(group).cpu() if group else none
        total = total + (bins if backend is None else backend.all_reduce(bins))
    return _square_norm_of(total)


def _square_norm_bins(gradients: Sequence[tuple[Gradient, int]]) -> Tensor:
    """The squared norm of (gradient, dim) pairs, as integer sums of mantissas, one per exponent.

    Integers add up exactly, so the norm is the same however the keys are spread over ranks.
    """
    ops = kernels.on(gradients[0][0].keys.device)
    norms = torch.cat([ops.square_norms(g.values.view(-1, dim)) for g, dim in gradients])
    rows = torch.cat([gradient.rows for gradient, _ in gradients])
    bits = norms.masked_fill_(rows == NO_ROW, 0).view(torch.int32).long()
    exponents, fractions = (bits >> 23) & 0xFF, bits & 0x7FFFFF
    mantissas = torch.where(exponents == 0, fractions << 1, fractions | 0x800000)
    exponents += (exponents == 0xFF) & (fractions != 0)  # NaN gets the bin after infinity's.
    return bits.new_zeros(257).index_add_(0, exponents, mantissas)


def _square_norm_of(bins: Tensor) -> float:
    *finite, infinite, nan = bins.tolist()
    if nan or infinite:
        return math.nan if nan else math.inf
    return sum(mantissa << exponent for exponent, mantissa in enumerate(finite)) / 2**150
