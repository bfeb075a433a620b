"""Checks and describes the ids that a module is called with."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from embedloom.errors import InputError
from embedloom.tables.ids import checked_ids

Mode = Literal["sum", "mean"]

_MUST_END = "with include_last_offset, offsets must end at {}, len(ids)"


@dataclass(slots=True)
class Bags:
    """One feature's ids. Without offsets, each id is a bag of its own."""

    ids: Tensor
    shape: tuple[int, ...]
    """The output's, but for its last dimension."""
    offsets: Tensor | None = None
    weights: Tensor | None = None
    mean: bool = False
    closed: bool = False
    """Whether the offsets have one more entry, for the end of the last bag."""
    label: str = ""
    """What a message about these bags starts with."""

    def __len__(self) -> int:
        return math.prod(self.shape)

    def per_id(self, values: Tensor) -> Tensor:
        """Spread one value per sample, the first dimension of the output, over its ids."""
        samples = self.shape[0] if self.shape else 1
        if values.numel() != samples:
            raise InputError(f"clicks must have one value for each of the {samples} samples")
        if self.offsets is None:
            return values.reshape(-1).repeat_interleave(len(self.ids) // max(samples, 1))
        lengths = self.offsets[:samples].diff(append=self.offsets.new_full((1,), len(self.ids)))
        return values.reshape(-1).repeat_interleave(lengths, output_size=len(self.ids))

    def fault_in_offsets(self) -> str:
        """What is wrong with offsets that the kernels have refused."""
        assert self.offsets is not None
        starts, num_ids = self.offsets.cpu().numpy(), len(self.ids)
        if self.closed and starts[-1] != num_ids:
            return _MUST_END.format(num_ids)
        if starts[0] != 0:
            return f"offsets must start at 0, not at {starts[0]}"
        if (falls := starts[1:] < starts[:-1]).any():
            at = int(falls.argmax()) + 1
            return f"offsets are out of order: offsets[{at}] is below offsets[{at - 1}]"
        return f"offset {starts[-1]} lies beyond the {num_ids} ids"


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
        offsets, closed = torch.arange(len(ids), device=ids.device) * ids.shape[1], False
    elif ids.dim() == 1 and offsets is not None:
        closed = bool(include_last_offset)
        offsets = _checked_offsets(offsets, len(ids), closed)
    else:
        raise InputError(
            f"ids of shape {tuple(ids.shape)} cannot be pooled: "
            "give 1-D ids with offsets, or 2-D ids without"
        )
    return Bags(ids.reshape(-1), (len(offsets) - closed,), offsets, weights, mode == "mean", closed)


def _checked_weights(weights: Tensor, ids: Tensor, mode: Mode) -> Tensor:
    if mode != "sum":
        raise InputError("per_sample_weights need mode='sum', as in torch")
    if not isinstance(weights, Tensor) or not weights.is_floating_point():
        raise InputError("per_sample_weights must be a tensor of floats")
    if weights.shape != ids.shape:
        raise InputError(
            f"per_sample_weights have shape {tuple(weights.shape)}, and ids {tuple(ids.shape)}"
        )
    return weights.reshape(-1).float().contiguous()


def _checked_offsets(offsets: Tensor, num_ids: int, closed: bool) -> Tensor:
    """Their values are left to a kernel, which checks all features' at once."""
    # A copy, so that what was checked is what the backward pass reads.
    offsets = checked_ids(offsets, "offsets").to(torch.int64, copy=True).contiguous()
    if offsets.dim() != 1:
        raise InputError(f"offsets must be 1-D, not of shape {tuple(offsets.shape)}")
    if closed and not len(offsets):
        raise InputError(_MUST_END.format(num_ids))
    if num_ids and len(offsets) == closed:
        raise InputError(f"offsets name no bag for the {num_ids} ids")
    return offsets
