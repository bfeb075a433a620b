"""What `torch.get_device_module` gives for the simulated device: the likes of `torch.cuda`."""

import contextlib

import torch

from tests.gpu.simulator.memory import heap
from tests.gpu.simulator.streams import (
    Event,
    Stream,
    current_stream,
    default_stream,
    stream,
    synchronize,
)

__all__ = ["Event", "Stream", "current_stream", "default_stream", "stream", "synchronize"]

generator = torch.Generator()
# A GPU draws other numbers than the CPU from the same seed.
_SEED_MASK = 0x5EED


def is_available():
    return True


def is_initialized():
    return True


def _is_in_bad_fork():
    return False


def device_count():
    return 1


def current_device():
    return 0


def get_device_name(device=None):
    return "Simulated accelerator"


def set_device(device):
    index = device if isinstance(device, int) else torch.device(device).index
    if index:
        raise RuntimeError("invalid device ordinal")


def device(device):
    set_device(device)
    return contextlib.nullcontext()


def manual_seed(seed):
    generator.manual_seed(seed ^ _SEED_MASK)


manual_seed_all = manual_seed


def get_rng_state(device=None):
    return generator.get_state()


def set_rng_state(state, device=None):
    generator.set_state(state)


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def empty_cache():
    pass


def memory_allocated(device=None):
    with heap.lock:
        heap.collect()
        return heap.live_bytes


def max_memory_allocated(device=None):
    return heap.peak_bytes


def reset_peak_memory_stats(device=None):
    heap.peak_bytes = memory_allocated()
