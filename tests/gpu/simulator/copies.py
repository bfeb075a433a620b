"""Copies to, from and within the simulated device."""

import torch

from tests.gpu.simulator import memory, streams, traffic


def copy(source, target, non_blocking=False):
    if not isinstance(source, torch.Tensor):
        source = torch.tensor(source, dtype=target.dtype, device="cpu")
    if not target.numel():
        return target
    moment = streams.issue(memory.block_of(each) for each in (source, target) if not each.is_cpu)
    if source.is_cpu:
        _to_device(source, memory.host_view(target), non_blocking)
        memory.block_of(target).filled = moment
    elif target.is_cpu:
        _to_host(memory.host_view(source), target, non_blocking)
    else:
        memory.host_view(target).copy_(memory.host_view(source))
    return target


def _to_device(source, target, non_blocking):
    traffic.count_bytes(to_device=target.nbytes)
    _finish_copies_of(source)
    target.copy_(source)
    if not non_blocking:
        streams.wait("a blocking copy to the device")
    elif memory.is_pinned(source):
        source, sent = source.data, _bytes(source)

        def check():
            if _bytes(source) != sent:
                raise RuntimeError("pinned memory was changed while it was copied to the device")

        streams.when_over(source, check)


def _to_host(source, target, non_blocking):
    traffic.count_bytes(to_host=target.nbytes)
    _finish_copies_of(target)
    if non_blocking and memory.is_pinned(target):
        target, sent = target.data, source.clone()
        memory.poison(target)
        streams.when_over(target, torch.inference_mode()(lambda: target.copy_(sent)))
    else:  # CUDA waits for a copy to pageable memory whatever it is told
        streams.wait("a blocking copy to the host")
        target.copy_(source)


def _finish_copies_of(host):
    if memory.is_pinned(host):
        streams.finish_copies(lambda other: memory.block_of(other) is memory.block_of(host))


def _bytes(tensor):
    packed = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    return packed.view(-1).view(torch.uint8).numpy().tobytes()


def to_copy(source, *, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    device = device or source.device
    layout = torch.empty_like(source, dtype=dtype, device="meta", memory_format=memory_format)
    if device.type == "meta":
        return layout
    if device.type == "cpu" and non_blocking:
        target = memory.allocate_like(layout, pinned=True)
    else:
        target = torch.empty_like(layout, device=device)
    return copy(source, target, non_blocking)
