"""Checks and describes the ids that a module is called with."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from embedloom.errors import InputError
from embedloom.tables.ids import checked_ids

Mode = Literal["sum", "mean"]


@dataclass(slots=True)
class Bags:
    """One feature's ids. Without offsets, each id is a bag of its own."""

    ids: Tensor
    shape: tuple[int, ...]
    """The output's, but for its last dimension."""
    offsets: Tensor | None = None
    weights: Tensor | None = None
    mean: bool = False

    def __len__(self) -> int:
        return math.prod(self.shape)

    def per_id(self, values: Tensor) -> Tensor:
        """Spread one value per sample, the first dimension of the output, over its ids."""
        samples = self.shape[0] if self.shape else 1
        if values.numel() != samples:
            raise InputError(f"clicks must have one value for each of the {samples} samples")
        if self.offsets is None:
            return values.reshape(-1).repeat_interleave(len(self.ids) // max(samples, 1))
        lengths = self.offsets.diff(append=torch.tensor([len(self.ids)]))
        return values.reshape(-1).repeat_interleave(lengths)


def checked_mode(mode: str) -> Mode:
    if mode == "sum":
        return "sum"
    if mode == "mean":
        return "mean"
    raise InputError(f"mode must be 'sum' or 'mean', not {mode!r}")


def unpooled(ids: Tensor) -> Bags:
    ids = checked_ids(ids)
    return Bags(ids.reshape(-1), tuple(ids.shape))


def pooled(
    ids: Tensor,
    offsets: Tensor | None = None,
    weights: Tensor | None = None,
    *,
    mode: Mode,
    include_last_offset: bool = False,
) -> Bags:
    """The arguments of `torch.nn.EmbeddingBag.forward`."""
    ids = checked_ids(ids)
    if weights is not None:
        weights = _checked_weights(weights, ids, mode)
    if ids.dim() == 2 and offsets is None:
        offsets = torch.arange(len(ids)) * ids.shape[1]
    elif ids.dim() == 1 and offsets is not None:
        offsets = _checked_offsets(offsets, len(ids), include_last_offset)
    else:
        raise InputError(
            f"ids of shape {tuple(ids.shape)} cannot be pooled: "
            "give 1-D ids with offsets, or 2-D ids without"
        )
    return Bags(ids.reshape(-1), (len(offsets),), offsets, weights, mode == "mean")


def _checked_weights(weights: Tensor, ids: Tensor, mode: Mode) -> Tensor:
    if mode != "sum":
        raise InputError("per_sample_weights need mode='sum', as in torch")
    if not isinstance(weights, Tensor) or not weights.is_floating_point() or not weights.is_cpu:
        raise InputError("per_sample_weights must be a tensor of floats on the CPU")
    if weights.shape != ids.shape:
        raise InputError(
            f"per_sample_weights have shape {tuple(weights.shape)}, and ids {tuple(ids.shape)}"
        )
    return weights.reshape(-1).float().contiguous()


def _checked_offsets(offsets: Tensor, num_ids: int, include_last_offset: bool) -> Tensor:
    # A copy, so that what was checked is what the backward pass reads.
    offsets = checked_ids(offsets, "offsets").to(torch.int64, copy=True).contiguous()
    if offsets.dim() != 1:
        raise InputError(f"offsets must be 1-D, not of shape {tuple(offsets.shape)}")
    starts = offsets.numpy()
    if include_last_offset:
        if not len(starts) or starts[-1] != num_ids:
            raise InputError(f"with include_last_offset, offsets must end at {num_ids}, len(ids)")
        offsets, starts = offsets[:-1], starts[:-1]
    if not len(starts):
        if num_ids:
            raise InputError(f"offsets name no bag for the {num_ids} ids")
    elif starts[0] != 0:
        raise InputError(f"offsets must start at 0, not at {starts[0]}")
    elif (falls := starts[1:] < starts[:-1]).any():
        at = int(falls.argmax()) + 1
        raise InputError(f"offsets are out of order: offsets[{at}] is below offsets[{at - 1}]")
    elif starts[-1] > num_ids:
        raise InputError(f"offset {starts[-1]} lies beyond the {num_ids} ids")
    return offsets
