"""`torch.autocast` on the simulated device, with CUDA's choices for the common operators."""

import functools

import torch

from tests.gpu.simulator.memory import DEVICE_TYPE

_LOWERED = "addmm addmv baddbmm bmm einsum gru_cell linear matmul mm mv prelu"
_IN_FLOAT32 = (
    "binary_cross_entropy_with_logits cumsum exp expm1 layer_norm log log1p log_softmax.int "
    "logsumexp mse_loss nll_loss pow.Tensor_Scalar reciprocal rsqrt softmax.int softplus sum "
    "sum.dim_IntList"
)
_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)

_everything = torch.library.Library("_", "IMPL")
_library = torch.library.Library("aten", "IMPL")


def install():
    _everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, dtype in ((_LOWERED, None), (_IN_FLOAT32, torch.float32)):
        for name in names.split():
            _library.impl(name, functools.partial(_run, name, dtype), "AutocastPrivateUse1")


def _run(name, dtype, /, *args, **kwargs):
    def cast(value):
        if isinstance(value, list):
            return [cast(each) for each in value]
        eligible = (
            isinstance(value, torch.Tensor)
            and not value.is_cpu
            and not kwargs.get("dtype")
            and value.dtype in (torch.float16, torch.bfloat16, torch.float32)
        )
        return value.to(dtype or torch.get_autocast_dtype(DEVICE_TYPE)) if eligible else value

    base, _, overload = name.partition(".")
    with torch._C._ExcludeDispatchKeyGuard(_KEY):
        operator = getattr(getattr(torch.ops.aten, base), overload or "default")
        return operator(*map(cast, args), **kwargs)
