"""Collectives of simulated tensors. They go through gloo and, like NCCL's, count as no wait."""

import functools
import warnings

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from tests.gpu.simulator import memory, streams

_NAMES = "_allgather_base_ allgather_ allreduce_ alltoall_base_ barrier broadcast_ recv_ send"

_library = torch.library.Library("c10d", "IMPL")


def install():
    dist.Backend.default_device_backend_map[memory.DEVICE_TYPE] = "gloo"
    dist.Backend.backend_capability["gloo"].append(memory.DEVICE_TYPE)
    with warnings.catch_warnings(action="ignore"):  # that torch's own kernels are replaced
        for name in _NAMES.split():
            _library.impl(name, functools.partial(_run, name), "PrivateUse1", allow_override=True)


def _run(name, *args):
    def to_host(value):
        if isinstance(value, list):
            return [to_host(each) for each in value]
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_cpu:
            raise RuntimeError(f"{name} was given tensors of both the device and the CPU")
        if not value.is_contiguous():
            raise ValueError("Tensors must be contiguous")
        streams.issue([memory.block_of(value)])
        return memory.host_view(value)

    result = getattr(torch.ops.c10d, name)(*map(to_host, args))
    has_tensors = isinstance(result, tuple)
    dist.Work.unbox(result[-1] if has_tensors else result).wait()
    done = torch.futures.Future()
    done.set_result(args[0])
    work = _create_work_from_future(done).boxed()
    return (args[0], work) if has_tensors else work
