"""A layer's matrix products, each by the means that suits the processor, into recycled memory."""

import torch
from torch import Tensor

from embedloom.kernels.cpu import memory
from embedloom.kernels.dense import panels
from embedloom.kernels.dense.vectors import FEATURES, PROCESSOR

# torch's float32 products come from MKL, which is at its best on Intel's processors and not on
# AMD's. Only those have SSE4a.
_OWN_KERNEL = "+sse4a" in FEATURES and "+avx2" in FEATURES
# A row of 64 sums is too few registers to keep AVX-512 busy, but Zen 4 runs that at half width.
_SKIPPING_PAYS = "+avx512f" not in FEATURES or PROCESSOR == "znver4"
_FEWEST_OWN_TERMS, _FEWEST_OWN_ROWS = 1 << 22, 64
_HAS_BFLOAT16 = torch.backends.mkldnn.is_available() and (
    torch.ops.mkldnn._is_mkldnn_bf16_supported()
)


def outruns_torch(terms: int, dtype: torch.dtype) -> bool:
    """Whether layers of so many multiplications gain more here than the calls from Python cost."""
    if dtype == torch.bfloat16 and not _HAS_BFLOAT16:
        return terms >= 1 << 18
    if dtype == torch.float32 and _OWN_KERNEL and "+avx512f" in FEATURES:
        return terms >= 1 << 24
    return terms >= 1 << 27


def product(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    *,
    relu: bool = False,
    gate: Tensor | None = None,
    after_relu: bool = False,
) -> Tensor:
    """`left @ right + bias`, with 0 where `gate`, or with `relu` the result, is not positive.

    Each of `left` and `right` is contiguous, or its transpose is. The others are contiguous.
    `after_relu` says that about half of `left` is zero.
    """
    if left.dtype == torch.bfloat16 and not _HAS_BFLOAT16:
        # The same sums as bfloat16 instructions make. torch's stand-in is 6 to 100 times slower.
        bias, gate = (tensor if tensor is None else _widened(tensor) for tensor in (bias, gate))
        exact = product(
            _widened(left), _widened(right), bias, relu=relu, gate=gate, after_relu=after_relu
        )
        return converted(exact, torch.bfloat16)
    out = _empty(len(left), right.shape[1], dtype=left.dtype)
    terms = left.numel() * right.shape[1]
    is_large = terms >= _FEWEST_OWN_TERMS and len(left) >= _FEWEST_OWN_ROWS
    if _OWN_KERNEL and left.dtype == torch.float32 and is_large:
        skip_zeros = after_relu and _SKIPPING_PAYS and min(right.shape) >= 128
        panels.multiply(left, right, out, bias, relu, gate, skip_zeros=skip_zeros)
        return out
    if bias is None:
        torch.mm(left, right, out=out)
    else:
        torch.addmm(bias, left, right, out=out)
    if gate is not None:
        gated(out, gate, out)
    return out.relu_() if relu else out


def gated(values: Tensor, gate: Tensor, out: Tensor | None = None) -> Tensor:
    """With 0 where `gate` is not positive."""
    out = _empty(*values.shape, dtype=values.dtype) if out is None else out
    return torch.ops.aten.threshold_backward.grad_input(values, gate, 0, grad_input=out)


def converted(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Contiguous, and of that type."""
    if values.dtype == dtype and values.is_contiguous():
        return values
    return _empty(*values.shape, dtype=dtype).copy_(values)


def _widened(values: Tensor) -> Tensor:
    if values.is_contiguous():
        return converted(values, torch.float32)
    return converted(values.T, torch.float32).T


def _empty(*shape: int, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float32:
        return memory.empty(*shape)
    count = torch.Size(shape).numel()
    return memory.empty((count + 1) // 2).view(dtype)[:count].view(shape).detach()
