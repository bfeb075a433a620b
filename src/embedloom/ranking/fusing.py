"""What the fused layers share: when they stand in for plain torch, and how they hand back to it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

_PLAIN_TYPES = Tensor, nn.Parameter


def fused_dtype(*tensors: Tensor) -> torch.dtype | None:
    """The precision for kernels to work in, or None if only torch's own operators will do."""
    if (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or not all(type(t) in _PLAIN_TYPES and t.is_cpu and t.numel() for t in tensors)
    ):
        return None
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32
    given = {tensor.dtype for tensor in tensors}
    return dtype if dtype != torch.float16 and given <= {torch.float32, dtype} else None


def plain_gradients(
    plain: Callable[..., Tensor], inputs: Sequence[Tensor], upstream: Tensor
) -> list[Tensor | None]:
    """A backward pass that can itself be differentiated, as `create_graph=True` asks."""
    with torch.autocast("cpu", upstream.dtype, enabled=upstream.dtype != torch.float32):
        # Views, so that one input's gradient leaves out what reaches it through another.
        inputs = [tensor.view_as(tensor) for tensor in inputs]
        output = plain(*inputs)
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    found = iter(torch.autograd.grad(output, wanted, upstream, create_graph=True))
    return [next(found) if tensor.requires_grad else None for tensor in inputs]
