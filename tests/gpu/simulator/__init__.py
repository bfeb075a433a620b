"""A simulated accelerator, for testing the GPU path where there is no GPU.

It is a real torch device, `sim:0`, whose memory is the host's, so that Triton's interpreter can
follow its addresses. It is strict where CUDA is, and where CUDA would give garbage now and then,
it gives garbage or an error every time.

torch cannot take a device back, and counts devices at the first `backward()`. So `accelerator()`
must come first in a process, before Triton is imported too, and these tests run in their own.
"""

import functools
import os
import sys

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from embedloom import kernels
from tests.gpu.simulator.traffic import Traffic, watch

__all__ = ["Traffic", "accelerator", "watch"]


@functools.cache
def accelerator() -> torch.device:
    """The GPU if there is one, and otherwise the simulated device."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    in_time = "triton" not in sys.modules or "TRITON_INTERPRET" in os.environ
    assert in_time, "Triton was imported before the simulator"
    os.environ["TRITON_INTERPRET"] = "1"
    # A GPU's bits owe nothing to the host's threads, and autograd's thread would keep its own.
    torch.set_num_threads(1)

    from tests.gpu.simulator import autocast, collectives, interpreter, memory, module, operators

    _setup_privateuseone_for_python_backend(memory.DEVICE_TYPE, module)
    for part in (operators, autocast, collectives, interpreter):
        part.install()
    kernels.BACKENDS[memory.DEVICE_TYPE] = kernels.BACKENDS["cuda"]
    return torch.device(memory.DEVICE_TYPE, 0)
